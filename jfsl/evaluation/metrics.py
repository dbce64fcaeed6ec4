"""One episode's figures. Each is NaN if a score that it rests on is."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jfsl.data.samplers.episodes import UNKNOWN

Labels = Int[Array, " query"]


def accuracy(scores: Float[Array, "*result query way"], labels: Labels) -> Float[Array, "*result"]:
    right = jnp.where(jnp.isnan(scores).any(-1), jnp.nan, scores.argmax(-1) == labels)
    return jnp.where(labels >= 0, right, 0).sum(-1) / (labels >= 0).sum()


def auroc(confidence: Float[Array, "*result query"], labels: Labels) -> Float[Array, "*result"]:
    """How often a query of a known class gets more confidence than one of an unknown class."""
    pairs = (labels >= 0)[:, None] & (labels == UNKNOWN)
    ahead = (jnp.sign(confidence[..., None] - confidence[..., None, :]) + 1) / 2
    return jnp.where(pairs, ahead, 0).sum((-2, -1)) / pairs.sum()
