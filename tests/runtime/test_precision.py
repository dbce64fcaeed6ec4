"""Mixed precision, with a CPU rounding as an accelerator does, and the check at first use."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import (
    RandomWeights,
    accuracies,
    clusters,
    make_folder,
    picture,
    pretrained,
    read_csv,
    training_arguments,
)
from flax import nnx
from jax.experimental.pallas import mosaic_gpu as plgpu

import jfsl
from jfsl import cli, main
from jfsl.features.network import load_networks
from jfsl.learners import head
from jfsl.learners.base import Mask
from jfsl.learners.settings import HeadParams
from jfsl.models.architectures import densenet
from jfsl.models.passes import FoldedConv, for_inference
from jfsl.runtime import devices, first_use, hopper_dense, programs
from jfsl.runtime.convolution import max_pool
from jfsl.runtime.fused_adam import MixedAdam, TiledAdam, rounded_step
from jfsl.runtime.hopper_adam import HopperAdam
from jfsl.runtime.products import tensor_cores
from jfsl.training import precision

VIEW = jfsl.View(16, None)


@pytest.fixture
def mixed(monkeypatch):
    monkeypatch.setenv("JFSL_PRECISION", "mixed")


@pytest.mark.parametrize(
    ("platform", "setting", "expected"),
    [
        ("cpu", "", "float32"),
        ("gpu", "", "float16"),
        ("tpu", "", "bfloat16"),
        ("gpu", "float32", "float32"),
        ("cpu", "mixed", "float16"),
    ],
)
def test_each_platform_has_its_default(platform, setting, expected, monkeypatch):
    monkeypatch.setenv("JFSL_PRECISION", setting)
    assert devices.target_of(platform, "any").precision == expected


def fitted(fused, scale=1.0):
    """No size is a multiple of a tile's, and some support images are padding."""
    features, labels = clusters(5, 4, widths=(75,))
    x, params = scale * jnp.asarray(features["block0"]), HeadParams(30, 40, 1e-3, 0.2)
    mask = Mask(jnp.arange(20) % 7 > 0, jnp.ones(5, bool))
    start = head.initial_head(jax.random.key(0), 75, 40, mask)
    episode = params, start, x, labels, mask
    fit = jax.jit(lambda: head.train_fused(*episode, fused) if fused else head.train(*episode)[0])
    return start, fit()


@pytest.mark.parametrize(
    ("fused", "tolerance"),
    [
        (TiledAdam(16), 1e-4),
        (MixedAdam("float16", "float16"), 0.03),
        (MixedAdam("bfloat16", "float32"), 0.03),
    ],
)
def test_fused_adam_takes_optaxs_steps(fused, tolerance):
    for first, expected, actual in zip(*fitted(None), fitted(fused)[1], strict=True):
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected - first)


def test_features_past_float16s_range_still_fit():
    assert all(np.isfinite(w).all() for w in fitted(MixedAdam("float16", "float16"), 1e6)[1])


def test_the_second_moment_decays_in_bfloat16():
    rng = np.random.default_rng(0)
    state = jnp.ones(1000, jnp.float16), jnp.zeros(1000, jnp.bfloat16), jnp.ones(1000, jnp.bfloat16)
    for tiny in rng.normal(0, 1e-3, (100, 1000)).astype(np.float32):
        state = rounded_step(*state, tiny, head.Factors(0, 0, 1))
    second = np.asarray(state[2], np.float32)
    assert second.mean() == pytest.approx(0.999**100, abs=0.005) and second.std() < 0.03


def test_a_cpu_rounds_as_tensor_cores_do(mixed):
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    # Within its range, float16 has TF32's 11 bits.
    a16, b16 = (each.astype(np.float16).astype(np.float64) for each in (a, b))
    run = programs.Compiler()
    np.testing.assert_allclose(run(tensor_cores()(jnp.matmul), a, b), a16 @ b16, atol=2e-5)
    np.testing.assert_allclose(run(jnp.matmul, a, b), a.astype(np.float64) @ b, atol=2e-5)
    assert np.abs(a16 @ b16 - a @ b).max() > 1e-3


@pytest.mark.parametrize(("size", "side"), [(2, 6), (2, 7), (3, 6), (3, 7)])
def test_an_accelerators_pooling_is_the_cpus(size, side):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(2, side, side, 3)), jnp.float32)
    pooled = jax.value_and_grad(lambda x: (max_pool(x, size) ** 3).sum())
    expected = pooled(x)
    with devices.targeting(platform="gpu"):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), pooled(x), expected)


