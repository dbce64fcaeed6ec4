"""FewShotClassifier, and its saved form."""

import json
import shutil
import sys

import numpy as np
import own
import pytest
import safetensors.numpy
from conftest import FOR_CLASSIFIERS, clusters, make_folder, picture, slow_but
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score

import jfsl
from jfsl import FewShotClassifier
from jfsl.classifier import solver
from jfsl.learners.registry import LEARNERS

NEW = [picture(label, 99) for label in range(4)]


def test_folders_paths_pillow_images_and_arrays_agree(photos):
    paths = sorted(photos.glob("*/*.png"))
    labels = [path.parent.name for path in paths]
    opened = [Image.open(path).copy() for path in paths]
    from_folder = FewShotClassifier("own:small").fit(str(photos))
    assert list(from_folder.predict(NEW)) == ["ant", "bee", "cat", "dog"]
    for given in (paths, np.array(list(map(str, paths))), opened, np.stack(opened)):
        fitted = FewShotClassifier("own:small").fit(given, labels)
        np.testing.assert_array_equal(fitted.predict_proba(NEW), from_folder.predict_proba(NEW))
    assert from_folder.score(make_folder(photos.with_name("new"), first=50)) == 1


@pytest.mark.slow
def test_scikit_learn_can_clone_cross_validate_and_search(photos):
    paths = sorted(photos.glob("*/*.png"))
    labels, estimator = [path.parent.name for path in paths], FewShotClassifier(("own:small",))
    assert clone(estimator).get_params() == estimator.get_params()
    assert cross_val_score(estimator, paths, labels, cv=2, error_score="raise").min() > 0.9
    features, labels = clusters(widths=(30,), signal=1)
    search = GridSearchCV(estimator, {"method": ["ncc", "ridge"]}, cv=2, scoring="neg_log_loss")
    assert search.fit(features["block0"], labels).best_params_ == {"method": "ridge"}
    with pytest.raises(NotFittedError):
        estimator.predict(NEW)


@pytest.mark.parametrize(
    "labels",
    [
        [7, 0, 7, 7],
        ["b", "=é", "b", "b"],
        [True, False, True, True],
        np.array(["b", "a", "b", "b"], object),
    ],
)
def test_any_labels_and_unequal_shots_survive_saving(tmp_path, labels):
    images = [picture(0, 0), picture(1, 0), picture(0, 1), picture(0, 2)]
    fitted = FewShotClassifier(own.small).fit(images, labels)
    fitted.save(tmp_path / "model")
    loaded = FewShotClassifier.load(tmp_path / "model", extractors=own.small)
    assert list(loaded.predict(NEW[:2])) == list(fitted.predict(NEW[:2])) == list(labels[:2])
    assert loaded.classes_.dtype == fitted.classes_.dtype


@pytest.mark.parametrize(
    "method",
    slow_but(("ridge", "ncc", "own:nearest_mean"), [*FOR_CLASSIFIERS, "own:nearest_mean"]),
)
def test_every_method_classifies_and_reloads(tmp_path, method):
    features, labels = clusters(4, 10, widths=(24,) if "single" in method else (24, 40), signal=1.5)
    support, queries = ({k: v[start::2] for k, v in features.items()} for start in (0, 1))
    fitted = FewShotClassifier(method=method).fit(support, labels[::2])
    assert fitted.score(queries, labels[1::2]) > 0.9
    fitted.save(tmp_path / "model")
    loaded = FewShotClassifier.load(
        tmp_path / "model", method=None if method in LEARNERS else method
    )
    np.testing.assert_array_equal(loaded.predict_proba(queries), fitted.predict_proba(queries))


def test_a_photo_scores_the_same_alone_and_among_others(photos):
    fitted = FewShotClassifier("own:small").fit(photos)
    many = [picture(n % 4, 100 + n) for n in range(70)]
    alone = fitted.predict_proba(many[67])
    np.testing.assert_allclose(fitted.predict_proba(many[::-1])[2], alone[0], atol=1e-6)


