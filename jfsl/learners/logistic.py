"""Logistic regression on unit features (Tian et al. 2020), with scikit-learn's objective.

The weights lie in the span of the support set. Nesterov's steps are preconditioned by Böhning's
bound on the Hessian, so they need no line search.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jfsl.learners.base import Labels, Learner, Mask, Scores, l2_normalise, one_hot
from jfsl.learners.least_squares import positive_inverse


class LogisticParams(NamedTuple):
    c: float = 1.0  # The inverse of the penalty.
    steps: int = 1000  # At most.
    tolerance: float = 1e-4


class Dual(NamedTuple):
    coefficients: Float[Array, "support way"]
    bias: Float[Array, " way"]


def fit(params: LogisticParams, key: PRNGKeyArray, gram: Array, labels: Labels, mask: Mask) -> Dual:
    targets, real, count = one_hot(labels, mask), mask.support[:, None], mask.support.sum()
    # With two classes scikit-learn fits one vector, whose penalty is twice that of a pair.
    c = params.c / jnp.where(mask.classes.sum() == 2, 2, 1)
    blocks = jnp.maximum(jnp.diag(gram).max(), 1)  # The concatenation is scaled to unit length too.
    means = mask.support @ gram / count / blocks
    kernel = (gram / blocks - means - means[:, None] + mask.support @ means / count) * real * real.T
    inverse = positive_inverse(jnp.eye(len(gram)) + c / 2 * kernel)

    def step(carry: PyTree) -> PyTree:
        last, ahead, speed, _, steps = carry
        logits = jnp.where(mask.classes, kernel @ ahead.coefficients + ahead.bias, -jnp.inf)
        errors = jax.nn.softmax(logits) * real - targets
        slopes = Dual(ahead.coefficients + c * errors, c * errors.sum(0))
        moves = Dual(inverse @ slopes.coefficients, 2 * errors.sum(0) / count)
        now = jax.tree.map(jnp.subtract, ahead, moves)
        change = jax.tree.map(jnp.subtract, now, last)
        uphill = jnp.vdot(kernel @ slopes[0], change[0]) + slopes[1] @ change[1] > 0
        speed = jnp.where(uphill, 0, speed + 1)
        ahead = jax.tree.map(lambda value, own: value + speed / (speed + 3) * own, now, change)
        return (
            now,
            ahead,
            speed,
            jnp.abs(jnp.vstack([slopes[0], slopes[1] / count])).max(),
            steps + 1,
        )

    def unfinished(carry: PyTree) -> Array:
        return (carry[3] > params.tolerance * c) & (carry[4] < params.steps)

    start = Dual(jnp.zeros_like(targets), jnp.zeros(mask.ways))
    found = jax.lax.while_loop(unfinished, step, (start, start, 0, jnp.inf, 0))[0]
    centred = (found.coefficients - mask.support @ found.coefficients / count) * real
    return Dual(centred / blocks, found.bias - means @ centred)


def score(params: LogisticParams, state: Dual, products: Float[Array, "query support"]) -> Scores:
    return products @ state.coefficients + state.bias


LEARNER = Learner(fit, score, lambda task: LogisticParams(), "products", l2_normalise)
