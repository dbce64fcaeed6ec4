"""What earlier releases stored still opens, and what is damaged is refused or computed again."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import own
import pytest
from conftest import (
    TESTS,
    accuracies,
    clusters,
    make_folder,
    picture,
    pretrained,
    read_csv,
    training_arguments,
)
from hypothesis import given
from hypothesis import strategies as st

import jfsl
from jfsl import FewShotClassifier, cli, main
from jfsl.classifier import fitting, saved
from jfsl.learners import sur
from jfsl.storage import cache
from jfsl.storage.files import atomic_write, remove_abandoned, write_bytes
from jfsl.storage.paths import cache_dir, listed
from jfsl.storage.rows import RowStore

OLD = TESTS / "stored/0.2.0"  # All of its inputs are synthetic.
EXPECTED = json.loads((OLD / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_classifier_of_0_2_gives_its_answers_and_saves_again(name, tmp_path):
    expected = EXPECTED[name]
    if "rows" in expected:
        blocks = np.load(OLD / "features.npz")
        queries = {block: blocks[block][expected["rows"]] for block in ("dinov2_small", "other")}
    else:
        pretrained("resnet18"), pretrained("dinov2_small")
        queries = [OLD / path for path in expected["paths"]]
    FewShotClassifier.load(OLD / name).save(tmp_path / "again")
    for loaded in map(FewShotClassifier.load, (OLD / name, tmp_path / "again")):
        assert loaded.classes_.tolist() == expected["classes"]
        np.testing.assert_allclose(
            loaded.predict_proba(queries), expected["probabilities"], atol=2e-4
        )
        assert loaded.is_unfamiliar(queries).tolist() == expected["unfamiliar"]


def test_a_run_and_a_sweep_of_0_2_open(tmp_path, sweep):
    (features,) = jfsl.extract(OLD / "images/queries", str(OLD / "run")).values()
    np.testing.assert_allclose(features, np.load(OLD / "run_features.npy"), atol=1e-4)
    workdir = shutil.copytree(OLD / "sweep", tmp_path / "sweep")
    assert cli.main(["report", str(workdir)]) == 0
    assert all(figure in (workdir / "report.md").read_text() for figure in ("42.87", "41.27"))
    fields = {"methods": "sur", "episodes__ways": 5, "episodes__queries": 15}
    assert sweep(OLD / "features.npz", workdir=workdir, **fields)[0]["accuracy"] == "42.867"
    assert len(read_csv(next(workdir.glob("earlier/*/results.csv")))) == 2


def test_a_saved_classifier_keeps_its_settings(tmp_path, monkeypatch):
    features, labels = clusters()
    fitted = FewShotClassifier(method="sur").fit(features, labels)
    fitted.save(tmp_path / "model")
    monkeypatch.setattr(sur.SurParams.__new__, "__defaults__", (40, 1.0, 3000.0))
    assert sur.LEARNER.params(None).scale == 1
    loaded = FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(features), fitted.predict_proba(features))
    assert loaded.held_out_ == fitted.held_out_
    test_a_classifier_of_0_2_gives_its_answers_and_saves_again("features_sur.jfsl", tmp_path)


def damage(file, share=0.7, count=40):
    content = bytearray(file.read_bytes())
    start = int(share * len(content))
    content[start : start + count] = bytes(b ^ 0x35 for b in content[start : start + count])
    file.write_bytes(content)


@pytest.fixture(scope="module")
def classifier_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    saved.save(fitting.fit_features(*clusters(3, 3), fitting.Choices(method="ncc")), path)
    return path, path.read_bytes()


@given(share=st.floats(0, 0.999))
def test_any_damaged_byte_of_a_classifier_is_refused_by_name(classifier_bytes, share):
    path, content = classifier_bytes
    path.write_bytes(content)
    damage(path, share, 1)
    with pytest.raises(jfsl.InputError, match=str(path)):
        FewShotClassifier.load(path)


@pytest.mark.slow
def test_a_damaged_run_or_checkpoint_is_refused_by_name(tmp_path, capsys):
    command = training_arguments(
        make_folder(tmp_path / "many", "abcdefghij"), run := tmp_path / "run"
    )
    assert main.main(command) == 0
    damage(run / "run.safetensors")
    with pytest.raises(jfsl.InputError, match=r"run\.safetensors.*checksum"):
        jfsl.extract(picture(0, 0), f"{run}=own:Trainable")
    damage(max((run / "checkpoints").rglob("d/*"), key=lambda file: file.stat().st_size), 0.5, 1)
    assert main.main(command) == 1
    assert "checkpoints is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("share", [0.01, 0.7])
@pytest.mark.parametrize("kind", ["*.rows.npy", "*.keys.npy", "*.json", "*.sqlite"])
@pytest.mark.slow
def test_a_damaged_cache_or_record_is_computed_again(photos, sweep, embedded, kind, share):
    expected, workdir = accuracies(sweep(photos)), sweep.workdir
    files = [*cache_dir().rglob(kind), *(workdir / "records").rglob(kind)]
    for file in files:
        damage(file, share)
    assert files and accuracies(sweep(photos, workdir=workdir)) == expected
    embedded.clear()
    assert accuracies(sweep(photos)) == expected and not embedded


def test_a_cache_that_cannot_be_written_changes_no_answer(photos, sweep, monkeypatch, tmp_path):
    def answers():
        fitted = FewShotClassifier(own.small, "ncc").fit(photos)
        return accuracies(sweep(photos)), fitted.predict_proba(photos).tolist()

    expected = answers()
    (tmp_path / "file").touch()
    monkeypatch.setenv("JFSL_CACHE", str(tmp_path / "file/cache"))
    assert answers() == expected


def test_small_shards_are_merged_under_a_readers_feet(tmp_path):
    keys, reader = [bytes([n]) * 16 for n in range(40)], RowStore(tmp_path)
    for number, key in enumerate(keys):
        with RowStore(tmp_path) as store:
            assert store.lacks([key])
            store.add([key], np.full((1, 3), number))
        assert reader.read(keys[:1])[0, 0] == 0
    assert len(list(tmp_path.glob("*.keys.npy"))) <= 17
    assert RowStore(tmp_path).read(keys)[:, 0].tolist() == list(range(40))


def test_predicting_from_memory_adds_nothing_and_pruning_takes_only_ours(photos, capsys):
    fitted = FewShotClassifier(own.small, "ncc").fit(photos)
    before = sorted(cache_dir().rglob("*"))
    assert list(fitted.predict([picture(1, 77)])) == ["bee"]
    assert sorted(cache_dir().rglob("*")) == before
    others = [cache_dir() / name for name in ("data/cub/a.jpg", "features/mine.npy")]
    for file in others:
        write_bytes(file, b"mine")
    assert cli.main(["cache", "--prune", "0"]) == 0 and "holds 0.0 MB" in capsys.readouterr().out
    assert sorted(file for file in cache_dir().rglob("*") if file.is_file()) == others
    assert fitted.score(photos) == 1
    assert cli.main(["cache", "--prune", "much"]) == 1


def test_the_limit_removes_what_has_lain_unused(photos, monkeypatch):
    jfsl.extract(photos, own.small)
    old = list(cache_dir().glob("features/*/*"))
    for file in old:
        os.utime(file, (0, 0))
    monkeypatch.setenv("JFSL_CACHE_LIMIT", "1kB")
    monkeypatch.setattr(cache, "_checked", {})
    assert len(jfsl.extract(photos, own.other)["other"]) == 24
    assert old and not any(file.exists() for file in old)


def test_a_killed_writers_partial_file_is_removed_and_a_live_ones_is_not(tmp_path):
    script = f"""if True:
        import os, pathlib; from jfsl.storage.files import atomic_write
        with atomic_write(pathlib.Path({str(tmp_path / "a")!r})):
            os._exit(0)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    (left,) = tmp_path.iterdir()
    with atomic_write(tmp_path / "b"):
        remove_abandoned.__wrapped__(tmp_path)
    assert left.suffix == ".partial" and listed(tmp_path) == ["b"]
