"""Batching, chunking and the routes to a learner's input."""

import dataclasses

import jax
import numpy as np
import own
import pytest
from conftest import WITHOUT_NAMES, clusters, finish, large_but, start_python
from sklearn.neighbors import NearestCentroid

import jfsl
from jfsl.data.samplers.episodes import Setting
from jfsl.evaluation import cells, loader, runner
from jfsl.evaluation.table import FeatureTable
from jfsl.learners.registry import LEARNERS
from jfsl.runtime import devices, host, programs


def test_an_own_learner_matches_scikit_learn_episode_by_episode():
    features, labels = clusters()
    result = jfsl.evaluate(features, labels, own.nearest_mean, 5, 3, episodes=21, seed=4)
    x, episodes = (
        np.hstack(list(features.values())),
        Setting(5, 3).sample(np.full(8, 20), 4, range(21)),
    )
    expected = [
        NearestCentroid().fit(x[s], labels[s]).score(x[q], labels[q])
        for s, q in zip(episodes.support, episodes.queries, strict=True)
    ]
    np.testing.assert_allclose(result.accuracies, 100 * np.array(expected), atol=1e-4)
    assert result.ci95 == pytest.approx(196 * np.std(expected) / 21**0.5, abs=1e-4)


@pytest.mark.parametrize(
    "method",
    large_but(
        ("library_span", "sur", "ncc"), [name for name in WITHOUT_NAMES if "ensemble" not in name]
    ),
)
def test_noise_scores_at_chance_and_signal_above_it(method):
    for signal, low, high in ((0, 17, 23), (1, 70, 100)):
        features, labels = clusters(40, 20, widths=(48,), signal=signal)
        result = jfsl.evaluate(features, labels, method, 5, 2, episodes=30)
        assert low < (result["block0"] if isinstance(result, dict) else result).accuracy <= high


@pytest.mark.parametrize(
    "method",
    large_but(
        ("sur", "ncc"),
        ["library_span", "soft_ensemble_span", "sur", "ncc", "nearest_mean", "ridge", "library"],
    ),
)
def test_results_do_not_depend_on_chunks_or_routes(method, monkeypatch):
    def run():
        # In a few episodes, SUR's large steps blow rounding errors up. This seed has none of those.
        return jfsl.evaluate(*clusters(), method, 5, 2, episodes=11, seed=1).accuracies.tolist()

    expected = run()
    with monkeypatch.context() as without_grams:
        without_grams.setattr(cells, "direct_cost", lambda *sizes: 0)
        assert run() == expected
    monkeypatch.setattr(devices, "memory_budget", lambda: 1000)
    assert run() == expected


def test_running_out_of_memory_halves_the_chunk(monkeypatch):
    expected, gather, sizes = jfsl.evaluate(*clusters(), episodes=40), loader.Loader.__call__, []

    def cramped(self, support, queries):
        sizes.append(len(support))
        if len(support) > 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return gather(self, support, queries)

    monkeypatch.setattr(loader.Loader, "__call__", cramped)
    monkeypatch.setattr(host, "cores", lambda: 2)
    assert (
        jfsl.evaluate(*clusters(), episodes=40).accuracies.tolist() == expected.accuracies.tolist()
    )
    assert sizes[0] > sizes[-1] == 2


def test_the_runner_ignores_padded_queries_and_classes():
    features, _ = clusters()
    widths = {name: block.shape[1] for name, block in features.items()}
    table = FeatureTable(160, widths, lambda name, rows: features[name][rows])
    plain = Setting(4, 2).sample(np.full(8, 20), 0, range(6))
    padded = type(plain)(*(np.pad(field, ((0, 0), (0, 3))) for field in plain))
    outcomes = []
    for episodes in (plain, padded._replace(seeds=plain.seeds)):
        learner, compiler = LEARNERS["hard_ensemble_span"].learner, programs.Compiler()
        batches = runner.Runner(learner, table, 4, episodes).outcomes(
            episodes, loader.Loader(learner, table, 0, compiler), compiler, 6
        )
        outcomes.append(np.vstack(list(batches)))
    np.testing.assert_array_equal(*outcomes)


@pytest.mark.slow
def test_a_single_result_does_not_depend_on_the_other_blocks():
    features, labels = clusters()
    together = jfsl.evaluate(features, labels, "single", episodes=2)["block1"]
    alone = jfsl.evaluate({"block1": features["block1"]}, labels, "single", episodes=2)["block1"]
    assert together.accuracies.tolist() == alone.accuracies.tolist()


def test_scores_of_the_wrong_shape_are_refused():
    wrong = dataclasses.replace(own.nearest_mean, score=lambda *inputs: own.score(*inputs).T)
    with pytest.raises(jfsl.InputError, match=r"shape \(5, 75\), not \(75, 5\)"):
        jfsl.evaluate(*clusters(), wrong)


@pytest.mark.large
def test_linear_algebra_in_parallel_chunks_does_not_hang():
    """Batched LAPACK calls once took both of a two-core machine's threads, and waited for ever."""
    script = """if True:
        import os
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        import conftest, jfsl
        data = conftest.clusters(40, widths=(32,) * 4)
        print(len(jfsl.evaluate(*data, "single_span", 40, 2, queries=1, episodes=200)))
    """
    assert finish(start_python("-c", script)).split()[-1] == "4"


def test_editing_the_learner_on_products_recomputes_its_records(tmp_path):
    learner = LEARNERS["nearest_mean"].learner
    twin = learner.on_products
    upside_down = dataclasses.replace(twin, score=lambda *inputs: -twin.score(*inputs))
    first, second = (
        jfsl.evaluate(*clusters(), dataclasses.replace(learner, on_products=each), workdir=tmp_path)
        for each in (twin, upside_down)
    )
    assert second.accuracy < 20 < first.accuracy


def test_a_large_array_that_a_learner_closes_over_is_part_of_its_key(tmp_path):
    features, labels = clusters(widths=(600,), signal=1)

    def accuracy(scales):
        def fit(params, key, support, labels, mask):
            return jax.nn.one_hot(labels, mask.ways).T @ support * scales

        learner = jfsl.Learner(fit, lambda params, sums, queries: queries @ sums.T)
        return jfsl.evaluate(features, labels, learner, episodes=20, workdir=tmp_path).accuracy

    assert accuracy(np.ones(600, np.float32)) > 90 > 10 > accuracy(-np.ones(600, np.float32))
