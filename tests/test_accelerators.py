"""What runs only on accelerators: in Pallas's interpreter, and lowered for CUDA and TPU."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import TESTS, clusters, large_but, make_folder, picture, pretrained

import jfsl
from jfsl import hardware
from jfsl.config import load_config
from jfsl.curriculum import plan_training
from jfsl.data.episodes import Setting
from jfsl.learners import head, runner
from jfsl.learners.base import Mask, Task
from jfsl.learners.fused_adam import Tiling
from jfsl.learners.methods import METHODS
from jfsl.learners.settings import HeadParams
from jfsl.learners.supply import from_blocks
from jfsl.learners.trained import TRAINABLE
from jfsl.models.extractors import PRETRAINED
from jfsl.training.batches import Batches
from jfsl.training.step import Stepper


@pytest.mark.parametrize(
    ("tiling", "tolerance"),
    [
        (Tiling(16), 1e-4),
        (Tiling(16, units=32, splits=2, interpret=True), 1e-4),
        (Tiling(16, units=32, splits=2, narrow=jnp.bfloat16, interpret=True), 0.03),
    ],
)
def test_fused_adam_takes_optaxs_steps(tiling, tolerance):
    """No size is a multiple of its tile's, and some support images are padding."""
    features, labels = clusters(5, 4, widths=(75,))
    x, params = jnp.asarray(features["block0"]), HeadParams(30, 40, 1e-3, 0.2)
    mask = Mask(jnp.arange(20) % 7 > 0, jnp.ones(5, bool))
    start = head.initial_head(jax.random.key(0), 75, 40, mask)
    plain = jax.jit(lambda: head.train(params, start, x, labels, mask)[0])()
    fused = jax.jit(lambda: head.train_fused(params, start, x, labels, mask, tiling))()
    for first, expected, actual in zip(start, plain, fused, strict=True):
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected - first)


def test_the_cache_tells_precisions_apart(monkeypatch):
    pretrained("resnet18")
    features = {}
    for precision in ("float32", "mixed"):
        monkeypatch.setenv("JFSL_PRECISION", precision)
        features[precision] = jfsl.extract(picture(0, 0))["resnet18"]
    error = np.linalg.norm(features["mixed"] - features["float32"])
    assert 1e-5 < error / np.linalg.norm(features["float32"]) < 5e-3
    monkeypatch.setenv("JFSL_PRECISION", "half")
    with pytest.raises(jfsl.InputError, match="Unknown JFSL_PRECISION"):
        jfsl.extract(picture(0, 0))


@pytest.fixture(params=["cuda", "tpu"])
def exported(request, monkeypatch):
    """Takes the accelerator's branches, and returns the text of a function's program for it."""
    gpu = request.param == "cuda"
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    monkeypatch.setattr(hardware, "runs_triton", lambda: gpu)
    monkeypatch.setenv("JFSL_PRECISION", "mixed" if gpu else "float32")
    # Triton's call makes no promise to load in later versions, which nothing here needs.
    unstable = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")]

    def export(function, *arguments):
        shapes = jax.eval_shape(lambda: arguments)
        program = jax.export.export(
            jax.jit(function), platforms=[request.param], disabled_checks=unstable
        )
        return program(*shapes).mlir_module()

    export.gpu = gpu
    return export


@pytest.mark.parametrize(
    "name", large_but(("library", "ridge"), [n for n in METHODS if "ensemble" not in n])
)
def test_learners_lower(name, exported):
    episodes = Setting(5, 2).sample(np.full(8, 20), 0, range(2))
    blocks = (jnp.ones((160, 24)), jnp.ones((160, 40)))
    for learner in filter(None, [METHODS[name].learner, METHODS[name].learner.on_products]):
        own = object.__new__(runner.Runner)  # Building one would trace it for this CPU.
        vars(own).update(_learner=learner, _widths={"a": 24, "b": 40}, _in_turn=False)
        own._params = learner.params(Task(5, ("a", "b")))
        gather = jax.vmap(functools.partial(from_blocks, learner, blocks))
        text = exported(own._solve, None, gather(episodes.support, episodes.queries), episodes)
        assert "lapack" not in text
        assert ("triton" in text) == (exported.gpu and name in ("library", "single"))


class Zeros:
    def take(self, name, *shape):
        return np.zeros(shape, np.float32)

    def close(self):
        return "zeros"


@pytest.mark.parametrize(
    "name",
    large_but(("resnet18",), ("resnet18", "resnet50", "densenet121", "bit_r50x1", "dinov2_small")),
)
def test_extractors_lower(name, exported):
    extractor = PRETRAINED[name].load(name, Zeros())

    def embed(network, pixels):
        return jfsl.Extractor(name, network)(pixels)

    text = exported(embed, extractor.network, np.zeros((4, 224, 224, 3), np.uint8))
    assert ("xf16>" in text) == (exported.gpu and "net" in name)


@pytest.mark.parametrize(
    "name", large_but(("domain",), [n for n in TRAINABLE if n not in ("film", "robust_dist")])
)
def test_training_steps_lower(name, exported, tmp_path):
    fields = {"datasets": make_folder(tmp_path, map(str, range(15)), 2), "episodes.queries": 1}
    fields |= {"train.method": name, "train.members": 2, "train.augment": True}
    config = load_config("train_omniglot", [(field, str(value)) for field, value in fields.items()])
    (course,) = plan_training(config, "run").courses
    stepper = Stepper(course, course.new_model())
    text = exported(stepper._step, stepper.start(), stepper.to_devices(Batches(course)[0]))
    assert "stablehlo.convolution" in text and "bf16" in text


@pytest.mark.large
def test_the_benchmark_writes_its_table(tmp_path):
    for peer in ("torchvision", "easyfsl"):
        pytest.importorskip(peer)
    command = [sys.executable, TESTS.parent / "benchmarks/speed.py", "--short", "learners"]
    subprocess.run([*command, f"--output={tmp_path}/table.md"], check=True)
    rows = [line.split(" | ") for line in (tmp_path / "table.md").read_text().splitlines()[4:]]
    assert len(rows) >= 7
    for row in rows:  # Both sides do the same work, on different episodes.
        ours, theirs = map(float, row[6].split(" / "))
        assert abs(ours - theirs) < 8, row
