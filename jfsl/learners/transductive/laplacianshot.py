"""LaplacianShot (Ziko et al. 2020): the nearest prototype, as far as neighbouring queries agree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jfsl.learners.prototypes import Prototypes
from jfsl.learners.transductive import bdcspn
from jfsl.learners.transductive.base import (
    Columns,
    Episode,
    closeness,
    cosines,
    method,
    on_raw_features,
    squared_norms,
)


class Params(NamedTuple):
    steps: int = 20
    knn: int = 3  # A query counts as one of its own neighbours.
    weight: float = 0.7  # The paper's λ, which it chooses on validation classes.


def solve(params: Params, episode: Episode) -> Columns:
    """The authors' code rectifies in its own way, and scores the shifted queries.

    Its prototypes are not of unit length, which is harmless only on centred features.
    """
    episode = bdcspn.shifted(episode.unit().centred().unit())
    logits = 10 * cosines(episode.prototypes(), rows := episode.rows)
    taken = bdcspn.nearest(episode, logits) * jnp.hstack([episode.targets.sum(0), episode.real])
    shares = taken * episode.softmax(logits) / jnp.maximum(taken.sum(1, keepdims=True), 1)
    return _propagate(params, episode, shares @ rows)


def solve_as_easyfsl(params: Params, episode: Episode) -> Columns:
    return _propagate(params, episode, bdcspn.rectified(bdcspn.shifted(episode)))


def _propagate(params: Params, episode: Episode, prototypes: Prototypes) -> Columns:
    """It takes all steps. The authors stop once their bound moves by under a millionth."""
    unary, neighbours = closeness(prototypes, episode.queries), _neighbours(params, episode)

    def step(_: int, logits: Columns) -> Columns:
        # The last row stands for no neighbour.
        assigned = jnp.pad(episode.softmax(logits).T, ((0, 1), (0, 0)))
        return unary + params.weight * jnp.transpose(sum(assigned[own] for own in neighbours))

    return jax.lax.fori_loop(0, params.steps, step, unary) if neighbours else unary


def _neighbours(params: Params, episode: Episode) -> list[Int[Array, " query"]]:
    count, queries, found = len(episode.real), episode.queries, []
    others = episode.real & ~jnp.eye(count, dtype=bool)
    near = jnp.where(others, 2 * queries @ queries.T - squared_norms(queries), -jnp.inf)
    for _ in range(params.knn - 1):  # A few passes are faster than sorting.
        found.append(jnp.where(near.max(1) > -jnp.inf, near.argmax(1), count))
        near = jnp.where(jnp.arange(count) == found[-1][:, None], -jnp.inf, near)
    return found


LEARNER = method(solve, Params(), easyfsl=on_raw_features(solve_as_easyfsl, Params()))
