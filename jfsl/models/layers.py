"""The layers of every network here, ported or trained. Maps are NHWC, and keep their type.

Flax's own layers compile an initialiser for each shape, which takes seconds for a DenseNet whose
weights a checkpoint then replaces. `passes` turns these layers into faster ones for one device.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime.convolution import Maps, convolve, max_pool

Features = Float[Array, "batch dim"]
Source = nnx.Rngs | Checkpoint  # Where a layer's weights come from.
_MOMENTUM, _EPSILON = 0.9, 1e-5


def conv_kernel(rngs: nnx.Rngs, size: int, inputs: int, outputs: int) -> nnx.Param:
    deviation = (2 / (size * size * outputs)) ** 0.5
    return nnx.Param(deviation * jax.random.normal(rngs.params(), (size, size, inputs, outputs)))


class Dense(nnx.Module):
    """It multiplies in its kernel's type."""

    def __init__(self, kernel: Any, bias: Any = None) -> None:
        self.kernel = nnx.Param(kernel)
        self.bias = nnx.Param(jnp.zeros(kernel.shape[1]) if bias is None else bias)

    def __call__(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1]).astype(self.kernel.dtype)
        return (rows @ self.kernel[...] + self.bias[...]).reshape(*x.shape[:-1], -1)


class BatchNorm(nnx.Module):
    """Written as one scale and shift, which saves a pass over the maps in each direction."""

    def __init__(self, source: Source, name: str, channels: int) -> None:
        def start(part: str, value: float) -> Any:
            if isinstance(source, Checkpoint):
                return source.take(f"{name}.{part}", channels)
            return jnp.full(channels, value, jnp.float32)

        self.scale, self.bias = nnx.Param(start("weight", 1)), nnx.Param(start("bias", 0))
        self.mean = nnx.BatchStat(start("running_mean", 0))
        self.var = nnx.BatchStat(start("running_var", 1))
        self.use_running_average = False  # `eval` sets it.

    def __call__(self, x: Maps, pool: bool = False, running: bool | None = None) -> Maps:
        """Normalises, and then with `pool` takes the maximum of each 2 × 2 cell."""
        mean, variance = self.mean[...], self.var[...]
        if not (self.use_running_average if running is None else running):
            rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
            mean = rows.mean(0)
            variance = jnp.maximum((rows * rows).mean(0) - mean**2, 0)
            for average, new in ((self.mean, mean), (self.var, variance)):
                average[...] += (1 - _MOMENTUM) * (jax.lax.stop_gradient(new) - average[...])
        factor = self.scale[...] * jax.lax.rsqrt(variance + _EPSILON)
        if pool:  # Pooling first leaves a quarter of the work. A negative factor seeks the minimum.
            sign = jnp.where(factor < 0, -1, 1).astype(x.dtype)
            x = max_pool(x * sign, 2) * sign
        return (x * factor + (self.bias[...] - mean * factor)).astype(x.dtype)

    def scale_and_shift(self) -> tuple[np.ndarray, np.ndarray]:
        """What it does on its running statistics."""
        scale = self.scale[...] / np.sqrt(self.var[...] + np.float32(_EPSILON))
        return scale, self.bias[...] - self.mean[...] * scale


class Conv(nnx.Module):
    """A convolution with PyTorch's symmetric padding. `name` is a checkpoint's for it."""

    adapter: Any = None  # A 1 × 1 convolution beside it, which an episode may add and train.

    def __init__(
        self, source: Source, name: str, inputs: int, outputs: int, size: int, stride: int = 1
    ) -> None:
        self.stride = stride
        if isinstance(source, Checkpoint):
            kernel = source.take(f"{name}.weight", outputs, inputs, size, size)
            self.kernel = nnx.Param(kernel.transpose(2, 3, 1, 0))
        else:
            self.kernel = conv_kernel(source, size, inputs, outputs)

    def effective_kernel(self) -> Any:
        return self.kernel[...]

    def __call__(self, x: Maps) -> Maps:
        maps = convolve(x, self.effective_kernel().astype(x.dtype), self.stride)
        if self.adapter is None:
            return maps
        return maps + convolve(x, self.adapter[...][None, None], self.stride)


class ConvNorm(Conv):
    """A convolution, and the BatchNorm that a checkpoint names `norm`."""

    def __init__(self, source: Source, name: str, *shape: int, norm: str = "") -> None:
        super().__init__(source, name, *shape)
        self.norm = BatchNorm(source, norm, shape[1])

    def __call__(self, x: Maps, pool: bool = False) -> Maps:
        return self.norm(super().__call__(x), pool)


def global_average(x: Maps) -> Features:
    return x.astype(jnp.float32).mean((1, 2))


def pool(x: Maps, pooling: str = "") -> Features:
    """Each channel's `mean`, `max` or `std` over the map, or its means on a grid such as `3x3`."""
    if pooling in ("", "mean"):
        return global_average(x)
    x = x.astype(jnp.float32)
    if pooling in ("max", "std"):
        return getattr(x, pooling)((1, 2))
    cells, side = np.arange(int(pooling[0]) + 1)[:, None] / int(pooling[0]), x.shape[1]
    # As in PyTorch's adaptive pooling, cells overlap where they do not divide the side.
    inside = (np.arange(side) + 1 > cells[:-1] * side + 1e-6) & (
        np.arange(side) < cells[1:] * side - 1e-6
    )
    shares = (inside / inside.sum(1, keepdims=True)).astype(np.float32)
    return jnp.einsum("ih,jw,bhwc->bcij", shares, shares, x).reshape(len(x), -1)


def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)
