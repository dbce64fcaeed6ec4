"""A training run's best model: one safetensors file, with a JSON header and no code."""

import dataclasses
import inspect
import json
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from jfsl import plugins, storage
from jfsl.data.images import View
from jfsl.errors import InputError, some, unknown
from jfsl.models.state import Weights, under, weights_of, with_weights
from jfsl.models.trainable import BACKBONES

FILE = "run.safetensors"
FORMAT_VERSION = 1
_HEADER, _IMAGES = "jfsl.run", "training_images"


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
    dataset: str
    classes: dict[str, list[str]]  # Under train, valid and test.
    outputs: int  # The training classes, with their rotations.
    loss: str = ""  # A user's own.
    beta: float = 0.0  # This and the temperatures are FEAT's.
    temperatures: tuple[float, ...] = (1.0, 1.0)

    @property
    def view(self) -> View:
        return View(self.size, self.resize)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    name: str
    recipe: Recipe
    steps: int
    weights: Weights
    images: np.ndarray  # The first 8 bytes of each training image's content key.
    own_backbone: str = ""

    def describe(self) -> str:
        r = self.recipe
        return f"{self.name}: {r.method} with {r.backbone} on {r.dataset}, {self.steps:,} steps"

    def backbone(self) -> Any:
        # Importing a module that a file names would let the file run code.
        if self.recipe.backbone not in BACKBONES and not self.own_backbone:
            raise InputError(
                f"{self.name} has a backbone that is not built in. If you trust it, give the run "
                f"as {self.name}={self.recipe.backbone}"
            )
        fresh = new_backbone(self.own_backbone or self.recipe.backbone, nnx.Rngs(0))
        own, expected = under("backbone", self.weights), weights_of(fresh)
        shapes = ({(k, v.shape) for k, v in each.items()} for each in (own, expected))
        if differing := set.symmetric_difference(*shapes):
            raise InputError(f"{self.name} is for another backbone: see {some(sorted(differing))}.")
        return with_weights(fresh, own)


def new_backbone(name: str, rngs: nnx.Rngs) -> Any:
    """A built-in backbone, or `package.module:name`: an NNX module, or what builds one."""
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


def is_run(choice: Any) -> bool:
    """Whether this is a run's workdir, perhaps followed by `=package.module:backbone`."""
    return (
        isinstance(choice, str)
        and choice not in BACKBONES
        and (storage.as_path(run_name(choice)) / FILE).is_file()
    )


def run_name(choice: str) -> str:
    location, _, backbone = choice.rpartition("=")
    return location if location and plugins.is_reference(backbone) else choice


def save(run: Run) -> None:
    header = {"version": FORMAT_VERSION, "steps": run.steps, **dataclasses.asdict(run.recipe)}
    arrays = {name: np.asarray(array, order="C") for name, array in run.weights.items()}
    content = safetensors.numpy.save(arrays | {_IMAGES: run.images}, {_HEADER: json.dumps(header)})
    storage.write_bytes(storage.as_path(run.name) / FILE, content)


def load(choice: str) -> Run:
    name = run_name(choice)
    if not is_run(choice):
        raise InputError(f"{name} is not a training run: there is no {FILE} in it.")
    try:
        with safetensors.safe_open(
            storage.local_copy(storage.as_path(name) / FILE), "numpy"
        ) as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (no dict)
        if (version := header.pop("version")) > FORMAT_VERSION:
            raise InputError(f"{name} has format {version}, from a later jfsl. Upgrade.")
        steps, images = header.pop("steps"), arrays.pop(_IMAGES)
        return Run(name, Recipe(**header), steps, arrays, images, choice[len(name) + 1 :])
    except (safetensors.SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{name}/{FILE} is damaged: {error}") from error