def test_the_whole_photo_is_seen():
    def panorama(label, number):
        image = Image.new("RGB", (200, 40), "grey")
        image.paste(picture(label, number))
        return image

    images, labels = [panorama(n % 2, n) for n in range(6)], [0, 1] * 3
    new = [panorama(0, 9), panorama(1, 9)]
    assert list(FewShotClassifier(own.small).fit(images, labels).predict(new)) == [0, 1]
    cropped = FewShotClassifier(own.small, view="crop").fit(images, labels).predict_proba(new)
    np.testing.assert_allclose(cropped, 0.5, atol=0.01)


@pytest.mark.slow
def test_a_saved_classifier_needs_no_images_and_refuses_other_weights(
    photos, tmp_path, monkeypatch
):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    for name in ("fitted", "other"):
        torch.save(torchvision.models.resnet18().state_dict(), tmp_path / f"{name}.pth")
    fitted = FewShotClassifier(f"resnet18={tmp_path}/fitted.pth").fit(photos)
    fitted.save(tmp_path / "model")
    expected = fitted.predict_proba(NEW)

    shutil.rmtree(photos)
    (tmp_path / "fitted.pth").rename(tmp_path / "resnet18.pth")
    monkeypatch.setenv("JFSL_CACHE", str(tmp_path / "another cache"))
    monkeypatch.setenv("JFSL_WEIGHTS", str(tmp_path))
    np.testing.assert_allclose(
        FewShotClassifier.load(tmp_path / "model").predict_proba(NEW), expected
    )
    with pytest.raises(
        jfsl.InputError, match=r"weights of resnet18 are not those.* Supply the same ones"
    ):
        FewShotClassifier.load(tmp_path / "model", f"resnet18={tmp_path}/other.pth")


def test_loading_imports_nothing_that_the_file_names(photos, tmp_path):
    FewShotClassifier("own:small", "own:nearest_mean").fit(photos).save(tmp_path / "model")
    with pytest.raises(jfsl.InputError, match="method 'own:nearest_mean', which is not built in"):
        FewShotClassifier.load(tmp_path / "model")
    with pytest.raises(jfsl.InputError, match="extractor 'own:small', which is not built in"):
        FewShotClassifier.load(tmp_path / "model", method="own:nearest_mean")


def test_own_code_may_come_back_under_another_name_but_not_changed(photos, tmp_path):
    fitted = FewShotClassifier([own.small, own.other], own.nearest_mean).fit(photos)
    fitted.save(file := tmp_path / "model")
    again = FewShotClassifier.load(file, "own:small,own:other", "own:nearest_mean")
    np.testing.assert_allclose(again.predict_proba(NEW), fitted.predict_proba(NEW))
    with pytest.raises(jfsl.InputError, match="weights of small are not those"):
        FewShotClassifier.load(file, "own:other,own:small", own.nearest_mean)
    flipped = jfsl.Learner(own.fit, lambda *arguments: -own.score(*arguments))
    with pytest.raises(jfsl.InputError, match="does not score as it did"):
        FewShotClassifier.load(file, [own.small, own.other], flipped)


def test_mistakes_in_own_code_are_named_with_their_line():
    def fit(params, key, support, labels, mask):
        return support[mask.support]

    learner, (blocks, labels) = jfsl.Learner(fit, own.score, name="picky"), clusters()
    place = rf"(?s)picky.*test_classifier.py, line {fit.__code__.co_firstlineno + 1}\)"
    for attempt, cause in (
        (lambda: FewShotClassifier(method=learner).fit(blocks, labels), place),
        (lambda: jfsl.evaluate(blocks, labels, learner, episodes=2), place),
        (lambda: jfsl.Learner(fit, own.score, params={"shrink": 1}), "must be a function"),
        (lambda: jfsl.Learner(fit, own.score, input="feature"), "Did you mean 'features'"),
        (lambda: jfsl.Extractor("net", own.small.network, 32), "must be a jfsl.View"),
        (lambda: jfsl.extract(NEW, "own.py:small"), "write own:small"),
        (lambda: jfsl.extract(NEW, lambda x: np.asarray(x)), "JAX can trace.*test_classifier"),
    ):
        with pytest.raises(jfsl.InputError, match=cause):
            attempt()


