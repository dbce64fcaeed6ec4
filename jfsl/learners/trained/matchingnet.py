"""Matching networks (Vinyals et al. 2016) with full context, as Chen et al. 2019 run them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jfsl.learners.base import Labels, Mask, Scores, one_hot
from jfsl.learners.trained.base import Batch, Model, Trained, uniform
from jfsl.learners.trained.baseline import nearly_unit
from jfsl.models.layers import Features
from jfsl.models.runs import Recipe

Carry = tuple[Array, Array]


class Cell(nnx.Module):
    """PyTorch's LSTM cell, with its two biases and its order of gates."""

    def __init__(self, rngs: nnx.Rngs, inputs: int, dim: int) -> None:
        self.from_input = nnx.Param(uniform(rngs.params(), dim, inputs, 4 * dim))
        self.from_hidden = nnx.Param(uniform(rngs.params(), dim, dim, 4 * dim))
        self.biases = nnx.Param(uniform(rngs.params(), dim, 2, 4 * dim))

    def __call__(self, carry: Carry, x: Array) -> Carry:
        gates = (
            x @ self.from_input[...] + carry[0] @ self.from_hidden[...] + self.biases[...].sum(0)
        )
        let_in, keep, new, let_out = jnp.split(gates, 4, axis=-1)
        memory = jax.nn.sigmoid(keep) * carry[1] + jax.nn.sigmoid(let_in) * jnp.tanh(new)
        return jax.nn.sigmoid(let_out) * jnp.tanh(memory), memory


class Context(nnx.Module):
    def __init__(self, recipe: Recipe, shape: tuple[int, ...], rngs: nnx.Rngs) -> None:
        dim = shape[-1]
        self.forward, self.backward = Cell(rngs, dim, dim), Cell(rngs, dim, dim)
        self.reader = Cell(rngs, 2 * dim, dim)


class Memory(NamedTuple):
    support: Features
    members: Float[Array, "support way"]
    real: Bool[Array, " support"]


def fit(model: Model, key: PRNGKeyArray, support: Features, labels: Labels, mask: Mask) -> Memory:
    order = jnp.argsort(labels, stable=True)
    support, real = support[order], mask.support[order]

    def read(cell: Cell, reverse: bool) -> Features:
        def step(carry: Carry, item: tuple[Array, Array]) -> tuple[Carry, Array]:
            carry = jax.tree.map(partial(jnp.where, item[1]), cell(carry, item[0]), carry)
            return carry, carry[0]

        empty = jnp.zeros(support.shape[1])
        return jax.lax.scan(step, (empty, empty), (support, real), reverse=reverse)[1]

    context = support + read(model.head.forward, False) + read(model.head.backward, True)
    return Memory(context, one_hot(labels, mask)[order], real)


def score(model: Model, memory: Memory, queries: Features) -> Scores:
    """Log-probabilities, after one glimpse at the support set per image in it."""

    def glimpse(carry: Carry, real: Array) -> tuple[Carry, None]:
        seen = jax.nn.softmax(carry[0] @ memory.support.T, where=memory.real) @ memory.support
        hidden, cell = model.head.reader(carry, jnp.hstack([queries, seen]))
        return jax.tree.map(partial(jnp.where, real), (hidden + queries, cell), carry), None

    (hidden, _), _ = jax.lax.scan(glimpse, (queries, jnp.zeros_like(queries)), memory.real)
    cosines = nearly_unit(hidden) @ nearly_unit(memory.support).T
    attention = jax.nn.softmax(100 * jax.nn.relu(cosines), where=memory.real)
    return jnp.log(attention @ memory.members + 1e-6)


def loss(model: Model, batch: Batch, key: PRNGKeyArray) -> Array:
    support, queries = batch.split(model.features(batch.images))
    labels, answers = batch.split(batch.labels)
    scores = score(model, fit(model, key, support, labels, batch.mask), queries)
    return -jnp.take_along_axis(scores, answers[:, None], 1).mean()


METHOD = Trained(fit, score, Context, loss)
