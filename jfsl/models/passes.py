"""Makes a frozen copy of a network for the target device: folded, in Winograd's form or 16 bits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jfsl.models.layers import BatchNorm, Conv, ConvNorm, Dense
from jfsl.runtime import devices, winograd
from jfsl.runtime.convolution import Maps, kernel_layout, patches_of, plain_convolution

_WINOGRAD, _PATCHES = "Winograd", "patches"


def for_inference(network: Any, dtype: str = "float32") -> Any:
    """Convolutions and dense layers multiply in `dtype`. Normalisations stay in float32."""

    def narrow(*arrays: Any) -> Any:
        return jax.tree.map(lambda array: array.astype(jnp.dtype(dtype), copy=False), arrays)

    def replace(path: Any, layer: Any) -> Any:
        match layer:  # A layer's parts have been replaced before it.
            case BatchNorm():
                return Affine(*layer.scale_and_shift())
            case ConvNorm(norm=Affine() as norm):
                kernel, bias = narrow(layer.kernel[...] * norm.scale, norm.shift)
                return FoldedConv(kernel, bias, layer.stride)
            case Conv():
                return FoldedConv(narrow(layer.effective_kernel())[0], None, layer.stride)
            case Dense():
                kind = ByRows if _exact_on_cpu() else Dense
                return kind(*narrow(layer.kernel[...], layer.bias[...]))
        return layer

    return nnx.recursive_map(replace, network)


class Affine(nnx.Module):
    def __init__(self, scale: np.ndarray, shift: np.ndarray) -> None:
        self.scale, self.shift = scale, shift

    def __call__(self, x: Maps) -> Maps:
        return (x * self.scale + self.shift).astype(x.dtype)


class ByRows(nnx.Module):
    """A dense layer with a row for each output. A CPU packs such a kernel faster, at each call."""

    def __init__(self, kernel: Float[np.ndarray, "in out"], bias: np.ndarray) -> None:
        self.kernel, self.bias = np.ascontiguousarray(kernel.T), bias

    def __call__(self, x: Array) -> Array:
        return _by_rows(x, self.kernel) + self.bias


class FoldedConv(nnx.Module):
    """A convolution with a bias, whose kernel lies as the device reads it."""

    def __init__(
        self, kernel: Float[np.ndarray, "size size in out"], bias: np.ndarray | None, stride: int
    ) -> None:
        self.stride, self.layout, size = stride, kernel_layout(), len(kernel)
        # XLA's own convolution is up to twice as slow on a CPU, but for a stem's large windows.
        if _exact_on_cpu() and size <= 3:
            # The widest layers see maps too small to repay a kernel of four times the size.
            suits = (size, stride) == (3, 1) and kernel.shape[3] < 512
            self.layout = _WINOGRAD if suits else _PATCHES
        if self.layout == _WINOGRAD:
            self.kernel = nnx.data(winograd.transform_kernel(kernel))
        else:
            order = "OHWI" if self.layout == _PATCHES else self.layout
            self.kernel = nnx.data(np.ascontiguousarray(np.einsum(f"HWIO->{order}", kernel)))
        self.bias = nnx.data(bias)

    def __call__(self, x: Maps) -> Maps:
        x = x.astype(self.kernel.dtype)
        x = _convolve(x, self.kernel, self.stride, self.layout)
        return x if self.bias is None else x + self.bias


# Jitted, so that the many layers of one shape are traced once.
@functools.partial(jax.jit, static_argnums=(2, 3))
def _convolve(x: Maps, kernel: Array, stride: int, layout: str) -> Maps:
    if layout == _WINOGRAD:
        return winograd.convolve(x, kernel)
    if layout == _PATCHES:
        return _by_rows(patches_of(x, kernel.shape[1], stride), kernel.reshape(len(kernel), -1))
    return plain_convolution(x, kernel, stride, layout)


def _by_rows(x: Array, kernel: Float[Any, "out in"]) -> Array:
    product = jnp.einsum("ri,oi->ro", x.reshape(-1, x.shape[-1]), kernel)
    return product.reshape(*x.shape[:-1], -1)


def _exact_on_cpu() -> bool:
    return devices.on_cpu() and not devices.mixed_precision()
