"""Adam on the exact head's first layer, whose speed is set by the bytes that it moves.

Each form takes a step and then gives the next step's pre-activations and norm, so that nothing else
touches the weights.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

_B1, _B2, _EPSILON = 0.9, 0.999, 1e-8
Support = Float[Array, "support dim"]
Weights = Float[Array, "dim hidden"]
Outputs = Float[Array, "support hidden"]


class Layer(NamedTuple):
    weights: Array  # These three are laid out as their form wants them.
    first: Array
    second: Array
    outputs: Outputs  # Of the support set, without the bias.
    norm: Float[Array, ""]


class Factors(NamedTuple):
    decay: Array  # The penalty's gradient is this times the weights.
    rate: Array  # With the first moment's bias correction.
    correction: Array  # The second moment's.

    @classmethod
    def of(cls, layer: Layer, gamma: float, lr: float, count: Array) -> "Factors":
        """`count` is 1 in the first step."""
        return cls(gamma / layer.norm, lr / (1 - _B1**count), 1 / (1 - _B2**count))

    def change(self, first: Array, second: Array, root: Any = jnp.sqrt) -> Array:
        return self.rate * first / (root(self.correction * second) + _EPSILON)


class FusedAdam(Protocol):
    def inputs(self, support: Support) -> PyTree:
        """The support set, as `start` and `step` take it."""

    def start(self, inputs: PyTree, w1: Weights) -> Layer: ...

    def step(self, inputs: PyTree, layer: Layer, slope: Outputs, factors: Factors) -> Layer:
        """`slope` is the loss's gradient at `layer.outputs`."""

    def weights(self, layer: Layer) -> Weights:
        """They may end in rows of padding."""


class Scaled(NamedTuple):
    """A peak of 1 keeps any features, and the smallest gradients, inside float16's range."""

    matrix: Array
    peak: Float[Array, ""]

    @classmethod
    def of(cls, matrix: Array, dtype: str) -> "Scaled":
        peak = jnp.maximum(jnp.abs(matrix).max(), 1e-30)
        return cls((matrix / peak).astype(dtype), peak)

    def forward(self, weights: Weights) -> tuple[Outputs, Float[Array, ""]]:
        """A layer's outputs and norm."""
        outputs = jnp.matmul(
            self.matrix,
            weights.astype(self.matrix.dtype),
            precision="default",
            preferred_element_type=jnp.float32,
        )
        return self.peak * outputs, jnp.sqrt(jnp.square(weights.astype(jnp.float32)).sum(1).sum())


def rounded_step(
    weights: Array, first: Array, second: Array, through_data: Array, factors: Factors
) -> tuple[Array, Array, Array]:
    """Updates in float32, and rounds the weights to their own type and the moments to bfloat16."""
    exact = weights.astype(jnp.float32)
    gradient = through_data + factors.decay * exact
    first = _B1 * first.astype(jnp.float32) + (1 - _B1) * gradient
    second = _B2 * second.astype(jnp.float32) + (1 - _B2) * gradient * gradient
    # On a GPU, the inverse root is one instruction.
    exact -= factors.change(first, second, lambda x: x * jax.lax.rsqrt(x + 1e-30))
    # Rounding to the nearest would undo the second moment's decay of 0.001. Stochastic rounding
    # keeps it on average, and the bits that the first moment is about to lose serve as its noise.
    noise, bits = (jax.lax.bitcast_convert_type(each, jnp.int32) for each in (first, second))
    second = jax.lax.bitcast_convert_type((bits + (noise & 0xFFFF)) & ~0xFFFF, jnp.float32)
    return exact.astype(weights.dtype), first.astype(jnp.bfloat16), second.astype(jnp.bfloat16)


class MixedAdam(NamedTuple):
    """For any accelerator: two products on tensor cores, around one pass that updates in place.

    With float16 weights that is 18 bytes a weight, where a single float32 kernel would move 24.
    """

    operands: str  # The types of the products' operands, and of the stored weights.
    stored: str

    def inputs(self, support: Support) -> Scaled:
        return Scaled.of(support, self.operands)

    def start(self, inputs: Scaled, w1: Weights) -> Layer:
        weights, rest = w1.astype(self.stored), jnp.zeros(w1.shape, jnp.bfloat16)
        return Layer(weights, rest, rest, *inputs.forward(weights))

    def step(self, inputs: Scaled, layer: Layer, slope: Outputs, factors: Factors) -> Layer:
        slopes = Scaled.of(slope, self.operands)
        product = jnp.matmul(inputs.matrix.T, slopes.matrix, precision="default")
        through_data = inputs.peak * slopes.peak * product.astype(jnp.float32)
        state = rounded_step(*layer[:3], through_data, factors)
        return Layer(*state, *inputs.forward(state[0]))

    def weights(self, layer: Layer) -> Weights:
        return layer.weights.astype(jnp.float32)


class TiledAdam(NamedTuple):
    """For a CPU: each tile of features does all of its work while it is in the cache."""

    features: int = 256

    def inputs(self, support: Support) -> Array:
        return self._tiled(support)

    def start(self, inputs: Array, w1: Weights) -> Layer:
        weights = self._tiled(w1.T)
        rest, outputs = jnp.zeros_like(weights), (inputs @ weights.mT).sum(0)
        return Layer(weights, rest, rest, outputs, jnp.linalg.norm(w1))

    def step(self, inputs: Array, layer: Layer, slope: Outputs, factors: Factors) -> Layer:
        slope = slope.T
        weights, first, second = references = [jax.new_ref(array) for array in layer[:3]]

        # Unless each new value is read back, XLA copies whole arrays to keep the old one alive.
        def update(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            x, old = inputs[tile], weights[tile]
            gradient = slope @ x + factors.decay * old
            first[tile] = _B1 * first[tile] + (1 - _B1) * gradient
            second[tile] = _B2 * second[tile] + (1 - _B2) * gradient**2
            weights[tile] = old - factors.change(first[tile], second[tile])
            new = weights[tile]
            return sums[0] + new @ x.T, sums[1] + (new**2).sum(1)

        zeros = jnp.zeros(slope.shape), jnp.zeros(len(slope))
        outputs, squares = jax.lax.fori_loop(0, len(inputs), update, zeros)
        return Layer._make([*map(jax.freeze, references), outputs.T, jnp.sqrt(squares.sum())])

    def weights(self, layer: Layer) -> Weights:
        return layer.weights.mT.reshape(-1, layer.weights.shape[1])

    def _tiled(self, matrix: Float[Array, "row dim"]) -> Float[Array, "tile row feature"]:
        """Pads with zeros, which stay zero."""
        matrix = jnp.pad(matrix, ((0, 0), (0, -matrix.shape[1] % self.features)))
        return matrix.reshape(len(matrix), -1, self.features).swapaxes(0, 1)
