"""What one training will do, checked before any heavy work."""

import dataclasses
import functools
import hashlib
from typing import Any

import numpy as np
from flax import nnx

from jfsl import plugins, runtime, storage
from jfsl.data.dataset import Dataset
from jfsl.data.episodes import Setting
from jfsl.data.named import data_folder
from jfsl.errors import InputError, unknown
from jfsl.features.extraction import identify_all
from jfsl.features.identity import shorten
from jfsl.learners.trained import TRAINED
from jfsl.learners.trained.base import Model
from jfsl.models import runs, weights
from jfsl.models.extractors import PRETRAINED
from jfsl.models.trainable import ResNet18

_GROUPS_NEEDED = 10
_MAY_CHANGE = ("steps", "epochs", "test_on", "precision", "pretrain_steps")


class Course:
    """Trains `config.train` at one setting, into `folder`."""

    def __init__(self, config: Any, dataset: Dataset, setting: Setting, folder: str) -> None:
        train = config.train
        _check_fields(train, dataset, folder)
        self.config, self.setting, self.folder = config, setting, folder
        self.method = TRAINED[train.method]
        self.loss = plugins.resolve(train.loss) if train.loss else None
        self.parts = split_classes(dataset, train, setting.ways, config.seed)
        for part in self.parts.values():
            if part.classes:
                setting.check(part)
        turns = 4 if train.rotations else 1
        keeps_maps = (train.backbone, self.method.input) == ("conv4", "maps")
        self.recipe = runs.Recipe(
            train.method,
            "conv4_maps" if keeps_maps else train.backbone,
            train.size,
            train.resize or None,
            **dataclasses.asdict(setting),
            dataset=dataset.name,
            classes={name: list(part.classes) for name, part in self.parts.items()},
            outputs=turns * len(self.parts["train"].classes),
            loss=train.loss,
            beta=train.beta[setting.shots > 1],
            temperatures=(train.temperature, train.auxiliary_temperature[setting.shots > 1]),
        )
        per_epoch = -(-turns * int(self.parts["train"].sizes.sum()) // train.batch_size)
        budget = train.steps if train.steps >= 0 else train.epochs * per_epoch
        self.steps = -(-budget // self.method.episodes_per_step)
        self.steps_between_checks = max(train.check_every // self.method.episodes_per_step, 1)

    def describe(self) -> str:
        sizes = ", ".join(f"{len(part.classes):,} {name}" for name, part in self.parts.items())
        return (
            f"{self.folder}: {self.recipe.method} with {self.recipe.backbone} for {self.steps:,} "
            f"steps, at {self.setting} on {self.recipe.dataset} (classes: {sizes})"
        )

    @functools.cached_property
    def images(self) -> np.ndarray:
        identify_all(self.parts["valid"].examples)
        return shorten(identify_all(self.parts["train"].examples))

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the steps, but not how many there are."""
        fields = {f"train.{k}": v for k, v in self.config.train.items() if k not in _MAY_CHANGE}
        data = runtime.digest(self.images, self.recipe.classes).hex()
        return fields | {"seed": self.config.seed, "episodes": repr(self.setting), "images": data}

    def new_model(self) -> Model:
        train, rngs = self.config.train, nnx.Rngs(self.config.seed % 2**32)
        if train.init == "resnet18":
            from_hub = PRETRAINED["resnet18"].repository
            own = weights.search(data_folder(self.config.data_dir) / "weights", "resnet18")
            backbone = ResNet18(weights.find_checkpoint("resnet18", from_hub, str(own or "")))
        elif train.init:
            start = runs.load(
                f"{self.folder}/pretrained" if train.init == "baseline" else train.init
            )
            backbone = dataclasses.replace(start, own_backbone=self.recipe.backbone).backbone()
        else:
            backbone = runs.new_backbone(self.recipe.backbone, rngs)
        return self.method.model(self.recipe, backbone, rngs)


def split_classes(dataset: Dataset, train: Any, ways: int, seed: int) -> dict[str, Dataset]:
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


def _check_fields(train: Any, dataset: Dataset, folder: str) -> None:
    if train.method not in TRAINED:
        raise unknown("method to train", train.method, TRAINED)
    if dataset.blocks:
        raise InputError(f"Training needs images, but {dataset.name} holds stored features.")
    if (url := storage.as_url(storage.as_path(folder))) and url.protocol != "gs":
        raise InputError(f"Orbax keeps checkpoints on a disk or in gs://, not in {folder}.")
    if train.precision not in ("", "float32", "bfloat16"):
        raise unknown("precision", train.precision, ("float32", "bfloat16"))
    for name in (
        "lr",
        "size",
        "batch_size",
        "check_every",
        "valid_episodes",
        "valid_share",
        "temperature",
    ):
        if not train[name] > 0:
            raise InputError(f"train.{name} must be positive, not {train[name]}.")
    if 0 < train.resize < train.size:
        raise InputError(f"train.resize must be 0, for whole images, or at least {train.size}.")
    if not len(train.beta) == len(train.auxiliary_temperature) == 2:
        raise InputError(
            "train.beta and train.auxiliary_temperature take two values: for one shot, and more."
        )
    if train.init == "resnet18" != train.backbone:
        raise InputError(
            f"The ported weights do not fit {train.backbone}. Set train.init=baseline."
        )
    runs.new_backbone(train.backbone, nnx.Rngs(0))
