"""The methods that papers compare with, against easyfsl, scikit-learn and PyTorch."""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import TESTS, RandomWeights, clusters, large_but
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import jfsl
from jfsl.data.samplers.realistic import Realistic
from jfsl.learners import adaptation
from jfsl.learners.base import Extras, Mask, Task
from jfsl.learners.registry import LEARNERS
from jfsl.learners.transductive import ridge
from jfsl.models.extractors import PRETRAINED, adopt, transformer
from jfsl.models.porting.checkpoint import Checkpoint, read_tensors

TRANSDUCTIVE = [name for name, method in LEARNERS.items() if method.learner.transductive]
EASYFSL = {
    "simpleshot": ("SimpleShot", {}, {}),
    "bdcspn": ("BDCSPN", {}, {}),
    "laplacianshot": ("LaplacianShot", {}, {}),
    "ptmap": ("PTMAP", {}, {}),
    # At easyfsl's own rates, these two would hardly move from the class means.
    "tim": ("TIM", {"lr": 3e-3}, {"fine_tuning_lr": 3e-3}),
    "transductive_finetune": ("TransductiveFinetuning", {"lr": 3e-3}, {"fine_tuning_lr": 3e-3}),
}


@functools.cache
def scorer(name, **values):
    learner = LEARNERS[name].with_values(values).learner

    def scores(support, labels, mask, queries, real):
        task = Task(mask.ways, ("block",))
        params, own, asked = (
            learner.params(task),
            *((learner.transform(x),) for x in (support, queries)),
        )
        state = learner.fitted(
            params, jax.random.key(0), learner.present(own, own), labels, mask, Extras()
        )
        return learner.scores(params, state, learner.present(asked, own), real, task)[0]

    return jax.jit(scores)


def episodes(count, shots, ways=5):
    """Synthetic, imbalanced and hard enough for methods to differ."""
    features, labels = clusters(12, 60, widths=(64,), signal=0.4)
    rows = normalize(np.maximum(features["block0"], 0))
    drawn = Realistic(ways, shots, 10, imbalance=2).sample(np.bincount(labels), 0, range(count))
    return zip(rows[drawn.support], drawn.support_labels, rows[drawn.queries], strict=True)


def ours(name, support, labels, queries, **values):
    mask = Mask(np.ones(len(labels), bool), np.ones(labels.max() + 1, bool))
    return np.asarray(
        scorer(name, **values)(support, labels, mask, queries, np.ones(len(queries), bool))
    )


@pytest.mark.parametrize("shots", large_but([1], [1, 5]))
@pytest.mark.parametrize("name", large_but(["bdcspn"], EASYFSL))
def test_easyfsls_forms_predict_as_easyfsl(name, shots):
    methods, torch = pytest.importorskip("easyfsl.methods"), pytest.importorskip("torch")
    (kind, values, arguments), agreeing = EASYFSL[name], []
    for support, labels, queries in episodes(20, shots):
        model = getattr(methods, kind)(**arguments)
        model.process_support_set(torch.tensor(support), torch.tensor(labels).long())
        found = ours(name, support, labels, queries, form="easyfsl", **values)
        agreeing.append(found.argmax(1) == model(torch.tensor(queries)).argmax(1).numpy())
    assert np.mean(agreeing) >= 0.995


@pytest.mark.large
@pytest.mark.parametrize("shots", [1, 5])
@pytest.mark.parametrize(
    "name", sorted({*TRANSDUCTIVE, "simpleshot", "url"} - {"ridge_transductive"})
)
def test_the_papers_forms_predict_as_in_pytorch(name, shots):
    torch = pytest.importorskip("torch")
    peer = runpy.run_path(str(TESTS.parent / "benchmarks/peers/comparisons.py"))[name]
    support, labels, queries = map(np.stack, zip(*episodes(12, shots), strict=True))
    expected = peer(
        torch.tensor(support)[:, None], torch.eye(5)[labels], torch.tensor(queries)[:, None]
    )
    found = [
        ours(name, *episode).argmax(1) for episode in zip(support, labels, queries, strict=True)
    ]
    assert np.mean(expected.argmax(2).numpy() == found) >= 0.995


def test_laplacianshot_gains_on_features_that_are_far_from_centred():
    right = {}
    features, labels = clusters(5, 16, widths=(64,), signal=0.6)
    rows, support = features["block0"] + 5, np.arange(0, 80, 16)
    for name in ("simpleshot", "laplacianshot"):
        scores = ours(name, rows[support], labels[support], np.delete(rows, support, 0))
        right[name] = np.mean(scores.argmax(1) == np.delete(labels, support))
    assert right["laplacianshot"] > right["simpleshot"]


