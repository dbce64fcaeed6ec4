"""The programs that an accelerator runs, at the papers' full sizes, as functions and shapes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from common import LIBRARY_WIDTHS
from flax import nnx

from jfsl.config import load_config, parse
from jfsl.data.dataset import Dataset
from jfsl.data.samplers.episodes import Setting
from jfsl.evaluation.loader import Loader, direct_cost, grams_pay
from jfsl.evaluation.runner import Runner
from jfsl.evaluation.table import FeatureTable
from jfsl.features.tracing import preferred_batch
from jfsl.learners.adaptation import with_backbone
from jfsl.learners.base import Extras, Task
from jfsl.learners.registry import LEARNERS, TRAINABLE, TRAINED
from jfsl.learners.trained.base import frozen
from jfsl.models import runs
from jfsl.models.extractors import HALF, LIBRARY, PRETRAINED, Extractor, adopt
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime import devices, programs
from jfsl.training.plan import Domain, Training
from jfsl.training.step import Input, Stepper

EPISODES, ROWS = 600, 12_000  # FC100's test classes have so many images.
_BANK_WIDTHS = (512,) * 8
_FAMILIES = ("resnet18", "resnet50", "densenet121", "bit_r50x1", "dinov2_small", "siglip2_base")
_IN_BANKS = {
    "domain": ("sur_meta_dataset", {"backbone": "sur_resnet18", "batch_size": 64}),
    "film": ("sur_meta_dataset", {"backbone": "sur_resnet18_film", "batch_size": 32}),
    **dict.fromkeys(("cls", "dense_cls", "robust", "robust_dist"), ("sur_mini_imagenet", {})),
}


class Built(NamedTuple):
    programs: list[jax.stages.Compiled]  # Each runs once for a batch.
    batch: int  # Of episodes, images or steps.


class Work(NamedTuple):
    name: str
    size: str
    unit: str
    build: Callable[..., Built]  # Takes `compile(function, *arguments, donated=None)`.
    tensor_cores: float = 0.95  # The least share of its products that must be on them.
    fused_attention: bool = False


def everything(all_extractors):
    for name, method in LEARNERS.items():
        if method.ensemble:  # These share the program of `single`.
            continue
        if method.learner.input == "pixels":
            network = "resnet18" if name == "tsa" else "dinov2_small"
            build = functools.partial(_adapting, method.learner, network)
            yield Work(name, f"{network}, 5-way 5-shot", "episode", build, 0.5)
            continue
        widths = _BANK_WIDTHS if name == "sur" else LIBRARY_WIDTHS
        names = [*LIBRARY, *"abc"] if widths is LIBRARY_WIDTHS else "abcdefgh"
        blocks = dict(zip(names, widths, strict=False))
        if method.learner.transductive or name == "url":  # These were made for one extractor.
            blocks = {"resnet18": 512}
        if method.learner.views is not None:
            blocks = {f"view{number}": 768 for number in range(1 + method.learner.views)}
        # The others solve Gram matrices, which need float32.
        share = {"library": 0.95, "single": 0.95, "finetune": 0.95, "ridge": 0.1}.get(name, 0)
        for shots in (1, 5):
            build = functools.partial(_learner, method.learner, blocks, Setting(40, shots))
            yield Work(name, f"40-way {shots}-shot", "episode", build, share)
    for name in PRETRAINED if all_extractors else _FAMILIES:
        build = functools.partial(_pretrained, name)
        yield Work(
            name, "224 pixels", "image", build, fused_attention=name.startswith(("dino", "siglip"))
        )
    for name in ("conv4", "resnet12", "sur_resnet18"):
        yield Work(name, "84 pixels", "image", functools.partial(_backbone, name))
    for name in TRAINABLE:
        training = _training(name)
        images = f"{_images(training):,} images of {training.recipe.size} pixels"
        yield Work(name, f"training, {images}", "step", functools.partial(_step, training))
    for name in TRAINED:
        build = functools.partial(_trained, _training(name))
        yield Work(name, "testing, 40-way 5-shot", "episode", build, 0.5)


def _learner(learner, widths, setting, compile, dtype=np.float32):
    """By the route that a sweep takes: a chunk is gathered, and then solved."""
    (padding,), table = setting.paddings, FeatureTable(ROWS, widths, None)
    cost = direct_cost(EPISODES, padding.support, padding.queries)
    if learner.on_products and grams_pay(learner.on_products, table, cost):
        learner = learner.on_products
    loader, episodes = Loader(learner, table, cost, None), functools.partial(_episodes, setting)
    with_text, budget = frozenset(list(widths)[: learner.reads_names]), devices.memory_budget()
    runner = Runner(
        learner, table._replace(texts=dict.fromkeys(with_text)), setting.ways, episodes(1)
    )
    size, workers = runner.layout(loader, EPISODES, budget)
    if grams_pay(learner, table, cost):
        held = [(ROWS, ROWS)] * (1 if learner.input == "products" else len(widths))
    else:
        held = [(ROWS, width) for width in widths.values()]
    held = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in held)
    while True:
        chunk = episodes(size)
        rows = chunk.support, chunk.queries
        if not loader.resident:
            rows = [
                tuple(jax.ShapeDtypeStruct((*r.shape, w), dtype) for w in widths.values())
                for r in rows
            ]
        gather = compile(loader.gather, *[held] * loader.resident, *rows)
        shape = size, setting.ways
        texts = tuple(
            jax.ShapeDtypeStruct((*shape, w), dtype) if n in with_text else None
            for n, w in widths.items()
        )
        texts = texts if learner.reads_names else ()
        solve = compile(runner.solve_chunk, runner.weights, gather.out_info, chunk, Extras(texts))
        try:
            if size > 1:
                programs.check_fits(solve, budget // workers)
            return Built([gather, solve], size)
        except programs.TooLarge as error:
            size = programs.smaller_batch(size, error)


def _episodes(setting, count):
    return setting.sample(np.full(100, ROWS // 100), 0, range(count))


class _Zeros(Checkpoint):
    def take(self, name, *shape):
        return np.zeros(shape, np.float32)

    def close(self):
        return "zeros"


def _adapting(learner, name, compile):
    extractor = adopt(name, PRETRAINED[name].load(name, _Zeros({}, ""), frozen=False))
    bound, widths = with_backbone(learner, extractor, Task(5, (name,))), {name: 3 * 224**2}
    return _learner(bound, widths, Setting(5, 5), compile, np.uint8)


def _pretrained(name, compile):
    return _extractor(PRETRAINED[name].load(name, _Zeros({}, "")), compile)


def _backbone(name, compile):
    network = runs.new_backbone(name, 0)
    network.eval()
    view = dataclasses.replace(Extractor.view, size=84)
    return _extractor(Extractor(name, network, view, HALF, HALF, mixed_precision=True), compile)


def _extractor(extractor, compile):
    def embed(network, pixels):
        return dataclasses.replace(extractor, network=network)(pixels)

    batch, size = preferred_batch(extractor.view), extractor.view.size
    pixels = jax.ShapeDtypeStruct((batch, size, size, 3), np.uint8)
    return Built([compile(embed, extractor.network, pixels)], batch)


class _FromScratch(Training):
    """Random weights stand in for the runs that FiLM and distillation build on."""

    def new_model(self, members=0):
        recipe = dataclasses.replace(self.recipe, members=members or self.recipe.members)
        backbone = runs.new_backbone(recipe.backbone, nnx.Rngs(0), recipe.members)
        return self.method.model(recipe, backbone, nnx.Rngs(0))

    def teacher(self):
        return frozen(self.new_model(self.options.members), {}) if self.method.teacher else None


def _training(name):
    file, fields = _IN_BANKS.get(name, (f"train_ilsvrc:{name},40,5", {}))
    config = load_config(file)
    config.cells = ()  # Each would set a method of its own.
    config.train.update(
        {"lr": 0.01, "steps": 1000, "check_every": 100} | fields, method=name, init=""
    )
    classes = 64 if file == "sur_mini_imagenet" else 1000
    listing = {str(label): dict.fromkeys(map(str, range(20))) for label in range(classes)}
    episodes = config.episodes
    setting = Setting(episodes.ways[0], episodes.shots[0], episodes.queries)
    domains = [Domain(*[Dataset("synthetic", listing)] * 2)]
    return _FromScratch(parse(config)[0].train, 0, domains, setting, "run")


def _images(training):
    (padding,) = training.setting.paddings
    plain = training.options.batch_size * training.recipe.members
    return padding.support + padding.queries if training.method.episodic else plain


def _step(training, compile):
    stepper, size = Stepper(training, training.new_model()), training.recipe.size
    state, shape = stepper.start(), (training.method.episodes_per_step, _images(training))
    pixels = jax.ShapeDtypeStruct((*shape, size, size, 3), np.uint8)
    batch = Input(pixels, jax.ShapeDtypeStruct(shape, np.int32), stepper.taught)
    stepper.mesh = jax.sharding.Mesh([compile.device], stepper.mesh.axis_names)
    return Built([compile(stepper.steps, state, batch, donated=0)], 1)


def _trained(training, compile):
    method, model = training.method, training.new_model()
    widths = {"run": math.prod(method.input_shape(training.recipe, model))}
    dtype = np.uint8 if method.input == "pixels" else np.float32
    return _learner(
        method.learner(training.recipe, model), widths, training.setting, compile, dtype
    )