@pytest.mark.parametrize("size", [1, 3])
def test_cudnns_layout_of_a_kernel_gives_the_same_maps(size):
    rng = np.random.default_rng(0)
    kernel, x = rng.random((size, size, 4, 5), np.float32), rng.random((2, 7, 6, 4), np.float32)
    expected = FoldedConv(kernel, None, 2)(x)
    with devices.targeting(platform="gpu"):
        np.testing.assert_allclose(FoldedConv(kernel, None, 2)(x), expected, 1e-5)


@pytest.mark.parametrize(
    "name", ["resnet18", pytest.param("dinov2_small", marks=pytest.mark.large)]
)
def test_the_cache_tells_precisions_apart(name, monkeypatch, capsys):
    pretrained(name)
    features = {}
    for setting in ("float32", "mixed"):
        monkeypatch.setenv("JFSL_PRECISION", setting)
        features[setting] = jfsl.extract(picture(0, 0), name)[name]
    error = np.linalg.norm(features["mixed"] - features["float32"])
    assert 1e-5 < error / np.linalg.norm(features["float32"]) < 1e-2
    assert "instead" not in capsys.readouterr().err
    monkeypatch.setenv("JFSL_PRECISION", "half")
    with pytest.raises(jfsl.InputError, match="Unknown JFSL_PRECISION"):
        jfsl.extract(picture(0, 0), name)


@pytest.mark.slow
def test_results_tell_precisions_apart(photos, sweep, monkeypatch, computed, tmp_path):
    (exact,), first = sweep(photos, methods="ridge"), sweep.workdir
    monkeypatch.setenv("JFSL_PRECISION", "mixed")
    (fast,), second = sweep(photos, methods="ridge"), sweep.workdir
    assert (exact["precision"], fast["precision"]) == ("float32", "float16")
    assert cli.main(["report", str(first), str(second), f"--output={tmp_path}/both.html"]) == 0
    assert all(f"ridge (float{bits})" in (tmp_path / "both.md").read_text() for bits in (16, 32))
    computed.clear()
    sweep(photos, methods="ridge", workdir=first)
    assert sum(computed) == 20


def extractor(in_16_bits):
    def network(x):
        return (x if x.dtype == jnp.float32 else in_16_bits(x)).reshape(len(x), -1)

    return jfsl.Extractor("flat", network, VIEW, mixed_precision=True)


def fails_to_run(x):
    return jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@pytest.mark.parametrize(("kernel", "fault"), [(jnp.flip, "is off by"), (fails_to_run, "not run")])
def test_a_wrong_network_gives_way_to_its_twin(kernel, fault, photos, monkeypatch, capsys):
    wrong = extractor(kernel)
    expected, (reference,) = jfsl.extract(photos, wrong)["flat"], load_networks(wrong)
    monkeypatch.setenv("JFSL_PRECISION", "mixed")
    for _ in range(2):
        np.testing.assert_array_equal(jfsl.extract(photos, wrong)["flat"], expected)
    (line,) = capsys.readouterr().err.splitlines()
    assert "flat in float16" in line and fault in line and "Using float32 instead" in line
    assert load_networks(wrong)[0].key == reference.key


def test_the_outcome_is_remembered_for_each_kind_of_device(mixed):
    calls = []

    def check():
        first_use.faults.clear()  # As in a new process.
        return first_use.passes("a kernel", lambda: calls.append(0) or np.zeros(3), twin, 0.01)

    def twin():
        return np.ones(3)

    assert not check() and not check() and len(calls) == 1
    with devices.targeting(kind="another"):
        assert not check() and len(calls) == 2


@pytest.mark.slow
def test_a_wrong_adam_gives_way_to_the_plain_one(mixed, monkeypatch, capsys):
    features, labels = clusters()
    monkeypatch.setattr(MixedAdam, "weights", lambda self, layer: -layer.weights.astype("f4"))
    result = jfsl.evaluate(features, labels, "library", 3, 5, episodes=4)
    assert result.accuracy > 80
    assert capsys.readouterr().err.count("the exact head's Adam is off by") == 1


