"""Transductive fine-tuning (Dhillon et al. 2020) of the prototypes, on a frozen network."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jfsl.learners.base import inverse_root
from jfsl.learners.prototypes import descend
from jfsl.learners.transductive.base import (
    Columns,
    Episode,
    entropy,
    method,
    on_raw_features,
    products,
    squared_norms,
)


class Params(NamedTuple):
    steps: int = 25
    lr: float = 5e-5
    temperature: float = 1.0


def solve_as_easyfsl(params: Params, episode: Episode) -> Columns:
    own_norms = squared_norms(rows := episode.rows)

    def logits(products: Columns, norms: Array) -> Columns:
        squared = own_norms - 2 * products + norms
        # At one shot a prototype starts on its image, where the distance has no slope.
        squared = jnp.where(squared > 1e-6 * own_norms, squared, 0)
        return -params.temperature * squared * inverse_root(squared)

    def loss(products: Columns, norms: Array) -> Array:
        own, others = episode.log_softmax(logits(products, norms))
        return episode.cross_entropy(own) + episode.over_queries(entropy(others))

    found = descend(loss, rows, episode.prototypes(), params.steps, params.lr)
    return logits(products(found, rows), squared_norms(found)[:, None])[:, len(episode.support) :]


def solve(params: Params, episode: Episode) -> Columns:
    return solve_as_easyfsl(params, episode.unit())


LEARNER = method(solve, Params(), easyfsl=on_raw_features(solve_as_easyfsl, Params()))