@pytest.mark.large
def test_tims_two_solvers_agree_more_than_either_does_with_its_start():
    pairs = [(ours("tim", *own), ours("tim", *own, form="adm")) for own in episodes(10, 5)]
    plain = np.mean(
        [
            ours("simpleshot", *own).argmax(1) == a.argmax(1)
            for own, (a, _) in zip(episodes(10, 5), pairs, strict=True)
        ]
    )
    assert np.mean([a.argmax(1) == b.argmax(1) for a, b in pairs]) > plain + 0.05


@pytest.mark.parametrize(("ways", "c"), [(5, 1.0), (2, 1.0), (5, 100.0)])
def test_logistic_has_scikit_learns_probabilities(ways, c):
    for support, labels, queries in episodes(3, 5, ways):
        support, labels = support[:-1], labels[:-1]  # With unequal classes, the intercept counts.
        oracle = LogisticRegression(alpha=1 / c, tol=1e-8, max_iter=5000)
        oracle.fit(support.astype(float), labels)
        found = jax.nn.softmax(ours("logistic", support, labels, queries, c=c))
        np.testing.assert_allclose(found, oracle.predict_proba(queries), atol=2e-3)


@pytest.mark.parametrize("name", large_but(["oslo"], TRANSDUCTIVE))
def test_shuffled_and_padded_queries_get_the_same_scores(name):
    ((support, labels, queries),) = episodes(1, 2)
    expected, rng = ours(name, support, labels, queries), np.random.default_rng(0)
    order, noise = rng.permutation(57), rng.uniform(size=(7, 64)).astype("f4")
    mask = Mask(np.arange(13) < 10, np.arange(7) < 5)
    padded = np.vstack([support, noise[:3]]), np.pad(labels, (0, 3)), mask
    found = scorer(name)(*padded, np.vstack([queries, noise])[order], order < 50)
    found = np.asarray(found)[order.argsort()][:50, :5]
    np.testing.assert_allclose(jax.nn.softmax(found), jax.nn.softmax(expected), atol=5e-3)


@pytest.mark.large
@pytest.mark.parametrize("name", TRANSDUCTIVE)
def test_one_query_and_equal_images_get_finite_scores(name):
    ((support, labels, queries),) = episodes(1, 2)
    assert np.isfinite(ours(name, support, labels, queries[:1])).all()
    for value in (0, 1):
        assert np.isfinite(ours(name, 0 * support + value, labels, 0 * queries + value)).all()


@pytest.mark.large
def test_ridge_transductive_gains_from_queries_and_is_ridge_on_a_single_one(monkeypatch):
    ((support, labels, queries),) = episodes(1, 2)
    np.testing.assert_allclose(
        *(ours(name, support, labels, queries[:1]) for name in ("ridge_transductive", "ridge")),
        atol=2e-3,
    )
    data = clusters(12, 60, widths=(64,))
    plain, together = (
        jfsl.evaluate(*data, name, episodes=60, imbalance=2).accuracy
        for name in ("ridge", "ridge_transductive")
    )
    assert together > plain + 3
    monkeypatch.setattr(ridge, "MOST_QUERIES", 20)
    dealt, order = (
        functools.partial(ours, "ridge_transductive", support, labels, steps=2),
        np.arange(50)[::-1],
    )
    np.testing.assert_allclose(dealt(queries)[order], dealt(queries[order]), atol=2e-3)


@pytest.mark.slow
def test_ridge_transductive_holds_where_the_images_are_as_many_as_the_features():
    """With a fixed penalty, it fitted noise there and fell far below ridge."""
    data = clusters(20, widths=(420,), signal=0.25)
    plain, ours = (
        jfsl.evaluate(*data, method, 20, 5, episodes=4).accuracy
        for method in ("ridge", "ridge_transductive")
    )
    assert 30 < plain < ours


@pytest.mark.large
def test_a_transductive_classifier_labels_its_photos_together(tmp_path):
    features, labels = clusters(5, 60, widths=(64,))
    rows, own = features["block0"], np.arange(300) % 60 == 0
    jfsl.FewShotClassifier(method="ridge_transductive").fit(rows[own], labels[own]).save(
        tmp_path / "m"
    )
    loaded, plain = (
        jfsl.FewShotClassifier.load(tmp_path / "m"),
        jfsl.FewShotClassifier().fit(rows[own], labels[own]),
    )
    assert loaded.score(rows[~own], labels[~own]) > plain.score(rows[~own], labels[~own]) + 0.05
    np.testing.assert_allclose(
        loaded.predict_proba(rows[1:2]), plain.predict_proba(rows[1:2]), atol=1e-3
    )


