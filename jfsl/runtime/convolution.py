"""Convolution and pooling, with gradients that are fast on a CPU too."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jfsl.runtime import devices, winograd

Maps = Float[Array, "batch height width channel"]
Kernel = Float[Array, "size size in out"]
# Winograd's transforms repay neither the images' three channels nor a very wide kernel.
_WINOGRAD_CHANNELS = range(16, 513)


def kernel_layout() -> str:
    """In which order the device's own convolution reads a kernel, without copying it first."""
    return "OHWI" if devices.target().platform == "gpu" else "HWIO"


def plain_convolution(x: Maps, kernel: Array, stride: int, order: str = "HWIO") -> Maps:
    padding = [(kernel.shape[order.index("H")] // 2,) * 2] * 2
    layout = ("NHWC", order, "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layout)


@functools.partial(jax.jit, static_argnums=2)
def convolve(x: Maps, kernel: Kernel, stride: int = 1) -> Maps:
    if not devices.on_cpu():
        return plain_convolution(x, kernel, stride)
    # As on tensor cores, 16-bit operands are summed in float32.
    with jax.default_matmul_precision("float32"):
        return _on_cpu(x.astype(jnp.float32), kernel.astype(jnp.float32), stride).astype(x.dtype)


def _suits_winograd(kernel: Kernel, stride: int) -> bool:
    return (len(kernel), stride) == (3, 1) and kernel.shape[2] in _WINOGRAD_CHANNELS


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _on_cpu(x: Maps, kernel: Kernel, stride: int) -> Maps:
    """Inside a loop, XLA's own gradient of the kernel runs thirty times slower than these."""
    if _suits_winograd(kernel, stride):
        return winograd.convolve(x, winograd.transform_kernel(kernel))
    if len(kernel) > 3:
        return plain_convolution(x, kernel, stride)
    return jnp.tensordot(patches_of(x, len(kernel), stride), kernel.reshape(-1, kernel.shape[3]), 1)


def _backward(stride: int, saved: tuple[Maps, Kernel], slope: Maps) -> tuple[Maps, Kernel]:
    x, kernel = saved
    if _suits_winograd(kernel, stride):
        return _on_cpu(slope, kernel[::-1, ::-1].mT, 1), winograd.kernel_gradient(x, slope)
    patches, spread = jax.vjp(lambda x: patches_of(x, len(kernel), stride), x)
    rows, matrix = slope.reshape(-1, slope.shape[3]), kernel.reshape(-1, slope.shape[3])
    (to_input,) = spread((rows @ matrix.T).reshape(patches.shape))
    to_kernel = winograd.summed_products(patches.reshape(len(rows), -1), rows)
    return to_input, to_kernel.reshape(kernel.shape)


_on_cpu.defvjp(lambda x, kernel, stride: (_on_cpu(x, kernel, stride), (x, kernel)), _backward)


def patches_of(x: Maps, size: int, stride: int) -> Array:
    """Each window's values, in the order of a kernel's first three axes."""
    x, (rows, columns) = _padded(x, size), x.shape[1:3]
    # Joining one axis at a time copies longer runs than joining every tap at once would.
    x = jnp.concatenate([x[:, :, j : j + columns : stride] for j in range(size)], axis=-1)
    return jnp.concatenate([x[:, i : i + rows : stride] for i in range(size)], axis=-1)


def _padded(x: Maps, size: int) -> Maps:
    margin = ((size - 1) // 2,) * 2
    return jnp.pad(x, ((0, 0), margin, margin, (0, 0)))


def _taps(x: Maps, size: int, stride: int) -> list[Maps]:
    """Each place of the window, for all windows. An odd size is padded with zeros."""
    x = _padded(x, size)
    rows, columns = (side - size + 1 for side in x.shape[1:3])
    places = itertools.product(range(size), repeat=2)
    return [x[:, i : i + rows : stride, j : j + columns : stride] for i, j in places]


def max_pool(x: Maps, size: int = 3) -> Maps:
    """With stride 2, and size 2 or 3. Size 3 must follow a ReLU, since it pads with zeros."""
    # jax2onnx turns reduce_window into a node that ONNX Runtime refuses.
    if devices.target().platform in ("cpu", "onnx"):
        return _max_pool(x, size, x.shape[1:3])
    window, strides, least = (1, size, size, 1), (1, 2, 2, 1), np.array(-np.inf, x.dtype)
    return jax.lax.reduce_window(_padded(x, size), least, jax.lax.max, window, strides, "VALID")


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _max_pool(x: Maps, size: int, sides: tuple[int, ...]) -> Maps:
    # On a CPU these slices run three times as fast as reduce_window.
    return functools.reduce(jnp.maximum, _taps(x, size, 2))


def _pool_forward(x: Maps, size: int, sides: tuple[int, ...]) -> tuple[Maps, Array]:
    # JAX's own gradient looks for values equal to the maximum. It loses some of them when XLA
    # computes the input twice, in kernels that round differently.
    best, *others = _taps(x, size, 2)
    winner = jnp.zeros(best.shape, jnp.float32)
    for place, tap in enumerate(others, 1):
        winner, best = jnp.where(tap > best, place, winner), jnp.maximum(best, tap)
    return best, winner


def _pool_backward(size: int, sides: tuple[int, ...], winner: Array, slope: Maps) -> tuple[Maps]:
    """Each 2 × 2 cell of the input lies in its own window and, at size 3, in the next ones."""
    batch, rows, columns, channels = slope.shape
    total: Any = 0
    for down, right in itertools.product(range(size - 1), repeat=2):
        i, j = (np.arange(2) + size % 2 - 2 * shift for shift in (down, right))
        place = np.where((i[:, None] >= 0) & (j >= 0), size * i[:, None] + j, -1)
        won, own = (
            jnp.pad(a[:, down:, right:], ((0, 0), (0, down), (0, right), (0, 0)))[
                :, :, None, :, None
            ]
            for a in (winner, slope)
        )
        total += jnp.where(won == place[:, None, :, None], own, 0)
    total = total.reshape(batch, 2 * rows, 2 * columns, channels)[:, : sides[0], : sides[1]]
    missing = [(0, side - have) for side, have in zip(sides, total.shape[1:3], strict=True)]
    return (jnp.pad(total, ((0, 0), *missing, (0, 0))),)


_max_pool.defvjp(_pool_forward, _pool_backward)
