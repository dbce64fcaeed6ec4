"""The classes' shares and the minimum accuracy, where the truth is known."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from conftest import clusters

from jfsl import FewShotClassifier, InputError
from jfsl.classifier import class_shares, decisions
from jfsl.classifier.review import Review

CLASSES = np.array(["good", "hair_crack", "a=b"])


def exact_chances(rng, labels, apart=2.0):
    """Bayes' own probabilities for three Gaussian classes of equal shares."""
    points = apart * np.eye(3)[labels] + rng.normal(size=(len(labels), 3))
    return scipy.special.softmax(apart * points, axis=1)


@pytest.mark.parametrize(
    "given",
    [
        "good=0.9",
        "good = 90%, Hair Crack=5%",
        "good=900,hair_crack=50,a=b=50",
        {"good": 0.9, "a=b": 5e-2},
    ],
)
def test_shares_can_be_written_in_several_ways(given):
    np.testing.assert_allclose(class_shares.parse(given, CLASSES), [0.9, 0.05, 0.05])


@pytest.mark.parametrize(
    "given", ["god=0.9", "good=90", "good=0", "good=0,9", "", "good=.1,Good=.2", {"good": np.nan}]
)
def test_unclear_shares_are_refused(given):
    with pytest.raises(InputError):
        class_shares.parse(given, CLASSES)


def test_the_estimate_finds_the_true_shares():
    rng, shares = np.random.default_rng(0), [0.9, 0.08, 0.02]
    chances = exact_chances(rng, rng.choice(3, 20_000, p=shares))
    assert chances.mean(0)[0] < 0.8
    np.testing.assert_allclose(class_shares.estimate(chances, np.ones(3) / 3), shares, atol=0.01)


def threshold(chances, labels, groups, accuracy):
    review = Review(np.arange(len(labels)), labels, groups, chances)
    return decisions._threshold(review, np.ones(len(labels)), accuracy)


def test_the_threshold_is_the_lowest_that_passes_a_binomial_test():
    rng = np.random.default_rng(0)
    chances = exact_chances(rng, labels := rng.integers(3, size=300))
    sure, right = chances.max(1), chances.argmax(1) == labels
    tests = {
        t: scipy.stats.binom.sf(right[sure >= t].sum() - 1, np.sum(sure >= t), 0.9) for t in sure
    }
    expected = min(t for t, p in tests.items() if p <= decisions.RISK)
    assert threshold(chances, labels, np.arange(300), 0.9) == (expected, 300)
    # Copies of an example are no further evidence.
    twice = np.tile(np.arange(300), 2)
    assert threshold(chances[twice], labels[twice], twice, 0.9) == (expected, 300)


def test_the_promise_holds_in_most_draws():
    rng, holds, kept = np.random.default_rng(0), [], []
    new = exact_chances(rng, truth := rng.integers(3, size=20_000))
    for _ in range(200):
        chances = exact_chances(rng, labels := rng.integers(3, size=200))
        sure = new.max(1) >= threshold(chances, labels, np.arange(200), 0.95)[0]
        holds.append(np.sum(new.argmax(1)[sure] == truth[sure]) >= 0.95 * sure.sum())
        kept.append(sure.mean())
    assert np.mean(holds) >= 0.9 and np.mean(kept) > 0.3


@pytest.mark.slow
def test_a_classifier_reviews_counts_and_says_how_many_examples_it_needs(tmp_path):
    features, labels = clusters(4, 500, widths=(40,), signal=0.5)
    rows, examples = features["block0"], np.arange(2000) % 500 < 40
    FewShotClassifier().fit(rows[examples], labels[examples]).save(tmp_path / "model")
    classifier, rows, labels = (
        FewShotClassifier.load(tmp_path / "model"),
        rows[~examples],
        labels[~examples],
    )
    right, kept = classifier.predict(rows) == labels, ~classifier.needs_review(rows, 0.95)
    # One draw may miss the promise. The test above counts how often.
    assert right[kept].mean() > right.mean() + 0.02 and kept.mean() > 0.4
    with pytest.warns(UserWarning, match="at least 299 .* has 160"):
        assert classifier.needs_review(rows, 0.99).all()

    pile = (labels == 0) | (np.arange(len(labels)) % 20 == 0)
    for shares in ({0: 0.87}, "estimate"):
        assert np.mean(classifier.predict(rows[pile], shares) == labels[pile]) > right[pile].mean()
    counts = classifier.predict_proba(rows[pile], "estimate").sum(0)
    plain, true = np.bincount(classifier.predict(rows[pile])), np.bincount(labels[pile])
    assert np.abs(counts - true).sum() < 0.7 * np.abs(plain - true).sum()
