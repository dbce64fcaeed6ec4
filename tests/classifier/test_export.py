"""The exported file, in ONNX Runtime, against `predict` and against Pillow."""

import json

import jax
import numpy as np
import onnx
import onnxruntime
import own
import pytest
from conftest import FOR_CLASSIFIERS, TESTS, clusters, finish, picture, pretrained, start_python
from PIL import Image
from sklearn.naive_bayes import GaussianNB

import jfsl
from jfsl import FewShotClassifier, InputError, View, cli
from jfsl.classifier import onnx_views

SIZES = ((16, 16), (7, 90), (333, 101), (640, 481))
ALONE = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(None, {"image": numpy.load(sys.argv[2])[None]})[0].argmax())
assert not {"jax", "jfsl"} & sys.modules.keys()
"""


def run(path, images):
    session = onnxruntime.InferenceSession(path)
    outputs = [session.run(None, {"image": np.asarray(image)[None]}) for image in images]
    return map(np.concatenate, zip(*outputs, strict=True))


def assert_agrees(classifier, path):
    images = [picture(label, 99, size) for label in range(6) for size in SIZES]
    chances, unfamiliar = run(path, images)
    np.testing.assert_allclose(chances, classifier.predict_proba(images), atol=0.01)
    assert np.mean(unfamiliar == classifier.is_unfamiliar(images)) > 0.95


@pytest.mark.parametrize(
    "view",
    [
        View(24, None),
        View(24, None, resample=3),
        View(24, None, aligned=True),
        View(24, 29),
        View(24, 29, resample=3, rounds_down=True),
        View(24, 27, squeezed=True),
    ],
)
def test_resizing_gives_pillows_pixels(view):
    resizing, describe = onnx_views.Resizing("image"), onnx.helper.make_tensor_value_info
    resizing.add(view, "pixels")
    ends = [describe("image", onnx.TensorProto.UINT8, None)], [describe("pixels", 1, None)]
    graph = onnx.helper.make_graph(resizing.nodes, "resizing", *ends)
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 21)]
    )
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (*size, 3), np.uint8) for size in (*SIZES, (1, 1), (24, 50))]
    (pixels,) = run(model.SerializeToString(), images)
    errors = np.abs(pixels - [view(Image.fromarray(image)) for image in images])
    assert errors.max() <= 2 and errors.mean() < 0.05


def test_onnx_runtime_is_imported_with_its_telemetry_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = """if True:
        import os, sys
        def stop(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
                os._exit(0)
        sys.addaudithook(stop)
        import jfsl.cli.export
    """
    assert finish(start_python("-c", script)).split() == ["1"]


@pytest.mark.slow
def test_the_file_has_the_promised_form_and_runs_alone(photos, tmp_path, capsys):
    (photos / "ant").rename(photos / 'an "ant" é')
    classifier, path = FewShotClassifier("own:small").fit(photos), tmp_path / "model.onnx"
    classifier.save(tmp_path / "model")
    command = [
        "export",
        str(tmp_path / "model"),
        "--extractors=own:small",
        f"--check={photos}",
        "-o",
    ]
    assert cli.main([*command, str(path)]) == cli.main([*command, str(path)]) == 0
    assert "On 24 photos" in capsys.readouterr().out
    assert cli.main([*command, str(tmp_path / "model")]) == 1
    assert_agrees(classifier, path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    (image,) = session.get_inputs()
    assert (image.type, image.shape) == ("tensor(uint8)", [1, "height", "width", 3])
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == ['an "ant" é', "bee", "cat", "dog"]
    np.save(tmp_path / "cat.npy", picture(2, 99))
    assert finish(start_python("-c", ALONE, path, tmp_path / "cat.npy")).split()[-1] == "2"
    assert str(photos.parent).encode() not in path.read_bytes()


@pytest.mark.large
@pytest.mark.parametrize("method", [*FOR_CLASSIFIERS, "ridge_transductive", "own:nearest_mean"])
def test_every_method_exports(photos, tmp_path, method):
    classifier = FewShotClassifier("own:small", method, view="crop").fit(photos)
    classifier.export(tmp_path / "model.onnx")
    images = [picture(label, 99, SIZES[label]) for label in range(4)]
    expected = np.vstack([classifier.predict_proba([image]) for image in images])
    np.testing.assert_allclose(next(run(tmp_path / "model.onnx", images)), expected, atol=0.01)


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param("fast", marks=pytest.mark.slow),
        *(pytest.param(p, marks=pytest.mark.large) for p in ("default", "best")),
    ],
)
def test_every_preset_exports(photos, tmp_path, preset, capfd):
    for name in ("resnet18", "dinov2_small", *["siglip2_base"] * (preset == "best")):
        pretrained(name)
    classifier = FewShotClassifier(preset=preset).fit(photos, classes=["emu"] * (preset == "best"))
    classifier.export(tmp_path / "model.onnx")
    assert_agrees(classifier, tmp_path / "model.onnx")
    assert "onnxruntime" not in capfd.readouterr().err


@pytest.mark.large
def test_a_classifier_of_0_2_exports(tmp_path):
    pretrained("resnet18"), pretrained("dinov2_small")
    classifier = FewShotClassifier.load(TESTS / "stored/0.2.0/images_default.jfsl")
    classifier.export(tmp_path / "model.onnx")
    assert_agrees(classifier, tmp_path / "model.onnx")


@pytest.mark.slow
def test_what_cannot_be_exported_is_refused_and_leaves_no_file(photos, tmp_path, monkeypatch):
    def outside(images):
        means = images.mean(1)
        return jax.pure_callback(lambda x: x, means, means).reshape(len(images), -1)

    path, add = tmp_path / "model.onnx", onnx_views.Resizing.add
    with pytest.raises(InputError, match="stored features"):
        FewShotClassifier(method="ncc").fit(*clusters(3, 3)).export(path)
    with pytest.raises(InputError, match="cannot be converted"):
        FewShotClassifier(jfsl.Extractor("outside", outside, own.small.view), "ncc").fit(
            photos
        ).export(path)
    with pytest.raises(InputError, match="cannot be converted"):
        FewShotClassifier("own:small", GaussianNB()).fit(photos).export(path)
    monkeypatch.setattr(
        onnx_views.Resizing, "add", lambda self, view, name: add(self, View(16, 64), name)
    )
    with pytest.raises(InputError, match="does not agree"):
        FewShotClassifier("own:small").fit(photos).export(path)
    assert not path.exists()
