"""Plans the trainings of a config, and the sweeps that test them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jfsl.config import Options
from jfsl.data.benchmarks import named
from jfsl.data.benchmarks.catalogue import DATASETS
from jfsl.data.samplers.episodes import Setting
from jfsl.errors import InputError
from jfsl.experiment import tuning
from jfsl.experiment.sweeps import open_all, settings_of
from jfsl.learners import overrides
from jfsl.learners.registry import Method, find_trained, look_up
from jfsl.models import specs
from jfsl.runtime import plugins
from jfsl.training.plan import Domain, Training, ported_start


class Schedule(NamedTuple):
    trainings: list[Training]
    own: list[Training]  # Those that this job runs.
    tests: list[Options]
    # Runs that differ in their settings, with their tests. Only the best in validation is tested.
    rivals: Sequence[dict[str, list[Options]]] = ()


def plan_trainings(cells: Sequence[Options], workdir: str) -> Schedule:
    """An episodic method gets one run per setting. Several runs go into subfolders."""
    for options in cells:
        _check_fields(options)
    wanted = [
        (options, domains, setting)
        for options, domains in zip(cells, open_domains(cells), strict=True)
        for setting in _training_settings(options)
    ]
    names = [_run_name(options, setting) for options, _, setting in wanted]
    trainings: dict[str, Training] = {}
    tests: list[Options] = []
    rivals = []
    for (given, domains, setting), name in zip(wanted, names, strict=True):
        home, found = workdir.rstrip("/") + f"/{name}" * (len(set(names)) > 1), {}
        for options, searched in _candidates(given):
            train, values = options.train, "+".join(f"{k}_{v}" for k, v in searched.items())
            folder = f"{home}/{values}" if values else home
            if folder not in trainings:
                first = _first_stage(options, domains, setting, folder)
                trainings |= {first.folder: first} if first else {}
                title = "" if find_trained(train.method).has_rule else name
                start = first.folder if first else ""
                own = training_of(options, domains, setting, folder, title, start)
                own.recipe, trainings[folder] = replace(own.recipe, searched=searched), own
            elif trainings[folder].options != train:
                raise InputError(f"Two cells would train {name} in different ways. Run them apart.")
            for tested in settings_of(_at(options, setting)) if train.test_share else ():
                tested.within(trainings[folder].parts["test"][0])
            found[folder] = list(_tests(options, setting, folder))
        if len(found) > 1:
            rivals.append(found)
        else:
            tests += found[home]
    return Schedule(list(trainings.values()), list(trainings.values()), tests, rivals)


def _training_settings(options: Options) -> tuple[Setting, ...]:
    """The protocols of imbalance, unknown classes and splits are for the test alone."""
    sampler = options.episodes.sampler.replace("split", "fixed")
    plain = replace(options.episodes, sampler=sampler, imbalance=(0.0,), unknown=0)
    return settings_of(replace(options, episodes=plain))


def _at(options: Options, setting: Setting) -> Options:
    episodes = replace(options.episodes, ways=(setting.ways,), shots=(setting.shots,))
    return replace(options, episodes=episodes)


def _candidates(options: Options) -> Iterator[tuple[Options, dict[str, Any]]]:
    """The trained method's settings are fields of `train`. Also yields those that are searched."""
    name = options.train.method
    candidates = overrides.parse(options.settings).get(name, [{}])
    numeric = {k: v for k, v in vars(options.train).items() if isinstance(v, int | float)}
    for values in candidates:
        values = overrides.checked(name, values, numeric)
        varied = {k: v for k, v in values.items() if any(each[k] != v for each in candidates)}
        others = overrides.without(options.settings, {name})
        yield replace(options, train=replace(options.train, **values), settings=others), varied


def training_of(
    options: Options,
    domains: Sequence[Domain],
    setting: Setting,
    folder: str,
    title: str = "",
    builds_on: str = "",
) -> Training:
    ported = ported_start(options.train, options.data_dir)
    return Training(options.train, options.seed, domains, setting, folder, title, builds_on, ported)


