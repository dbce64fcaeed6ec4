"""The table of extractors, and what makes a user's own backbone one of them."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array, UInt8

from jfsl.data.images import View
from jfsl.errors import InputError
from jfsl.models.architectures.bit import BiT
from jfsl.models.architectures.densenet import DenseNet
from jfsl.models.architectures.families import Config, towers
from jfsl.models.architectures.resnet import ResNet
from jfsl.models.architectures.transformer import Layer, VisionTransformer
from jfsl.models.layers import Features, Maps, pool
from jfsl.models.passes import for_inference
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.models.porting.weights import Repository
from jfsl.runtime import devices
from jfsl.runtime.products import tensor_cores

ILSVRC = "ILSVRC-2012"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALF = (0.5, 0.5, 0.5)  # As both mean and deviation, it scales pixels to [−1, 1].


def normalise(
    pixels: Array, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Maps:
    centre, spread = (255 * np.array(values, np.float32) for values in (mean, std))
    return (pixels.astype(np.float32) - centre) / spread


class Output(NamedTuple):
    layer: int = 0  # From 1. The last is also 0.
    pooling: str = ""  # See `layers.pool`. If empty, a transformer gives its class token.


@dataclasses.dataclass(frozen=True)
class Extractor:
    """A frozen network, and how images are prepared for it.

    Attributes:
        name: Its name in results.
        network: Maps normalised NHWC images to one vector each, or to maps, which are averaged.
        view: How an image is resized and cropped.
        mean, std: The normalisation of each channel, on a scale from 0 to 1.
        weights_id: Identifies ported weights on any machine. Leave it empty for your own network.
        mixed_precision: Whether, in mixed precision, it gets 16-bit images and tensor cores.
        trusted: Whether `ridge` starts out favouring it over the others, as it does DINOv2.
        trained_on: The data that it was trained on, if that holds ILSVRC's classes.
    """

    name: str
    network: Callable[[Maps], Array]
    view: View = View()  # noqa: RUF009 (it is frozen)
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    weights_id: str = ""
    mixed_precision: bool = False
    trusted: bool = False
    trained_on: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.view, View):
            raise InputError(f"An extractor's view must be a jfsl.View, not {self.view!r}.")

    def __call__(self, pixels: UInt8[Array, "batch size size 3"]) -> Features:
        return self.blocks(pixels, [Output()])[0]

    def blocks(
        self, pixels: UInt8[Array, "batch size size 3"], outputs: Sequence[Output] | None
    ) -> list[Features]:
        """The chosen outputs, or else each layer's, from one pass through the network."""
        precision = devices.target().precision if self.mixed_precision else "float32"
        with devices.targeting(precision=precision), tensor_cores():
            images = normalise(pixels, self.mean, self.std).astype(precision)
            if outputs == [Output()]:
                return [pooled(self.network(images), len(pixels))]
            layers = list(self.network.intermediates(images))  # type: ignore[attr-defined]
            outputs = outputs or [Output(number + 1) for number in range(len(layers))]
            if max(output.layer for output in outputs) > len(layers):
                raise InputError(f"{self.name} has only the layers 1 to {len(layers)}.")
            return [pooled(layers[layer - 1], len(pixels), how) for layer, how in outputs]


def pooled(output: Array | Layer, count: int, pooling: str = "") -> Features:
    if isinstance(output, Layer):
        output = output.maps if pooling else output.summary
    if output.ndim not in ((4,) if pooling else (2, 4)) or len(output) != count:
        wanted = "maps" if pooling else "a vector"
        raise InputError(f"{count} images gave the shape {output.shape}, not {wanted} each.")
    return pool(output, pooling) if output.ndim == 4 else output.astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    build: partial[Any]  # Of the architecture's class. It takes a checkpoint.
    repository: Repository
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    view: View = View()  # noqa: RUF009 (it is frozen)
    sixteen_bits: bool = True  # If not, mixed precision means TF32.
    trusted: bool = False
    text: Config | None = None  # Its text tower.

    def load(self, name: str, tensors: Checkpoint, frozen: bool = True) -> Extractor:
        dtype = devices.target().precision if self.sixteen_bits else "float32"
        network = for_inference(self.build(tensors), dtype) if frozen else self.build(tensors)
        origin = tensors.close(), True, self.trusted, pretraining(name)
        return Extractor(name, network, self.view, self.mean, self.std, *origin)


