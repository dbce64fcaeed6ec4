"""Adam on the head's first layer, in one pass over its weights per step. A Pallas kernel for GPUs.

Each tile forms its own gradient, takes its step, and adds to the next step's pre-activations and
norm. So the gradient is never stored, and the weights are read once. Weights stay in float32; the
products' operands and Adam's moments are bfloat16.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

_B1, _B2, _EPSILON = 0.9, 0.999, 1e-8


class Tiling(NamedTuple):
    units: int = 64
    features: int = 32
    splits: int = 8  # Of the features, among programs.
    warps: int = 4
    stages: int = 2
    narrow: Any = jnp.bfloat16
    moments: Any = jnp.bfloat16


class Layer(NamedTuple):
    """W₁ and its moments in contiguous tiles, padded with zeros, which stay zero."""

    weights: Float[Array, "tile unit feature"]
    first: Float[Array, "tile unit feature"]
    second: Float[Array, "tile unit feature"]
    outputs: Float[Array, "support hidden"]  # Of the support set, without the bias.
    norm: Float[Array, ""]


class FusedAdam:
    def __init__(
        self,
        support: Float[Array, "support dim"],
        hidden: int,
        tiling: Tiling | None = None,
        interpret: bool = False,
    ) -> None:
        tiling = tiling or (Tiling() if len(support) <= 64 else Tiling(units=128, warps=8))
        self._support, self._hidden = support, hidden
        self._tiling, self._interpret = tiling, interpret
        self._rows = max(pl.next_power_of_2(len(support)), 16)
        self._units = pl.cdiv(hidden, tiling.units) * tiling.units
        self._inputs = self._tiled(support, self._rows).astype(tiling.narrow)

    def start(self, w1: Float[Array, "dim hidden"]) -> Layer:
        weights = self._tiled(w1.T, self._units)
        rest = jnp.zeros(weights.shape, self._tiling.moments)
        return Layer(weights, rest, rest, self._support @ w1, jnp.linalg.norm(w1))

    def weights(self, layer: Layer) -> Float[Array, "dim hidden"]:
        return layer.weights.mT.reshape(-1, self._units)[: self._support.shape[1], : self._hidden]

    def step(
        self, layer: Layer, slope: Float[Array, "support hidden"], gamma: Any, lr: Any, count: Array
    ) -> Layer:
        """`slope` is the loss's gradient at `layer.outputs`, and `count` starts at 1."""
        t, rows, units = self._tiling, self._rows, self._units
        factors = jnp.stack([gamma / layer.norm, lr / (1 - _B1**count), 1 / (1 - _B2**count), lr])
        slope = _padded(slope.T, units, rows).astype(t.narrow)
        share = len(self._inputs) // t.splits
        state = pl.BlockSpec((share, t.units, t.features), lambda unit, split: (split, unit, 0))
        *updated, outputs, squares = pl.pallas_call(
            functools.partial(_kernel, share),
            grid=(units // t.units, t.splits),
            in_specs=[
                *[state] * 3,
                pl.BlockSpec((share, rows, t.features), lambda unit, split: (split, 0, 0)),
                pl.BlockSpec((t.units, rows), lambda unit, split: (unit, 0)),
                pl.BlockSpec(factors.shape, lambda unit, split: (0,)),
            ],
            out_specs=[
                *[state] * 3,
                pl.BlockSpec((None, t.units, rows), lambda unit, split: (split, unit, 0)),
                pl.BlockSpec((None, t.units), lambda unit, split: (split, unit)),
            ],
            out_shape=[
                *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in layer[:3]),
                jax.ShapeDtypeStruct((t.splits, units, rows), jnp.float32),
                jax.ShapeDtypeStruct((t.splits, units), jnp.float32),
            ],
            input_output_aliases={0: 0, 1: 1, 2: 2},
            compiler_params=triton.CompilerParams(num_warps=t.warps, num_stages=t.stages),
            interpret=self._interpret,
        )(*layer[:3], self._inputs, slope, factors)
        outputs = outputs.sum(0).T[: len(self._support), : self._hidden]
        return Layer._make([*updated, outputs, jnp.sqrt(squares.sum())])

    def _tiled(
        self, matrix: Float[Array, "row dim"], rows: int
    ) -> Float[Array, "tile row feature"]:
        stretch = self._tiling.splits * self._tiling.features
        matrix = _padded(matrix, rows, pl.cdiv(matrix.shape[1], stretch) * stretch)
        return matrix.reshape(rows, -1, self._tiling.features).swapaxes(0, 1)


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    return jnp.pad(matrix, ((0, rows - len(matrix)), (0, columns - matrix.shape[1])))


def _kernel(tiles: int, *references: Any) -> None:
    *old, inputs, slopes, factors = references[:6]
    *new, outputs, squares = references[6:]
    slope, decay, rate, correction = slopes[...], factors[0], factors[1], factors[2]
    product = functools.partial(jnp.dot, precision="default", preferred_element_type=jnp.float32)

    def update(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, first, second = (array[tile].astype(jnp.float32) for array in old)
        x = inputs[tile]
        gradient = product(slope, x) + decay * weights
        first = _B1 * first + (1 - _B1) * gradient
        second = _B2 * second + (1 - _B2) * gradient * gradient
        weights -= rate * first / (jnp.sqrt(correction * second) + _EPSILON)
        for array, value in zip(new, (weights, first, second), strict=True):
            array[tile] = value.astype(array.dtype)
        return sums[0] + product(weights.astype(x.dtype), x.T), sums[1] + (weights**2).sum(1)

    zeros = jnp.zeros(outputs.shape, jnp.float32), jnp.zeros(squares.shape, jnp.float32)
    outputs[...], squares[...] = jax.lax.fori_loop(0, tiles, update, zeros)