def test_own_code_is_found_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "beside_me.py").write_text("from own import nearest_mean")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [path for path in sys.path if path])
    blocks, labels = clusters()
    assert FewShotClassifier(method="beside_me:nearest_mean").fit(blocks, labels).held_out_


def version_1_file(path, **changes):
    """Format 1, spelled out. Every later release must open this and give the same answers."""
    header = {
        "version": 1,
        "method": "ridge",
        "built_in_method": True,
        "widths": {"block": 2},
        "classes": ["no", "yes"],
        "class_dtype": "<U3",
        "extractors": [],
        "view": "",
        "threshold": 0.9,
    }
    arrays = {
        "counts": np.array([1, 1]),
        "shares": np.ones(1),
        "centroids": np.eye(2, dtype="f4"),
        "example_keys": np.zeros((0, 16), np.uint8),
        "state/weights": np.eye(2, dtype="f4"),
        "state/bias": np.array([0, 0.5], "f4"),
        "state/shares": np.ones(1, "f4"),
    }
    safetensors.numpy.save_file(arrays, path, {"jfsl.classifier": json.dumps(header | changes)})
    return path


def test_format_1_opens_with_the_same_answers(tmp_path):
    loaded, queries = FewShotClassifier.load(version_1_file(tmp_path / "model")), [[0, 5], [4, 3]]
    np.testing.assert_allclose(loaded.predict_proba(queries)[:, 1], [0.8176, 0.5971], atol=1e-4)
    assert list(loaded.is_unfamiliar(queries)) == [False, True]


def test_later_damaged_and_foreign_files_are_refused(tmp_path):
    (tmp_path / "cut").write_bytes(version_1_file(tmp_path / "whole").read_bytes()[:-9])
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "foreign")
    version_1_file(tmp_path / "later", version=99)
    for name, cause in {
        "cut": "damaged",
        "foreign": "not a jfsl",
        "later": "Upgrade",
        "no": "no classifier",
    }.items():
        with pytest.raises(jfsl.InputError, match=cause):
            FewShotClassifier.load(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 3])
def test_held_out_accuracy_is_at_chance_on_noise_even_with_near_duplicates(copies):
    figures = []
    for seed in range(6):
        features, labels = clusters(4, 10, widths=(200, 200), signal=0, seed=seed)
        rng = np.random.default_rng(seed)
        repeated = {
            k: v.repeat(copies, 0) + rng.normal(0, 0.05, (40 * copies, 200))
            for k, v in features.items()
        }
        figures.append(FewShotClassifier().fit(repeated, labels.repeat(copies)).held_out_.accuracy)
    assert np.mean(figures) == pytest.approx(0.25, abs=0.08)


def test_unlisted_classes_are_flagged_and_listed_ones_seldom():
    features, labels = clusters(20, 60, widths=(100,), signal=1)
    x, is_example = features["block0"], (np.arange(1200) % 60 < 10) & (labels < 10)
    flagged = FewShotClassifier().fit(x[is_example], labels[is_example]).is_unfamiliar(x)
    assert flagged[labels >= 10].mean() > 0.9
    assert 0 < flagged[(labels < 10) & ~is_example].mean() < 0.12


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        (["a"] * 4, {}, "at least 2 classes"),
        (["a", "b"], {}, "There are 4 examples"),
        (["a", "b", None, "a"], {}, "missing in row 2"),
        ([0, 1, 0, 1], {"method": "rigde"}, "Did you mean 'ridge'"),
        ([0, 1, 0, 1], {"method": "single", "extractors": "own:small,own:other"}, "only one"),
        ([0, 1, 0, 1], {"view": "centre"}, "whole, crop"),
    ],
)
def test_bad_input_is_refused_before_any_work(embedded, labels, options, cause):
    with pytest.raises(jfsl.InputError, match=cause):
        FewShotClassifier(**{"extractors": "own:small", **options}).fit(NEW, labels)
    assert not embedded


def test_too_many_classes_are_refused():
    count = solver.MAX_CLASSES + 1
    with pytest.raises(jfsl.InputError, match="past the limit"):
        FewShotClassifier().fit(np.ones((count, 2)), np.arange(count))
