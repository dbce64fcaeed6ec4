"""BD-CSPN (Liu et al. 2020): shifts the queries, and rectifies the prototypes with the surest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jfsl.learners.prototypes import Prototypes
from jfsl.learners.transductive.base import (
    Columns,
    Episode,
    cosines,
    method,
    on_raw_features,
    unit,
)


class Params(NamedTuple):
    surest: int = 8  # The paper's Z: how many queries each class takes in.
    temperature: float = 10.0  # Its ε.


def shifted(episode: Episode) -> Episode:
    return episode._replace(queries=episode.queries + episode.support_mean() - episode.query_mean())


def nearest(episode: Episode, closeness: Columns) -> Columns:
    return jax.nn.one_hot(episode.masked(closeness).argmax(0), len(closeness), axis=0)


def rectified(episode: Episode, temperature: float = 1.0, surest: int | None = None) -> Prototypes:
    """Means that take in the nearest queries, weighted by their cosines."""
    prototypes = episode.prototypes()
    own, others = (cosines(prototypes, rows) for rows in (episode.support, episode.queries))
    taken = nearest(episode, others) * episode.real
    if surest is not None:
        places = jax.lax.top_k(jnp.where(taken, others, -2), min(surest, len(episode.real)))[1]
        taken *= jax.nn.one_hot(places, len(episode.real)).sum(1)
    weighted = episode._replace(targets=episode.targets * jnp.exp(temperature * (own - 1)))
    return weighted.means(taken * jnp.exp(temperature * (others - 1)))


def solve(params: Params, episode: Episode) -> Columns:
    episode = shifted(episode.unit())
    episode = episode._replace(queries=unit(episode.queries))
    prototypes = rectified(episode, params.temperature, params.surest)
    return params.temperature * cosines(prototypes, episode.queries)


def solve_as_easyfsl(params: None, episode: Episode) -> Columns:
    """It takes in every query, and scores them unshifted."""
    return cosines(rectified(shifted(episode)), episode.queries)


LEARNER = method(solve, Params(), easyfsl=on_raw_features(solve_as_easyfsl, None))
