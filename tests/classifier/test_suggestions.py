"""MaxHerding against its definition, and suggesting from Python."""

import itertools

import numpy as np
import pytest
from conftest import clusters, picture
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

import jfsl
from jfsl import FewShotClassifier, InputError
from jfsl.classifier import suggestions
from jfsl.classifier.herding import Herd


@given(st.integers(0, 999), st.integers(0, 4), st.sampled_from([20, 300]))
def test_each_pick_covers_the_most(seed, known, count):
    rows = np.random.default_rng(seed).normal(size=(count + known, 24)).astype("f4")
    points = normalize(rows - rows[:count].mean(0))
    kernel = np.exp(-cdist(points, points[:count], "sqeuclidean"))
    chosen = list(range(count, count + known))
    for pick in itertools.islice(Herd(rows[:count], {"a": 24}, frozenset()).picks(rows[count:]), 8):
        cover = [kernel[[*chosen, other]].max(0).sum() for other in range(count)]
        assert cover[pick] > max(cover) - 1e-3 and pick not in chosen
        chosen.append(pick)


def test_a_few_picks_reach_every_class_and_known_ones_come_last():
    features, labels = clusters(signal=1.5)
    assert len(set(labels[jfsl.suggest(features, 8)])) == 8
    known = {name: block[labels < 5][::5] for name, block in features.items()}
    classifier = FewShotClassifier(method="ncc").fit(known, labels[labels < 5][::5])
    assert set(labels[jfsl.suggest(features, 3, classifier)]) == {5, 6, 7}


def test_near_duplicates_are_skipped_even_across_samples(monkeypatch):
    rng = np.random.default_rng(0)
    originals = np.r_[np.arange(30), np.zeros(170, int)]
    rows = rng.normal(size=(30, 24))[originals] + 0.01 * rng.normal(size=(200, 24))
    assert sorted(originals[jfsl.suggest(rows, 100)]) == list(range(30))
    assert len(jfsl.suggest(np.ones((5, 24)), 3)) == 1
    monkeypatch.setattr(suggestions, "_SAMPLE", 100)
    assert sorted(originals[jfsl.suggest(rows, 100)]) == list(range(30))


def test_files_come_back_as_paths_and_images_as_positions(photos):
    paths = jfsl.suggest(photos, 4, extractors="own:small")
    assert sorted(path.parent.name for path in paths) == ["ant", "bee", "cat", "dog"]
    images = [picture(n // 6, n % 6) for n in range(24)]
    assert sorted(n // 6 for n in jfsl.suggest(images, 4, extractors="own:small")) == [0, 1, 2, 3]
    for arguments in ((0,), (2.5,), (10**6,), (2, FewShotClassifier())):
        with pytest.raises(InputError):
            jfsl.suggest(photos, *arguments)
