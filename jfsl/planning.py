"""Turns a config into jobs, and checks them without reading an image or a weight."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jfsl.config import sweeps_of
from jfsl.data import named
from jfsl.data.catalogue import DATASETS
from jfsl.data.dataset import Dataset, Spec
from jfsl.data.sources import open_dataset
from jfsl.data.stored import choose_blocks
from jfsl.errors import InputError, all_of, unknown
from jfsl.evaluation import importance, leaks, search, trained
from jfsl.evaluation.plan import Plan, Sweep, settings_of
from jfsl.learners.methods import head_methods
from jfsl.learners.settings import read_settings
from jfsl.learners.trained import TRAINED
from jfsl.models import choices, runs
from jfsl.report.terminal import print_table
from jfsl.storage import as_path

STUDIES: dict[str, Any] = {"search": search, "importance": importance}
Place = tuple[str, str]  # A dataset as typed, and the data_dir.


class Job(NamedTuple):
    plan: Plan
    extractors: tuple[Any, ...]  # For stored features, the names of blocks.


def image_extractors(config: ConfigDict) -> list[Any]:
    chosen = choices.as_choices(config.extractors or config.default_extractors)
    return choices.with_weights_from(named.weights_folder(config.data_dir), chosen)


def plan_jobs(whole: ConfigDict) -> list[Job]:
    """One job per sweep and dataset. One message lists every missing dataset and weight."""
    configs = sweeps_of(whole)
    for config in configs:
        _check_fields(config, whole.study)
    datasets = _open_with_weights(configs)
    names = collections.Counter(dataset.name for dataset in datasets.values())
    attempts = []
    for config in configs:
        for source in dict.fromkeys(map(str, config.datasets)):
            dataset = datasets[source, config.data_dir]
            if names[dataset.name] > 1:
                dataset = dataclasses.replace(dataset, name=source)
            dataset = dataset.cut(config.seed, config.max_classes, config.max_per_class)
            if config.held_out:
                dataset = trained.held_out(dataset, runs.load(config.held_out))
            attempts.append(functools.partial(_jobs, config, dataset))
    return [job for jobs in all_of(attempts) for job in jobs]


def print_plan(jobs: Sequence[Job]) -> None:
    def rows() -> Iterator[tuple[object, ...]]:
        for plan, chosen in jobs:
            names = chosen if plan.dataset.blocks else choices.extractor_names(chosen)
            for method in plan.sweep.methods:
                for s in plan.sweep.settings:
                    cell = (plan.dataset.name, method.name, "+".join(names), *s.cells)
                    yield *cell, s.queries, plan.sweep.count, f"{len(plan.used):,}"

    header = ("dataset", "method", "extractors", "ways", "shots", "queries", "episodes", "images")
    print_table(header, rows(), words=3)


def _check_fields(config: ConfigDict, study: str) -> None:
    if config.study != study:
        raise InputError("A study is set for a whole config, not for one of its cells.")
    if study and study not in STUDIES:
        raise unknown("study", study, STUDIES)
    Sweep.from_config(config, [method for method in config.methods if not is_trained(method)])
    if not (config.datasets and config.methods):
        raise InputError("Give at least one value each for datasets and methods.")
    if min(config.max_classes, config.max_per_class) < 0:
        raise InputError("max_classes and max_per_class must be positive, or 0 for no limit.")


def open_all(
    places: Sequence[Place], checks: Sequence[Callable[..., object]]
) -> dict[Place, Dataset]:
    """Opens each dataset once, and then runs the checks on those that opened."""
    opened: dict[Place, Dataset] = {}

    def open_one(place: Place) -> None:
        opened[place] = open_dataset(*place)

    opening: list[Any] = [functools.partial(open_one, place) for place in dict.fromkeys(places)]
    all_of([*opening, *(functools.partial(check, opened) for check in checks)])
    return opened


def _open_with_weights(configs: Sequence[ConfigDict]) -> dict[Place, Dataset]:
    def check_weights(config: ConfigDict, opened: dict[Place, Dataset]) -> None:
        for source in map(str, config.datasets):
            dataset = opened.get((source, config.data_dir))
            if not dataset.blocks if dataset else named.parse(source).name in DATASETS:
                return choices.check_available(image_extractors(config))

    places = [(str(source), c.data_dir) for c in configs for source in c.datasets]
    return open_all(places, [functools.partial(check_weights, config) for config in configs])


def is_trained(method: Any) -> bool:
    return isinstance(method, str) and method in TRAINED


def _jobs(config: ConfigDict, dataset: Dataset) -> list[Job]:
    stored = bool(dataset.blocks)
    chosen = choose_blocks(dataset, config.extractors) if stored else image_extractors(config)
    own_runs = [] if stored else choices.runs_among(chosen)
    for run in own_runs:
        trained.refuse_seen_classes(dataset, run)
    if config.study:
        sweeps = list(STUDIES[config.study].sweeps(config, dataset, chosen))
    else:
        methods = _methods(config, dataset)
        others = [method for method in methods if stored or not is_trained(method)]
        sweeps = [
            (Sweep.from_config(config, [method]), [source])
            for name in dict.fromkeys(method for method in methods if method not in others)
            for method, source in trained.trained_methods(name, own_runs, settings_of(config))
        ]
        sweeps += [(Sweep.from_config(config, others), chosen)] if others else []
    jobs = [Job(Plan(sweep, dataset, own_runs), tuple(blocks)) for sweep, blocks in sweeps]
    if stored:
        trained_on = {name: dataset.specs.get(name, Spec()).trained_on for name in chosen}
    else:
        trained_on = {choices.extractor_name(each): choices.pretraining(each) for each in chosen}
    seen = leaks.seen_classes(dataset, trained_on, config.allow_seen_classes)
    for plan, blocks in jobs:
        plan.seen, plan.origin = seen, _origin(config, blocks)
    return jobs


def _origin(config: ConfigDict, blocks: Sequence[Any]) -> dict[str, str]:
    typed = [each if isinstance(each, str) else choices.extractor_name(each) for each in blocks]
    fields = {"seed": config.seed, "episodes": config.episodes.count, "data_dir": config.data_dir}
    return {"extractors": "+".join(typed)} | {name: str(value) for name, value in fields.items()}


def _methods(config: ConfigDict, dataset: Dataset) -> list[Any]:
    if not config.head_settings:
        return list(config.methods)
    file = as_path(config.head_settings)
    settings, searched_on = read_settings(file / "head_settings.csv" if file.is_dir() else file)
    name, split, _ = named.parse(dataset.name)
    for other_name, other_split, _ in map(named.parse, searched_on):
        if name == other_name and (split == other_split or not (split and other_split)):
            raise InputError(
                f"{file} was searched on {name}, so testing on {dataset.name} would flatter it. "
                "Test on another dataset or another split."
            )
    own = head_methods(settings, config.head_settings)
    return [
        own.get(method, method) if isinstance(method, str) else method for method in config.methods
    ]
