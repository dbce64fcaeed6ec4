"""Adam on the head's first layer, in one pass over its weights per step.

Each tile forms its own gradient, takes its step, and adds to the next step's pre-activations and
norm. So the gradient is never stored, and the weights are read once. A CPU takes the tiles in turn,
and a GPU runs the same code as a Pallas kernel.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jfsl import hardware

_B1, _B2, _EPSILON = 0.9, 0.999, 1e-8


class Tiling(NamedTuple):
    features: int
    units: int = 0  # Per program of the kernel. With none, there is no kernel.
    splits: int = 1  # Of the features, among programs.
    warps: int = 4
    narrow: Any = jnp.float32  # The type of the products' operands, and of Adam's moments.
    interpret: bool = False


def choose_tiling(support: int, weights: int) -> Tiling | None:
    """None where the plain loop is as fast: weights in the cache, or much arithmetic for each."""
    if hardware.on_cpu():
        return Tiling(256) if support <= 128 and weights > 2**22 else None
    # The kernel keeps a tile's pre-activations in registers.
    if hardware.mixed_precision() and hardware.runs_triton() and support <= 256:
        units, warps = (64, 4) if support <= 64 else (128, 8)
        return Tiling(32, units, 8, warps, jnp.bfloat16)
    return None


class Layer(NamedTuple):
    """W₁ and its moments in contiguous tiles, padded with zeros, which stay zero."""

    weights: Float[Array, "tile unit feature"]
    first: Float[Array, "tile unit feature"]
    second: Float[Array, "tile unit feature"]
    outputs: Float[Array, "support hidden"]  # Of the support set, without the bias.
    norm: Float[Array, ""]


class FusedAdam:
    def __init__(self, support: Float[Array, "support dim"], hidden: int, tiling: Tiling) -> None:
        self._support, self._hidden, self._tiling = support, hidden, tiling
        self._rows, self._units = len(support), hidden
        if tiling.units:  # Triton's blocks are powers of two, from 16.
            self._rows = max(1 << (len(support) - 1).bit_length(), 16)
            self._units += -hidden % tiling.units
        self._inputs = self._tiled(support, self._rows).astype(tiling.narrow)

    def start(self, w1: Float[Array, "dim hidden"]) -> Layer:
        weights = self._tiled(w1.T, self._units)
        rest = jnp.zeros(weights.shape, self._tiling.narrow)
        return Layer(weights, rest, rest, self._support @ w1, jnp.linalg.norm(w1))

    def weights(self, layer: Layer) -> Float[Array, "dim hidden"]:
        return layer.weights.mT.reshape(-1, self._units)[: self._support.shape[1], : self._hidden]

    def step(
        self, layer: Layer, slope: Float[Array, "support hidden"], gamma: Any, lr: Any, count: Array
    ) -> Layer:
        """`slope` is the loss's gradient at `layer.outputs`, and `count` starts at 1."""
        factors = jnp.stack([gamma / layer.norm, lr / (1 - _B1**count), 1 / (1 - _B2**count)])
        slope = _padded(slope.T, self._units, self._rows).astype(self._tiling.narrow)
        run = self._on_gpu if self._tiling.units else self._in_turn
        *updated, outputs, squares = run(layer[:3], slope, factors)
        outputs = outputs.T[: len(self._support), : self._hidden]
        return Layer._make([*updated, outputs, jnp.sqrt(squares.sum())])

    def _in_turn(self, state: Any, slope: Array, factors: Array) -> list[Array]:
        references = [jax.new_ref(array) for array in state]
        sums = _update(references, references, self._inputs, slope, factors)
        return [*map(jax.freeze, references), *sums]

    def _on_gpu(self, state: Any, slope: Array, factors: Array) -> list[Array]:
        from jax.experimental import pallas as pl  # It is slow to import.
        from jax.experimental.pallas import triton

        def kernel(*references: Any) -> None:
            *old, inputs, slopes, scalars = references[:6]
            *new, outputs, squares = references[6:]
            outputs[...], squares[...] = _update(old, new, inputs, slopes[...], scalars)

        t, (units, rows) = self._tiling, slope.shape
        share = len(self._inputs) // t.splits
        tiles = pl.BlockSpec((share, t.units, t.features), lambda unit, split: (split, unit, 0))
        *updated, outputs, squares = pl.pallas_call(
            kernel,
            grid=(units // t.units, t.splits),
            in_specs=[
                *[tiles] * 3,
                pl.BlockSpec((share, rows, t.features), lambda unit, split: (split, 0, 0)),
                pl.BlockSpec((t.units, rows), lambda unit, split: (unit, 0)),
                pl.BlockSpec((4,), lambda unit, split: (0,)),
            ],
            out_specs=[
                *[tiles] * 3,
                pl.BlockSpec((None, t.units, rows), lambda unit, split: (split, unit, 0)),
                pl.BlockSpec((None, t.units), lambda unit, split: (split, unit)),
            ],
            out_shape=[
                *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in state),
                jax.ShapeDtypeStruct((t.splits, units, rows), jnp.float32),
                jax.ShapeDtypeStruct((t.splits, units), jnp.float32),
            ],
            input_output_aliases={0: 0, 1: 1, 2: 2},
            compiler_params=triton.CompilerParams(num_warps=t.warps, num_stages=2),
            interpret=t.interpret,
        )(*state, self._inputs, slope, jnp.pad(factors, (0, 1)))
        return [*updated, outputs.sum(0), squares]

    def _tiled(
        self, matrix: Float[Array, "row dim"], rows: int
    ) -> Float[Array, "tile row feature"]:
        dim, stretch = matrix.shape[1], self._tiling.splits * self._tiling.features
        matrix = _padded(matrix, rows, dim + -dim % stretch)
        return matrix.reshape(rows, -1, self._tiling.features).swapaxes(0, 1)


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    return jnp.pad(matrix, ((0, rows - len(matrix)), (0, columns - matrix.shape[1])))


def _update(old: Any, new: Any, inputs: Any, slope: Array, factors: Any) -> tuple[Array, Array]:
    """Writes each tile of `new`. Returns the sums for the pre-activations and each unit's norm."""
    decay, rate, correction = factors[0], factors[1], factors[2]
    precision = "float32" if slope.dtype == jnp.float32 else "default"
    product = functools.partial(jnp.dot, precision=precision, preferred_element_type=jnp.float32)

    def update(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        def stored(index: int, value: Array) -> Array:
            new[index][tile] = value.astype(new[index].dtype)
            # Unless the value is read back, XLA copies whole arrays to keep the old one alive.
            return new[index][tile] if new is old else value

        x, weights = inputs[tile], old[0][tile]
        gradient = product(slope, x) + decay * weights
        first = stored(1, _B1 * old[1][tile].astype(jnp.float32) + (1 - _B1) * gradient)
        second = stored(2, _B2 * old[2][tile].astype(jnp.float32) + (1 - _B2) * gradient**2)
        weights = stored(0, weights - rate * first / (jnp.sqrt(correction * second) + _EPSILON))
        return sums[0] + product(weights.astype(x.dtype), x.T), sums[1] + (weights**2).sum(1)

    zeros = jnp.zeros(slope.shape, jnp.float32), jnp.zeros(len(slope), jnp.float32)
    return jax.lax.fori_loop(0, inputs.shape[0], update, zeros)
