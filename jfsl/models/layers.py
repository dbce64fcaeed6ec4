"""Frozen layers, each built from a checkpoint's tensors under PyTorch's names. Maps are NHWC."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jfsl.models.checkpoint import Checkpoint
from jfsl.runtime import devices, winograd
from jfsl.runtime.convolution import Maps, kernel_layout, plain_convolution

Features = Float[Array, "batch dim"]


class Conv(nnx.Module):
    """A convolution with PyTorch's symmetric padding, and an optional bias."""

    def __init__(
        self, kernel: Float[np.ndarray, "out in size size"], bias: np.ndarray | None, stride: int
    ) -> None:
        self.size, self.stride = kernel.shape[-1], stride
        # The widest layers see maps too small to repay a kernel of four times the size.
        suits = (self.size, stride) == (3, 1) and len(kernel) < 512
        self.winograd = suits and devices.on_cpu() and not devices.mixed_precision()
        self.layout = kernel_layout()
        kernel = np.ascontiguousarray(np.einsum(f"OIHW->{self.layout}", kernel))
        self.kernel = nnx.data(winograd.transform_kernel(kernel) if self.winograd else kernel)
        self.bias = nnx.data(bias)

    def __call__(self, x: Maps) -> Maps:
        x = _convolve(
            x.astype(self.kernel.dtype), self.kernel, self.stride, self.layout, self.winograd
        )
        return x if self.bias is None else x + self.bias


# Jitted, so that the many layers of one shape are traced once.
@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _convolve(x: Maps, kernel: Array, stride: int, layout: str, use_winograd: bool) -> Maps:
    if use_winograd:
        return winograd.convolve(x, kernel)
    return plain_convolution(x, kernel, stride, layout)


class BatchNorm(nnx.Module):
    """BatchNorm on its running statistics, which is a scale and a shift."""

    def __init__(self, weights: Checkpoint, name: str, channels: int) -> None:
        weight, bias, mean, variance = (
            weights.take(f"{name}.{part}", channels)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        self.scale = weight / np.sqrt(variance + np.float32(1e-5))
        self.shift = bias - mean * self.scale

    def __call__(self, x: Maps) -> Maps:
        return (x * self.scale + self.shift).astype(x.dtype)


def conv(
    weights: Checkpoint,
    name: str,
    inputs: int,
    outputs: int,
    size: int,
    stride: int = 1,
    *,
    norm: str = "",
) -> Conv:
    """Loads a convolution, folding into it the BatchNorm named `norm` that follows it."""
    kernel = weights.take(f"{name}.weight", outputs, inputs, size, size)
    if not norm:
        return Conv(kernel, None, stride)
    following = BatchNorm(weights, norm, outputs)
    return Conv(kernel * following.scale[:, None, None, None], following.shift, stride)


def global_average(x: Maps) -> Features:
    return x.astype(jnp.float32).mean((1, 2))


def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)
