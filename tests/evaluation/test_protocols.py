"""Imbalanced queries, unknown classes and whole test splits."""

import numpy as np
import pytest
import scipy.stats
from conftest import clusters, make_folder, read_csv, sweep_arguments
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestCentroid

import jfsl
import jfsl.config
from jfsl import main
from jfsl.data.benchmarks import named
from jfsl.data.samplers.episodes import UNKNOWN, Setting
from jfsl.data.samplers.realistic import Realistic, apportion
from jfsl.data.samplers.split import Split
from jfsl.data.sources import open_dataset
from jfsl.evaluation import metrics
from jfsl.report import stored


@given(
    st.lists(st.integers(7, 40), min_size=6, max_size=9),
    st.sampled_from([0, 1e-4, 0.5, 2, 1e6]),
    st.integers(0, 2),
)
def test_episodes_are_sound_and_share_the_plain_ones_support(sizes, imbalance, unknown):
    sizes, setting = np.array(sizes), Realistic(4, 2, 5, imbalance=imbalance, unknown=unknown)
    drawn, classes = setting.sample(sizes, 3, range(8)), np.repeat(np.arange(len(sizes)), sizes)
    np.testing.assert_array_equal(
        drawn.support, Setting(4, 2, 5).sample(sizes, 3, range(8)).support
    )
    np.testing.assert_array_equal(
        drawn.queries[5], setting.sample(sizes, 3, range(5, 6)).queries[0]
    )
    for support, queries, labels in zip(
        drawn.support, drawn.queries, drawn.query_labels, strict=True
    ):
        known, others = classes[support[:4]], classes[queries[labels == UNKNOWN]]
        assert len({*support, *queries}) == 8 + 5 * (4 + unknown)
        assert classes[queries[labels >= 0]].tolist() == known[labels[labels >= 0]].tolist()
        assert len(others) == 5 * unknown and len(set(others) - set(known)) == unknown


def test_shares_follow_the_dirichlet():
    drawn = Realistic(5, 1, 40, imbalance=2).sample(np.full(9, 300), 0, range(2000))
    shares = (drawn.query_labels == 3).mean(1)
    assert scipy.stats.kstest(shares, scipy.stats.beta(2, 8).cdf).pvalue > 0.01
    assert abs(np.corrcoef(drawn.query_labels[:, 0], drawn.query_labels[:, -1])[0, 1]) < 0.2


def test_a_small_class_gives_what_it_has_and_the_others_make_up_the_total():
    shares = np.log([[0.7, 0.2, 0.1], [0.7, 0.2, 0.1]])
    assert apportion(shares, np.array([[9, 50, 50], [9, 12, 50]]), 30).tolist() == [
        [9, 14, 7],
        [9, 12, 9],
    ]


def test_a_small_class_is_refused_only_if_others_cannot_make_up_for_it():
    labels = np.repeat(range(4), [2, 30, 30, 30])
    rows, options = np.eye(4)[labels], {"ways": 3, "episodes": 8, "imbalance": 2}
    assert jfsl.evaluate(rows, labels, "nearest_mean", queries=19, **options).accuracy == 100
    with pytest.raises(jfsl.InputError, match="'0' has 2"):
        jfsl.evaluate(rows, labels, "nearest_mean", queries=20, **options)


def test_auroc_is_scikit_learns_with_ties_and_left_out_queries():
    rng = np.random.default_rng(0)
    confidence, labels = rng.integers(0, 6, 80).astype("f4"), rng.integers(-2, 3, 80)
    kept = labels != -1
    assert metrics.auroc(confidence, labels) == pytest.approx(
        roc_auc_score(labels[kept] >= 0, confidence[kept])
    )


@pytest.mark.slow
def test_ridge_transductive_tells_unknown_classes_as_well_as_ridge():
    plain, ours = (
        jfsl.evaluate(*clusters(), method, 4, 3, queries=5, unknown=3, episodes=6).aurocs
        for method in ("ridge", "ridge_transductive")
    )
    np.testing.assert_allclose(ours, plain, atol=0.5)


def test_unknown_classes_are_scored_by_any_methods_confidence():
    features, labels = clusters(widths=(24,))
    result = jfsl.evaluate(
        features, labels, "nearest_mean", 3, 4, episodes=6, unknown=2, imbalance=2
    )
    drawn, x = result.setting.sample(np.full(8, 20), 0, range(6)), features["block0"].astype(float)
    for number, (support, own, _, queries, answers, *_) in enumerate(zip(*drawn, strict=True)):
        means = NearestCentroid().fit(x[support], own).centroids_
        chances = scipy.special.softmax(
            -scipy.spatial.distance.cdist(x[queries], means, "sqeuclidean"), 1
        )
        doubt, known = np.sort(chances)[:, :-1].sum(1), answers >= 0
        assert result.aurocs[number] == pytest.approx(100 * roc_auc_score(known, -doubt), abs=0.01)
        assert result.accuracies[number] == pytest.approx(
            100 * np.mean((chances.argmax(1) == answers)[known])
        )


