"""Each learner against an independent computation, and what all of them promise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import FOR_CLASSIFIERS, clusters, large_but
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import jfsl
from jfsl.learners import ensembles, head, least_squares, ridge, span, sur
from jfsl.learners.base import Mask, Task, l2_normalise, mix
from jfsl.learners.registry import LEARNERS
from jfsl.learners.settings import HeadParams, head_params
from jfsl.runtime import programs

KEY = jax.random.key(0)
DISTINCT = [name for name in FOR_CLASSIFIERS if not LEARNERS[name].ensemble]


def unpadded(labels):
    return Mask(jnp.ones(len(labels), bool), jnp.ones(labels.max() + 1, bool))


@functools.cache
def scorer(name):
    learner = LEARNERS[name].learner
    params = learner.params(Task(4, ("resnet101", "dinov2_small"), frozenset(["dinov2_small"])))

    def scores(support, labels, mask, queries):
        support, queries = (tuple(map(learner.transform, blocks)) for blocks in (support, queries))
        state = learner.fit(params, KEY, learner.present(support, support), labels, mask)
        return learner.score(params, state, learner.present(queries, support))

    return jax.jit(scores)


def episode(shots=(1, 2, 3, 4), seed=0):
    features, labels = clusters(4, 10, seed=seed)
    rows = np.concatenate([10 * label + np.arange(count) for label, count in enumerate(shots)])
    blocks = tuple(features.values())
    return tuple(b[rows] for b in blocks), labels[rows], tuple(b[5::2] for b in blocks)


def test_head_matches_golden_losses_and_logits(reference):
    golden = dict(np.load(reference / "golden/head.npz"))
    start = head.Head(*(golden[name] for name in head.Head._fields))
    labels = golden["labels"]
    with jax.default_matmul_precision("float32"):
        fitted, losses = head.train(
            HeadParams(100, 64, 1e-3, 0.2), start, golden["support"], labels, unpadded(labels)
        )
        np.testing.assert_allclose(fitted(golden["query"]), golden["query_logits"], atol=1e-4)
    np.testing.assert_allclose(losses, golden["losses"], atol=2e-5)


def test_head_starts_as_pytorch_does():
    start = head.initial_head(KEY, 400, 900, Mask(jnp.ones(1, bool), jnp.ones(200, bool)))
    for values, fan_in in zip(start, (400, 400, 900, 900), strict=True):
        assert 0.95 < np.abs(values).max() * fan_in**0.5 <= 1.0001
        assert values.std() * (3 * fan_in) ** 0.5 == pytest.approx(1, abs=0.1)


def test_published_settings_follow_the_nearest_ways(reference):
    table = np.genfromtxt(
        reference / "spec/head_hyperparameters.csv",
        None,
        delimiter=",",
        names=True,
        encoding="utf-8",
    )
    for ways, name, *settings in table.tolist():
        block = name.lower().replace("bit-resnet-", "bit_r").replace("-", "x")
        assert list(head_params(Task(ways + 3, ()), block)) == settings


def test_sur_matches_golden_selection(reference):
    golden = np.load(reference / "golden/sur.npz")
    support, labels = tuple(l2_normalise(golden["support"])), golden["labels"]
    with jax.default_matmul_precision("float32"):
        state = sur.fit(sur.SurParams(), KEY, support, labels, unpadded(labels))
    np.testing.assert_allclose(state.selection, golden["selection"], atol=1e-5)


def test_ncc_is_the_cosine_to_class_means():
    from sklearn.metrics.pairwise import cosine_similarity
    from sklearn.preprocessing import normalize

    support, labels, queries = episode()
    joined, asked = (np.hstack([normalize(b) for b in blocks]) for blocks in (support, queries))
    expected = cosine_similarity(asked, [joined[labels == c].mean(0) for c in range(4)])
    actual = scorer("ncc")(support, labels, unpadded(labels), queries)
    np.testing.assert_allclose(actual, 10 * expected, atol=1e-4)


@pytest.mark.large
def test_span_is_a_head_of_the_papers_width_and_descends_its_objective():
    support, labels, queries = (
        np.hstack(part) if isinstance(part, tuple) else part for part in episode()
    )
    mask, gram = unpadded(labels), support @ support.T

    def objective(steps):
        params = span.SpanParams(hidden=300, gamma=0.1, steps=steps)
        state = span.fit(params, KEY, gram, labels, mask)
        a, b1, w2, b2 = state.head
        wide = head.Head(
            np.tile(support.T @ a, 100) / 10, np.tile(b1, 100) / 10, np.tile(w2, (100, 1)) / 10, b2
        )
        np.testing.assert_allclose(
            wide(queries), span.score(params, state, queries @ support.T), atol=1e-3
        )
        return float(head.train(HeadParams(1, 300, 0, 0.1), wide, support, labels, mask)[1][0])

    start = head.initial_head(KEY, support.shape[1], 300, mask)
    minimum = head.train(HeadParams(3000, 300, 1e-3, 0.1), start, support, labels, mask)[1].min()
    minimum = float(minimum)
    assert objective(1) > objective(10) > objective(200) == pytest.approx(minimum, rel=0.02)


@pytest.mark.parametrize("dim", [5, 40], ids=["primal", "dual"])
def test_least_squares_matches_scikit_learn_with_each_image_left_out(dim, monkeypatch):
    labels = np.repeat([0, 1, 2], [3, 5, 8])
    x, targets = np.random.default_rng(0).normal(size=(16, dim)).astype("f4"), np.eye(3)[labels]
    problem = least_squares.Problem.of(labels, unpadded(labels))
    centred = problem.centre(jnp.asarray(x))
    monkeypatch.setattr(least_squares, "_BAND_ROWS", 2)
    monkeypatch.setattr(least_squares, "_PAGE_ROWS", 6)
    solution, left_out, _ = least_squares.solve(centred.__getitem__, dim, problem, 0.3)

    weights = 16 / 3 / np.bincount(labels)[labels]
    variances = np.cov(x.T, aweights=weights, ddof=0).diagonal()
    np.testing.assert_allclose(problem.variance(jnp.asarray(x)), variances, 1e-5)
    oracle = Ridge(0.3 * np.cov(x.T, aweights=weights, ddof=0).trace())
    np.testing.assert_allclose(solution, oracle.fit(x, targets, weights).coef_.T, atol=1e-4)
    for row in range(16):
        rest = np.arange(16) != row
        expected = oracle.fit(x[rest], targets[rest], weights[rest]).predict(x[[row]])[0]
        np.testing.assert_allclose(left_out[row] + 1 / 3, expected, atol=1e-4)


@pytest.mark.parametrize("method", ["ridge", "sur"])
def test_selection_turns_away_from_a_block_of_noise(method):
    features, labels = clusters(widths=(32,), signal=0.8)
    features["noise"] = clusters(widths=(32,), signal=0, seed=1)[0]["block0"]
    selection = jfsl.evaluate(features, labels, method, 8, 5, episodes=10).selection
    assert selection["block0"].mean() > 1.5 * selection["noise"].mean()


def test_ridges_blend_ends_at_cosines_under_the_within_class_metric():
    features, labels = clusters(4, 3, widths=(30,))
    x, mask = features["block0"].astype(float), unpadded(labels)
    x -= x.mean(0)
    ridges = 0.5 * np.mean(np.sum(x**2, 1)) * np.eye(30)
    solution = np.linalg.solve(x.T @ x + ridges, x.T @ np.eye(4)[labels])
    blending = ridge._blending(ridge.RidgeParams((), blend=1.5), x @ solution, labels, mask)
    means = x.reshape(4, 3, 30).mean(1)
    within = np.linalg.solve((x - means[labels]).T @ (x - means[labels]) + ridges, means.T)
    expected, actual = within / np.sqrt(np.diag(means @ within)), solution @ blending
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=0.02)


@pytest.mark.large
def test_ridge_tunes_on_a_part_of_a_large_support_set():
    features, labels = clusters(35, 60, widths=(24, 24), signal=0.7)
    features["block1"] = clusters(35, 60, widths=(24,), signal=0, seed=1)[0]["block0"]
    model = jfsl.FewShotClassifier().fit({k: v[::2] for k, v in features.items()}, labels[::2])
    assert len(labels[::2]) > ridge._TUNING_IMAGES
    chances = model.predict_proba({k: v[1::2] for k, v in features.items()})
    assert chances.max(1).mean() == pytest.approx(
        np.mean(chances.argmax(1) == labels[1::2]), abs=0.05
    )
    assert model.extractor_shares_["block0"] > 0.7


def test_ensembles_average_logits_and_break_ties_low():
    scores = jnp.array([[[0.0, 0, 9]], [[0, 1, 0]], [[0, 1, 0]], [[0, 0, 1]]])
    assert ensembles.mean_logits(scores).tolist() == [[0, 0.5, 2.5]]
    assert ensembles.votes(scores).argmax() == 1
    assert np.isnan(ensembles.votes(scores.at[0, 0, 0].set(np.nan))).any()


@pytest.mark.parametrize("name", large_but(("ridge", "sur", "ncc", "library_span"), DISTINCT))
@given(
    st.permutations(range(14)), st.permutations(range(6)), st.sampled_from([(1, 2, 3, 4), (1,) * 4])
)
def test_padding_changes_no_score(name, places, class_places, shots):
    support, labels, queries = episode(shots)
    rows, classes = np.sort(places[: len(labels)]), np.sort(class_places[:4])
    junk = np.random.default_rng(1)
    padded = tuple(junk.normal(0, 9, (14, b.shape[1])).astype("f4") for b in support)
    for big, small in zip(padded, support, strict=True):
        big[rows] = small
    padded_labels = junk.integers(0, 6, 14)
    padded_labels[rows] = classes[labels]
    mask = Mask(np.isin(range(14), rows), np.isin(range(6), classes))
    actual = scorer(name)(padded, padded_labels, mask, queries)[..., classes]
    np.testing.assert_allclose(
        actual, scorer(name)(support, labels, unpadded(labels), queries), atol=5e-3
    )


@pytest.mark.parametrize("name", large_but(("ridge", "sur", "ncc", "library_span"), DISTINCT))
@pytest.mark.parametrize("shots", [(1, 2, 3, 4), (1,) * 4])
def test_degenerate_support_sets_give_finite_scores(name, shots):
    support, labels, queries = episode(shots)
    changes = {
        "identical": lambda b: b[[0] * len(b)],
        "duplicates": lambda b: b[np.arange(len(b)) // 2],
        "a zero row": lambda b: b * (np.arange(len(b)) > 0)[:, None],
        "all zero": np.zeros_like,
        "huge": lambda b: b * 1e6,
        "tiny": lambda b: b * 1e-8,
    }
    for case, change in changes.items():
        changed = tuple(map(change, support))
        asked = tuple(
            np.vstack([s[:2], 0 * q[:1], q[3:]]) for s, q in zip(changed, queries, strict=True)
        )
        assert np.isfinite(scorer(name)(changed, labels, unpadded(labels), asked)).all(), case


@pytest.mark.parametrize("name", large_but(("ridge", "sur", "ncc", "library_span"), DISTINCT))
def test_a_query_scores_the_same_in_any_company(name):
    support, labels, queries = episode()
    others = tuple(np.vstack([50 * q[1:], q[:1]]) for q in queries)
    first, last = (scorer(name)(support, labels, unpadded(labels), q) for q in (queries, others))
    np.testing.assert_allclose(first[..., 0, :], last[..., -1, :], atol=1e-4)


@pytest.mark.parametrize("name", large_but(("ridge", "sur", "ncc", "library_span"), DISTINCT))
def test_every_product_is_in_full_precision_and_nothing_calls_the_host(name):
    support, labels, queries = episode()
    text = programs.lower(scorer(name), support, labels, unpadded(labels), queries).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert "callback" not in text


@pytest.mark.parametrize("method", ["nearest_mean", "finetune"])
def test_the_rules_shared_with_easyfsl_give_its_scores(method):
    torch, theirs = pytest.importorskip("torch"), pytest.importorskip("easyfsl.methods")
    support, labels, queries = episode()
    support, queries = ([0.05 * block for block in blocks] for blocks in (support, queries))
    model = theirs.Finetune() if method == "finetune" else theirs.PrototypicalNetworks()
    model.process_support_set(torch.tensor(np.hstack(support)), torch.tensor(labels))
    expected = model(torch.tensor(np.hstack(queries))).numpy()
    if method == "nearest_mean":
        expected = np.sum(np.hstack(queries) ** 2, 1, keepdims=True) - expected**2
    np.testing.assert_allclose(
        scorer(method)(support, labels, unpadded(labels), queries), expected, atol=1e-4
    )


@pytest.mark.parametrize("size", [5, 131])
def test_the_inverse_and_its_gradient_match_numpys(size):
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(3, size, 2 * size)), np.array([1, 2, 0.5])
    stack, probe = rows @ rows.mT / size, rng.normal(size=(size, size))

    def ours(weights):
        return jnp.sum(probe * least_squares.positive_inverse(mix(weights, jnp.asarray(stack))))

    def theirs(weights):
        return np.sum(probe * np.linalg.inv(np.tensordot(weights, stack, 1)))

    value, gradient = jax.jit(jax.value_and_grad(ours))(weights)
    differences = [(theirs(weights + step) - theirs(weights)) / 1e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose([value, *gradient], [theirs(weights), *differences], atol=1e-4)
