"""The search for the head's settings, and the study of which features matter."""

import numpy as np
import pytest
from conftest import clusters, read_csv
from hypothesis import given
from hypothesis import strategies as st

from jfsl.data.samplers.episodes import Setting, WholeClasses
from jfsl.learners import head
from jfsl.learners.base import Mask
from jfsl.learners.settings import HeadParams

GRID = {"steps": "2,30", "hidden": "0,16", "lr": "1e-4,1e-2", "gamma": "0.1"}


def store(path, **options):
    features, labels = clusters(**options)
    np.savez(path, labels=labels, **features)
    return path


@pytest.mark.large
def test_a_sweep_with_the_searched_settings_repeats_their_accuracy(tmp_path, sweep):
    validation = store(tmp_path / "validation.npz")
    sweep(validation, study="search", **{f"search__{k}": v for k, v in GRID.items()})
    search = sweep.workdir
    tried, best = read_csv(search / "search.csv"), read_csv(search / "head_settings.csv")
    assert len(tried) == 3 * 8 and [r["extractor"] for r in best] == ["block0", "block1", "library"]
    whole = [row for row in tried if "+" in row["extractors"]]
    assert float(best[2]["accuracy"]) == pytest.approx(
        max(float(r["accuracy"]) for r in whole), abs=0.01
    )
    assert "searched on validation" in sweep(validation, fails=True, head_settings=search)

    same = store(tmp_path / "same.npz")
    (row,) = sweep(same, methods="library", head_settings=search)
    assert float(row["accuracy"]) == pytest.approx(float(best[2]["accuracy"]), abs=0.01)
    assert row["head_settings"] == str(search)
    for other in whole[1::3]:  # Batched and stopped on the way, or alone: it is the same head.
        numbers = ",".join(other[name] for name in GRID)
        (tmp_path / "own.csv").write_text(
            f"\ufeffways,extractor,{','.join(GRID)}\r\n3,library,{numbers}"
        )
        (row,) = sweep(same, methods="library", head_settings=tmp_path / "own.csv")
        assert row["accuracy"] == other["accuracy"]
    (tmp_path / "own.csv").write_text("ways;extractor\n3;library")
    assert "columns" in sweep(same, fails=True, head_settings=tmp_path / "own.csv")


def test_the_linear_head_follows_pytorch():
    torch = pytest.importorskip("torch")
    features, labels = clusters(4, 3)
    x, linear = features["block0"], torch.nn.Linear(24, 4)
    start = head.LinearHead(
        linear.weight.detach().numpy().T.copy(), linear.bias.detach().numpy().copy()
    )
    mask = Mask(np.ones(12, bool), np.ones(4, bool))
    fitted, _ = head.train(HeadParams(50, 0, 1e-3, 0.8), start, x, labels, mask)
    adam = torch.optim.Adam(linear.parameters(), 1e-3)
    for _ in range(50):
        adam.zero_grad()
        error = torch.nn.functional.cross_entropy(linear(torch.tensor(x)), torch.tensor(labels))
        (error + 0.8 * linear.weight.norm()).backward()
        adam.step()
    np.testing.assert_allclose(fitted.w, linear.weight.detach().T, atol=1e-5)


@pytest.mark.large
def test_the_features_that_carry_the_classes_matter(tmp_path, sweep):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(8), range(200, 208))
    for name, telling in (("a", "first"), ("b", "first"), ("c", "second")):
        blocks = {
            k: rng.normal(0, 1, (len(labels), w))
            for k, w in (("first", 20), ("second", 20), ("third", 60))
        }
        blocks[telling] += rng.normal(0, 2, (8, 20))[labels]
        np.savez(tmp_path / f"{name}.npz", labels=labels, **blocks)
    files = ",".join(str(tmp_path / f"{name}.npz") for name in "abc")
    sweep(files, config="library_importance", episodes__ways=6)
    shares = {
        (r["dataset"], r["shots"], r["extractor"]): float(r["share_of_top"])
        for r in read_csv(sweep.workdir / "importance.csv")
    }
    assert (
        min(shares["a", "all", "first"], shares["c", "all", "second"], shares["a", "1", "first"])
        > 50
    )
    pairs = {
        (r["dataset"], r["shots"], r["other_dataset"], r["other_shots"]): r
        for r in read_csv(sweep.workdir / "importance_pairs.csv")
    }
    for measure in ("jaccard", "pearson"):
        alike, apart = (float(pairs["a", "all", other, "all"][measure]) for other in "bc")
        assert apart < 0.15 and min(alike, float(pairs["a", "1", "a", "all"][measure])) > 0.2
    assert "Which features matter" in (sweep.workdir / "report.html").read_text()


@given(st.lists(st.integers(2, 9), min_size=3, max_size=8), st.integers(0, 99))
def test_whole_classes_are_those_of_the_one_shot_episode(sizes, seed):
    sizes, owners = np.array(sizes), np.repeat(np.arange(len(sizes)), sizes)
    whole = WholeClasses(3, sizes.max(), 1).sample(sizes, seed, range(2)).take(1)
    for label, image in enumerate(
        Setting(3, 1).sample(np.maximum(sizes, 16), seed, range(2)).take(1).support
    ):
        own = whole.support[whole.support_mask & (whole.support_labels == label)]
        chosen = np.searchsorted(np.cumsum(np.maximum(sizes, 16)), image, "right")
        assert sorted(own) == np.flatnonzero(owners == chosen).tolist()


def test_a_misspelt_extractor_in_the_settings_is_refused(photos, sweep, tmp_path):
    rows = ("extractor,ways,steps,hidden,lr,gamma", "library,5,9,8,0.1,0", "own:smal,5,2,8,0.1,0")
    (file := tmp_path / "head_settings.csv").write_text("\n".join(rows))
    assert "Did you mean 'own:small'" in sweep(photos, fails=True, head_settings=file)
