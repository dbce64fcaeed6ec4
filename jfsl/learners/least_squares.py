"""Class-balanced ridge regression with an intercept, and its exact leave-one-out predictions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jfsl.learners.base import Labels, Mask, one_hot
from jfsl.runtime import devices
from jfsl.runtime.products import materialised

LeftOut = Float[Array, "support way"]
_PAGE_ROWS, _BAND_ROWS = 1024, 1024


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

    def variance(self, rows: Float[Array, "support dim"]) -> Float[Array, " dim"]:
        if len(rows) <= _PAGE_ROWS:
            return self.mean(self.centre(rows) ** 2)
        # The squares of a tall table would take as much memory again.
        mean, (places, weights) = self.mean(rows), self.pages()
        sums = jax.lax.map(lambda page: page[1] @ (rows[page[0]] - mean) ** 2, (places, weights))
        return sums.sum(0) / self.weights.sum()

    def pages(self) -> tuple[Int[Array, "page row"], Float[Array, "page row"]]:
        """The rows in equal pages, and their weights. Repeats of no weight fill the last page."""
        pages = -(-(count := len(self.weights)) // _PAGE_ROWS)
        places = jnp.arange(pages * -(-count // pages)).reshape(pages, -1)
        return places.clip(max=count - 1), self.weights[places] * (places < count)

    def left_out(self, residuals: LeftOut, leverage: Float[Array, " support"]) -> LeftOut:
        """What a fit without each image predicts for it. `leverage` is without the intercept's."""
        freedom = 1 - leverage - self.weights / self.weights.sum()
        return self.targets - residuals / jnp.maximum(freedom, 1e-6)[:, None]


def solve(
    centred: Callable[[Array | slice], Float[Array, "row dim"]],
    dim: int,
    problem: Problem,
    penalty: Array,
    judged: Array | slice = slice(None),
) -> tuple[Float[Array, "dim way"], Float[Array, "judged way"], Float[Array, "support way"]]:
    """Solves in the smaller of sample and feature space.

    Returns the solution, the `judged` rows' scores when each is left out, and the fitted scores.
    `centred` gives any rows, so that a tall table is held only a page at a time. `penalty` is
    relative to the variance.
    """
    if (count := len(problem.weights)) <= dim:
        x = centred(slice(None))
        coefficients, left_out = solve_dual(kernel := x @ x.T, problem, penalty)
        return x.T @ coefficients, left_out[judged], kernel @ coefficients
    places, weights = problem.pages()
    # The scatter matrix is symmetric, so bands of its upper half take half of the time and memory.
    starts = range(0, dim, _BAND_ROWS)

    def add(sums: PyTree, page: tuple[Array, Array]) -> tuple[PyTree, None]:
        rows, root = page[0], jnp.sqrt(page[1])[:, None]
        x = root * centred(rows)
        columns = materialised(x.T)
        bands = [columns[start : start + _BAND_ROWS] @ x[:, start:] for start in starts]
        return jax.tree.map(jnp.add, sums, (bands, columns @ (root * problem.targets[rows]))), None

    bands = [jnp.zeros((min(dim - start, _BAND_ROWS), dim - start)) for start in starts]
    zeros = bands, jnp.zeros((dim, problem.targets.shape[1]))
    (bands, moments), _ = jax.lax.scan(add, zeros, (places, weights))
    ridge = _absolute(penalty, sum(map(jnp.trace, bands)) / problem.weights.sum())
    factor = _banded_cholesky([band + ridge * jnp.eye(len(band), band.shape[1]) for band in bands])
    solution = _backward(factor, _forward(factor, moments))

    fitted = jax.lax.map(lambda rows: centred(rows) @ solution, places)
    fitted = fitted.reshape(-1, fitted.shape[2])[:count]
    whitened = _forward(factor, centred(judged).T)
    leverage = jnp.zeros(count).at[judged].set(jnp.sum(whitened**2, axis=0)) * problem.weights
    return solution, problem.left_out(problem.targets - fitted, leverage)[judged], fitted


def _banded_cholesky(bands: list[Array]) -> list[Array]:
    """U with UᵀU equal to the matrix. Both are bands of rows, each from its diagonal onwards."""
    factor = []
    while bands:
        (first, *bands), size = bands, len(bands[0])
        corner = jax.lax.linalg.cholesky(first[:, :size], symmetrize_input=False)
        factor.append(own := jax.scipy.linalg.solve_triangular(corner, first, lower=True))
        tails = (own[:, -band.shape[1] :] for band in bands)
        bands = [b - materialised(t[:, : len(b)].T) @ t for b, t in zip(bands, tails, strict=True)]
    return factor


def _forward(factor: list[Array], rest: Float[Array, "dim column"]) -> Float[Array, "dim column"]:
    """Solves Uᵀy = `rest`."""
    parts = []
    for band in factor:
        size = len(band)
        parts.append(jax.scipy.linalg.solve_triangular(band[:, :size], rest[:size], trans="T"))
        rest = rest[size:] - materialised(band[:, size:].T) @ parts[-1]
    return jnp.vstack(parts)


def _backward(factor: list[Array], y: Float[Array, "dim column"]) -> Float[Array, "dim column"]:
    """Solves Ux = y."""
    x = y[:0]
    for band in reversed(factor):
        size = len(band)
        own = y[-band.shape[1] :][:size] - band[:, size:] @ x
        x = jnp.vstack([jax.scipy.linalg.solve_triangular(band[:, :size], own), x])
    return x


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
