"""Nothing lets a sweep flatter a method, or lose one of its results."""

import dataclasses
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import own
import pytest
from conftest import clusters, make_folder, picture, read_csv
from PIL import Image

import jfsl
from jfsl import cli, config, experiment
from jfsl.data.dataset import BlockSpec
from jfsl.data.features import Block, Features
from jfsl.data.samplers import choose_settings
from jfsl.data.sources import open_path
from jfsl.evaluation.leaks import Leaks
from jfsl.evaluation.sweep import Sweep
from jfsl.evaluation.table import FeatureTable
from jfsl.features.extraction import identify_all
from jfsl.features.identity import shorten


@pytest.mark.parametrize("sampler", ["fixed", "meta_dataset"])
@pytest.mark.parametrize("guess", [lambda i, ways: i % ways, lambda i, ways: i // 10])
def test_a_querys_place_says_nothing_of_its_label(sampler, guess):
    def score(params, means, queries, mask):
        return jax.nn.one_hot(guess(jnp.arange(len(queries)), 5), len(means))

    cheat = jfsl.Learner(own.fit, score, transductive=True)
    result = jfsl.evaluate(
        *clusters(5, 30, signal=0), cheat, episodes=100, queries=10, sampler=sampler
    )
    assert result.accuracy == pytest.approx(20, abs=2)


def test_a_transductive_learner_gets_a_mask_or_no_padding():
    def masked(params, means, queries, real):
        return own.score(
            params, means - means.mean(0), queries - queries.mean(0, where=real[:, None])
        )

    def plain(params, means, queries):
        return masked(params, means, queries, jnp.ones(len(queries), bool))

    def run(score, transductive=True):
        learner = jfsl.Learner(own.fit, score, transductive=transductive)
        return jfsl.evaluate(
            *clusters(6, 8), learner, episodes=12, sampler="meta_dataset"
        ).accuracies

    np.testing.assert_allclose(run(plain), run(masked))
    assert not np.allclose(run(plain, transductive=False), run(masked))


def small_config(dataset, **fields):
    small = {"episodes.ways": "3", "episodes.shots": "1", "episodes.queries": "3"}
    loaded = config.load_config("library_40way", [*small.items(), ("episodes.count", "20")])
    loaded.update(datasets=(str(dataset),), extractors=("own:small",), methods=("ncc",))
    loaded.update(fields)
    return loaded


def test_cells_of_one_name_each_get_a_row_and_a_label(photos, tmp_path):
    worst = jfsl.Learner(own.fit, lambda *inputs: -own.score(*inputs))
    renamed = dataclasses.replace(own.other, name="small")
    cells = (
        {"methods": (own.nearest_mean, worst), "extractors": (own.small,)},
        *({"extractors": (each,)} for each in (own.small, renamed, own.small)),
        *({"seed": seed, "methods": ("sur",)} for seed in (0, 1)),
    )
    results = experiment.run(small_config(photos, cells=cells), tmp_path / "run")
    methods = [row["method"] for row in read_csv(tmp_path / "run/results.csv")]
    assert methods == [
        *("fit (learner 1)", "fit (learner 2)", "ncc (number 1)", "ncc (number 2)"),
        *("sur (seed 0)", "sur (seed 1)"),
    ]
    assert results[0].accuracy > 50 > results[1].accuracy
    assert cli.main(["report", str(tmp_path / "run")]) == 0
    words = " ".join((tmp_path / "run/report.md").read_text().split())
    assert all(f"| {name} |" in words for name in methods)


@pytest.mark.slow
def test_trust_comes_from_a_spec_and_never_from_a_name(tmp_path, sweep):
    (good, poor), labels = clusters(widths=(24, 200))[0].values(), clusters()[1]

    def accuracy(features):
        return jfsl.evaluate(features, labels, "ridge", 3, queries=3, episodes=20).accuracy

    bare = accuracy({"aaaaaaaaaaaa": good, "zzzzzzzzzzzz": poor})
    assert accuracy({"dinov2_small": good, "zzzzzzzzzzzz": poor}) == bare
    features = Features(a=Block.of(good, BlockSpec(trusted=True)), z=Block.of(poor, BlockSpec()))
    trusting = accuracy(pickle.loads(pickle.dumps(features)))
    assert trusting != bare and trusting == accuracy({"b": features["a"][:], "z": poor})
    features.save(tmp_path / "saved.npz", labels)
    assert sweep(tmp_path / "saved.npz", methods="ridge")[0]["accuracy"] == f"{trusting:.3f}"
    (block,) = jfsl.extract(picture(0, 0), dataclasses.replace(own.small, trusted=True)).values()
    assert block.spec.trusted and type(block * 2) is np.ndarray


def noise_folder(root, count=2):
    for label, number in np.ndindex(4, count):
        (root / str(label)).mkdir(exist_ok=True, parents=True)
        picture(100 + 10 * label + number, 0).save(root / f"{label}/{number}.png")
    return root


def test_a_query_with_a_support_images_pixels_is_left_out(tmp_path, sweep):
    root = noise_folder(tmp_path / "twice")
    for file in list(root.glob("*/*")):
        Image.open(file).save(file.with_name(f"copy{file.stem}.bmp"))
    (row,) = sweep(root)
    assert row["left_out"] == "60" and "left out: 60" in sweep.output
    features = jfsl.extract(root, "own:small")
    assert (
        jfsl.evaluate(features, np.repeat(range(4), 4), "ncc", 3, queries=3, episodes=20).left_out
        == 60
    )
    (alone,) = sweep(noise_folder(tmp_path / "once"), episodes__queries=1, episodes__count=400)
    assert float(row["accuracy"]) == pytest.approx(float(alone["accuracy"]), abs=12)
    for file in root.glob("*/*1.*"):
        shutil.copy(file.with_name("0.png"), file)
    assert "nothing to score" in sweep(root, fails=True)


def test_a_tables_groups_and_a_runs_images_are_left_out(photos, sweep):
    files = sorted(photos.glob("*/*"))
    rows = (f"{file},{file.parent.name},{number // 3}\n" for number, file in enumerate(files))
    (table := photos.with_name("labels.csv")).write_text("path,label,group\n" + "".join(rows))
    assert sweep(table, episodes__queries=5)[0]["left_out"] == "120"

    dataset, keys = open_path(photos), shorten(identify_all(files))
    (setting,) = settings = choose_settings("fixed", [4], [1], 5)
    run = type("Run", (), {"images": keys[:1]})
    planned = Sweep(dataset, (), settings, 30, 0, runs=(run,))
    features = FeatureTable(24, {"a": 1}, lambda name, rows: rows[:, None], keys)
    page, count = Leaks(planned, features).without(
        setting, next(planned.episodes(setting, lambda p: p))[0]
    )
    assert count > 0 and np.array_equal(page.query_labels < 0, page.queries == 0)


def test_imagenets_classes_are_refused_under_imagenets_networks(tmp_path, sweep):
    root = make_folder(tmp_path / "some", [f"n0144{number}764" for number in range(4)])
    assert "allow_seen_classes" in sweep(root, fails=True, extractors="resnet18=" + __file__)
    seen = dataclasses.replace(own.small, trained_on="ILSVRC-2012")
    allowed = small_config(
        root, extractors=(seen,), allow_seen_classes=True, methods=("sur", "ncc")
    )
    experiment.run(allowed, tmp_path / "run")
    for sheet in ("results", "selection"):
        assert {row["seen_classes"] for row in read_csv(tmp_path / f"run/{sheet}.csv")} == {"True"}
    tables = (tmp_path / "run/report.md").read_text().split("###")[1:]
    assert len(tables) == 4 and all("trained on these classes" in table for table in tables)
    assert sweep(root)[0]["seen_classes"] == "False"


def test_fc100_is_not_set_beside_the_paper_as_like_for_like(tmp_path, sweep):
    sweep(make_folder(tmp_path / "cifar100", "abcde"), episodes__ways=5, methods="library_span")
    assert "Not like for like" in (sweep.workdir / "report.md").read_text()
