"""Meta-Dataset's episodes."""

import json
import math
import random

import numpy as np
import pytest
from conftest import clusters, make_folder, read_csv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

import jfsl
from jfsl.data.benchmarks import meta_dataset
from jfsl.data.dataset import Dataset
from jfsl.data.samplers.episodes import Padding
from jfsl.data.samplers.variable import Variable
from jfsl.evaluation.loader import Loader
from jfsl.evaluation.padded import PaddedRunners
from jfsl.evaluation.runner import Runner
from jfsl.evaluation.table import FeatureTable
from jfsl.learners.registry import LEARNERS
from jfsl.runtime import programs


def listing(sizes, names=None, **fields):
    names = names or map(str, range(len(sizes)))
    classes = {name: range(size) for name, size in zip(names, sizes, strict=True)}
    return Dataset("d", classes, **fields)


def drawn(dataset, numbers, seed=0):
    """Each episode's classes, with their shots and queries."""
    episodes = Variable().within(dataset).sample(dataset.sizes, seed, numbers)
    owner = np.arange(len(dataset.sizes)).repeat(dataset.sizes)
    for e in map(episodes.take, range(len(numbers))):
        images = np.r_[e.support[e.support_mask], e.queries[e.query_mask]]
        labels = np.r_[e.support_labels[e.support_mask], e.query_labels[e.query_mask]]
        classes = dict(zip(labels, owner[images], strict=True))
        assert len(set(images)) == len(images)
        assert [classes[label] for label in labels] == owner[images].tolist()
        assert len(set(classes.values())) == len(classes) == e.class_mask.sum()
        counts = map(np.bincount, np.split(labels, [e.support_mask.sum()]))
        yield np.array([classes[label] for label in range(len(classes))]), *counts


