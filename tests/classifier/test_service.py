"""The classifier inside another program, and what it says of its own accuracy."""

import copy
import io
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import own
import pytest
from conftest import clusters, finish, make_folder, picture, start_python
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from sklearn.utils.estimator_checks import check_estimator

from jfsl import FewShotClassifier
from jfsl.classifier import fitting, related, similarity


def test_one_classifier_serves_threads_and_is_copied(photos, tmp_path):
    fitted = FewShotClassifier("own:small").fit(photos)
    new = make_folder(tmp_path / "new", count=10, first=50)
    queries = [*sorted(new.glob("*/*")), *(picture(n // 10, 50 + n % 10) for n in range(40))]
    with ThreadPoolExecutor(8) as pool:
        answers = np.vstack(list(pool.map(fitted.predict_proba, queries)))
    np.testing.assert_allclose(answers, fitted.predict_proba(queries), atol=1e-6)
    joblib.dump(fitted, tmp_path / "dumped")
    for twin in (
        pickle.loads(pickle.dumps(fitted)),
        copy.deepcopy(fitted),
        joblib.load(tmp_path / "dumped"),
    ):
        np.testing.assert_allclose(twin.predict_proba(queries), answers, atol=1e-6)
        assert twin.held_out_ == fitted.held_out_


@pytest.mark.slow
def test_scikit_learns_checks_pass():
    outcomes = check_estimator(FewShotClassifier(), on_fail=None)
    failed = {
        o["check_name"]: str(o["exception"])[:300] for o in outcomes if o["status"] == "failed"
    }
    assert len(outcomes) > 40 and not failed


@pytest.mark.slow
def test_using_jfsl_leaves_its_host_as_it_was(photos):
    script = f"""if True:
        import ctypes, os
        del os.environ["JAX_COMPILATION_CACHE_DIR"]
        import jax, PIL.Image
        def state():
            pillow = PIL.Image.MAX_IMAGE_PIXELS, "HEIF" in PIL.Image.OPEN
            return pillow, jax.config.jax_compilation_cache_dir
        before, loaded, load = state(), [], ctypes.CDLL
        ctypes.CDLL = type("CDLL", (load,), {{"mallopt": lambda *options: loaded.append(options)}})
        import jfsl
        fitted = jfsl.FewShotClassifier("own:small", "ncc").fit({str(photos)!r})
        assert state() == before and not loaded
        PIL.Image.MAX_IMAGE_PIXELS = 100
        PIL.Image.new("RGB", (30, 30)).save(large := {str(photos / "large.png")!r})
        fitted.predict(large)
    """
    assert "raise PIL.Image.MAX_IMAGE_PIXELS" in finish(start_python("-c", script), status=1)


def test_copies_of_a_photo_are_held_out_together():
    def versions(seed):
        cells = np.random.default_rng(seed).integers(0, 255, (12, 12, 3), np.uint8)
        image = Image.fromarray(cells).resize((96, 96), Image.Resampling.BICUBIC)
        ImageEnhance.Brightness(image).enhance(0.5).save(dark := io.BytesIO(), "JPEG", quality=60)
        edits = (
            ImageOps.mirror(image),
            image.rotate(90),
            image.rotate(12),
            image.crop((8, 14, 84, 90)),
        )
        return image, *edits, Image.open(dark)

    images = [image for seed in range(20) for image in versions(seed)]
    labels = np.arange(120) // 30
    found = fitting.fit_images(images, labels, fitting.Choices(None, own.small, "ncc"))
    assert found.examples.groups.tolist() == np.arange(20).repeat(6).tolist()
    assert found.held_out.low < 0.25 < found.held_out.high


def test_drawings_that_look_alike_do_not_lower_the_bar_for_strangers():
    """Strokes correlate well with each other, within a class and between classes."""
    rng, labels, drawings = np.random.default_rng(0), np.arange(25) // 5, []
    strokes = rng.uniform(20, 76, (5, 4, 2))
    for label in labels:
        drawing = Image.new("L", (96, 96), 255)
        points = strokes[label] + rng.normal(0, 4, (4, 2))
        ImageDraw.Draw(drawing).line(points.ravel().tolist(), 0, 3)
        drawings.append(np.asarray(drawing.resize((32, 32), Image.Resampling.BOX)).ravel() / 255)
    points = rng.standard_normal((25, 64), np.float32)
    likely, sure = related.related_groups(points, labels, np.float32(drawings))
    assert len(set(likely)) < 20 < len(set(sure))


@pytest.mark.parametrize("ways", [3, 7, 8])
def test_a_perfect_score_lies_inside_its_interval(ways):
    features, labels = clusters(ways, 3, (64,), signal=5)
    held_out = FewShotClassifier().fit(features, labels).held_out_
    assert held_out.low < held_out.accuracy == held_out.high == 1


def test_given_groups_are_held_out_together():
    (subjects, labels), rng = clusters(4, 8, (300,), signal=0), np.random.default_rng(0)
    x = subjects["block0"].repeat(3, 0) + rng.normal(size=(96, 300))
    groups = np.arange(96) // 3
    assert FewShotClassifier().fit(x, labels.repeat(3)).held_out_.accuracy > 0.8
    held_out = FewShotClassifier().fit(x, labels.repeat(3), groups=groups).held_out_
    assert held_out.low < 0.25 < held_out.high < 0.7
    assert FewShotClassifier().fit(x, labels.repeat(3), labels.repeat(3)).held_out_ is None


@pytest.mark.slow
def test_the_estimate_and_its_interval_hold_on_new_rows():
    outcomes = []
    for seed in range(50):
        features, labels = clusters(8, 60, (64,), signal=0.5, seed=seed)
        x, fitted_on = features["block0"], np.arange(480) % 60 < 3
        fitted = FewShotClassifier().fit(x[fitted_on], labels[fitted_on])
        outcomes.append((fitted.score(x[~fitted_on], labels[~fitted_on]), *fitted.held_out_))
    true, estimate, low, high = np.transpose(outcomes)
    assert abs(estimate.mean() - true.mean()) < 0.05 and sum((low <= true) & (true <= high)) >= 40


@pytest.mark.parametrize("counts", [(14, 1, 1, 1, 1), (5, 1, 1, 1, 1), (30, 30, 1), (1, 1), (2, 2)])
def test_good_rows_are_seldom_flagged_whatever_the_counts(counts):
    shares = []
    for seed in range(10):
        features, labels = clusters(len(counts), 80, (100,), signal=0.8, seed=seed)
        points = similarity.points((features["block0"],), np.ones(1))
        own = np.arange(len(labels)) % 80 < np.array(counts)[labels]
        familiarity = similarity.Familiarity.of(points[own], labels[own], np.arange(own.sum()))
        shares.append(familiarity.unfamiliar(points[~own]).mean())
    assert np.mean(shares) < 0.1


def test_a_large_class_takes_no_square_of_memory():
    points = np.random.default_rng(0).standard_normal((12_000, 32), np.float32)
    tracemalloc.start()
    try:
        groups = related.related_groups(
            np.vstack([points, points[:5]]), np.zeros(12_005, int), None
        ).likely
        assert tracemalloc.get_traced_memory()[1] < 12_000**2 * 4 / 3
    finally:
        tracemalloc.stop()
    assert groups.max() == 11_999 and groups[-5:].tolist() == groups[:5].tolist()