def _tsa_in_pytorch(torch, folder):
    model = pytest.importorskip("torchvision").models.resnet18(num_classes=1).eval()
    model.fc, adapters = torch.nn.Identity(), {}
    tensors = {k: v.numpy() for k, v in model.state_dict().items() if "num_batches" not in k}
    for name, conv in model.named_modules():
        if name.startswith("layer") and getattr(conv, "kernel_size", 0) == (3, 3):
            stage, block, last = int(name[5]), int(name[7]), int(name[-1])
            own = (1e-4 * torch.eye(conv.in_channels, conv.out_channels)).requires_grad_()
            adapters[f"blocks/{2 * stage - 2 + block}/convs/{last - 1}/adapter"] = own

            def add(conv, inputs, output, own=own):
                return output + torch.conv2d(inputs[0], own.T[..., None, None], stride=conv.stride)

            conv.register_forward_hook(add)
    adapters["alignment"] = alignment = torch.eye(512, requires_grad=True)
    network = PRETRAINED["resnet18"].load("resnet18", Checkpoint(tensors, ""), False)
    return (
        network,
        lambda images: model(images) @ alignment,
        adapters,
        adaptation._tsa,
        adaptation.TsaParams(),
    )


def _ln_tune_in_pytorch(torch, folder):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=56
    )
    model = transformers.Dinov2Model(config).eval()
    for name, value in model.named_parameters():
        value.data = torch.tensor(
            RandomWeights(np.random.default_rng(len(name))).take(name, *value.shape)
        )
    model.save_pretrained(folder)  # Its files have the published names.
    tensors = read_tensors(folder / "model.safetensors")
    trained = {
        name.replace("encoder.layer", "blocks")
        .replace("layernorm", "norm")
        .replace(".", "/")
        .replace("weight", "scale")
        .replace("bias", "shift"): value
        for name, value in model.named_parameters()
        if "norm" in name
    }
    network = transformer(config.to_dict(), None).load("dinov2", Checkpoint(tensors, ""), False)
    return (
        network,
        lambda images: model(images).pooler_output,
        trained,
        adaptation._ln_tune,
        adaptation.LnParams(),
    )


@pytest.mark.large
@pytest.mark.parametrize("build", [_tsa_in_pytorch, _ln_tune_in_pytorch])
def test_adaptation_has_pytorchs_loss_and_gradients(build, tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    extractor, embed, trained, plan, params = build(torch, tmp_path)
    images, labels = (
        np.random.default_rng(0).normal(size=(6, 56, 56, 3)).astype("f4"),
        np.arange(6) % 3,
    )
    peers = runpy.run_path(str(TESTS.parent / "benchmarks/peers/comparisons.py"))
    features = embed(torch.tensor(images).permute(0, 3, 1, 2))
    (expected := peers["prototype_loss"](features[None], torch.eye(3)[labels][None])).backward()

    own, mask = (
        plan((params, adopt("own", extractor).network), images),
        Mask(jnp.ones(6, bool), jnp.ones(3, bool)),
    )
    loss, slopes = jax.jit(
        jax.value_and_grad(lambda w: adaptation.loss(own.embed(w, images), labels, mask))
    )(own.start)
    assert loss == pytest.approx(expected.item(), rel=1e-4) and slopes.keys() == trained.keys()
    for name, value in trained.items():
        assert (
            np.linalg.norm(slopes[name] - value.grad.numpy())
            <= 0.02 * value.grad.norm().item() + 1e-7
        )


@pytest.mark.large
def test_networks_adapt_afresh_in_each_episode_of_a_sweep(photos, sweep, computed):
    fields = {
        "methods": "tsa,ln_tune,ncc",
        "extractors": "own:resnet,own:vit",
        "episodes__shots": 2,
    }
    fields["settings"] = "tsa.steps=2,ln_tune.steps=2"
    rows = sweep(photos, episodes__count=3, **fields)
    named = [(row["method"], row["extractors"], row["adapts"]) for row in rows]
    assert named == [
        ("tsa", "own:resnet", "True"),
        ("ln_tune", "own:vit", "True"),
        ("ncc", "own:resnet+own:vit", "False"),
    ]
    sweep(photos, episodes__count=1, **fields)
    assert [
        r["accuracy"] for r in sweep(photos, workdir=sweep.workdir, episodes__count=3, **fields)
    ] == [r["accuracy"] for r in rows]
    assert computed[-3:] == [2, 2, 2]


def test_adaptation_is_refused_without_a_network_that_suits_it(photos, sweep, embedded):
    assert "tsa adapts a ResNet" in sweep(photos, methods="tsa", fails=True) and not embedded
    with pytest.raises(jfsl.InputError, match="needs images"):
        jfsl.evaluate(*clusters(), "ln_tune")
