"""Published methods that read class names: zero-shot, Tip-Adapter and GDA.

They follow Radford et al. 2021, Zhang et al. 2022 and Wang et al. 2024. The last two papers choose
their settings on further labelled images of the same classes. Where a protocol has none, support
images are held out in turn. With one shot nothing can be held out, and the defaults stand.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jfsl.learners.base import (
    Blocks,
    Labels,
    Learner,
    Mask,
    Scores,
    Texts,
    Validation,
    has_classmate,
    l2_normalise,
    one_hot,
    shot_numbers,
)
from jfsl.learners.least_squares import positive_inverse

SCALE = 100.0  # Of the cosines with the texts.
VIEWS = 10
_FOLDS = 4


class TipParams(NamedTuple):
    alpha: float = 1.0
    beta: float = 5.5
    largest: float = 50.0  # Of both, in the search.
    tune: bool = True


class GdaParams(NamedTuple):
    alpha: float = 1e-3  # The paper has no default. This one did best on other classes.
    tune: bool = True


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
    params: TipParams,
    key: PRNGKeyArray,
    support: Blocks,
    labels: Labels,
    mask: Mask,
    texts: Texts,
    validation: Validation | None = None,
) -> Cache:
    zero_shot = fit_zero_shot(params, key, support, labels, mask, texts)
    keys, members = l2_normalise(jnp.stack(support[1:]).mean(0)), one_hot(labels, mask)
    alphas, betas = (
        np.linspace(0.1, params.largest, n, endpoint=False, dtype="f4") for n in (20, 200)
    )
    images, answers = validation or (support, labels)
    distances, prior = 1 - images[0] @ keys.T, score_linear(params, zero_shot, images)
    judged = jnp.ones(len(answers), bool) if validation else has_classmate(labels, mask)

    def right(beta: Array) -> Float[Array, " alpha"]:
        affinities = jnp.exp(-beta * distances)
        if validation:
            cached = affinities @ members
        else:  # Without its own key, an image's class would have one key fewer than the others.
            makeup = 1 + members / jnp.maximum(members.sum(0) - 1, 1)
            cached = (affinities * (1 - jnp.eye(len(keys)))) @ members * makeup
        return _right(prior + alphas[:, None, None] * cached, answers, judged, mask)

    best = jax.lax.map(right, betas).argmax()
    found = jnp.asarray(alphas)[best % len(alphas)], jnp.asarray(betas)[best // len(alphas)]
    alpha, beta = jnp.where(judged.any() & params.tune, jnp.array(found), jnp.array(params[:2]))
    return Cache(zero_shot, keys, alpha * members, beta)


def score_tip_adapter(params: TipParams, state: Cache, queries: Blocks) -> Scores:
    cached = jnp.exp(-state.beta * (1 - queries[0] @ state.keys.T)) @ state.values
    return score_linear(params, state.zero_shot, queries) + cached


def fit_gda(
    params: GdaParams,
    key: PRNGKeyArray,
    support: Blocks,
    labels: Labels,
    mask: Mask,
    texts: Texts,
    validation: Validation | None = None,
) -> Linear:
    zero_shot = fit_zero_shot(params, key, support, labels, mask, texts)
    views, members = jnp.stack(support[1:]), one_hot(labels, mask)
    fitted, alpha = _discriminant(views, members), jnp.asarray(params.alpha)
    if params.tune and (validation or len(labels) > mask.ways):
        images, answers = validation or (support, labels)
        judged = jnp.ones(len(answers), bool) if validation else has_classmate(labels, mask)

        def held_out(fold: Array) -> Scores:
            out = (judged & (shot_numbers(labels, mask) % _FOLDS == fold))[:, None]
            return out * score_linear(params, _discriminant(views, members * ~out), support)

        if validation:
            gaussian = score_linear(params, fitted, images)
        else:
            gaussian = jax.lax.map(held_out, jnp.arange(_FOLDS)).sum(0)
        alphas, prior = jnp.logspace(-4, 2, 7), score_linear(params, zero_shot, images)
        best = _right(prior + alphas[:, None, None] * gaussian, answers, judged, mask).argmax()
        alpha = jnp.where(judged.any(), alphas[best], alpha)
    return jax.tree.map(lambda a, b: a + alpha * b, zero_shot, fitted)


def _discriminant(views: Float[Array, "view support dim"], members: Array) -> Linear:
    """Gaussians with one shrunk covariance. The equal priors change no ranking."""
    means = members.T @ views.mean(0) / jnp.maximum(members.sum(0), 1)[:, None]
    real, dim = members.sum(1, keepdims=True), views.shape[2]
    centred = ((views - members @ means) * real).reshape(-1, dim)
    scatter = centred.T @ centred
    shrinkage = jnp.trace(scatter) / (len(views) * real.sum() - 1) + 1e-6
    weights = dim * positive_inverse(scatter + shrinkage * jnp.eye(dim)) @ means.T
    return Linear(weights, -jnp.sum(means.T * weights, axis=0) / 2)


def _right(
    scores: Float[Array, "setting image way"], labels: Array, judged: Array, mask: Mask
) -> Array:
    """How many of the judged images each setting gets right."""
    guesses = jnp.where(mask.classes, scores, -jnp.inf).argmax(-1)
    return ((guesses == labels) & judged).sum(-1)


ZERO_SHOT = Learner(
    fit_zero_shot, score_linear, input="blocks", transform=l2_normalise, reads_names=True, views=0
)
GDA = dataclasses.replace(
    ZERO_SHOT, fit=fit_gda, params=lambda task: GdaParams(), views=VIEWS, tunes=True
)
TIP_ADAPTER = dataclasses.replace(
    GDA, fit=fit_tip_adapter, score=score_tip_adapter, params=lambda task: TipParams()
)
