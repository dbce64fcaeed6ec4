"""Class-balanced ridge regression with an intercept, and its exact leave-one-out predictions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jfsl.learners.base import Labels, Mask, one_hot

LeftOut = Float[Array, "support way"]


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

    def variance(self, rows: Float[Array, "support dim"]) -> Array:
        return self.mean(jnp.sum(self.centre(rows) ** 2, axis=1))

    def left_out(self, residuals: LeftOut, leverage: Float[Array, " support"]) -> LeftOut:
        """What a fit without each image predicts for it. `leverage` is without the intercept's."""
        freedom = 1 - leverage - self.weights / self.weights.sum()
        return self.targets - residuals / jnp.maximum(freedom, 1e-6)[:, None]


def solve(
    centred: Float[Array, "support dim"], problem: Problem, penalty: Array
) -> tuple[Float[Array, "dim way"], LeftOut]:
    """Solves in the smaller of sample and feature space. `penalty` is relative to the variance."""
    if len(centred) <= centred.shape[1]:
        coefficients, left_out = solve_dual(centred @ centred.T, problem, penalty)
        return centred.T @ coefficients, left_out
    root = jnp.sqrt(problem.weights)[:, None]
    rows = root * centred
    ridge = _absolute(penalty, jnp.sum(rows**2) / problem.weights.sum())
    diagonal = jnp.arange(rows.shape[1])
    factor = jax.lax.linalg.cholesky(
        (rows.T @ rows).at[diagonal, diagonal].add(ridge), symmetrize_input=False
    )
    whitened = jax.scipy.linalg.solve_triangular(factor, rows.T, lower=True)
    projected = whitened @ (root * problem.targets)
    residuals = problem.targets - whitened.T @ projected / jnp.where(root > 0, root, 1)
    solution = jax.scipy.linalg.solve_triangular(factor, projected, trans="T", lower=True)
    return solution, problem.left_out(residuals, jnp.sum(whitened**2, axis=0))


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


@jax.custom_jvp
def positive_inverse(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    half = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(matrix)), lower=True)
    return half.T @ half


@positive_inverse.defjvp
def _positive_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Two products are much faster than differentiating through the factorisation.
    inverse = positive_inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
