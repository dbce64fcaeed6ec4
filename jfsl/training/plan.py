"""What one training will do, checked before any heavy work."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jfsl.data.benchmarks.named import weights_folder
from jfsl.data.dataset import Dataset
from jfsl.data.samplers.episodes import Setting
from jfsl.errors import InputError, unknown
from jfsl.learners.options import TrainOptions
from jfsl.learners.registry import find_trained
from jfsl.learners.trained.base import Model, frozen
from jfsl.models import runs, specs
from jfsl.models.architectures.trainable import BACKBONES, ResNet18
from jfsl.models.extractors import HALF, IMAGENET_MEAN, IMAGENET_STD
from jfsl.models.state import with_weights
from jfsl.runtime import plugins
from jfsl.runtime.hashing import digest
from jfsl.storage.paths import as_path, as_url

_GROUPS_NEEDED = 10
_POSITIVE = (
    *("lr", "size", "batch_size", "check_every"),
    *("valid_episodes", "valid_share", "temperature"),
)
_MAY_CHANGE = ("steps", "epochs", "test_on", "layers", "precision", "pretrain_steps")


class Domain(NamedTuple):
    data: Dataset
    valid: Dataset | None = None  # If there is none, classes are held out by the seed.


class Training:
    """One run to train, at one setting, into `folder`.

    `builds_on` is a run that is trained before it: its start, or its teacher. `ported` has the
    weights that it starts from, if those are a built-in extractor's.
    """

    def __init__(
        self,
        train: TrainOptions,
        seed: int,
        domains: Sequence[Domain],
        setting: Setting,
        folder: str,
        title: str = "",
        builds_on: str = "",
        ported: specs.BuiltIn | None = None,
    ) -> None:
        _check_fields(train, domains, setting, folder)
        self.options, self.seed, self.setting, self.folder = train, seed, setting, folder
        self.builds_on, self._ported = builds_on, ported
        self.method, self.turns = find_trained(train.method), 4 if train.rotations else 1
        self.loss = plugins.resolve(train.loss) if train.loss else None
        split = [_parts(domain, train, setting, seed) for domain in domains]
        self.parts = {name: [parts[name] for parts in split] for name in ("train", "valid", "test")}
        for name, own in self.parts.items():
            for part in own if name != "train" or self.method.episodic else ():
                if part.classes:
                    setting.check(part)
        self.recipe = self._recipe(title)
        images = self.turns * sum(int(part.sizes.sum()) for part in self.parts["train"])
        budget = train.steps if train.steps >= 0 else train.epochs * -(-images // train.batch_size)
        self.steps = -(-budget // self.method.episodes_per_step)
        self.steps_between_checks = max(train.check_every // self.method.episodes_per_step, 1)

    def _recipe(self, title: str) -> runs.Recipe:
        train, setting, names = self.options, self.setting, [p.name for p in self.parts["train"]]
        keeps_maps = (train.backbone, self.method.input) == ("conv4", "maps")
        prefixes = [f"{name}/" * (len(names) > 1) for name in names]
        classes = {
            part: [p + name for p, each in zip(prefixes, own, strict=True) for name in each.classes]
            for part, own in self.parts.items()
        }
        return runs.Recipe(
            train.method,
            "conv4_maps" if keeps_maps else train.backbone,
            train.size,
            train.resize or None,
            setting.ways,
            setting.shots,
            setting.queries,
            dataset=runs.DATASET_JOINT.join(names),
            classes=classes,
            outputs=self.turns * len(classes["train"]),
            loss=train.loss,
            beta=train.beta[setting.shots > 1],
            temperatures=(train.temperature, train.auxiliary_temperature[setting.shots > 1]),
            title=title,
            aligned=train.aligned,
            normalisation=(HALF, HALF) if self.method.in_bank else (IMAGENET_MEAN, IMAGENET_STD),
            members=train.members if self.method.ensemble else 1,
            inner_steps=train.inner_steps,
            inner_lr=train.inner_lr,
        )

    def describe(self) -> str:
        recipe = self.recipe
        sizes = ", ".join(f"{len(names):,} {part}" for part, names in recipe.classes.items())
        return (
            f"{self.folder}: {recipe.method} with {recipe.backbone} for {self.steps:,} "
            f"steps, at {self.setting} on {recipe.dataset} (classes: {sizes})"
        )

    def identity(self, images: np.ndarray) -> dict[str, Any]:
        """All that decides the steps, but not how many there are."""
        options = sorted(dataclasses.asdict(self.options).items())
        fields = {f"train.{name}": value for name, value in options if name not in _MAY_CHANGE}
        if self.method.modulates:
            fields["frozen weights"] = runs.load(self.builds_on).weights_id
        data = digest(images, self.recipe.classes).hex()
        return fields | {"seed": self.seed, "episodes": repr(self.setting), "images": data}

    def new_model(self) -> Model:
        train, recipe, rngs = self.options, self.recipe, nnx.Rngs(self.seed % 2**32)
        if self._ported:
            backbone = ResNet18(self._ported.checkpoint())
        elif train.init:
            start = runs.load(self.builds_on if train.init == "baseline" else train.init)
            backbone = dataclasses.replace(start, own_backbone=recipe.backbone).backbone()
        else:
            backbone = runs.new_backbone(recipe.backbone, rngs, recipe.members)
        if self.method.modulates:
            backbone = with_weights(backbone, runs.load(self.builds_on).backbone_weights)
        return self.method.model(recipe, backbone, rngs)

    def teacher(self) -> Model | None:
        if not self.method.teacher:
            return None
        run = dataclasses.replace(runs.load(self.builds_on), own_backbone=self.recipe.backbone)
        return frozen(self.method.model(run.recipe, run.backbone(), nnx.Rngs(0)), run.weights)


def ported_start(train: TrainOptions, data_dir: str) -> specs.BuiltIn | None:
    """The built-in extractor that training starts from, if any."""
    given = specs.parse([train.init] * (train.init == "resnet18"), weights_folder(data_dir))
    return next((spec for spec in given if isinstance(spec, specs.BuiltIn)), None)


def _parts(domain: Domain, train: TrainOptions, setting: Setting, seed: int) -> dict[str, Dataset]:
    if domain.valid is None:
        return split_classes(domain.data, train, setting.paddings[0].ways[0], seed)
    if train.test_share:
        raise InputError(
            f"{domain.data.name} has published splits. Set train.test_share=0, and train.test_on."
        )
    nothing = dataclasses.replace(domain.data, classes={})
    return {"train": domain.data, "valid": domain.valid, "test": nothing}


def split_classes(
    dataset: Dataset, train: TrainOptions, ways: int, seed: int
) -> dict[str, Dataset]:
    """Holds out classes by the seed. Nested ones, such as an alphabet's, stay together."""
    groups: dict[str, list[str]] = {}
    nested = len({name.rpartition("/")[0] for name in dataset.classes}) >= _GROUPS_NEEDED
    for name in dataset.classes:
        groups.setdefault(nested and name.rpartition("/")[0] or name, []).append(name)  # noqa: RUF021
    order = sorted(groups, key=lambda g: hashlib.sha256(ascii((seed, g)).encode()).digest())
    chosen: dict[str, list[str]] = {}
    for part, share in (("test", train.test_share), ("valid", train.valid_share)):
        chosen[part] = []
        while (
            order and share and len(chosen[part]) < max(round(share * len(dataset.classes)), ways)
        ):
            chosen[part] += groups[order.pop()]
    chosen["train"] = [name for group in order for name in groups[group]]
    if len(chosen["train"]) < ways:
        raise InputError(
            f"{ways} ways need {ways} classes to train on, and as many in each held-out part, "
            f"but {dataset.name} has {len(dataset.classes)}."
        )
    return {
        part: dataclasses.replace(
            dataset, classes={n: dataset.classes[n] for n in sorted(chosen[part])}
        )
        for part in ("train", "valid", "test")
    }


