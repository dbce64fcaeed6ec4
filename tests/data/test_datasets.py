"""Folders and stored features as people really keep them."""

import os
import unicodedata

import numpy as np
import pytest
from conftest import accuracies, clusters, make_folder, picture

import jfsl
from jfsl.data.readers import folders
from jfsl.data.sources import open_dataset


def listing(root):
    dataset = open_dataset(str(root))
    return {name: len(members) for name, members in dataset.classes.items()}


def test_clutter_has_no_effect_on_sweeps_or_classifiers(photos, sweep):
    def outcomes():
        model = jfsl.FewShotClassifier("own:small").fit(photos)
        return accuracies(sweep(photos)), model.predict_proba(photos).tolist()

    clean = outcomes()
    for folder in (
        "__MACOSX/ant",
        ".ipynb_checkpoints",
        "ant/.ipynb_checkpoints",
        "empty",
        "bee/empty",
    ):
        (photos / folder).mkdir(parents=True)
    picture(0, 0).save(photos / "ant/.ipynb_checkpoints/0-checkpoint.png")
    for file in (
        ".DS_Store",
        "ant/._0.png",
        "__MACOSX/ant/0.png",
        "bee/Thumbs.db",
        "notes.txt",
        "cat/notes.txt",
    ):
        (photos / file).write_text("P1 is the first of my notes")
    assert outcomes() == clean


def test_similar_names_and_links_are_distinct_images(photos):
    names = ["cat.1.jpg", "cat.2.jpg", "cat.1.png", "a b.png", "é.png", "猫.png"]
    for number, name in enumerate(names):
        picture(2, 10 + number).save(photos / "cat" / name)
    (photos / "cat/link.png").symlink_to(photos / "ant/0.png")
    (photos / "cat/loop").symlink_to(photos)
    (photos / "linked").symlink_to(make_folder(photos.with_name("elsewhere"), ["x"]) / "x")
    assert listing(photos) == {"ant": 6, "bee": 6, "cat": 13, "dog": 6, "linked": 6}
    assert (
        len(np.unique(jfsl.extract(photos / "cat/loop/cat", "own:small")["own:small"], axis=0))
        >= 13
    )


@pytest.mark.parametrize(
    ("paths", "classes", "remark"),
    [
        (
            ["greek/c1", "greek/c2", "latin/c1"],
            {"greek/c1": 2, "greek/c2": 2, "latin/c1": 2},
            "innermost",
        ),
        (["train/a", "train/b", "Test/a", "Test/b"], {"a": 4, "b": 4}, "pooled across Test, train"),
        (["a/train", "a/val", "b/train", "b/val"], {"a": 4, "b": 4}, "pooled across train, val"),
        (["unpacked/a/images", "unpacked/b/images"], {"a": 2, "b": 2}, ""),
        (["train", "bus"], {"bus": 2, "train": 2}, ""),
    ],
)
def test_nested_classes_are_the_ones_meant(tmp_path, paths, classes, remark):
    make_folder(tmp_path, paths, count=2)
    assert listing(tmp_path) == classes
    assert remark in open_dataset(str(tmp_path)).describe()
    assert list(jfsl.FewShotClassifier("own:small", "ncc").fit(tmp_path).classes_) == list(classes)


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["a", "b", "."], "ambiguous.*0.png"),
        (["a", "a/old", "b"], "ambiguous.*old"),
        (["train/a", "train/b", "test"], "ambiguous.*test holds images"),
        (["train/a", "holdout/a", "train/b"], "holdout, train may be splits"),
        (["seg_train/a", "seg_test/a", "seg_test/b"], "may be splits"),
        (["train", "test"], "splits.*no class folders"),
        (["."], "no class folders"),
        ([], "no images"),
        (["/".join("d" * (folders.MAX_DEPTH + 1))], "limit of 32 folders"),
    ],
)
def test_an_ambiguous_tree_is_refused_with_its_cause(tmp_path, paths, cause):
    make_folder(tmp_path, paths, count=1)
    for read in (listing, jfsl.FewShotClassifier().fit):
        with pytest.raises(jfsl.InputError, match=cause):
            read(tmp_path)


def test_directory_order_and_accent_encoding_change_nothing(tmp_path, sweep, monkeypatch):
    names = ["été", "ezra", "fig", "öl"]
    expected = accuracies(sweep(make_folder(tmp_path / "a", names), max_per_class=5))
    scandir = os.scandir

    class Backwards(list):
        __enter__, __exit__ = (lambda self: self), (lambda self, *error: None)

    make_folder(tmp_path / "b", [unicodedata.normalize("NFD", name) for name in names])
    monkeypatch.setattr(folders.os, "scandir", lambda path: Backwards(list(scandir(path))[::-1]))
    assert accuracies(sweep(tmp_path / "b", max_per_class=5)) == expected


def test_subsets_are_seeded_and_marked(photos, sweep):
    dataset = open_dataset(str(photos))
    cuts = [dataset.cut(seed, 3, 4) for seed in (0, 0, 1)]
    assert cuts[0].examples == cuts[1].examples != cuts[2].examples
    assert list(cuts[0].sizes) == [4, 4, 4]
    assert sweep(photos, max_classes=3, max_per_class=9)[0]["subset"] == "max_classes=3"


def authors_layout(root, features, labels):
    for name, block in features.items():
        for row, (vector, label) in enumerate(zip(block, labels, strict=True)):
            folder = root / "transferred_features_all" / name / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            np.save(folder / f"{row:03}.npy", vector[None])
    return root


def test_every_kind_of_input_gives_the_same_result(photos, tmp_path, sweep):
    both = "own:other,own:small"
    features, labels = jfsl.extract(photos, both), np.repeat(["a", "b", "c", "d"], 6)
    np.savez(tmp_path / "stored.npz", labels=labels, files=labels, **features)
    root = authors_layout(tmp_path / "authors", features, labels)
    expected = accuracies(sweep(photos, extractors=both))
    assert accuracies(sweep(tmp_path / "stored.npz")) == expected
    for folder in (root, root / "transferred_features_all"):
        assert accuracies(sweep(folder, extractors="")) == expected
    result = jfsl.evaluate(features, labels, "ncc", 3, 1, queries=3, episodes=20)
    assert f"{result.accuracy:.3f}" == expected[0][2]


def test_bad_stored_features_are_refused_by_block_and_row(tmp_path, sweep):
    features, labels = clusters()
    with_nan = {
        **features,
        "block1": np.where(np.arange(160)[:, None] == 17, np.nan, features["block1"]),
    }
    uneven = {**features, "block1": features["block1"][:-1]}
    for blocks, cause in (
        (with_nan, "'block1' holds NaN or infinity in row 17"),
        (uneven, "'block1' has 159"),
    ):
        np.savez(tmp_path / "bad.npz", labels=labels, **blocks)
        assert cause in sweep(tmp_path / "bad.npz", fails=True)
        with pytest.raises(jfsl.InputError, match=cause):
            jfsl.FewShotClassifier().fit(blocks, labels)
    root = authors_layout(tmp_path / "authors", with_nan, labels)
    assert "017.npy" in sweep(root, fails=True, extractors="", episodes__count=600)
    (root / "transferred_features_all/block0/0/003.npy").unlink()
    assert "'block0'" in sweep(root, fails=True, extractors="")


def test_a_pickle_inside_stored_features_is_not_loaded(tmp_path, sweep):
    np.savez(tmp_path / "pickled.npz", labels=np.array([{}, {}]), block=np.ones((2, 2)))
    assert "only arrays of numbers or text" in sweep(tmp_path / "pickled.npz", fails=True)
