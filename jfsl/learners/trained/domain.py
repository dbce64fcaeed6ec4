"""The networks of SUR's banks (Dvornik et al. 2020): cosine classifiers, one per domain.

`domain` trains a whole network. `film` trains only FiLM layers and BatchNorm's statistics on
another domain's network. Both are validated by nearest centroid.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from jfsl.learners import sur
from jfsl.learners.base import Labels, Mask, Scores, inverse_root
from jfsl.learners.options import TrainOptions
from jfsl.learners.trained import baseline
from jfsl.learners.trained.base import Model, Trained
from jfsl.models.layers import Features
from jfsl.models.runs import Recipe
from jfsl.models.state import Weights


def unit(x: Array, axis: int = -1) -> Array:
    return x * inverse_root((x * x).sum(axis, keepdims=True))


class CosineHead(nnx.Module):
    """Cosines with a learned scale. An ensemble has one of each per member, on a first axis."""

    def __init__(self, recipe: Recipe, shape: tuple[int, ...], rngs: nnx.Rngs) -> None:
        members = (recipe.members,) * (recipe.members > 1)
        size = (*members, shape[-1] // recipe.members, recipe.outputs)
        self.directions = nnx.Param(jax.random.normal(rngs.params(), size) * (2 / size[-1]) ** 0.5)
        self.scale = nnx.Param(jnp.full((*members, 1, 1), 10, jnp.float32))

    def __call__(self, x: Float[Array, "... dim"]) -> Float[Array, "... output"]:
        return self.scale[...] * (unit(x) @ unit(self.directions[...], axis=-2))


def fit(model: Model, key: Array, support: Features, labels: Labels, mask: Mask) -> sur.Centroids:
    return sur.fit_centroids(sur.SurParams(), key, (unit(support),), labels, mask)


def score(model: Model, centroids: sur.Centroids, queries: Features) -> Scores:
    return sur.score(sur.SurParams(), centroids, (queries,))


def optimiser(train: TrainOptions, steps: int) -> optax.GradientTransformation:
    """The rate restarts after each validation."""
    period = optax.cosine_decay_schedule(train.lr, train.check_every)
    sgd = optax.sgd(lambda step: period(step % train.check_every), momentum=0.9)
    return optax.chain(optax.add_decayed_weights(7e-4), sgd)


def _learns(name: str) -> bool:
    return name.startswith("head/") or "/film/" in name


def film_optimiser(train: TrainOptions, steps: int) -> optax.GradientTransformation:
    rules = {"learned": optimiser(train, steps), "frozen": optax.set_to_zero()}

    def labels(params: Weights) -> dict[str, str]:
        return {name: "learned" if _learns(name) else "frozen" for name in params}

    return optax.partition(rules, labels)  # type: ignore[arg-type]


DOMAIN = Trained(
    fit,
    score,
    CosineHead,
    baseline.loss,
    optimiser=optimiser,
    episodic=False,
    in_bank=True,
    has_rule=False,
)
FILM = dataclasses.replace(DOMAIN, optimiser=film_optimiser, modulates=True)