def held_out_test(options: Options, source: str, run: str) -> Options:
    """A test on the classes of a training's own dataset that it has not seen."""
    return replace(options, datasets=(source,), held_out=run)


def outside_test(options: Options, sources: Sequence[str]) -> Options:
    """A test on other datasets. The limits on the training's data do not cut them."""
    return replace(options, datasets=tuple(sources), max_classes=0, max_per_class=0)


def open_domains(cells: Sequence[Options]) -> list[list[Domain]]:
    """Each cell's training data. It also checks their test sets and ported weights."""
    places = [
        (place, options.data_dir)
        for options in cells
        for source in options.datasets
        for place in (source, _valid_split(options, source) or source, *options.train.test_on)
    ]
    opened = open_all(places, [functools.partial(_check_ported, options) for options in cells])

    def domains(options: Options) -> Iterator[Domain]:
        for source in options.train.test_on:
            for setting in settings_of(options):
                setting.within(opened[source, options.data_dir])
        limits = (options.seed, options.max_classes, options.max_per_class)
        for source in options.datasets:
            valid = _valid_split(options, source)
            yield Domain(
                opened[source, options.data_dir].cut(*limits),
                opened[valid, options.data_dir].cut(*limits) if valid else None,
            )

    return [list(domains(options)) for options in cells]


def _valid_split(options: Options, source: str) -> str:
    """SUR's paper validates on the published splits. The library paper samples its own."""
    name, split, _ = named.parse(source)
    is_baseline = not options.bank.compare and find_trained(options.train.method).has_rule
    published = name in DATASETS and split == "train" and not is_baseline
    return source.removesuffix("train") + "valid" if published else ""


def _check_ported(options: Options, opened: object) -> None:
    if ported := ported_start(options.train, options.data_dir):
        ported.check_available()


def _check_fields(options: Options) -> None:
    if len(options.datasets) != 1:
        raise InputError("Training takes one dataset. List the test datasets in train.test_on.")
    if find_trained(options.train.method).modulates:
        raise InputError("FiLM is trained in a bank. See the config sur_bank_small:film.")
    for method in options.methods:
        look_up(method)
    for candidate, _ in _candidates(options):
        tuning.check(candidate)
    for layers in options.train.layers:
        specs.layer_numbers(layers)


def _run_name(options: Options, setting: Setting) -> str:
    method = find_trained(options.train.method)
    name = method.title.format(members=options.train.members) or method.name
    return f"{name}_{setting.ways}way_{setting.shots}shot" if method.episodic else name


def _first_stage(
    options: Options, domains: list[Domain], setting: Setting, folder: str
) -> Training | None:
    """The ensemble that a student learns from, or the classifier that a method starts as."""
    train, steps = replace(options.train, init="", loss=""), options.train.pretrain_steps
    if teacher := find_trained(train.method).teacher:
        stage = replace(options, train=replace(train, method=teacher))
        return training_of(stage, domains, setting, f"{folder}/teacher", _run_name(stage, setting))
    if options.train.init != "baseline":
        return None
    train = replace(train, method="baseline", lr=1e-3, steps=steps, check_every=max(steps // 4, 1))
    return training_of(replace(options, train=train), domains, setting, f"{folder}/pretrained")


def _tests(options: Options, setting: Setting, folder: str) -> Iterator[Options]:
    train = options.train
    backbone = f"={train.backbone}" * plugins.is_reference(train.backbone)
    others = [method for method in options.methods if isinstance(look_up(method), Method)]
    for layers in train.layers or [""]:
        own = [train.method] if find_trained(train.method).has_rule and not layers else []
        # SUR has nothing to select in one layer.
        methods = (*own, *(m for m in others if m != "sur" or not layers.isdigit())) or ("ncc",)
        extractors = (folder + f"@{layers}" * bool(layers) + backbone,)
        test = replace(_at(options, setting), methods=methods, extractors=extractors)
        if train.test_share:
            yield held_out_test(test, options.datasets[0], folder)
        if train.test_on:
            yield outside_test(test, train.test_on)
