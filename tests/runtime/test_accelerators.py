"""The accelerators' programs, lowered for CUDA and for a TPU."""

import dataclasses
import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import TESTS, large_but, make_folder

from jfsl.config import load_config, parse
from jfsl.data.samplers.episodes import Setting
from jfsl.evaluation.loader import from_blocks
from jfsl.evaluation.runner import Runner
from jfsl.evaluation.table import FeatureTable
from jfsl.experiment.trainings import plan_trainings
from jfsl.learners.base import Extras
from jfsl.learners.registry import LEARNERS, TRAINABLE
from jfsl.models.extractors import PRETRAINED
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime import devices
from jfsl.training.batches import Batches
from jfsl.training.step import Stepper

CPU_TRICKS = ("lapack", "optimization_barrier")


@pytest.fixture(params=["gpu", "tpu"])
def exported(request, monkeypatch):
    """Takes the accelerator's branches, and returns the text of a function's program for it."""
    monkeypatch.delenv("JFSL_PRECISION", raising=False)
    platform = {"gpu": "cuda", "tpu": "tpu"}[request.param]

    def export(function, *arguments):
        shapes = jax.eval_shape(lambda: arguments)
        text = jax.export.export(jax.jit(function), platforms=[platform])(*shapes).mlir_module()
        assert not any(trick in text for trick in CPU_TRICKS)
        return text

    export.narrow = {"gpu": "xf16>", "tpu": "xbf16>"}[request.param]
    with devices.targeting(devices.target_of(request.param, "any")):
        yield export


@pytest.mark.parametrize(
    "name",
    large_but(
        ("library", "ridge"),
        [n for n in LEARNERS if "ensemble" not in n and LEARNERS[n].learner.input != "pixels"],
    ),
)
def test_learners_lower(name, exported):
    episodes = Setting(5, 2).sample(np.full(8, 20), 0, range(2))
    blocks = (jnp.ones((160, 24)), jnp.ones((160, 24)))
    for learner in filter(None, [LEARNERS[name].learner, LEARNERS[name].learner.on_products]):
        table = FeatureTable(160, {"a": 24, "b": 24}, None, texts={"a": None})
        runner = Runner(learner, table, 5, episodes)
        inputs = jax.vmap(functools.partial(from_blocks, learner, blocks))(
            episodes.support, episodes.queries
        )
        texts = (jnp.ones((2, 5, 24)), None) if learner.reads_names else ()
        text = exported(runner.solve_chunk, None, inputs, episodes, Extras(texts))
        assert (exported.narrow in text) == (name in ("library", "single"))


class Zeros(Checkpoint):
    def take(self, name, *shape):
        return np.zeros(shape, np.float32)

    def close(self):
        return "zeros"


@pytest.mark.parametrize(
    "name",
    large_but(("resnet18",), ("resnet18", "resnet50", "densenet121", "bit_r50x1", "dinov2_small")),
)
def test_extractors_lower(name, exported):
    if (name, devices.target().platform) == ("dinov2_small", "gpu"):
        pytest.skip("cuDNN's attention needs CUDA's libraries, so gpu_compile.py covers it")
    extractor = PRETRAINED[name].load(name, Zeros({}, ""))

    def embed(network, pixels):
        return dataclasses.replace(extractor, network=network)(pixels)

    text = exported(embed, extractor.network, np.zeros((4, 224, 224, 3), np.uint8))
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
    assert products and sum(exported.narrow not in p and "HIGH" not in p for p in products) == 0
    assert ("reduce_window" in text) == ("dinov2" not in name)


@pytest.mark.parametrize(
    "name", large_but(("domain",), [n for n in TRAINABLE if n not in ("film", "robust_dist")])
)
@pytest.mark.slow
def test_training_steps_lower(name, exported, tmp_path):
    fields = {"datasets": make_folder(tmp_path, map(str, range(15)), 2), "episodes.queries": 1}
    fields |= {"train.method": name, "train.members": 2, "train.augment": True}
    config = load_config("train_omniglot", [(field, str(value)) for field, value in fields.items()])
    (training,) = plan_trainings(parse(config), "run").trainings
    stepper = Stepper(training, training.new_model())
    text = exported(stepper.steps, stepper.start(), stepper.to_devices(Batches(training)[0]))
    assert "stablehlo.convolution" in text and "bf16" in text


@pytest.mark.large
def test_the_benchmark_writes_its_table(tmp_path):
    for peer in ("torchvision", "easyfsl"):
        pytest.importorskip(peer)
    command = [
        sys.executable,
        TESTS.parent / "benchmarks/speed.py",
        "--short",
        "learners",
        "comparisons",
    ]
    subprocess.run([*command, f"--output={tmp_path}/table.md"], check=True)
    rows = [line.split(" | ") for line in (tmp_path / "table.md").read_text().splitlines()[4:]]
    assert len(rows) >= 7
    for row in rows:  # Both sides do the same work, on different episodes.
        assert np.ptp([float(accuracy) for accuracy in row[6].split(" / ")]) < 8, row
