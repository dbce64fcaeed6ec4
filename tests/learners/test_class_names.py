"""The learners that read class names, on synthetic features and texts."""

import functools

import jax
import numpy as np
import pytest
from conftest import large_but
from scipy.special import softmax

from jfsl.learners import vision_language
from jfsl.learners.base import Extras, Mask, Task, Validation
from jfsl.learners.registry import LEARNERS

WAYS, DIM = 8, 32


def unit(x):
    return (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(np.float32)


def episode(shots, seed=0, views=0):
    """Texts lie near their classes' centres, and all images share one direction, as CLIP's do."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(WAYS, DIM))
    labels, answers = (np.repeat(np.arange(WAYS), n).astype(np.int32) for n in (shots, 40))
    support, queries = (
        2 + centres[own] + 2 * rng.normal(size=(len(own), DIM)) for own in (labels, answers)
    )
    crops = [support + 0.5 * rng.normal(size=support.shape) for _ in range(views)]
    texts = centres + 0.4 * rng.normal(size=centres.shape)
    texts = unit(texts - texts.mean(1, keepdims=True) + 12 * (-1) ** np.arange(DIM))
    return tuple(map(unit, (support, *crops))), labels, unit(queries), answers, texts


@functools.cache
def scorer(name):
    learner = LEARNERS[name].learner

    def scores(support, labels, mask, texts, queries):
        params, key = learner.params(Task(mask.ways, ("block",))), jax.random.key(0)
        state = learner.fitted(
            params, key, tuple(map(learner.transform, support)), labels, mask, Extras((texts,))
        )
        return learner.score(params, state, (learner.transform(queries),))

    return jax.jit(scores)


def scores_of(name, support, labels, queries, texts):
    mask = Mask(np.ones(len(labels), bool), np.ones(WAYS, bool))
    return np.asarray(scorer(name)(support, labels, mask, texts, queries))


def accuracy(name, shots, rename=lambda texts, rng: texts):
    right = []
    for seed in range(30):
        support, labels, queries, answers, texts = episode(shots, seed)
        texts = rename(texts, np.random.default_rng(seed))
        right.append(scores_of(name, support, labels, queries, texts).argmax(1) == answers)
    return 100 * np.mean(right)


def tip_adapter(support, labels, queries, texts, alpha, beta):
    keys = unit(np.mean(support[1:], axis=0))
    return (
        100 * queries @ texts.T
        + alpha * np.exp(beta * (queries @ keys.T - 1)) @ np.eye(WAYS)[labels]
    )


def gda(support, labels, queries, texts, alpha):
    x, y = np.vstack(support[1:]).astype(float), np.tile(labels, len(support) - 1)
    means = np.stack([x[y == label].mean(0) for label in range(WAYS)])
    covariance = np.cov((x - means[y]).T)
    precision = DIM * np.linalg.pinv((len(x) - 1) * covariance + covariance.trace() * np.eye(DIM))
    gaussian = queries @ precision @ means.T - np.einsum("kd,de,ke->k", means, precision, means) / 2
    return 100 * queries @ texts.T + alpha * gaussian


def test_at_one_shot_the_published_formulas_hold_with_their_defaults():
    support, labels, queries, _, texts = episode(1, views=10)
    given = support, labels, queries, texts
    np.testing.assert_allclose(scores_of("zero_shot", *given), 100 * queries @ texts.T, atol=1e-4)
    np.testing.assert_allclose(
        scores_of("tip_adapter", *given), tip_adapter(*given, 1, 5.5), atol=1e-4
    )
    expected = gda(*given, vision_language.GdaParams().alpha)
    np.testing.assert_allclose(scores_of("gda", *given), expected, atol=1e-3 * abs(expected).max())


@pytest.mark.large
@pytest.mark.parametrize("name", ["tip_adapter", "gda"])
def test_tuning_on_the_support_set_overrules_misleading_names(name):
    support, labels, queries, answers, texts = episode(12, views=10)
    given = support, labels, queries, np.roll(texts, 1, 0)
    assert (scores_of("zero_shot", *given).argmax(1) == answers).mean() < 0.05
    assert (scores_of(name, *given).argmax(1) == answers).mean() > 0.6


@pytest.mark.parametrize("shots", large_but((1,), (1, 5)))
def test_good_names_help_and_meaningless_or_misleading_ones_cost_nothing(shots):
    without = accuracy("ridge", shots)
    assert accuracy("ridge_text", shots) > without + (20 if shots == 1 else 4)
    assert accuracy("ridge_text", shots, lambda texts, rng: np.roll(texts, 1, 0)) > without - 0.5
    noise = accuracy("ridge_text", shots, lambda texts, rng: unit(rng.normal(size=texts.shape)))
    assert noise > without - 0.5


@pytest.mark.parametrize("known", large_but((0, 4), (0, 1, 4)))
def test_classes_without_examples_are_found_by_name(known):
    (support,), labels, queries, answers, texts = episode(3)
    kept = labels < known
    scores = scores_of("ridge_text", (support[kept],), labels[kept], queries, texts)
    right = scores.argmax(1) == answers
    assert np.isfinite(scores).all() and right[answers >= known].mean() > 0.55
    assert not known or right[answers < known].mean() > 0.55


@pytest.mark.large
@pytest.mark.parametrize("name", ["ridge_text", "tip_adapter", "gda"])
def test_padding_changes_nothing(name):
    support, labels, queries, _, texts = episode(3, views=LEARNERS[name].learner.views or 0)
    expected = softmax(scores_of(name, support, labels, queries, texts), 1)
    padded = tuple(np.vstack([block, block[:5]]) for block in support)
    mask = Mask(np.arange(len(labels) + 5) < len(labels), np.arange(WAYS + 2) < WAYS)
    given = padded, np.r_[labels, labels[-5:]], mask, np.vstack([texts, texts[:2]]), queries
    np.testing.assert_allclose(softmax(scorer(name)(*given)[:, :WAYS], 1), expected, atol=2e-3)


@pytest.mark.parametrize("name", ["tip_adapter", "gda"])
def test_validation_images_choose_the_settings_even_at_one_shot(name):
    support, labels, queries, answers, texts = episode(1, views=vision_language.VIEWS)
    learner, mask = LEARNERS[name].learner, Mask(np.ones(WAYS, bool), np.ones(WAYS, bool))
    params, misleading = learner.params(None), (np.roll(texts, 1, 0),)

    def accuracy(validation):
        state = jax.jit(functools.partial(learner.fitted, params, None))(
            support, labels, mask, Extras(misleading, validation)
        )
        return np.mean(learner.score(params, state, (queries[1::2],)).argmax(1) == answers[1::2])

    assert accuracy(Validation((queries[::2],), answers[::2])) > accuracy(None) + 0.15
