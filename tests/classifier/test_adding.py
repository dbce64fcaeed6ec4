"""`transform`, and adding to a classifier without its photos."""

import shutil

import numpy as np
import pytest
from conftest import TESTS, clusters, make_folder, picture

import jfsl
from jfsl import FewShotClassifier, InputError

NEW = [picture(label, 99) for label in range(6)]


def test_adding_gives_what_fitting_on_everything_does(tmp_path):
    photos, classes = make_folder(tmp_path / "old", count=3), ("ant", "bee", "cat", "dog", "eel")
    more = make_folder(tmp_path / "more", classes, count=2, first=3)
    files = [*sorted(photos.glob("*/*")), *sorted(more.glob("*/*"))]
    whole = FewShotClassifier("own:small", "ncc").fit(files, [file.parent.name for file in files])
    FewShotClassifier("own:small", "ncc").fit(photos).save(tmp_path / "model")
    shutil.rmtree(photos)
    grown = FewShotClassifier.load(tmp_path / "model", "own:small").partial_fit(more)
    assert grown.held_out_.accuracy == whole.held_out_.accuracy
    grown.partial_fit(more).save(tmp_path / "model")  # The same again adds nothing.
    loaded = FewShotClassifier.load(tmp_path / "model", "own:small")
    np.testing.assert_allclose(loaded.predict_proba(NEW), whole.predict_proba(NEW), atol=1e-5)
    loaded.partial_fit([more / "eel/3.png"], ["ant"])
    assert loaded.model_.counts.tolist() == [6, 5, 5, 5, 1]
    for wrong, cause in (
        ({"X": NEW[:1], "y": [7]}, "that kind"),
        ({"classes": "fox"}, "an example"),
    ):
        with pytest.raises(InputError, match=cause):
            loaded.partial_fit(**wrong)
    assert loaded.classes_.tolist() == list(classes)


def test_a_group_that_is_named_again_is_one_group_and_its_name_is_not_saved(tmp_path):
    features, labels = clusters(2, 6, widths=(24,))
    rows, patients = features["block0"], np.array([f"patient {n // 2}" for n in range(12)])
    first = FewShotClassifier(method="ncc").fit(rows[::2], labels[::2], patients[::2])
    first.save(tmp_path / "model")
    assert b"patient" not in (tmp_path / "model").read_bytes()
    grown = FewShotClassifier.load(tmp_path / "model")
    grown.partial_fit(rows[1::2], labels[1::2], groups=patients[1::2])
    assert grown.model_.examples.groups.tolist() == [*range(6)] * 2


def test_transform_gives_the_extractors_features():
    classifier = FewShotClassifier("own:small,own:other", "ncc", "crop").fit(NEW[:2], [0, 1])
    expected = jfsl.extract(NEW, "own:small,own:other")
    np.testing.assert_array_equal(classifier.transform(NEW), np.hstack(list(expected.values())))


def test_a_file_of_0_2_says_what_it_lacks():
    old = next(TESTS.rglob("features_sur.jfsl"))
    classifier, stored = FewShotClassifier.load(old), np.load(old.with_name("features.npz"))
    rows = {name: stored[name][:3] for name in classifier.extractor_shares_}
    for more in (
        lambda: classifier.partial_fit(rows, classifier.classes_[:3]),
        lambda: classifier.needs_review(rows, 0.9),
        lambda: jfsl.suggest(rows, 1, classifier),
    ):
        with pytest.raises(InputError, match=r"0\.2\.0 lacks. Fit it again"):
            more()
    assert classifier.predict_proba(rows, "estimate").sum() == pytest.approx(3)
