"""OSLO (Boudiaf et al. 2023): refits the prototypes to the queries that seem to be inliers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jfsl.learners.transductive.base import Columns, Episode, method, products, unit


class Params(NamedTuple):
    steps: int = 2
    inlier_temperature: float = 0.05
    temperature: float = 0.1


def solve(params: Params, episode: Episode) -> tuple[Columns, Float[Array, " query"]]:
    """Its confidence is the log odds that a query is an inlier."""
    episode = episode.unit().centred().unit()
    cosines = products(unit(episode.prototypes()), episode.queries)
    assigned, odds = episode.softmax(jnp.zeros_like(cosines)), jnp.zeros(len(episode.real))
    for _ in range(params.steps):
        odds = jnp.sum(assigned * cosines, 0) / params.inlier_temperature
        assigned = episode.softmax(jax.nn.sigmoid(odds) * cosines / params.temperature)
        cosines = products(unit(episode.means(jax.nn.sigmoid(odds) * assigned)), episode.queries)
    return cosines / params.temperature, odds


LEARNER = method(solve, Params())