def _check_fields(
    train: TrainOptions, domains: Sequence[Domain], setting: Setting, folder: str
) -> None:
    method = find_trained(train.method)
    if stored := [domain.data.name for domain in domains if domain.data.blocks]:
        raise InputError(f"Training needs images, but {stored[0]} holds stored features.")
    if method.episodic and setting.varies:
        raise InputError(f"{train.method} trains on episodes of fixed ways and shots.")
    if (method.ensemble or method.teacher) and (train.members < 2 or train.init):
        raise InputError("An ensemble takes two or more train.members, and no train.init.")
    if (url := as_url(as_path(folder))) and url.protocol != "gs":
        raise InputError(f"Orbax keeps checkpoints on a disk or in gs://, not in {folder}.")
    if train.precision not in ("", "float32", "bfloat16"):
        raise unknown("precision", train.precision, ("float32", "bfloat16"))
    for name in _POSITIVE:
        if not (value := getattr(train, name)) > 0:
            raise InputError(f"train.{name} must be positive, not {value}.")
    if min(inner := (train.inner_steps, train.inner_lr)) < 0 or (any(inner) and not method.inner):
        raise InputError(
            "train.inner_steps and train.inner_lr must be positive, and serve only maml, "
            "meta_transfer, baseline and baseline_pp."
        )
    if 0 < train.resize < train.size:
        raise InputError(f"train.resize must be 0, for whole images, or at least {train.size}.")
    if not len(train.beta) == len(train.auxiliary_temperature) == 2:
        raise InputError(
            "train.beta and train.auxiliary_temperature each take two values. The first is for one "
            "shot, and the second for more."
        )
    if train.init == "resnet18" != train.backbone:
        raise InputError(
            f"The ported weights do not fit {train.backbone}. Set train.init=baseline."
        )
    if train.backbone not in BACKBONES:
        runs.new_backbone(train.backbone, 0)
