"""Turns a config that trains into its trainings, and the sweep that tests them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jfsl import plugins
from jfsl.config import complete, sweeps_of
from jfsl.data import named
from jfsl.data.catalogue import DATASETS
from jfsl.data.episodes import Setting
from jfsl.errors import InputError
from jfsl.evaluation.plan import settings_of
from jfsl.learners.methods import find_method
from jfsl.learners.trained import TRAINED
from jfsl.models.choices import as_choices, check_available
from jfsl.planning import is_trained, open_all
from jfsl.training.course import Course, Domain, ported_start


class Curriculum(NamedTuple):
    courses: list[Course]
    test: ConfigDict | None
    own: list[Course]  # Those that this job trains.

    @classmethod
    def of(
        cls, whole: ConfigDict, courses: list[Course], cells: Sequence[Any], own: list[Course]
    ) -> "Curriculum":
        test = complete(whole)
        test.train.method, test.bank.compare, test.cells = "", (), tuple(cells)
        return cls(courses, test if cells else None, own)


def plan_training(whole: ConfigDict, workdir: str) -> Curriculum:
    """An episodic method gets one run per setting. Several runs go into subfolders."""
    configs = sweeps_of(whole)
    for config in configs:
        _check_fields(config)
    wanted = [
        (config, domains, setting)
        for config, domains in zip(configs, open_domains(configs), strict=True)
        for setting in settings_of(config)
    ]
    names = [_run_name(config, setting) for config, _, setting in wanted]
    courses: dict[str, Course] = {}
    cells: list[dict[str, Any]] = []
    for (config, domains, setting), name in zip(wanted, names, strict=True):
        train, folder = config.train, workdir.rstrip("/") + f"/{name}" * (len(set(names)) > 1)
        if folder not in courses:
            first = _first_stage(config, domains, setting, folder)
            courses |= {first.folder: first} if first else {}
            title = "" if is_trained(train.method) else name
            start = first.folder if first else ""
            courses[folder] = Course(config, domains, setting, folder, title, start)
        elif courses[folder].config.train.to_dict() != train.to_dict():
            raise InputError(f"Two cells would train {name} in different ways. Run them apart.")
        if train.test_share:
            setting.check(courses[folder].parts["test"][0])
        cells += _tests(config, setting, folder)
    return Curriculum.of(whole, list(courses.values()), cells, list(courses.values()))


def open_domains(configs: Sequence[ConfigDict]) -> list[list[Domain]]:
    """Each config's training data. It also checks their test sets and ported weights."""
    places = [
        (str(place), config.data_dir)
        for config in configs
        for source in config.datasets
        for place in (source, _valid_split(config, source) or source, *config.train.test_on)
    ]
    opened = open_all(places, [functools.partial(_check_ported, config) for config in configs])

    def domains(config: ConfigDict) -> Iterator[Domain]:
        for source in config.train.test_on:
            for setting in settings_of(config):
                setting.within(opened[str(source), config.data_dir])
        limits = (config.seed, config.max_classes, config.max_per_class)
        for source in map(str, config.datasets):
            valid = _valid_split(config, source)
            yield Domain(
                opened[source, config.data_dir].cut(*limits),
                opened[valid, config.data_dir].cut(*limits) if valid else None,
            )

    return [list(domains(config)) for config in configs]


def _valid_split(config: ConfigDict, source: Any) -> str:
    """SUR's paper validates on the published splits. The library paper draws its own."""
    name, split, _ = named.parse(str(source))
    published = name in DATASETS and split == "train" and not is_trained(config.train.method)
    return str(source).removesuffix("train") + "valid" if published else ""


def _check_ported(config: ConfigDict, opened: object) -> None:
    if ported := ported_start(config):
        check_available([ported])


def _check_fields(config: ConfigDict) -> None:
    if len(config.datasets) != 1:
        raise InputError("Training takes one dataset. Name those to test on in train.test_on.")
    if config.train.method == "film":
        raise InputError("FiLM is trained in a bank. See the config sur_bank_small:film.")
    for method in _other_methods(config):
        find_method(method)
    for layers in config.train.layers:
        if len(as_choices([f"conv4@{layers}"])) == 1 and not str(layers).isdigit():
            raise InputError(f"train.layers takes layers such as 12 or 7-12, not '{layers}'.")


def _other_methods(config: ConfigDict) -> list[Any]:
    return [method for method in config.methods if not is_trained(method)]


def _run_name(config: ConfigDict, setting: Setting) -> str:
    name = config.train.method.replace("robust", f"robust{config.train.members}")
    episodic = name in TRAINED and TRAINED[name].episodic
    return f"{name}_{setting.ways}way_{setting.shots}shot" if episodic else name


def _first_stage(
    config: ConfigDict, domains: list[Domain], setting: Setting, folder: str
) -> Course | None:
    """The ensemble that a student learns from, or the classifier that a method starts as."""
    stage, steps = complete(config), config.train.pretrain_steps
    if config.train.method == "robust_dist":
        stage.train.update(method="robust", init="", loss="")
        return Course(stage, domains, setting, f"{folder}/teacher", _run_name(stage, setting))
    if config.train.init != "baseline":
        return None
    stage.train.update(
        method="baseline", init="", loss="", lr=1e-3, steps=steps, check_every=max(steps // 4, 1)
    )
    return Course(stage, domains, setting, f"{folder}/pretrained")


def _tests(config: ConfigDict, setting: Setting, folder: str) -> Iterator[dict[str, Any]]:
    train = config.train
    backbone = f"={train.backbone}" * plugins.is_reference(train.backbone)
    episodes = {"ways": setting.ways, "shots": setting.shots, "queries": setting.queries}
    places: list[dict[str, Any]] = []
    if train.test_share:
        places.append({"datasets": config.datasets, "held_out": folder})
    if train.test_on:
        places.append({"datasets": train.test_on, "max_classes": 0, "max_per_class": 0})
    own = [train.method] * is_trained(train.method)
    for layers in train.layers or [""]:
        # SUR has nothing to select in one layer.
        methods = [m for m in _other_methods(config) if m != "sur" or not str(layers).isdigit()]
        cell = {
            "methods": (*([] if layers else own), *methods) or ("ncc",),
            "extractors": (folder + f"@{layers}" * bool(layers) + backbone,),
            "episodes": episodes,
        }
        yield from (cell | place for place in places)
