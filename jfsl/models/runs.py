"""A training run's best model: one safetensors file, with a JSON header and no code."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jfsl.data.images import View
from jfsl.errors import InputError, some, unknown
from jfsl.models.architectures.trainable import BACKBONES, Ensemble
from jfsl.models.extractors import IMAGENET_MEAN, IMAGENET_STD, Extractor
from jfsl.models.state import Weights, under, weights_of, with_weights
from jfsl.runtime import plugins
from jfsl.runtime.hashing import digest
from jfsl.storage.files import write_bytes
from jfsl.storage.formats import RUN
from jfsl.storage.paths import as_path

FILE = "run.safetensors"
DATASET_JOINT = " / "  # No folder's name holds this.
_IMAGES = "training_images"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What a run's model is, and what it has seen."""

    method: str
    backbone: str
    size: int
    resize: int | None
    ways: int
    shots: int
    queries: int
    dataset: str  # Several are joined, and then their classes are named "DATASET/CLASS".
    classes: dict[str, list[str]]  # Under train, valid and test. An imported run records none.
    outputs: int  # The training classes, with their rotations.
    loss: str = ""  # A user's own.
    beta: float = 0.0  # This and the temperatures are FEAT's.
    temperatures: tuple[float, ...] = (1.0, 1.0)
    title: str = ""  # Its name in results, in place of its workdir.
    aligned: bool = False  # See `View`.
    normalisation: Sequence[Sequence[float]] = (IMAGENET_MEAN, IMAGENET_STD)
    members: int = 1
    inner_steps: int = 0  # See `TrainOptions`.
    inner_lr: float = 0.0
    # The settings that were chosen among others, on its validation classes.
    searched: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def inner(self) -> dict[str, Any]:
        """The settings of an episode's fit that are not the published ones."""
        values = {"inner_steps": self.inner_steps, "inner_lr": self.inner_lr}
        return {name: value for name, value in values.items() if value}

    @property
    def datasets(self) -> list[str]:
        return self.dataset.split(DATASET_JOINT)

    @property
    def view(self) -> View:
        return View(self.size, self.resize, self.aligned)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    name: str
    recipe: Recipe
    steps: int
    read_weights: Callable[[], Weights]
    images: np.ndarray  # The first 8 bytes of each training image's content key.
    own_backbone: str = ""

    @functools.cached_property
    def weights(self) -> Weights:
        return self.read_weights()

    @property
    def backbone_weights(self) -> Weights:
        return under("backbone", self.weights)

    @property
    def title(self) -> str:
        return self.recipe.title or self.name

    @property
    def weights_id(self) -> str:
        return digest(*(w for _, w in sorted(self.backbone_weights.items()))).hex()

    @property
    def kernels_id(self) -> str:
        """The same for a network and all FiLM runs on it."""
        kernels = (w for _, w in sorted(self.backbone_weights.items()) if w.ndim == 4)
        return digest(self.recipe.view, *kernels).hex()

    def describe(self) -> str:
        r = self.recipe
        length = f"{self.steps:,} steps" if r.classes else "imported"
        return f"{self.title}: {r.method} with {r.backbone} on {r.dataset}, {length}"

    def backbone(self) -> Any:
        # Importing a module that a file names would let the file run code.
        if self.recipe.backbone not in BACKBONES and not self.own_backbone:
            raise InputError(
                f"{self.name} has a backbone that is not built in. If you trust it, give the run "
                f"as {self.name}={self.recipe.backbone}"
            )
        fresh = new_backbone(self.own_backbone or self.recipe.backbone, 0, self.recipe.members)
        own, expected = self.backbone_weights, weights_of(fresh)
        shapes = ({(k, v.shape) for k, v in each.items()} for each in (own, expected))
        if differing := set.symmetric_difference(*shapes):
            raise InputError(f"{self.name} is for another backbone: see {some(sorted(differing))}.")
        return with_weights(fresh, own)

    def extractor(self) -> Extractor:
        # Classifiers know a run that has no title by the constants of its program.
        identity, recipe = self.weights_id if self.recipe.title else "", self.recipe
        mean, std = recipe.normalisation
        built_in = not self.own_backbone
        return Extractor(self.title, self.backbone(), recipe.view, mean, std, identity, built_in)


def new_backbone(name: str, seed: int | nnx.Rngs, members: int = 1) -> Any:
    """A built-in backbone, or `package.module:name`: an NNX module, or what builds one."""
    rngs = seed if isinstance(seed, nnx.Rngs) else nnx.Rngs(seed)
    if members > 1:
        return Ensemble([new_backbone(name, rngs) for _ in range(members)])
    if name in BACKBONES:
        return BACKBONES[name](rngs)
    if not plugins.is_reference(name):
        raise unknown("backbone", name, BACKBONES, " Or give your own as package.module:name.")
    own = plugins.resolve(name)
    if callable(own) and not isinstance(own, nnx.Module):
        # NNX's metaclass hides a constructor's signature.
        takes = inspect.signature(own.__init__ if inspect.isclass(own) else own).parameters
        own = own(**{"rngs": rngs} if "rngs" in takes else {})
    if not isinstance(own, nnx.Module):
        raise InputError(f"The backbone {name} must be a Flax NNX module, or build one.")
    return nnx.clone(own)


def member_folder(bank: str, domain: str, film: bool = False) -> str:
    return f"{bank.rstrip('/')}/{'film' if film else 'networks'}/{domain}"


def is_run(choice: object) -> bool:
    """Whether this is a run's workdir, perhaps followed by `=package.module:backbone`."""
    return (
        isinstance(choice, str)
        and choice not in BACKBONES
        and (as_path(run_name(choice)) / FILE).is_file()
    )


def run_name(choice: str) -> str:
    location, _, backbone = choice.rpartition("=")
    return location if location and plugins.is_reference(backbone) else choice


def save(run: Run) -> None:
    header = {"steps": run.steps, **dataclasses.asdict(run.recipe)}
    content = RUN.to_bytes(header, run.weights | {_IMAGES: run.images})
    write_bytes(as_path(run.name) / FILE, content)


def load(choice: str) -> Run:
    """Reads the weights only when they are first used."""
    name = run_name(choice)
    if not is_run(choice):
        raise InputError(f"{name} is not a training run: there is no {FILE} in it.")
    path = as_path(name) / FILE

    def weights() -> Any:
        with RUN.open(path) as (_, arrays):
            return {key: arrays[key] for key in arrays if key != _IMAGES}

    with RUN.open(path) as (header, arrays):
        steps, images = header.pop("steps"), arrays[_IMAGES]
        return Run(name, Recipe(**header), steps, weights, images, choice[len(name) + 1 :])
