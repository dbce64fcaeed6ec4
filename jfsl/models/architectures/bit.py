"""Big Transfer's ResNet v2 (Kolesnikov et al. 2020), under timm's tensor names."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jfsl.models.layers import Conv, Features, Maps, global_average, relu
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime.convolution import max_pool

GROUPS = 32


class StandardisedConv(Conv):
    def effective_kernel(self) -> Any:
        kernel = self.kernel[...] - self.kernel[...].mean((0, 1, 2))
        return kernel / (kernel.var((0, 1, 2)) + np.float32(1e-8)) ** 0.5


class Activation(nnx.Module):
    """GroupNorm, then ReLU."""

    def __init__(self, weights: Checkpoint, name: str, channels: int) -> None:
        self.scale = nnx.Param(weights.take(f"{name}.weight", channels))
        self.shift = nnx.Param(weights.take(f"{name}.bias", channels))

    def __call__(self, x: Maps) -> Maps:
        def group_mean(maps: Maps) -> Maps:
            means = maps.mean((1, 2)).reshape(len(maps), GROUPS, -1).mean(-1)
            return jnp.repeat(means, maps.shape[-1] // GROUPS, axis=-1)[:, None, None]

        x = x - group_mean(x)
        return relu(
            x * (jax.lax.rsqrt(group_mean(x * x) + 1e-5) * self.scale[...]) + self.shift[...]
        )


class Block(nnx.Module):
    def __init__(
        self, weights: Checkpoint, name: str, inputs: int, outputs: int, stride: int
    ) -> None:
        width = outputs // 4
        shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        self.activations = nnx.List(
            Activation(weights, f"{name}.norm{i}", shape[0]) for i, shape in enumerate(shapes, 1)
        )
        self.convs = nnx.List(
            StandardisedConv(weights, f"{name}.conv{i}", *shape)
            for i, shape in enumerate(shapes, 1)
        )
        self.shortcut = (
            StandardisedConv(weights, f"{name}.downsample.conv", inputs, outputs, 1, stride)
            if inputs != outputs
            else None
        )

    def __call__(self, x: Maps) -> Maps:
        activated = self.activations[0](x)
        residual = self.convs[0](activated)
        for activation, layer in zip(self.activations[1:], self.convs[1:], strict=True):
            residual = layer(activation(residual))
        return residual + (x if self.shortcut is None else self.shortcut(activated))


class BiT(nnx.Module):
    def __init__(self, weights: Checkpoint, depths: Sequence[int], width: int) -> None:
        channels = 64 * width
        self.stem = StandardisedConv(weights, "stem.conv", 3, channels, 7, 2)
        self.blocks = nnx.List[Block]()
        for stage, depth in enumerate(depths):
            for index in range(depth):
                name, outputs = f"stages.{stage}.blocks.{index}", (256 * width) << stage
                stride = 2 if stage and not index else 1
                self.blocks.append(Block(weights, name, channels, outputs, stride))
                channels = outputs
        self.activation = Activation(weights, "norm", channels)

    def __call__(self, x: Maps) -> Features:
        return global_average([*self.intermediates(x)][-1])

    def intermediates(self, x: Maps) -> Iterator[Maps]:
        x = max_pool(self.stem(x))
        for block in self.blocks:
            x = block(x)
            yield self.activation(x) if block is self.blocks[-1] else x
