"""3×3 convolution by Winograd's F(4×4, 3×3), with a quarter of the multiplications.

The transforms are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks",
2016. cuDNN chooses such algorithms itself; XLA's CPU backend does not.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def transform_kernel(kernel: Float[Any, "3 3 in out"]) -> Float[Any, "36 out in"]:
    # Columns come first, as they do once `convolve` has transformed both axes of a tile.
    taps = kernel.transpose(1, 0, 3, 2)
    return (_both_axes(_KERNEL) @ taps.reshape(9, -1)).reshape(36, *taps.shape[2:])


def convolve(
    x: Float[Array, "batch height width in"], kernel: Float[Array, "36 out in"]
) -> Float[Array, "batch height width out"]:
    """Equals a convolution with stride 1 and padding 1."""
    batch, height, width, _ = x.shape
    rows, columns = -(-height // 4), -(-width // 4)
    tiles = jnp.einsum("pti,poi->pto", _input_tiles(x), kernel)
    tiles = _mix(list(tiles.reshape(6, 6, batch, rows, columns, -1)), _OUTPUT.tolist())
    tiles = _mix([tiles[:, i] for i in range(6)], _OUTPUT.tolist()).transpose(2, 3, 0, 4, 1, 5)
    return tiles.reshape(batch, 4 * rows, 4 * columns, -1)[:, :height, :width]


def kernel_gradient(
    x: Float[Array, "batch height width in"], slope: Float[Array, "batch height width out"]
) -> Float[Array, "3 3 in out"]:
    """Carries a gradient with respect to the output back through the same transforms."""
    _, height, width, outputs = slope.shape
    slope = jnp.pad(slope, ((0, 0), (0, -height % 4), (0, -width % 4), (0, 0)))
    slope = _mix([slope[:, i::4] for i in range(4)], _OUTPUT.T.tolist())
    slope = _mix([slope[..., i::4, :] for i in range(4)], _OUTPUT.T.tolist()).reshape(
        36, -1, outputs
    )
    gradient = jnp.matmul(
        _both_axes(_KERNEL).T, summed_products(_input_tiles(x), slope).reshape(36, -1)
    )
    return gradient.reshape(3, 3, -1, outputs).swapaxes(0, 1)


def summed_products(a: Float[Array, "... row m"], b: Float[Array, "... row n"]) -> Array:
    """aᵀb. With the transposition folded into it, XLA would not use its fastest product."""
    return jax.lax.optimization_barrier(a.mT) @ b


def _both_axes(transform: np.ndarray) -> np.ndarray:
    return np.kron(transform, transform).astype(np.float32)


def _input_tiles(x: Float[Array, "batch height width in"]) -> Float[Array, "36 tile in"]:
    _, height, width, channels = x.shape
    rows, columns = -(-height // 4), -(-width // 4)
    x = jnp.pad(x, ((0, 0), (1, 4 * rows - height + 1), (1, 4 * columns - width + 1), (0, 0)))
    x = _mix([x[:, i : i + 4 * rows - 3 : 4] for i in range(6)])
    x = _mix([x[..., i : i + 4 * columns - 3 : 4, :] for i in range(6)])
    return x.reshape(36, -1, channels)


def _mix(taps: Sequence[Array], matrix: Sequence[Sequence[int]] = _INPUT) -> Array:
    return jnp.stack(
        [sum(c * tap for c, tap in zip(row, taps, strict=True) if c) for row in matrix]
    )
