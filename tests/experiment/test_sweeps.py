"""The command line, from flags to result files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    TESTS,
    WITHOUT_NAMES,
    accuracies,
    clusters,
    finish,
    make_folder,
    picture,
    read_csv,
    start_python,
    sweep_arguments,
)

from jfsl import experiment, main
from jfsl.config import load_config, parse
from jfsl.data.sources import open_dataset
from jfsl.models.extractors import LIBRARY


@pytest.mark.large
def test_every_method_is_reported_and_ensembles_share_their_fits(photos, sweep, computed):
    methods = [*WITHOUT_NAMES, "own:nearest_mean"]
    rows = sweep(
        photos, methods=",".join(methods), extractors="own:small,own:other", episodes__count=2
    )
    assert list(dict.fromkeys(row["method"] for row in rows)) == methods
    assert [r["extractors"] for r in rows if r["method"] == "single"] == ["own:small", "own:other"]
    assert all(float(row["accuracy"]) > 60 and row["accuracy"][:2] in sweep.output for row in rows)
    assert len(computed) == len(methods) - 4
    selection = read_csv(sweep.workdir / "selection.csv")
    assert [row["extractor"] for row in selection] == ["own:small", "own:other"]
    assert all(0 < float(row["selection"]) < 1 for row in selection)
    run = json.loads((sweep.workdir / "config.json").read_text())
    assert (
        run["config"]["episodes"]["count"] == 2
        and run["versions"]["jax"]
        and run["hardware"]["devices"]
    )


def test_only_images_that_episodes_use_are_embedded(photos, sweep, embedded):
    sweep(photos, episodes__count=1)
    assert len(embedded) == 3 * (1 + 3)


def test_a_rerun_computes_only_what_is_new(photos, sweep, computed):
    first = sweep(photos)
    assert sweep(photos, workdir=sweep.workdir) == first
    more = sweep(photos, workdir=sweep.workdir, episodes__count=30, methods="ncc,sur")
    assert computed == [20, 0, 10, 30]
    assert read_csv(next(sweep.workdir.glob("earlier/*/results.csv"))) == first
    assert accuracies(more) == accuracies(sweep(photos, episodes__count=30, methods="ncc,sur"))


@pytest.mark.large
def test_changed_images_are_never_served_stale_or_embedded_twice(photos, sweep, embedded, tmp_path):
    workdir = tmp_path / "run"
    results = [accuracies(sweep(photos, workdir=workdir))]
    changes = [
        lambda: picture(3, 50).save(photos / "ant/0.png"),
        lambda: picture(2, 51).save(photos / "bee/new.png"),
        (photos / "ant/0.png").unlink,
    ]
    for change in changes:
        change()
        results.append(accuracies(sweep(photos, workdir=workdir)))
        assert results[-1] == accuracies(sweep(photos)) != results[-2]
    assert len(embedded) == len(set(embedded)) == 26


@pytest.mark.large
def test_editing_own_code_recomputes_what_depends_on_it(photos, tmp_path):
    source = (TESTS / "own.py").read_text()
    arguments = sweep_arguments(photos, "run", methods="mine:nearest_mean", extractors="mine:small")
    outputs, figures = [], []
    for text in (
        source,
        source.replace("2 * queries", "-2 * queries"),
        source.replace("tanh", "cos"),
    ):
        (tmp_path / "mine.py").write_text(text)
        outputs.append(finish(start_python("-B", "-m", "jfsl.main", *arguments, cwd=tmp_path)))
        figures.append(read_csv(tmp_path / "run/results.csv")[0]["accuracy"])
    assert len(set(figures)) == 3
    assert ["embedded 24 " in output for output in outputs] == [True, False, True]


@pytest.mark.large
def test_the_hash_seed_changes_nothing(photos, tmp_path):
    fields = {"methods": "single_span,sur", "extractors": "own:small,own:other", "max_classes": 3}
    processes = [
        start_python(
            "-m",
            "jfsl.main",
            *sweep_arguments(photos, tmp_path / seed, **fields),
            PYTHONHASHSEED=seed,
        )
        for seed in "12"
    ]
    list(map(finish, processes))
    first, second = (accuracies(read_csv(tmp_path / seed / "results.csv")) for seed in "12")
    assert first == second


def test_scores_that_are_not_finite_fail_only_their_cell(photos, sweep):
    message = sweep(photos, fails=True, methods="own:diverges,ncc")
    assert "own:diverges (own:small) on photos at 3-way 1-shot failed" in message
    assert [row["method"] for row in read_csv(sweep.workdir / "results.csv")] == ["ncc"]


@pytest.mark.parametrize("method", ["own:mistyped", "own:crashes"])
def test_a_learner_that_raises_fails_only_its_cell(photos, sweep, method):
    assert f"{method} (own:small) on photos" in sweep(photos, fails=True, methods=f"{method},ncc")
    assert [row["method"] for row in read_csv(sweep.workdir / "results.csv")] == ["ncc"]


def test_a_dry_run_prints_the_cells_and_does_nothing(photos, tmp_path, capsys, embedded):
    arguments = sweep_arguments(photos, tmp_path / "run", episodes__ways="2,3", methods="ncc,sur")
    assert main.main([*arguments, "--dry_run"]) == 0
    assert capsys.readouterr().out.count("own:small") == 4
    assert not embedded and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_finished_sweep_reads_no_image_and_no_weight(photos, sweep, tmp_path, monkeypatch):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    monkeypatch.setattr("jfsl.storage.paths._SETTLED_NANOSECONDS", -(10**9))
    file = tmp_path / "weights.pth"
    torch.save(torchvision.models.resnet18().state_dict(), file)
    first = sweep(photos, extractors=f"resnet18={file}")
    with monkeypatch.context() as patch:
        for name in ("data.examples.load", "models.bundles.Bundle.load"):
            patch.setattr(f"jfsl.{name}", lambda *arguments: pytest.fail("it was read"))
        assert sweep(photos, workdir=sweep.workdir, extractors=f"resnet18={file}") == first
    torch.save(torchvision.models.resnet18().state_dict(), file)
    sweep(photos, workdir=sweep.workdir, extractors=f"resnet18={file}")
    assert "embedded 24 " in sweep.output


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"datasets": "nowhere"}, "'nowhere' does not exist"),
        ({"methods": "librarry"}, "Did you mean 'library'?"),
        ({"extractors": "resnet19"}, "Unknown extractor 'resnet19'"),
        ({"extractors": "own:absent"}, "Cannot import own:absent"),
        ({"methods": "own:small"}, "must be a jfsl.Learner"),
        ({"methods": "own:mistyped"}, "cannot run: AttributeError"),
        ({"episodes__way": 5}, "Did you mean 'episodes.ways'?"),
        ({"shots": 5}, "'shots' is written 'episodes.shots'"),
        ({"episodes__count": "many"}, "whole number, not 'many'"),
        ({"episodes__count": 0}, "count of episodes"),
        ({"episodes__ways": 1}, "at least 2 ways"),
        ({"episodes__ways": 5}, "5 ways need 5 classes, but photos has 4"),
        ({"episodes__shots": "1,4"}, "need 7 images of every class, but in photos 'ant' has 6"),
        ({"episodes__shots": 10**6}, "past the limit"),
        ({"seed": -1}, "seed must not be negative"),
    ],
)
def test_bad_input_gets_one_message_before_any_work(photos, sweep, embedded, fields, cause):
    message = sweep(photos, fails=True, **fields)
    assert cause in message and message.count("\n") == 1
    assert not embedded


def test_every_unreadable_image_is_named_before_any_work(photos, sweep, embedded):
    (photos / "ant/0.png").write_bytes(b"")
    (photos / "bee/1.png").write_bytes((photos / "bee/1.png").read_bytes()[:200])
    (photos / "cat/2.png").write_text("<html>404</html>")
    (photos / "dog/gone.png").symlink_to("nowhere")
    message = sweep(photos, fails=True, episodes__count=100)
    assert all(
        name in message for name in ("0.png: the file is empty", "1.png", "2.png", "gone.png")
    )
    assert not embedded


@pytest.mark.slow
def test_damage_found_only_in_decoding_keeps_the_finished_work(photos, sweep, embedded):
    whole = (photos / "bee/1.png").read_bytes()
    expected = accuracies(
        sweep(shutil.copytree(photos, photos.with_name("copy")), extractors="own:other")
    )
    (photos / "bee/1.png").write_bytes(whole[:100] + bytes(200) + whole[300:])
    embedded.clear()
    assert "1.png" in sweep(photos, fails=True)
    (photos / "bee/1.png").write_bytes(whole)
    sweep(photos)
    assert len(embedded) == 24
    assert accuracies(sweep(photos, extractors="own:other")) == expected


def test_identical_copies_are_reported(photos, sweep):
    shutil.copy(photos / "ant/0.png", photos / "ant/copy.png")
    sweep(photos)
    assert "1 image(s) are identical copies" in sweep.output and "copy.png" in sweep.output


def test_names_stay_text_and_other_pretraining_is_marked(tmp_path, sweep):
    features, labels = clusters()
    path = tmp_path / "=SUM(A1) [b], x.npz"
    np.savez(path, labels=labels, dinov2_small=features["block0"], resnet18=features["block1"])
    rows = sweep(path, methods="ncc_single")
    assert rows[0]["dataset"] == "'=SUM(A1) [b], x"
    assert [row["beyond_ilsvrc"] for row in rows] == ["", "dinov2_small (LVD-142M)"]
    assert "more than ILSVRC-2012: dinov2_small" in sweep.output


def test_datasets_with_one_name_stay_apart(tmp_path, sweep):
    folders = [make_folder(tmp_path / name / "images") for name in "ab"]
    assert [row["dataset"] for row in sweep(",".join(map(str, folders)))] == list(map(str, folders))


@pytest.mark.large
def test_the_first_run_says_that_it_is_synthetic(sweep):
    (row,) = sweep("synthetic", episodes__ways=40)
    assert row["dataset"] == "synthetic" and "library_40way:paper" in sweep.output
    first, again = (open_dataset("synthetic").examples[77].tobytes() for _ in range(2))
    assert first == again


@pytest.mark.parametrize("typed", ["1,5", "(1, 5)", "[1,5,]", " 1 , 5 "])
def test_several_values_can_be_typed_in_any_usual_way(typed):
    assert load_config("library_40way", [("episodes.shots", typed)]).episodes.shots == (1, 5)


def test_shipped_configs_load_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paper = load_config("configs/library_40way.py:paper")
    assert (paper.default_extractors, paper.methods) == (LIBRARY, ("library",))
    for file in (TESTS.parent / "configs").glob("*.py"):
        assert parse(load_config(file.stem))[0].episodes.count in (20, 50, 200, 600, 1000)
    library, bit = parse(load_config("library_vs_bit", [("seed", "3")]))
    assert (library.methods, bit.methods, bit.seed) == (("library",), ("single",), 3)


def test_a_list_of_cells_runs_from_python_with_objects(photos, tmp_path):
    import own

    config = load_config("library_40way", [("datasets", str(photos)), ("episodes.queries", "2")])
    config.episodes.ways, config.episodes.shots, config.episodes.count = (3,), (1,), 4
    config.cells = (
        {"methods": own.nearest_mean, "extractors": own.small},
        {"methods": "ncc", "extractors": (own.small, own.other), "episodes": {"ways": 4}},
    )
    results = experiment.run(config, tmp_path / "run")
    assert [(r.extractors, r.ways) for r in results] == [(("small",), 3), (("small", "other"), 4)]
    assert len(read_csv(Path(tmp_path / "run/results.csv"))) == 2
