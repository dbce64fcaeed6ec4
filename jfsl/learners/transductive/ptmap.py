"""PT-MAP (Hu et al. 2021): moves the prototypes towards an assignment with equal class shares.

Its power transform discards negative values, so it does not suit a transformer's features.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jfsl.learners.prototypes import Prototypes
from jfsl.learners.transductive.base import Columns, Episode, closeness, method, on_raw_features

# The authors' tolerance is 1e-6, which float32's rounding often keeps them from reaching.
_MOST_ROUNDS, _TOLERANCE = 1000, 1e-4


class Params(NamedTuple):
    steps: int = 20
    lr: float = 0.2
    sharpness: float = 10.0  # The paper's λ.
    power: float = 0.5


def solve(params: Params, episode: Episode) -> Columns:
    episode = _powered(params, episode).unit()
    support, queries = (
        episode.support - episode.support_mean(),
        episode.queries - episode.query_mean(),
    )
    return _transport(params, episode._replace(support=support, queries=queries).unit())


def solve_as_easyfsl(params: Params, episode: Episode) -> Columns:
    return _transport(params, _powered(params, episode))


def _powered(params: Params, episode: Episode) -> Episode:
    support, queries = (jnp.maximum(x, 0) + 1e-6 for x in (episode.support, episode.queries))
    return episode._replace(support=support**params.power, queries=queries**params.power)


def _transport(params: Params, episode: Episode) -> Columns:
    def assign(prototypes: Prototypes, biases: Array) -> tuple[Columns, Array]:
        logits = params.sharpness * closeness(prototypes, episode.queries)
        biases += _balancing(episode, logits + biases[:, None])
        return logits + biases[:, None], biases

    def step(_: int, carry: PyTree) -> PyTree:
        logits, biases = assign(*carry)
        return carry[0] + params.lr * (episode.means(episode.softmax(logits)) - carry[0]), biases

    start = episode.prototypes(), jnp.zeros(len(episode.classes))
    return assign(*jax.lax.fori_loop(0, params.steps, step, start))[0]


def _balancing(episode: Episode, logits: Columns) -> Float[Array, " way"]:
    """Sinkhorn's biases, under which every class gets as many queries as any other."""
    plan, share = episode.softmax(logits) + 1e-30, episode.real.sum() / episode.classes.sum()
    plan *= episode.classes[:, None]

    def scale(carry: PyTree) -> PyTree:
        factors, _, rounds = carry
        totals = jnp.sum(plan * episode.real / jnp.sum(factors[:, None] * plan, 0), 1)
        scaled = jnp.where(episode.classes, share / totals, 1)
        return scaled, jnp.abs(scaled / factors - 1).max(), rounds + 1

    start = jnp.ones(len(plan)), jnp.inf, 0
    factors, *_ = jax.lax.while_loop(
        lambda c: (c[1] > _TOLERANCE) & (c[2] < _MOST_ROUNDS), scale, start
    )
    return jnp.log(factors)


LEARNER = method(solve, Params(), easyfsl=on_raw_features(solve_as_easyfsl, Params(steps=10)))
