"""Class names from end to end, through a tiny CLIP with random weights."""

import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from conftest import RandomWeights, make_folder, picture, read_csv, slow_but

import jfsl
from jfsl import FewShotClassifier, cli
from jfsl.classifier import presets
from jfsl.data.prompts import readable, split_names, texts_of
from jfsl.models import specs
from jfsl.models.architectures.families import towers
from jfsl.models.architectures.transformer import TextTransformer, VisionTransformer
from jfsl.storage import paths

NAMES = ["ant", "bee", "cat", "dog"]
NEW = [picture(label, 99) for label in range(4)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("clip"), {}

    class Recording(RandomWeights):
        prefix = "vision_model."

        def take(self, name, *shape):
            tensor = super().take(name, *shape)
            # Large constants would drown out the images.
            if len(shape) == 1 or "position" in name:
                tensor = 0.01 * tensor + (len(shape) == 1 and name.endswith("weight"))
            return tensors.setdefault(self.prefix + name, tensor)

    tower = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"intermediate_size": 8, "image_size": 16, "patch_size": 16, "vocab_size": 6}
    config = {
        "model_type": "clip",
        "projection_dim": 24,
        "vision_config": tower,
        "text_config": tower,
    }
    (vision, text), weights = towers(config), Recording(np.random.default_rng(0))
    VisionTransformer(weights, vision)
    weights.prefix = "text_model."
    TextTransformer(weights, text), weights.take("embeddings.token_embedding.weight", 6, 32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    preprocessing = {"size": {"height": 16, "width": 16}, "do_center_crop": False}
    preprocessing |= {"image_mean": [0.5] * 3, "image_std": [0.2] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    words = {word: number for number, word in enumerate(["?", "pad", *NAMES])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def clip(folder, monkeypatch):
    """Its text tower is replaced by one that knows the four animals. `texts` lists what it read."""
    monkeypatch.setattr(paths, "_SETTLED_NANOSECONDS", 0)
    name = f"hf:{folder}"
    rows = jfsl.extract([picture(label, 50 + n) for label in range(5) for n in range(4)], name)[
        name
    ]
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).reshape(5, 4, -1).mean(1)
    clip = type("Name", (str,), {"texts": []})(name)

    def tower(texts):
        clip.texts.extend(texts)
        return rows[[next((i for i, n in enumerate(NAMES) if n in text), 4) for text in texts]]

    monkeypatch.setattr(specs.BuiltIn, "load_text", lambda self: tower)
    monkeypatch.setattr(presets, "_FOR_NAMES", (name,))
    monkeypatch.setitem(
        presets.PRESETS, "best", presets.Preset((name, f"{name}@2x2"), "ridge_text")
    )
    return clip


def test_names_read_as_words():
    given = ("sweet_pea", "SweetPea", "004.Sweet_Pea", " Sweet  pea", "sweet/pea")
    assert set(map(readable, given)) == {"sweet pea"}
    assert [readable(n) for n in ("MT_Fray", "737-300", "USBCable", "CDs", 7)] == [
        *("mt fray", "737-300", "usb cable", "cds", "7")
    ]
    assert split_names('oak, "maple, red",,ash ') == ["oak", "maple, red", "ash"]


def test_prompts_are_templates_descriptions_or_a_table(tmp_path):
    classes, names = ["Red_Oak", "001"], {"001": "ash"}
    assert texts_of(classes, ["a {} {x}", "{}"], names) == [
        ["a red oak {x}", "red oak"],
        ["a ash {x}", "ash"],
    ]
    expected = [["lobed", "red, in autumn"], ["this is a photo of ash."]]
    assert texts_of(classes, {"red oak": expected[0]}, names) == expected
    (file := tmp_path / "d.csv").write_text(
        "Class;Description\nRedOak;lobed\nred_oak;red,\xa0in autumn\nelm;tall", "utf-16"
    )
    assert texts_of(classes, file, names) == expected
    (empty := tmp_path / "empty.csv").write_text("label,description")
    for prompts, cause in (
        (empty, "describes no class"),
        ("a leaf", "must hold {}"),
        ({"red oka": "lobed", "ash": "grey"}, "Did you mean 'red oak'"),
        ({"elm": "tall"}, "describe elm, but the classes are red oak, ash"),
    ):
        with pytest.raises(jfsl.InputError, match=cause):
            texts_of(classes, prompts, names)


def test_the_real_text_tower_is_used_once_and_then_the_cache(folder, monkeypatch):
    monkeypatch.setattr(paths, "_SETTLED_NANOSECONDS", 0)
    first = FewShotClassifier(f"hf:{folder}", prompts="{}").fit(classes=NAMES).predict_proba(NEW)
    monkeypatch.delattr(specs.BuiltIn, "load_text")
    again = FewShotClassifier(f"hf:{folder}", prompts="{}").fit(classes="ant,bee,cat,dog")
    np.testing.assert_array_equal(again.predict_proba(NEW), first)
    assert np.ptp(first, axis=1).min() > 0


def test_names_alone_make_a_classifier_that_needs_no_text_tower(
    clip, tmp_path, capsys, monkeypatch
):
    model, photos = str(tmp_path / "model"), str(make_folder(tmp_path / "new", count=2))
    assert cli.main(["fit", "--classes", "dog, Cat,bee,ant", "--prompt", "a {}", "-o", model]) == 0
    assert sorted(clip.texts) == [f"a {name}" for name in NAMES]
    monkeypatch.delattr(specs.BuiltIn, "load_text")
    monkeypatch.setenv("JFSL_CACHE", str(tmp_path / "another cache"))
    assert cli.main(["predict", model, photos, "-o", str(tmp_path / "labels.csv")]) == 0
    rows = read_csv(tmp_path / "labels.csv")
    assert sum(f"/{row['label'].lower()}/" in row["path"] for row in rows) >= 7
    assert {row["unfamiliar"] for row in rows} == {"False"}
    assert cli.main(["evaluate", model, photos]) == 0  # The folder `cat` is the class `Cat`.
    assert " of 8)" in capsys.readouterr().out


@pytest.mark.parametrize("known", slow_but((2,), (1, 2, 4)))
def test_classes_without_examples_stand_beside_those_with_some(clip, tmp_path, known):
    photos = make_folder(tmp_path / "photos", [name.upper() for name in NAMES[:known]], 3)
    fitted = FewShotClassifier(preset="best").fit(photos, classes=NAMES)
    assert len(fitted.classes_) == 4 and [n.lower() for n in fitted.predict(NEW)] == NAMES
    assert not fitted.is_unfamiliar(NEW)[known:].any()
    fitted.save(tmp_path / "model")
    for again in (FewShotClassifier.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(again.predict_proba(NEW), fitted.predict_proba(NEW))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["zero_shot", "tip_adapter", "gda"])
def test_the_published_methods_classify_and_reload(clip, photos, tmp_path, method):
    fitted = FewShotClassifier(method=method).fit(photos)
    fitted.save(tmp_path / "model")
    assert list(FewShotClassifier.load(tmp_path / "model").predict(NEW)) == NAMES


@pytest.mark.parametrize("method", slow_but(("tip_adapter",), ("tip_adapter", "gda", "ridge_text")))
def test_a_sweep_reads_names_marks_them_and_records_them(clip, photos, sweep, embedded, method):
    fields = {"extractors": f"own:small,{clip}", "methods": f"zero_shot,{method},ncc"}
    rows = sweep(photos, **fields)
    assert [row["class_names"] for row in rows] == ["True", "True", "False"]
    assert rows[0]["extractors"] == clip and all(float(row["accuracy"]) > 85 for row in rows)
    assert "zero_shot (with class names)" in sweep.output and "does not know" in sweep.output
    crops = {pixels for name, pixels in embedded if name == clip}
    assert len(crops) == 24 * (1 if method == "ridge_text" else 11)
    (photos / "ant").rename(photos / "a_dog")  # The images stay, and so does their order.
    assert float(sweep(photos, workdir=sweep.workdir, **fields)[0]["accuracy"]) < 85


@pytest.mark.slow
def test_a_split_tunes_on_validation_images_and_crops_only_the_training_ones(
    clip, photos, sweep, embedded
):
    fields = {
        "extractors": clip,
        "methods": "gda,tip_adapter,zero_shot",
        "episodes__sampler": "split",
    }
    for old, new in (("ant", "other"), ("bee", "ant"), ("other", "bee")):
        (photos / old).rename(photos / new)
    *tuned, misled = (float(row["accuracy"]) for row in sweep(photos, **fields))
    assert min(tuned) > misled + 5  # Untuned, one shot would leave them with the names' answers.
    assert len({pixels for name, pixels in embedded if name == clip}) == 24 + 10 * 12


@pytest.mark.slow
def test_stored_features_remember_their_text_tower(clip, photos, tmp_path, sweep):
    features, labels = jfsl.extract(photos, clip), np.repeat(NAMES, 6)
    assert jfsl.evaluate(features, labels, "zero_shot", 3, queries=2, episodes=9).accuracy > 85
    features.save(file := tmp_path / "features.npz", labels)
    (row,) = sweep(file, methods="zero_shot", episodes__sampler="fixed")
    assert float(row["accuracy"]) > 85
    assert "needs images" in sweep(file, fails=True, methods="gda")


def test_what_cannot_work_is_refused_before_any_embedding(clip, photos, sweep, embedded):
    assert "such as siglip2_base" in sweep(photos, fails=True, methods="ridge_text")
    assert "must hold {}" in sweep(photos, fails=True, methods="gda", extractors=clip, prompts="x")
    for options, classes, cause in (
        ({"preset": "fast"}, ["elk"], "ridge needs an example of each class, and has none of elk"),
        ({"preset": "fast", "prompts": "a {}"}, None, "does not read prompts"),
        ({"preset": "bset"}, None, "Did you mean 'best'"),
        ({"preset": "best", "extractors": "own:small"}, None, "text tower"),
        ({"method": "gda", "extractors": f"{clip},own:small"}, None, "a single extractor"),
    ):
        with pytest.raises(jfsl.InputError, match=cause):
            FewShotClassifier(**options).fit(photos, classes=classes)
    assert not embedded