def transformer(config: Mapping[str, Any], repository: Repository, **fields: Any) -> Pretrained:
    """From the content of a config.json."""
    vision, text = towers(config)
    # Ridge favours those that were trained on far more than ImageNet.
    trusted = vision.model_type not in ("vit", "deit")
    build = partial(VisionTransformer, config=vision)
    return Pretrained(build, repository, trusted=trusted, text=text, **fields)


_LIBRARY: dict[str, partial[Any]] = {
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
_COMMITS = {
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet34.tv_in1k": "1b7b21cca82ff974d341713f777bf740c2db38c4",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/densenet121.tv_in1k": "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
    "timm/densenet201.tv_in1k": "8d2e0f14ef7363343a1a15d6535db01e161ab3a9",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
}


def _repository(name: str) -> Repository:
    return Repository(name, _COMMITS.get(name, ""))


def _bit(size: str, depths: Sequence[int], width: int) -> Pretrained:
    build = partial(BiT, depths=depths, width=width)
    repository = _repository(f"timm/resnetv2_{size}_bit.goog_in21k")
    # Nothing normalises its residual sums, which may thus leave float16's range.
    return Pretrained(build, repository, HALF, HALF, sixteen_bits=False)


def _dinov2(size: str, depth: int, dim: int) -> Pretrained:
    config = {"model_type": "dinov2", "image_size": 518, "num_hidden_layers": depth}
    config |= {"hidden_size": dim, "num_attention_heads": dim // 64}
    return transformer(config, _repository(f"facebook/dinov2-{size}"))


PRETRAINED = {
    **{
        name: Pretrained(build, _repository(f"timm/{name}.tv_in1k"))
        for name, build in _LIBRARY.items()
    },
    "bit_r50x1": _bit("50x1", (3, 4, 6, 3), 1),
    "bit_r101x3": _bit("101x3", (3, 4, 23, 3), 3),
    "bit_r152x4": _bit("152x4", (3, 8, 36, 3), 4),
    "dinov2_small": _dinov2("small", 12, 384),
    "dinov2_base": _dinov2("base", 12, 768),
    "dinov2_large": _dinov2("large", 24, 1024),
    "siglip2_base": transformer(
        {"model_type": "siglip", "text_config": {"vocab_size": 256_000}},
        _repository("google/siglip2-base-patch16-224"),
        mean=HALF,
        std=HALF,
        view=View(224, 224, squeezed=True),
    ),
}
# Patterns of extractors' names. The first that matches says what it was trained on.
_TRAINING_DATA = {
    r"siglip": "WebLI",
    r"sat493m": "SAT-493M",
    r"dinov3": "LVD-1689M",
    r"dinov2": "LVD-142M",
    r"laion": "LAION",
    r"openai": "WIT-400M",
    r"^bit_|in2[12]k|google/vit": "ImageNet-21k",
    r"^(res|dense)net|facebook/(deit|dino)-|\.(tv\d?|a\dh?|ra\d?|fb|ms|rw|tf)_in1k$": ILSVRC,
    r":": "data that jfsl does not know",
}


def pretraining(block: str) -> str:
    """What a pretrained extractor was trained on. It goes by the name, which results keep."""
    name = block.partition("@")[0]
    known = name in PRETRAINED or name.startswith(("hf:", "timm:"))
    return next((v for k, v in _TRAINING_DATA.items() if known and re.search(k, name.lower())), "")


def adopt(name: str, backbone: Any) -> Extractor:
    """Takes an Extractor, a module, a function of images, or a function that returns one."""
    if _needs_no_arguments(backbone):
        backbone = backbone()
    extractor = backbone if isinstance(backbone, Extractor) else Extractor(name, backbone)
    network = extractor.network
    if isinstance(network, type) or not callable(network):
        raise InputError(
            f"Extractor {name} must be a built network, "
            f"such as Net(nnx.Rngs(0)), and not {network!r}."
        )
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
