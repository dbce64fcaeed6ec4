"""Turns a config that trains into its trainings, and the sweep that tests them."""

import functools
from typing import Any

from ml_collections import ConfigDict

from jfsl import plugins
from jfsl.config import complete, sweeps_of
from jfsl.data.episodes import Setting
from jfsl.errors import InputError
from jfsl.evaluation.plan import Sweep
from jfsl.learners.trained import TRAINED
from jfsl.models.extractors import check_available, with_weights_from
from jfsl.planning import open_all, weights_folder
from jfsl.training.course import Course


def plan_training(whole: ConfigDict, workdir: str) -> tuple[list[Course], ConfigDict | None]:
    """An episodic method gets one run per setting. Several runs go into subfolders."""
    configs = sweeps_of(whole)
    opened = open_all(
        [(str(source), c.data_dir) for c in configs for source in (*c.datasets, *c.train.test_on)],
        [functools.partial(_check_ported, config) for config in configs],
    )
    wanted = [(config, setting) for config in configs for setting in _settings(config)]
    names = [_run_name(config, setting) for config, setting in wanted]
    courses: dict[str, Course] = {}
    cells = []
    for (config, setting), name in zip(wanted, names, strict=True):
        train, folder = config.train, workdir.rstrip("/") + f"/{name}" * (len(set(names)) > 1)
        dataset = opened[str(config.datasets[0]), config.data_dir]
        dataset = dataset.cut(config.seed, config.max_classes, config.max_per_class)
        if train.init == "baseline":
            courses[folder + "/pretrained"] = Course(
                _pretraining(config), dataset, setting, folder + "/pretrained"
            )
        if folder not in courses:
            courses[folder] = Course(config, dataset, setting, folder)
        elif courses[folder].config.train.to_dict() != train.to_dict():
            raise InputError(f"Two cells would train {name} in different ways. Run them apart.")
        for source in train.test_on:
            setting.within(opened[str(source), config.data_dir])
        if train.test_share:
            setting.check(courses[folder].parts["test"])
        cells += _tests(config, setting, folder)
    test = complete(whole)
    test.train.method, test.cells = "", tuple(cells)
    return list(courses.values()), test if cells else None


def _check_ported(config: ConfigDict, opened: object) -> None:
    if config.train.init == "resnet18":
        check_available(with_weights_from(weights_folder(config), ["resnet18"]))


def _settings(config: ConfigDict) -> tuple[Setting, ...]:
    if len(config.datasets) != 1:
        raise InputError("Training takes one dataset. Name those to test on in train.test_on.")
    others = [method for method in config.methods if method not in TRAINED]
    return Sweep.from_config(config, others or ["ncc"]).settings


def _run_name(config: ConfigDict, setting: Setting) -> str:
    name = config.train.method
    episodic = name in TRAINED and TRAINED[name].episodic
    return f"{name}_{setting.ways}way_{setting.shots}shot" if episodic else name


def _pretraining(config: ConfigDict) -> ConfigDict:
    stage = complete(config)
    steps = config.train.pretrain_steps
    stage.train.update(
        method="baseline", init="", loss="", lr=1e-3, steps=steps, check_every=max(steps // 4, 1)
    )
    return stage


def _tests(config: ConfigDict, setting: Setting, folder: str) -> list[dict[str, Any]]:
    train = config.train
    run = f"{folder}={train.backbone}" if plugins.is_reference(train.backbone) else folder
    cell = {
        "methods": (train.method, *(m for m in config.methods if m not in TRAINED)),
        "extractors": (run,),
        "episodes": {"ways": setting.ways, "shots": setting.shots, "queries": setting.queries},
    }
    own = [cell | {"datasets": config.datasets, "held_out": folder}] * bool(train.test_share)
    elsewhere = cell | {"datasets": train.test_on, "max_classes": 0, "max_per_class": 0}
    return own + [elsewhere] * bool(train.test_on)