@pytest.mark.large
def test_protocols_combine_resume_and_are_stored(sweep, tmp_path, computed):
    features, labels = clusters(signal=1)
    np.savez(file := tmp_path / "data.npz", labels=labels, **features)
    fields = {
        "methods": "oslo,sur,ncc_single",
        "episodes__imbalance": "0,2",
        "episodes__unknown": 2,
    }
    rows = sweep(file, **fields)
    assert [row["imbalance"] for row in rows[:2]] == ["0.0", "2.0"] and "AUROC in" in sweep.output
    assert all(65 < float(row["auroc"]) <= 100 for row in rows) and len(rows) == 8
    assert all(
        0 < float(row["selection"]) <= 1 for row in read_csv(sweep.workdir / "selection.csv")
    )
    assert [f"{r.auroc:.3f}" for r in stored.load(sweep.workdir)[0]] == [r["auroc"] for r in rows]
    assert "Accuracy against imbalance" in (sweep.workdir / "report.html").read_text()
    computed.clear()
    assert sweep(file, workdir=sweep.workdir, **fields) == rows and not any(computed)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"episodes__unknown": 2}, "need 5 classes, but photos has 4"),
        ({"episodes__unknown": -1}, "must be positive"),
        ({"episodes__imbalance": "nan"}, "must be positive"),
        ({"episodes__imbalance": 2, "episodes__sampler": "split"}, "chooses its own queries"),
        ({"episodes__shots": 4, "episodes__sampler": "split"}, "'ant' has 3"),
    ],
)
def test_impossible_protocols_are_refused_before_any_work(photos, sweep, embedded, fields, cause):
    assert cause in sweep(photos, fails=True, **fields) and not embedded


def test_a_config_file_may_give_one_imbalance_or_several():
    for value, parsed in ((2, (2,)), ((0, 1.5), (0, 1.5))):
        (config := jfsl.config.default_config()).episodes.imbalance = value
        assert jfsl.config.parse(config)[0].episodes.imbalance == parsed


def test_a_dry_run_shows_the_protocol_and_takes_fractions(photos, capsys):
    fields = {"episodes__imbalance": 0.5, "settings": "tim.steps=5"}
    assert (
        main.main([*sweep_arguments(photos, "", "compare_imbalanced", **fields), "--dry_run"]) == 0
    )
    output = capsys.readouterr().out
    assert "3-way 1-shot, imbalance 0.5" in output and "tim is not among the methods" in output
    assert "only 5 images left" in output


def splits_of(dataset):
    setting = Split(0, 1).within(dataset)
    drawn, names = (
        setting.sample(dataset.sizes, 0, range(200)),
        np.array([n for own in dataset.classes.values() for n in own]),
    )
    return setting, *(
        set(names[rows].ravel()) for rows in (drawn.support, setting.validation, drawn.queries)
    )


def test_splits_come_from_folders_or_a_table_and_are_otherwise_drawn(tmp_path):
    for first, name in enumerate(("Training set", "val", "test")):
        make_folder(tmp_path / "tree" / name, count=2, first=2 * first)
    setting, *parts = splits_of(open_dataset(str(tmp_path / "tree")))
    assert parts == [
        {f"{n}/{2 * i + j}.png" for j in (0, 1)}
        for i, n in enumerate(("Training set", "val", "test"))
    ]
    assert (setting.ways, setting.queries, setting.subset) == (4, 8, "")

    folder = make_folder(tmp_path / "flat", ("train", "bus"), count=10)
    lines = [
        f"{c}/{n}.png,{c},{'Train' if n < 7 else 'validation'}"
        for c in ("train", "bus")
        for n in range(10)
    ]
    (table := folder / "labels.csv").write_text("\n".join(["path,label,Split", *lines]))
    assert [len(part) for part in splits_of(open_dataset(str(table)))[1:]] == [14, 0, 6]
    table.write_text("\n".join(["path,label,split", *lines[1:], "train/0.png,train,"]))
    with pytest.raises(jfsl.InputError, match=r"none of the splits.*train/0\.png"):
        splits_of(open_dataset(str(table)))
    drawn = Split(0, 1).within(open_dataset(str(folder)))
    assert (np.bincount(list(drawn.splits)).tolist(), drawn.subset) == ([10, 4, 6], "random split")


def test_traffic_signs_have_names(tmp_path):
    make_folder(tmp_path / "traffic/Final_Training/Images", ("00000", "00014"), 1)
    dataset = named.open_named("traffic", tmp_path)
    assert [dataset.names[own] for own in dataset.classes] == [
        "speed limit 20 km/h sign",
        "stop sign",
    ]


def test_named_datasets_have_their_published_splits(tmp_path):
    make_folder(tmp_path / "texture/dtd/images", "ab", 3)
    (lists := tmp_path / "texture/dtd/labels").mkdir()
    for number, part in enumerate(("train", "val", "test")):
        (lists / f"{part}1.txt").write_text(f"a/{number}.png\nb/{number}.png\n")
    assert splits_of(named.open_named("texture", tmp_path))[1:] == ({"0.png"}, {"1.png"}, {"2.png"})
    make_folder(tmp_path / "cub/CUB_200_2011/images", "ab", 2)
    (tmp_path / "cub/CUB_200_2011/images.txt").write_text(
        "1 a/0.png\n2 a/1.png\n3 b/0.png\n4 b/1.png\n"
    )
    (tmp_path / "cub/CUB_200_2011/train_test_split.txt").write_text("1 0\n2 1\n3 0\n4 1\n")
    assert splits_of(named.open_named("cub", tmp_path))[1:] == ({"1.png"}, set(), {"0.png"})


def test_the_whole_test_split_is_scored():
    features, labels = clusters(widths=(24,))
    splits, x = np.tile(["train"] * 3 + ["valid"] * 2 + ["test"] * 15, 8), features["block0"]
    result = jfsl.evaluate(
        x, labels, "nearest_mean", shots=3, episodes=2, sampler="split", splits=splits
    )
    oracle = NearestCentroid().fit(x[splits == "train"], labels[splits == "train"])
    expected = 100 * oracle.score(x[splits == "test"], labels[splits == "test"])
    assert result.accuracies == pytest.approx([expected] * 2) and (result.ways, result.queries) == (
        8,
        120,
    )
