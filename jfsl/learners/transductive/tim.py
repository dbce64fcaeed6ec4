"""TIM (Boudiaf et al. 2020): moves the prototypes to maximise the queries' mutual information."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jfsl.learners.base import inverse_root
from jfsl.learners.prototypes import Prototypes, descend
from jfsl.learners.transductive.base import (
    Columns,
    Episode,
    closeness,
    cosines,
    entropy,
    method,
    on_raw_features,
    unit,
)

Logits = Callable[[Columns, Float[Array, "way 1"]], Columns]  # From products and squared norms.


class Params(NamedTuple):
    """The weights are those of the support's cross-entropy, and of the queries' two entropies."""

    steps: int = 1000
    lr: float = 1e-4
    temperature: float = 15.0
    support_weight: float = 0.1
    marginal_weight: float = 1.0
    conditional_weight: float = 0.1


def maximise(
    params: Any, episode: Episode, rows: Array, logits: Logits, entropy: Callable[[Array], Array]
) -> Prototypes:
    def loss(products: Columns, squared_norms: Array) -> Array:
        own, others = episode.log_softmax(params.temperature * logits(products, squared_norms))
        marginal = jnp.log(episode.over_queries(jnp.exp(others)) + 1e-12)
        return (
            params.support_weight * episode.cross_entropy(own)
            - params.marginal_weight * entropy(marginal)
            + params.conditional_weight * episode.over_queries(entropy(others))
        )

    return descend(loss, rows, episode.prototypes(), params.steps, params.lr)


def solve(params: Any, episode: Episode, entropy: Callable[[Array], Array] = entropy) -> Columns:
    """TIM-GD."""
    episode = episode.unit()
    prototypes = maximise(params, episode, episode.rows, lambda p, norms: p - norms / 2, entropy)
    return params.temperature / 2 * closeness(prototypes, episode.queries)


def solve_as_easyfsl(params: Params, episode: Episode) -> Columns:
    rows = unit(episode.rows)
    prototypes = maximise(params, episode, rows, lambda p, norms: p * inverse_root(norms), entropy)
    return params.temperature * cosines(prototypes, episode.queries)


def solve_by_adm(params: Params, episode: Episode) -> Columns:
    """TIM-ADM, whose steps have a closed form and need no rate."""
    episode, (a, b, c) = episode.unit(), params[3:]
    rows, own = episode.rows, episode.targets.sum(0)
    weights = jnp.hstack([own * a / (1 + c), episode.real * own.sum() / episode.real.sum()])

    def step(_: int, prototypes: Prototypes) -> Prototypes:
        predicted = episode.softmax(params.temperature / 2 * closeness(prototypes, rows))
        wanted = predicted[:, len(own) :] ** (1 + c)
        wanted /= (episode.over_queries(wanted)[:, None] + 1e-30) ** (b / (1 + b))
        targets = jnp.hstack([episode.targets, wanted / wanted.sum(0)])
        pulls, total = weights * (targets - predicted), targets @ weights + 1e-12
        return prototypes + (pulls @ rows - pulls.sum(1)[:, None] * prototypes) / total[:, None]

    prototypes = jax.lax.fori_loop(0, params.steps, step, episode.prototypes())
    return params.temperature / 2 * closeness(prototypes, episode.queries)


LEARNER = method(
    solve,
    Params(),
    adm=method(solve_by_adm, Params(steps=150)),
    easyfsl=on_raw_features(solve_as_easyfsl, Params(50, temperature=10.0, support_weight=1.0)),
)
