"""The layers of backbones that can be trained. Each keeps its input's type."""

import jax
import jax.numpy as jnp
from flax import nnx

from jfsl.models.checkpoint import Checkpoint
from jfsl.runtime.convolution import Maps, convolve, max_pool

Source = nnx.Rngs | Checkpoint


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
        source: Source,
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
