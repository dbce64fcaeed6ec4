"""α-TIM (Veilleux et al. 2021): TIM with Tsallis' entropy, which tolerates unequal class shares."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jfsl.learners.transductive import tim
from jfsl.learners.transductive.base import Columns, Episode, entropy, method


class Params(NamedTuple):
    steps: int = 1000
    lr: float = 1e-4
    temperature: float = 15.0
    support_weight: float = 1.0
    marginal_weight: float = 1.0
    conditional_weight: float = 1.0
    alpha: float = 0.0  # If 0, the authors': 2 at one shot, 7 from five on, and 5 in between.


def solve(params: Params, episode: Episode) -> Columns:
    shots = episode.targets.sum() / episode.classes.sum()
    alpha = params.alpha or jnp.select([shots < 2, shots < 5], [2.0, 5.0], 7.0)

    def tsallis(log_probabilities: Array) -> Array:
        return (1 - jnp.exp(alpha * log_probabilities).sum(0)) / (alpha - 1)

    return tim.solve(params, episode, entropy if params.alpha == 1 else tsallis)


LEARNER = method(solve, Params())