@given(
    st.lists(st.integers(2, 30) | st.integers(2, 2000), min_size=5, max_size=70), st.integers(0, 9)
)
def test_episodes_keep_the_specifications_bounds(sizes, seed):
    dataset = listing(sizes)
    episodes = list(drawn(dataset, range(8), seed))
    for classes, shots, queries in episodes:
        have = dataset.sizes[classes]
        assert 5 <= len(classes) <= 50 and shots.sum() <= 500
        assert (queries == min(10, have.min() // 2)).all()
        assert (shots >= 1).all() and (shots + queries <= have).all()
    np.testing.assert_equal(next(drawn(dataset, range(5, 6), seed)), episodes[5])


def plain_episode(sizes, rng):
    """The shots, straight from the formulas of Triantafillou et al. 2020."""
    have = rng.sample(sizes, rng.randint(5, min(50, len(sizes))))
    queries, beta = min(10, min(have) // 2), rng.random()
    budget = min(500, sum(math.floor(beta * min(100, n - queries)) + 1 for n in have))
    weights = [n * math.exp(rng.uniform(math.log(0.5), math.log(2))) for n in have]
    shares = [weight / sum(weights) for weight in weights]
    return [
        min(math.floor(share * (budget - len(have))) + 1, n - queries)
        for share, n in zip(shares, have, strict=True)
    ]


@pytest.mark.parametrize("sizes", [[20] * 25, [*range(6, 400, 5)], [1300] * 8])
def test_ways_and_shots_are_distributed_as_in_a_plain_reference(sizes):
    rng = random.Random(0)
    theirs = [plain_episode(sizes, rng) for _ in range(2500)]
    ours = [shots for _, shots, _ in drawn(listing(sizes), range(2500))]
    for summary in (len, sum, max, min, lambda shots: shots[0]):
        assert stats.ks_2samp([*map(summary, ours)], [*map(summary, theirs)]).pvalue > 0.003


def test_images_are_drawn_uniformly():
    episodes = Variable().within(listing([40] * 6)).sample(np.full(6, 40), 0, range(2000))
    for images in (episodes.support[episodes.support_mask], episodes.queries[episodes.query_mask]):
        assert stats.chisquare(np.bincount(images % 40)).pvalue > 0.003


def test_an_episode_stays_in_one_alphabet_and_alphabets_are_equally_likely():
    names = [f"{alphabet}/{c}" for alphabet, size in (("a", 6), ("b", 40)) for c in range(size)]
    small = [classes < 6 for classes, _, _ in drawn(listing([20] * 46, names), range(400))]
    assert all(len(set(each)) == 1 for each in small)
    assert 170 < sum(each[0] for each in small) < 230
    # An alphabet too small for an episode would otherwise never be drawn.
    mixed = drawn(listing([20] * 44, names[2:]), range(20))
    assert any(classes.min() < 4 for classes, _, _ in mixed)


@pytest.mark.parametrize(("split", "eligible"), [("train", 113), ("valid", 18), ("test", 15)])
def test_imagenets_episodes_take_whole_nodes(reference, split, eligible):
    file = reference / "spec/splits/meta-dataset/dataset_specs/ilsvrc_2012_dataset_spec.json"
    nodes = meta_dataset.nodes(file, split)
    names = sorted(frozenset().union(*nodes))
    graph = json.loads(file.read_text())["split_subgraphs"][split.upper()]
    assert len(names) == sum(not node["children_ids"] for node in graph)
    dataset = listing([30] * len(names), names, nodes=nodes)
    assert len(Variable().within(dataset).pools) == eligible
    for classes, _, _ in drawn(dataset, range(100)):
        chosen = {names[place] for place in classes}
        assert chosen in nodes or (len(chosen) == 50 and any(chosen < node for node in nodes))


@pytest.mark.large
@pytest.mark.parametrize(
    "method",
    (
        "sur",
        "ncc",
        "ncc_single",
        "ridge",
        "library",
        "library_span",
        "single_span",
        "nearest_mean",
        "finetune",
    ),
)
def test_a_padded_episode_scores_as_it_does_unpadded(method):
    blocks, _ = clusters(classes=16, count=14, widths=(12, 20))
    widths, learner = {name: b.shape[1] for name, b in blocks.items()}, LEARNERS[method].learner
    setting = Variable().within(listing([14] * 16))
    episodes, compiler = setting.sample(np.full(16, 14), 1, range(40)), programs.Compiler()
    ways = episodes.class_mask.sum(1)
    episodes = episodes.take(
        np.array([ways.argmin(), ways.argmax()])
    )  # The head's settings differ.
    table = FeatureTable(224, widths, lambda n, rows: blocks[n][rows])
    loader = Loader(learner, table, 0, compiler)
    outcomes = list(
        PaddedRunners(learner, table, setting, episodes).outcomes(episodes, loader, compiler, 2)
    )
    assert sorted(place for places, _ in outcomes for place in places) == [0, 1]
    for places, padded in outcomes:
        one = episodes.take(places)
        count = int(one.class_mask.sum())
        one = one.trim(
            Padding(range(count, count + 1), one.support_mask.sum(), one.query_mask.sum())
        )
        (plain,) = Runner(learner, table, count, one).outcomes(one, loader, compiler, 1)
        np.testing.assert_allclose(padded, plain, atol=2e-4)


@pytest.mark.large
def test_any_folder_gives_variable_episodes_in_a_few_programs(sweep, tmp_path, computed):
    folder = make_folder(tmp_path, map(str, range(15)), count=4)
    (row,) = sweep(folder, episodes__sampler="meta_dataset", methods="sur", episodes__count=60)
    assert (row["ways"], row["shots"]) == ("variable", "variable") and float(row["accuracy"]) > 50
    assert sum(computed) == 60 and len(computed) <= 6
    assert read_csv(sweep.workdir / "selection.csv")[0]["ways"] == "variable"
    assert "Meta-Dataset: accuracy" in (sweep.workdir / "report.md").read_text()


def test_impossible_episodes_are_refused():
    blocks, labels = clusters(classes=5, count=3)
    for rows, cause in ((slice(12), "need 5 classes"), (slice(13), "only one of '4'")):
        with pytest.raises(jfsl.InputError, match=cause):
            jfsl.evaluate(blocks["block0"][rows], labels[rows], sampler="meta_dataset")


@pytest.mark.parametrize("size", [(300, 200), (28, 28), (84, 500), (1, 3)])
def test_resizing_matches_pytorchs_with_aligned_corners(size):
    torch = pytest.importorskip("torch")
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    theirs = torch.nn.functional.interpolate(
        torch.tensor(pixels).permute(2, 0, 1)[None].float(), 84, mode="bilinear", align_corners=True
    )
    ours = jfsl.View(84, None, aligned=True)(Image.fromarray(pixels))
    np.testing.assert_allclose(ours, theirs[0].permute(1, 2, 0), atol=0.51)