@pytest.mark.large
def test_a_wrong_backbone_is_trained_in_float32(mixed, monkeypatch, tmp_path, capsys):
    many, probe = make_folder(tmp_path / "many", "abcdefghij"), precision._probe

    def wrong(backbone, dtype, params, images):
        return probe(backbone, dtype, params, images if dtype == "float32" else -images)

    monkeypatch.setattr(precision, "_probe", wrong)
    assert main.main(training_arguments(many, tmp_path / "fallen")) == 0
    assert capsys.readouterr().err.count("training in bfloat16 is off by") == 1
    assert main.main(training_arguments(many, tmp_path / "asked", train__precision="float32")) == 0
    fallen, asked = (tmp_path / name / "run.safetensors" for name in ("fallen", "asked"))
    assert fallen.read_bytes() == asked.read_bytes()
    assert accuracies(read_csv(tmp_path / "fallen/results.csv"))


def test_an_image_that_overflows_float16_is_embedded_in_float32(mixed, capsys):
    def network(x):  # Only a white image takes this past 65,504.
        return jnp.exp(5 * x.mean((1, 2)))

    loud = jfsl.Extractor("loud", network, VIEW, mixed_precision=True)
    images = [np.full((16, 16, 3), shade, np.uint8) for shade in (120, 255, 130)]
    grey, white, _ = jfsl.extract(images, loud)["loud"]
    assert white.max() > 65504 and (grey == grey.astype(np.float16)).all()
    assert not capsys.readouterr().err


@pytest.mark.large
def test_a_classifier_opens_under_another_precision(photos, tmp_path, monkeypatch):
    many = make_folder(tmp_path / "many", "abcdefghij")
    assert (
        main.main(
            training_arguments(many, tmp_path / "run", train__backbone="conv4", train__size=17)
        )
        == 0
    )
    run = str(tmp_path / "run")
    jfsl.FewShotClassifier(run).fit(photos).save(tmp_path / "model.jfsl")
    monkeypatch.setenv("JFSL_PRECISION", "mixed")
    loaded = jfsl.FewShotClassifier.load(tmp_path / "model.jfsl", extractors=run)
    assert list(loaded.predict([photos / "bee/0.png"])) == ["bee"]


@pytest.mark.parametrize("adam", [HopperAdam(2, 3), HopperAdam(1, 2)])
def test_the_hopper_kernel_takes_the_plain_steps_without_races(adam, capsys):
    """Pallas's interpreter follows its copies and barriers on a CPU."""
    rng = np.random.default_rng(0)
    shapes = (2, 5, 500), (2, 500, 128), (2, 5, 128)
    episodes = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def two_steps(adam, x, w1, slope):
        layer = adam.start(inputs := adam.inputs(x), w1 / 20)
        for count in (1, 2):
            factors = head.Factors.of(layer, 0.1, 0.01, jnp.array(count))
            layer = adam.step(inputs, layer, slope * layer.outputs, factors)
        return adam.weights(layer)[:500], layer.outputs, layer.norm

    def run(adam):
        return jax.jit(jax.vmap(functools.partial(two_steps, adam)))(*episodes)

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        actual = jax.block_until_ready(run(adam))
    for ours, plain in zip(actual, run(MixedAdam("float16", "float16")), strict=True):
        assert np.linalg.norm(ours - plain) < 2e-3 * np.linalg.norm(plain)
    assert "RACE" not in capsys.readouterr().out


def test_the_dense_kernel_gives_the_plain_blocks_maps_without_races(monkeypatch, capsys):
    rng = np.random.default_rng(0)
    weights = RandomWeights(rng)
    # Neither layer's channels fill whole tiles, and they take more tiles than there are stages.
    plain = nnx.List(densenet.DenseLayer(weights, "", inputs, 16) for inputs in (272, 288))
    plain.eval()
    x = rng.standard_normal((2, 8, 8, 272), np.float32)
    expected = densenet.dense_block(plain, x)
    with devices.targeting(platform="gpu", precision="float16"):
        layers = for_inference(plain, "float16")
    monkeypatch.setattr(devices, "on_hopper", lambda: True)
    monkeypatch.setattr(hopper_dense, "_passes", lambda dtype: True)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        traced = jax.jit(functools.partial(densenet.dense_block, layers)).trace(x.astype("f2"))
        actual = np.asarray(traced.lower().compile()(x.astype("f2")))
    assert "squeeze" in str(traced.jaxpr)
    np.testing.assert_allclose(actual, expected, atol=0.02)
    assert "RACE" not in capsys.readouterr().out
