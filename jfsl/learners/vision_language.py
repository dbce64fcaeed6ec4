"""Published methods that read class names: zero-shot, Tip-Adapter and GDA.

They follow Radford et al. 2021, Zhang et al. 2022 and Wang et al. 2024. The last two papers choose
their settings on further labelled images of the same classes. An episode has none, so here support
images are held out in turn. With one shot nothing can be held out, and the defaults stand.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jfsl.learners.base import Blocks, Labels, Learner, Mask, Scores, Texts, l2_normalise, one_hot
from jfsl.learners.least_squares import positive_inverse

SCALE = 100.0  # Of the cosines with the texts.
VIEWS = 10
_FOLDS = 4


class TipParams(NamedTuple):
    alpha: float = 1.0
    beta: float = 5.5
    largest: float = 50.0  # Of both, in the search.


class GdaParams(NamedTuple):
    alpha: float = 1e-3  # The paper has no default. This one did best on other classes.


class Linear(NamedTuple):
    weights: Float[Array, "dim way"]
    bias: Float[Array, " way"]


class Cache(NamedTuple):
    zero_shot: Linear
    keys: Float[Array, "support dim"]
    values: Float[Array, "support way"]  # One-hot, times alpha.
    beta: Float[Array, ""]


def fit_zero_shot(
    params: object, key: PRNGKeyArray, support: Blocks, labels: Labels, mask: Mask, texts: Texts
) -> Linear:
    assert texts[0] is not None
    return Linear(SCALE * texts[0].T, jnp.zeros(mask.ways))


def score_linear(params: object, state: Linear, queries: Blocks) -> Scores:
    return queries[0] @ state.weights + state.bias


def fit_tip_adapter(
    params: TipParams, key: PRNGKeyArray, support: Blocks, labels: Labels, mask: Mask, texts: Texts
) -> Cache:
    zero_shot, members = (
        fit_zero_shot(params, key, support, labels, mask, texts),
        one_hot(labels, mask),
    )
    keys, counts = l2_normalise(jnp.stack(support[1:]).mean(0)), members.sum(0)
    alphas, betas = (
        np.linspace(0.1, params.largest, n, endpoint=False, dtype="f4") for n in (20, 200)
    )
    distances, prior = 1 - support[0] @ keys.T, score_linear(params, zero_shot, support)
    # Without its own key, an image's class would have one key fewer than the others.
    makeup = 1 + members / jnp.maximum(counts - 1, 1)

    def right(beta: Array) -> Float[Array, " alpha"]:
        cached = (jnp.exp(-beta * distances) * (1 - jnp.eye(len(keys)))) @ members * makeup
        return _right(prior + alphas[:, None, None] * cached, labels, mask)

    best = jax.lax.map(right, betas).argmax()
    found = jnp.asarray(alphas)[best % len(alphas)], jnp.asarray(betas)[best // len(alphas)]
    alpha, beta = jnp.where(counts.max() > 1, jnp.array(found), jnp.array(params[:2]))
    return Cache(zero_shot, keys, alpha * members, beta)


def score_tip_adapter(params: TipParams, state: Cache, queries: Blocks) -> Scores:
    cached = jnp.exp(-state.beta * (1 - queries[0] @ state.keys.T)) @ state.values
    return score_linear(params, state.zero_shot, queries) + cached


def fit_gda(
    params: GdaParams, key: PRNGKeyArray, support: Blocks, labels: Labels, mask: Mask, texts: Texts
) -> Linear:
    zero_shot, members = (
        fit_zero_shot(params, key, support, labels, mask, texts),
        one_hot(labels, mask),
    )
    views, alpha = jnp.stack(support[1:]), jnp.asarray(params.alpha)
    if len(labels) > mask.ways:
        shots, several = (members.cumsum(0) * members).sum(1), members @ members.sum(0) > 1

        def held_out(fold: Array) -> Scores:
            out = (several & (shots % _FOLDS == fold))[:, None]
            return out * score_linear(params, _discriminant(views, members * ~out), support)

        gaussian = jax.lax.map(held_out, jnp.arange(_FOLDS)).sum(0)
        alphas, prior = jnp.logspace(-4, 2, 7), score_linear(params, zero_shot, support)
        best = _right(prior + alphas[:, None, None] * gaussian, labels, mask).argmax()
        alpha = jnp.where(several.any(), alphas[best], alpha)
    return jax.tree.map(lambda a, b: a + alpha * b, zero_shot, _discriminant(views, members))


def _discriminant(views: Float[Array, "view support dim"], members: Array) -> Linear:
    """Gaussians with one shrunk covariance. The equal priors change no ranking."""
    means = members.T @ views.mean(0) / jnp.maximum(members.sum(0), 1)[:, None]
    real, dim = members.sum(1, keepdims=True), views.shape[2]
    centred = ((views - members @ means) * real).reshape(-1, dim)
    scatter = centred.T @ centred
    shrinkage = jnp.trace(scatter) / (len(views) * real.sum() - 1) + 1e-6
    weights = dim * positive_inverse(scatter + shrinkage * jnp.eye(dim)) @ means.T
    return Linear(weights, -jnp.sum(means.T * weights, axis=0) / 2)


def _right(scores: Float[Array, "setting support way"], labels: Labels, mask: Mask) -> Array:
    """How many support images each setting gets right, among those that have a classmate."""
    members = one_hot(labels, mask)
    guesses = jnp.where(mask.classes, scores, -jnp.inf).argmax(-1)
    return ((guesses == labels) & (members @ members.sum(0) > 1)).sum(-1)


ZERO_SHOT = Learner(
    fit_zero_shot, score_linear, input="blocks", transform=l2_normalise, reads_names=True, views=0
)
GDA = dataclasses.replace(ZERO_SHOT, fit=fit_gda, params=lambda task: GdaParams(), views=VIEWS)
TIP_ADAPTER = dataclasses.replace(
    GDA, fit=fit_tip_adapter, score=score_tip_adapter, params=lambda task: TipParams()
)
