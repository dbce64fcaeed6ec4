"""Class-balanced ridge regression with an intercept, and its exact leave-one-out predictions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jfsl.learners.base import Labels, Mask, one_hot
from jfsl.runtime import devices
from jfsl.runtime.products import materialised

LeftOut = Float[Array, "support way"]
_PAGE_ROWS = 2048


class Problem(NamedTuple):
    targets: Float[Array, "support way"]  # One-hot, centred.
    weights: Float[Array, " support"]  # Equal in total for each class; 1 on average, 0 in padding.

    @classmethod
    def of(cls, labels: Labels, mask: Mask) -> "Problem":
        members = one_hot(labels, mask)
        weights = mask.support / jnp.maximum(members.sum(0), 1)[labels]
        problem = cls(members, weights * mask.support.sum() / weights.sum())
        return problem._replace(targets=problem.centre(members))

    def mean(self, rows: Float[Array, "support ..."]) -> Array:
        return self.weights @ rows / self.weights.sum()

    def centre(self, rows: Float[Array, "support dim"]) -> Float[Array, "support dim"]:
        return (rows - self.mean(rows)) * (self.weights > 0)[:, None]

    def left_out(self, residuals: LeftOut, leverage: Float[Array, " support"]) -> LeftOut:
        """What a fit without each image predicts for it. `leverage` is without the intercept's."""
        freedom = 1 - leverage - self.weights / self.weights.sum()
        return self.targets - residuals / jnp.maximum(freedom, 1e-6)[:, None]


def solve(
    centred: Callable[[Any], Float[Array, "row dim"]], dim: int, problem: Problem, penalty: Array
) -> tuple[Float[Array, "dim way"], LeftOut, LeftOut]:
    """Solves in the smaller of sample and feature space, and also gives the fitted scores.

    `centred` gives any rows, so that a tall table is held only a page at a time. `penalty` is
    relative to the variance.
    """
    if (count := len(problem.weights)) <= dim:
        x = centred(slice(None))
        coefficients, left_out = solve_dual(kernel := x @ x.T, problem, penalty)
        return x.T @ coefficients, left_out, kernel @ coefficients
    pages = -(-count // _PAGE_ROWS)
    places = jnp.arange(pages * -(-count // pages)).reshape(pages, -1)

    def add(sums: tuple[Array, Array], rows: Array) -> tuple[tuple[Array, Array], None]:
        root = jnp.sqrt(problem.weights[rows] * (rows < count))[:, None]
        x = root * centred(rows.clip(max=count - 1))
        return (sums[0] + x.T @ x, sums[1] + x.T @ (root * problem.targets[rows])), None

    zeros = jnp.zeros((dim, dim)), jnp.zeros((dim, problem.targets.shape[1]))
    (scatter, moments), _ = jax.lax.scan(add, zeros, places)
    ridge = _absolute(penalty, jnp.trace(scatter) / problem.weights.sum())
    factor = jax.lax.linalg.cholesky((scatter + ridge * jnp.eye(dim)).T, symmetrize_input=False)
    solution = jax.scipy.linalg.cho_solve((factor, True), moments)

    def judge(rows: Array) -> tuple[Array, Array]:
        x = centred(rows.clip(max=count - 1))
        whitened = jax.scipy.linalg.solve_triangular(factor, x.T, lower=True)
        return x @ solution, jnp.sum(whitened**2, axis=0)

    fitted, distances = (jnp.concatenate(part)[:count] for part in jax.lax.map(judge, places))
    return solution, problem.left_out(problem.targets - fitted, problem.weights * distances), fitted


def solve_dual(
    kernel: Float[Array, "support support"], problem: Problem, penalty: Array
) -> tuple[Float[Array, "support way"], LeftOut]:
    ridge = _absolute(penalty, problem.mean(jnp.diag(kernel)))
    ridges = ridge / jnp.where(problem.weights > 0, problem.weights, 1)
    inverse = positive_inverse(kernel + jnp.diag(ridges))
    coefficients = inverse @ problem.targets
    residuals = ridges[:, None] * coefficients
    return coefficients, problem.left_out(residuals, 1 - ridges * jnp.diag(inverse))


def _absolute(penalty: Array, variance: Array) -> Array:
    return penalty * (variance + 1e-6)  # Identical images have no variance.


@jax.custom_vjp
def positive_inverse(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    # It is symmetric, and its transpose already lies by columns, as LAPACK wants.
    factor = jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    half = _triangular_inverse(factor, halvings=2 * devices.on_cpu())
    return materialised(half.T) @ half


def _triangular_inverse(lower: Float[Array, "n n"], halvings: int) -> Float[Array, "n n"]:
    """By blocks, since XLA's products are several times as fast as LAPACK's triangular solver."""
    if not halvings or len(lower) <= 64:
        return jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(lower)), lower=True)
    n = len(lower) // 2
    first, last = (_triangular_inverse(b, halvings - 1) for b in (lower[:n, :n], lower[n:, n:]))
    corner = -last @ (lower[n:, :n] @ first)
    return jnp.block([[first, jnp.zeros(corner.T.shape)], [corner, last]])


# Two products are much faster than differentiating through the factorisation.
positive_inverse.defvjp(
    lambda matrix: (positive_inverse(matrix),) * 2,
    lambda inverse, slope: (-(inverse @ slope @ inverse),),
)
