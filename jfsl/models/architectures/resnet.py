"""ResNet (He et al. 2016), as torchvision builds it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from flax import nnx

from jfsl.models.layers import ConvNorm, Features, Maps, Source, global_average, relu
from jfsl.runtime.convolution import max_pool


class Block(nnx.Module):
    def __init__(
        self,
        conv: Callable[..., Any],
        name: str,
        inputs: int,
        width: int,
        stride: int,
        bottleneck: bool,
    ) -> None:
        self.outputs = 4 * width if bottleneck else width
        shapes = (
            [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
            if bottleneck
            else [(inputs, width, 3, stride), (width, width, 3, 1)]
        )
        self.convs = nnx.List(
            conv(f"{name}.conv{i}", *shape, norm=f"{name}.bn{i}")
            for i, shape in enumerate(shapes, 1)
        )
        down = f"{name}.downsample"
        self.shortcut = (
            conv(f"{down}.0", inputs, self.outputs, 1, stride, norm=f"{down}.1")
            if inputs != self.outputs
            else None
        )

    def __call__(self, x: Maps) -> Maps:
        residual = self.convs[0](x)
        for layer in self.convs[1:]:
            residual = layer(relu(residual))
        return relu(residual + (x if self.shortcut is None else self.shortcut(x)))


def stages(
    conv: Callable[..., Any], depths: Sequence[int], width: int, bottleneck: bool
) -> nnx.List[Block]:
    blocks, channels = nnx.List[Block](), width
    for stage, depth in enumerate(depths):
        for index in range(depth):
            name, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
            blocks.append(Block(conv, name, channels, width << stage, stride, bottleneck))
            channels = blocks[-1].outputs
    return blocks


class ResNet(nnx.Module):
    """Returns the global average of the last stage."""

    def __init__(self, source: Source, depths: Sequence[int], bottleneck: bool) -> None:
        conv = partial(ConvNorm, source)
        self.stem = conv("conv1", 3, 64, 7, 2, norm="bn1")
        self.blocks = stages(conv, depths, 64, bottleneck)

    def __call__(self, x: Maps) -> Features:
        return global_average([*self.intermediates(x)][-1])

    def intermediates(self, x: Maps) -> Iterator[Maps]:
        x = max_pool(relu(self.stem(x)))
        for block in self.blocks:
            yield (x := block(x))
