"""The table of extractors, and what makes a user's own backbone one of them."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array, UInt8

from jfsl import plugins
from jfsl.data.images import View
from jfsl.errors import InputError, all_of, unknown
from jfsl.models import runs, weights
from jfsl.models.bit import BiT
from jfsl.models.checkpoint import Checkpoint
from jfsl.models.densenet import DenseNet
from jfsl.models.dinov2 import DINOv2
from jfsl.models.layers import Features, Maps
from jfsl.models.resnet import ResNet

ILSVRC = "ILSVRC-2012"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def normalise(
    pixels: Array, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Maps:
    centre, spread = (255 * np.array(values, np.float32) for values in (mean, std))
    return (pixels.astype(np.float32) - centre) / spread


@dataclasses.dataclass(frozen=True)
class Extractor:
    """A frozen network, and how images are prepared for it.

    Attributes:
        name: Its name in results.
        network: Maps normalised NHWC images to one vector each, or to maps, which are averaged.
        view: How an image is resized and cropped.
        mean, std: The normalisation of each channel, on a scale from 0 to 1.
        weights_id: Identifies ported weights on any machine. Leave it empty for your own network.
    """

    name: str
    network: Callable[[Maps], Array]
    view: View = View()  # noqa: RUF009 (it is frozen)
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    weights_id: str = ""

    def __call__(self, pixels: UInt8[Array, "batch size size 3"]) -> Features:
        output = self.network(normalise(pixels, self.mean, self.std))
        if output.ndim not in (2, 4) or len(output) != len(pixels):
            raise ValueError(f"{len(pixels)} images gave shape {output.shape}, not a vector each")
        return (output.mean((1, 2)) if output.ndim == 4 else output).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    build: Callable[[Checkpoint], Any]
    repository: str  # On the Hugging Face hub.
    trained_on: str = ILSVRC
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD


_LIBRARY: dict[str, Callable[[Checkpoint], Any]] = {
    "resnet18": partial(ResNet, depths=(2, 2, 2, 2), bottleneck=False),
    "resnet34": partial(ResNet, depths=(3, 4, 6, 3), bottleneck=False),
    "resnet50": partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True),
    "resnet101": partial(ResNet, depths=(3, 4, 23, 3), bottleneck=True),
    "resnet152": partial(ResNet, depths=(3, 8, 36, 3), bottleneck=True),
    "densenet121": partial(DenseNet, depths=(6, 12, 24, 16), growth=32),
    "densenet161": partial(DenseNet, depths=(6, 12, 36, 24), growth=48),
    "densenet169": partial(DenseNet, depths=(6, 12, 32, 32), growth=32),
    "densenet201": partial(DenseNet, depths=(6, 12, 48, 32), growth=32),
}
LIBRARY = tuple(_LIBRARY)


def _bit(size: str, depths: Sequence[int], width: int) -> Pretrained:
    build, half = partial(BiT, depths=depths, width=width), (0.5, 0.5, 0.5)
    return Pretrained(build, f"timm/resnetv2_{size}_bit.goog_in21k", "ImageNet-21k", half, half)


def _dinov2(size: str, depth: int, dim: int) -> Pretrained:
    return Pretrained(partial(DINOv2, depth=depth, dim=dim), f"facebook/dinov2-{size}", "LVD-142M")


PRETRAINED = {
    **{name: Pretrained(build, f"timm/{name}.tv_in1k") for name, build in _LIBRARY.items()},
    "bit_r50x1": _bit("50x1", (3, 4, 6, 3), 1),
    "bit_r101x3": _bit("101x3", (3, 4, 23, 3), 3),
    "bit_r152x4": _bit("152x4", (3, 8, 36, 3), 4),
    "dinov2_small": _dinov2("small", 12, 384),
    "dinov2_base": _dinov2("base", 12, 768),
    "dinov2_large": _dinov2("large", 24, 1024),
}


def beyond_ilsvrc(names: Sequence[str]) -> str:
    """Names the extractors that were trained on more than ILSVRC-2012, with their data."""
    data = {name: PRETRAINED[name].trained_on for name in names if name in PRETRAINED}
    return ", ".join(f"{name} ({seen})" for name, seen in data.items() if seen != ILSVRC)


def extractor_name(choice: Any) -> str:
    """The name under which an extractor is reported. Refuses an unknown one."""
    if isinstance(choice, Extractor):
        return choice.name
    if not isinstance(choice, str):
        return getattr(choice, "__name__", type(choice).__name__)
    name = choice.partition("=")[0]
    if name in PRETRAINED or plugins.is_reference(choice):
        return name
    if runs.is_run(choice):
        return runs.run_name(choice)
    hint = " Or give the workdir of a training run, or your own as package.module:name."
    raise unknown("extractor", name, PRETRAINED, hint)


def extractor_names(choices: Sequence[Any]) -> list[str]:
    names = [extractor_name(choice) for choice in choices]
    if not names or len(set(names)) < len(names):
        raise InputError(f"Give one or more extractors with distinct names, not {names}.")
    return names


def as_choices(given: Any) -> list[Any]:
    """Lists one extractor, several, or several in one string with commas."""
    if isinstance(given, str):
        return [choice.strip() for choice in given.split(",") if choice.strip()]
    return list(given) if isinstance(given, list | tuple) else [given]


def check_available(choices: Sequence[Any]) -> None:
    """Refuses within seconds, naming all weights that are neither here nor on the hub."""
    extractor_names(choices)
    sources = [source for choice in choices if (source := _weights_source(choice))]
    with ThreadPoolExecutor(len(PRETRAINED)) as pool:
        all_of([pool.submit(weights.check_available, *source).result for source in sources])


def with_weights_from(folder: Path, choices: Sequence[Any]) -> list[Any]:
    """Points built-in extractors to their weights in the folder, where it has them."""

    def pointed(choice: Any) -> Any:
        file = isinstance(choice, str) and choice in PRETRAINED and weights.search(folder, choice)
        return f"{choice}={file}" if file else choice

    return [pointed(choice) for choice in choices]


def weights_file(choice: Any) -> Path | None:
    """A built-in extractor's weights, if they need no download."""
    source = _weights_source(choice)
    return weights.locate(*source) if source else None


