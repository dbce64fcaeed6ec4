"""Backbones that can be trained. Each maps NHWC images to feature maps, in the images' type."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jfsl.models.checkpoint import Checkpoint
from jfsl.models.convolution import convolve, max_pool
from jfsl.models.layers import Maps
from jfsl.models.resnet import ResNet


def conv_kernel(rngs: nnx.Rngs, size: int, inputs: int, outputs: int) -> nnx.Param:
    deviation = (2 / (size * size * outputs)) ** 0.5
    return nnx.Param(deviation * jax.random.normal(rngs.params(), (size, size, inputs, outputs)))


class BatchNorm(nnx.BatchNorm):
    """Written as one scale and shift, which saves a pass over the maps in each direction."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, momentum=0.9, epsilon=1e-5, rngs=nnx.Rngs(0))

    def apply(self, x: Maps, pool: bool = False, running: bool | None = None) -> Maps:
        """Normalises, and then with `pool` takes the maximum of each 2 × 2 cell."""
        assert self.scale is not None and self.bias is not None
        mean, variance = self.mean[...], self.var[...]
        if not (self.use_running_average if running is None else running):
            rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
            mean = rows.mean(0)
            variance = jnp.maximum((rows * rows).mean(0) - mean**2, 0)
            for average, new in ((self.mean, mean), (self.var, variance)):
                average[...] += (1 - self.momentum) * (jax.lax.stop_gradient(new) - average[...])
        factor = self.scale[...] * jax.lax.rsqrt(variance + self.epsilon)
        if pool:  # Pooling first leaves a quarter of the work. A negative factor seeks the minimum.
            sign = jnp.where(factor < 0, -1, 1).astype(x.dtype)
            x = max_pool(x * sign, 2) * sign
        return (x * factor + (self.bias[...] - mean * factor)).astype(x.dtype)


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
        self.stride, self.norm = stride, BatchNorm(outputs)
        if isinstance(source, nnx.Rngs):
            self.kernel = conv_kernel(source, size, inputs, outputs)
            return
        kernel = source.take(f"{name}.weight", outputs, inputs, size, size)
        self.kernel = nnx.Param(jnp.asarray(kernel.transpose(2, 3, 1, 0)))
        parts = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
        for ours, theirs in parts.items():
            getattr(self.norm, ours)[...] = jnp.asarray(source.take(f"{norm}.{theirs}", outputs))

    def __call__(self, x: Maps, pool: bool = False) -> Maps:
        return self.norm.apply(convolve(x, self.kernel[...].astype(x.dtype), self.stride), pool)


class Conv4(nnx.Module):
    """Four blocks of 64 channels, of which the first `pools` halve the map."""

    def __init__(self, rngs: nnx.Rngs, pools: int = 4) -> None:
        self.pools = pools
        self.layers = nnx.List(ConvNorm(rngs, "", inputs, 64, 3) for inputs in (3, 64, 64, 64))

    def __call__(self, x: Maps) -> Maps:
        for index, layer in enumerate(self.layers):
            x = jax.nn.relu(layer(x, pool=index < self.pools))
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
