"""The paper's head, fitted in the span of the support set.

Any part of W₁ outside that span changes no support logit and only adds to the penalty, so the
minimiser lies inside it: W₁ = XᵀA, with one row of A per support image. Logits have a rank below
the number of ways, so the hidden units are tied in that many equal groups.

The objective is the paper's, but the path is not Adam's, which is why these methods have their own
names. It starts from least squares and takes a few preconditioned steps. Like the paper's Adam it
stops short of the minimum, which is less accurate on queries.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jfsl.learners.base import (
    Labels,
    Learner,
    Mask,
    Scores,
    Task,
    cross_entropy,
    inverse_root,
    one_hot,
)
from jfsl.learners.head import Head
from jfsl.learners.least_squares import positive_inverse
from jfsl.learners.settings import PUBLISHED, Settings, head_params

Gram = Float[Array, "support support"]


class SpanParams(NamedTuple):
    hidden: int  # This and gamma are the paper's, and define the objective.
    gamma: float
    steps: int = 10
    lr: float = 0.1  # The first step's length, as a share of the weights' norm.
    momentum: float = 0.5
    damping: float = 0.3  # Of the preconditioner, as a share of the features' variance.
    margin: float = 6.0  # The initial logit of a support image's own class.


class TiedHead(NamedTuple):
    head: Head  # Its first layer is A, and takes inner products with the support images.
    gain: Float[Array, ""]  # The square root of the number of units in a group.

    def logits(self, first_layer: Float[Array, "image unit"]) -> Scores:
        hidden = self.gain * jnp.tanh((first_layer + self.head.b1) / self.gain)
        return hidden @ self.head.w2 + self.head.b2


def params_for(task: Task, block: str = "library", settings: Settings = PUBLISHED) -> SpanParams:
    exact = head_params(task, block, settings)
    if not exact.hidden:
        raise ValueError(f"the settings give {block} a linear head, which only the exact head has")
    return SpanParams(exact.hidden, exact.gamma)


def fit(params: SpanParams, key: PRNGKeyArray, gram: Gram, labels: Labels, mask: Mask) -> TiedHead:
    gram, count = jnp.where(mask.support & mask.support[:, None], gram, 0), mask.support.sum()
    # The features' scale is divided out here, so that the inverse stays inside float32's range.
    scale = jnp.where(jnp.trace(gram) > 0, jnp.trace(gram) / count, 1)
    variance = 1 - (gram / scale).sum() / count**2
    # Duplicate images make the Gram matrix singular, and its rounding errors grow with its size.
    damping = params.damping * variance + 1e-4 + 1e-6 * count
    preconditioner = positive_inverse(gram / scale + damping * jnp.eye(len(gram))) / scale
    start = _least_squares_start(params, gram, preconditioner, labels, mask)

    def loss(first_layer: Array, head: Head) -> Array:
        """All but the penalty on W₁."""
        error = cross_entropy(start._replace(head=head).logits(first_layer), labels, mask)
        return error + params.gamma * jnp.linalg.norm(head.w2)

    def step(number: Array, carry: tuple[Head, Head]) -> tuple[Head, Head]:
        head, velocity = carry
        first_layer = gram @ head.w1
        squared_norm = jnp.abs(jnp.vdot(head.w1, first_layer))
        through_data, gradient = jax.grad(loss, (0, 1))(first_layer, head)
        w1 = preconditioner @ (through_data + params.gamma * inverse_root(squared_norm) * head.w1)
        direction = gradient._replace(
            w1=w1 * jnp.sqrt(squared_norm) * inverse_root(jnp.abs(jnp.vdot(w1, gram @ w1))),
            w2=gradient.w2 * jnp.linalg.norm(head.w2) * inverse_root(jnp.sum(gradient.w2**2)),
        )
        velocity = jax.tree.map(lambda v, d: d + params.momentum * (v - d), velocity, direction)
        lr = params.lr * (1 - number / params.steps)
        return jax.tree.map(lambda value, v: value - lr * v, head, velocity), velocity

    at_rest = jax.tree.map(jnp.zeros_like, start.head)
    return start._replace(head=jax.lax.fori_loop(0, params.steps, step, (start.head, at_rest))[0])


def score(params: SpanParams, state: TiedHead, products: Float[Array, "query support"]) -> Scores:
    return state.logits(products @ state.head.w1)


def _least_squares_start(
    params: SpanParams, gram: Gram, preconditioner: Gram, labels: Labels, mask: Mask
) -> TiedHead:
    # A cosine basis spreads each class over all units, which keeps tanh from saturating.
    ways, places, waves = mask.classes.sum(), mask.classes.cumsum() - 0.5, jnp.arange(1, mask.ways)
    codes = jnp.sqrt(2 / ways) * jnp.cos(jnp.pi * places[:, None] * waves / ways)
    codes *= mask.classes[:, None] & (waves < ways)
    targets = one_hot(labels, mask) @ codes
    a = preconditioner @ targets
    explained = jnp.vdot(targets, gram @ a) / jnp.vdot(targets, targets)
    a *= params.margin / jnp.maximum(explained, 1e-3)
    # For given logits, the penalty is least when both layers have the same norm.
    balance = (jnp.abs(jnp.vdot(a, gram @ a)) / (ways - 1)) ** 0.25
    balance = jnp.maximum(balance, params.margin / params.hidden**0.5)
    head = Head(a / balance, jnp.zeros(len(waves)), codes.T * balance, jnp.zeros(mask.ways))
    return TiedHead(head, jnp.sqrt(jnp.maximum(params.hidden / (ways - 1), 1)))


LEARNER = Learner(fit, score, params_for, "products")