def load_extractor(choice: Any) -> Extractor:
    """Loads `NAME`, `NAME=WEIGHTS`, `package.module:name`, a training run, or an object."""
    name, source = extractor_name(choice), _weights_source(choice)
    if not source and runs.is_run(choice):
        run = runs.load(choice)
        return _adopt(name, Extractor(name, run.backbone(), run.recipe.view))
    if not source:
        return _adopt(name, plugins.resolve(choice) if isinstance(choice, str) else choice)
    entry, tensors = PRETRAINED[name], weights.find_checkpoint(*source)
    return Extractor(name, entry.build(tensors), View(), entry.mean, entry.std, tensors.close())


def _weights_source(choice: Any) -> tuple[str, str, str] | None:
    name, _, location = choice.partition("=") if isinstance(choice, str) else ("", "", "")
    return (name, PRETRAINED[name].repository, location) if name in PRETRAINED else None


def _adopt(name: str, backbone: Any) -> Extractor:
    """Takes an Extractor, a module, a function of images, or a function that returns one."""
    if _needs_no_arguments(backbone):
        backbone = backbone()
    extractor = backbone if isinstance(backbone, Extractor) else Extractor(name, backbone)
    network = extractor.network
    if isinstance(network, type) or not callable(network):
        raise InputError(f"Extractor {name} must be a built network, not {network!r}.")
    if isinstance(network, nnx.Module):
        network = nnx.clone(network)
        network.eval()  # Batch statistics and dropout would make features depend on the batch.
    return dataclasses.replace(extractor, name=name, network=network)


def _needs_no_arguments(candidate: Any) -> bool:
    if inspect.isclass(candidate):  # NNX's metaclass hides the constructor's signature.
        candidate = partial(candidate.__init__, None)
    elif not inspect.isfunction(candidate):
        return False
    return all(p.default is not p.empty for p in inspect.signature(candidate).parameters.values())
