"""Backbones that can be trained. Each maps NHWC images to feature maps, in the images' type."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jfsl.models.checkpoint import Checkpoint
from jfsl.models.convolution import convolve
from jfsl.models.layers import Maps
from jfsl.models.resnet import ResNet


def conv_kernel(rngs: nnx.Rngs, size: int, inputs: int, outputs: int) -> nnx.Param:
    deviation = (2 / (size * size * outputs)) ** 0.5
    return nnx.Param(deviation * jax.random.normal(rngs.params(), (size, size, inputs, outputs)))


def batch_norm(rngs: nnx.Rngs, channels: int) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, momentum=0.9, epsilon=1e-5, rngs=rngs)


def halve(x: Maps) -> Maps:
    """A 2×2 max-pool, which drops an odd last row and column."""
    batch, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))


class ConvNorm(nnx.Module):
    def __init__(
        self,
        source: nnx.Rngs | Checkpoint,
        name: str,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        *,
        norm: str = "",
    ) -> None:
        """Starts at random, or from a checkpoint's convolution `name` and BatchNorm `norm`."""
        self.stride, self.norm = stride, batch_norm(nnx.Rngs(0), outputs)
        if isinstance(source, nnx.Rngs):
            self.kernel = conv_kernel(source, size, inputs, outputs)
            return
        kernel = source.take(f"{name}.weight", outputs, inputs, size, size)
        self.kernel = nnx.Param(jnp.asarray(kernel.transpose(2, 3, 1, 0)))
        parts = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
        for ours, theirs in parts.items():
            getattr(self.norm, ours)[...] = jnp.asarray(source.take(f"{norm}.{theirs}", outputs))

    def __call__(self, x: Maps) -> Maps:
        return self.norm(convolve(x, self.kernel[...].astype(x.dtype), self.stride)).astype(x.dtype)


class Conv4(nnx.Module):
    """Four blocks of 64 channels, of which the first `pools` halve the map."""

    def __init__(self, rngs: nnx.Rngs, pools: int = 4) -> None:
        self.pools = pools
        self.layers = nnx.List(ConvNorm(rngs, "", inputs, 64, 3) for inputs in (3, 64, 64, 64))

    def __call__(self, x: Maps) -> Maps:
        for index, layer in enumerate(self.layers):
            # The ReLU commutes with pooling, which leaves it a quarter of the work.
            x = jax.nn.relu(halve(layer(x)) if index < self.pools else layer(x))
        return x


class ResNet18(ResNet):
    def __init__(self, source: nnx.Rngs | Checkpoint) -> None:
        super().__init__(source, (2, 2, 2, 2), bottleneck=False, conv=ConvNorm)

    def __call__(self, x: Maps) -> Maps:
        return self.maps(x)


BACKBONES: dict[str, Callable[[nnx.Rngs], Any]] = {
    "conv4": Conv4,
    "conv4_maps": lambda rngs: Conv4(rngs, pools=2),
    "resnet18": ResNet18,
}
