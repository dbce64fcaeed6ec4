"""Ridge, with the classes' names as further evidence. The support set decides how far they count.

A name's score is its cosine with the image, standardised over the support set. No support image had
a part in it, so even one shot tests the names fairly. Their weight is its posterior mean, under a
prior that most names mean nothing. Classes that have no example are known by their names alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jfsl.learners import ridge
from jfsl.learners.base import (
    Blocks,
    Labels,
    Learner,
    Mask,
    Scores,
    Task,
    Texts,
    class_means,
    cross_entropy,
    has_classmate,
    inverse_root,
    l2_normalise,
    one_hot,
)

_TRUSTS = np.r_[0, np.geomspace(0.25, 8, 11)].astype(np.float32)
_LOWEST = -1e4  # A score that never wins, but is finite.


class TextParams(NamedTuple):
    strong: tuple[bool, ...]  # As in ridge.
    meaningless: float = 0.9  # The prior probability that the names say nothing.
    # The names repeat some of the examples' evidence, so they keep only this share of their weight.
    share: float = 0.5
    one_shot_share: float = 0.75
    scale: float = 120.0  # Of the cosines, for classes without examples.
    margin: float = 2.0  # By which an example's class must beat those classes.
    reach: float = 2.0  # How fast that help fades with the distance from the examples.


class State(NamedTuple):
    images: ridge.Linear
    texts: tuple[Float[Array, "way _dim"] | None, ...]
    weight: Float[Array, ""]  # Of the cosines with the names.
    has_examples: Bool[Array, " way"]
    only_named: Bool[Array, " way"]
    means: Float[Array, "way dim"]  # Of the first block that has a text tower.
    boosts: Float[Array, " way"]


def fit(
    params: TextParams, key: PRNGKeyArray, support: Blocks, labels: Labels, mask: Mask, texts: Texts
) -> State:
    has_examples = one_hot(labels, mask).any(0)
    only_named, known = mask.classes & ~has_examples, mask._replace(classes=has_examples)
    cosines = _cosines(support, texts)
    means = l2_normalise(class_means(_comparable(support, texts), labels, mask))
    if not len(labels):
        width, zeros = sum(block.shape[1] for block in support), jnp.zeros(mask.ways)
        nothing = ridge.Linear(jnp.zeros((width, mask.ways)), zeros, jnp.zeros(len(texts)))
        return State(nothing, texts, jnp.zeros(()), has_examples, only_named, means, zeros)

    compressed = tuple(map(ridge.compress, support))
    images, held_out, _ = ridge.fit_in_full(
        ridge.RidgeParams(params.strong), compressed, labels, known
    )
    # Some names are close to every image, and some images to every name.
    usual = mask.support @ cosines / mask.support.sum()
    centred = cosines - usual
    centred = (centred - (centred @ has_examples / has_examples.sum())[:, None]) * has_examples
    spread = inverse_root(
        mask.support @ (centred**2).sum(1) / mask.support.sum() / has_examples.sum()
    )
    share = jnp.where(has_classmate(labels, mask).any(), params.share, params.one_shot_share)
    weight = share * spread * _trust(params, spread * centred, labels, known)
    sharpness = jnp.ones(())
    if held_out:
        sharpness, factor = _balance(held_out, weight * centred[held_out.rows])
        weight *= factor
    images = ridge.Linear(
        sharpness * images.weights, sharpness * images.bias - weight * usual, images.shares
    )

    rivals = jnp.where(only_named, cosines, -1).max(1, keepdims=True)
    leads = params.scale * jnp.diag(class_means(cosines - rivals, labels, mask))
    boosts = jnp.maximum(params.margin - leads, 0) * has_examples
    return State(images, texts, weight, has_examples, only_named, means, boosts)


def score(params: TextParams, state: State, queries: Blocks) -> Scores:
    cosines, compressed = _cosines(queries, state.texts), tuple(map(ridge.compress, queries))
    scores = ridge.score(ridge.RidgeParams(params.strong), state.images, compressed)
    scores = jnp.where(state.has_examples, scores + state.weight * cosines, _LOWEST)
    # The names decide whether an image is of a class with examples, and the examples of which.
    nearness = jnp.exp(params.reach * (_comparable(queries, state.texts) @ state.means.T - 1))
    by_name = params.scale * cosines + state.boosts * nearness
    together = jax.nn.logsumexp(jnp.where(state.has_examples, by_name, _LOWEST), 1, keepdims=True)
    shared = jnp.where(state.has_examples, together + jax.nn.log_softmax(scores), _LOWEST)
    return jnp.where(state.only_named, by_name, shared)


def _comparable(blocks: Blocks, texts: Texts) -> Float[Array, "image dim"]:
    return next(block for block, text in zip(blocks, texts, strict=True) if text is not None)


def _cosines(blocks: Blocks, texts: Texts) -> Float[Array, "image way"]:
    pairs = zip(blocks, texts, strict=True)
    return jnp.stack([block @ text.T for block, text in pairs if text is not None]).mean(0)


def _log_likelihood(logits: Float[Array, "support way"], labels: Labels, mask: Mask) -> Array:
    """A mask with no images gives no evidence."""
    return -jnp.nan_to_num(cross_entropy(logits, labels, mask)) * mask.support.sum()


def _trust(
    params: TextParams, scores: Float[Array, "support way"], labels: Labels, mask: Mask
) -> Array:
    """The posterior mean of the weight under which the names alone explain the labels."""
    others = np.full(len(_TRUSTS) - 1, (1 - params.meaningless) / (len(_TRUSTS) - 1))
    evidence = jax.vmap(lambda trust: _log_likelihood(trust * scores, labels, mask))(_TRUSTS)
    return jax.nn.softmax(evidence + np.log(np.r_[params.meaningless, others])) @ _TRUSTS


def _balance(held_out: ridge.HeldOut, names: Float[Array, "held way"]) -> Float[Array, " 2"]:
    """Posterior factors for ridge's held-out scores and for the names, now that both count."""
    grid = np.stack(np.meshgrid(np.linspace(-1, 0.5, 7), np.linspace(-1.5, 1, 6)), -1).reshape(
        -1, 2
    )

    def log_posterior(shifts: Array) -> Array:
        logits = jnp.exp(shifts[0]) * held_out.scores + jnp.exp(shifts[1]) * names
        return _log_likelihood(logits, held_out.labels, held_out.mask) - 2 * shifts @ shifts

    return jnp.exp(jax.nn.softmax(jax.vmap(log_posterior)(jnp.asarray(grid))) @ grid)


def _params(task: Task) -> TextParams:
    params = TextParams(ridge.params_for(task).strong)
    # One image of one extractor is the weakest evidence that examples can give.
    return params._replace(one_shot_share=1.0) if len(task.blocks) == 1 else params


LEARNER = Learner(
    fit,
    score,
    _params,
    "blocks",
    l2_normalise,
    lambda params, state: state.images.shares,
    reads_names=True,
)
