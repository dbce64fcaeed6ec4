"""Baseline and Baseline++ (Chen et al. 2019): a classifier, whose head each episode fits anew."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from jfsl.learners.base import Labels, Mask, Scores, cross_entropy, inverse_root
from jfsl.learners.trained.base import Batch, Model, Trained, mean_cross_entropy, uniform
from jfsl.models.layers import Features
from jfsl.models.runs import Recipe

BATCH, MOMENTUM, DAMPENING, DECAY = 4, 0.9, 0.9, 1e-3
_INNER = {"inner_steps": 100, "inner_lr": 0.01}  # Its steps are epochs.


class Affine(NamedTuple):
    kernel: Array
    bias: Array

    @classmethod
    def fresh(cls, key: PRNGKeyArray, dim: int, outputs: int) -> "Affine":
        rows = uniform(key, dim, outputs, dim + 1)
        return cls(rows[:, 1:].T, rows[:, 0])

    def __call__(self, x: Features) -> Scores:
        return x @ self.kernel + self.bias


class Cosine(NamedTuple):
    """Weight-normed: each class has a direction and a length."""

    directions: Array
    lengths: Array

    @classmethod
    def fresh(cls, key: PRNGKeyArray, dim: int, outputs: int) -> "Cosine":
        directions = uniform(key, dim, outputs, dim).T
        return cls(directions, jnp.linalg.norm(directions, axis=0))

    def __call__(self, x: Features) -> Scores:
        kernel = self.directions * self.lengths / jnp.linalg.norm(self.directions, axis=0)
        return (2 if len(self.lengths) <= 200 else 10) * nearly_unit(x) @ kernel


def nearly_unit(x: Features) -> Features:
    squared = (x**2).sum(-1, keepdims=True)
    return x / (squared * inverse_root(squared) + 1e-5)


class Classifier(nnx.Module):
    """The head over all training classes."""

    def __init__(self, kind: Any, recipe: Recipe, shape: tuple[int, ...], rngs: nnx.Rngs) -> None:
        matrix, vector = kind.fresh(rngs.params(), shape[-1], recipe.outputs)
        self.kind, self.matrix = kind, nnx.Param(matrix)
        self.vector = nnx.Param(vector if kind is Cosine else jnp.zeros_like(vector))

    def __call__(self, x: Features) -> Scores:
        return self.kind(self.matrix[...], self.vector[...])(x)


def loss(model: Model, batch: Batch, key: PRNGKeyArray) -> Array:
    return mean_cross_entropy(model.head(model.features(batch.images)), batch.labels)


def fit(model: Model, key: PRNGKeyArray, support: Features, labels: Labels, mask: Mask) -> PyTree:
    first, second = jax.random.split(key)
    start = model.head.kind.fresh(first, support.shape[1], mask.ways)
    # Padding goes last in each epoch, and fills up its last batch.
    noise = jax.random.uniform(second, (model.inner_steps, len(labels))) + ~mask.support
    order = jnp.pad(noise.argsort(), ((0, 0), (0, -len(labels) % BATCH)))
    real = jnp.broadcast_to(jnp.arange(order.shape[1]) < mask.support.sum(), order.shape)
    batches = order.reshape(-1, BATCH), real.reshape(-1, BATCH)
    return descend(start, support, labels, mask, *batches, model.inner_lr)


def descend(
    head: PyTree,
    support: Features,
    labels: Labels,
    mask: Mask,
    order: Array,
    real: Array,
    lr: float,
) -> PyTree:
    """PyTorch's SGD, whose momentum starts as the first gradient, undampened."""

    def step(carry: PyTree, batch: tuple[Array, Array, Array]) -> tuple[PyTree, None]:
        (head, momentum), (rows, kept, share) = carry, batch
        own = mask._replace(support=kept)
        gradient = jax.grad(lambda h: cross_entropy(h(support[rows]), labels[rows], own))(head)
        momentum = jax.tree.map(
            lambda m, g, w: MOMENTUM * m + share * (g + DECAY * w), momentum, gradient, head
        )
        moved = jax.tree.map(lambda w, m: w - lr * m, head, momentum), momentum
        return jax.tree.map(partial(jnp.where, kept.any()), moved, carry), None

    shares = jnp.full(len(order), 1 - DAMPENING).at[0].set(1)
    start = head, jax.tree.map(jnp.zeros_like, head)
    return jax.lax.scan(step, start, (order, real, shares))[0][0]


def score(model: Model, head: PyTree, queries: Features) -> Scores:
    return head(queries)


BASELINE, BASELINE_PP = (
    Trained(
        fit, score, partial(Classifier, kind), loss, inner=_INNER, episodic=False, keeps_last=True
    )
    for kind in (Affine, Cosine)
)
