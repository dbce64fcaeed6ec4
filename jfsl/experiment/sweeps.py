"""Plans a config's sweeps, and checks them without reading an image or a weight."""

import collections
import dataclasses
import difflib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jfsl.config import Options
from jfsl.data.benchmarks import named
from jfsl.data.benchmarks.catalogue import DATASETS
from jfsl.data.dataset import BlockSpec, Dataset
from jfsl.data.readers.stored import choose_blocks
from jfsl.data.samplers import check_sampling, choose_settings
from jfsl.data.samplers.episodes import Setting
from jfsl.data.sources import open_dataset
from jfsl.errors import InputError, all_of, unknown
from jfsl.evaluation import adapted, leaks, trained
from jfsl.evaluation.results import Result, Tables
from jfsl.evaluation.sweep import Sweep
from jfsl.experiment import importance, search, tuning
from jfsl.learners import overrides
from jfsl.learners.registry import Method, find_method, head_methods, look_up
from jfsl.learners.settings import PUBLISHED, read_settings
from jfsl.learners.trained.base import Trained
from jfsl.models import runs, specs
from jfsl.models.extractors import PRETRAINED
from jfsl.report.terminal import print_table
from jfsl.storage.paths import as_path

Place = tuple[str, str]  # A dataset as typed, and the data_dir.


class Study(NamedTuple):
    """It runs sweeps of its own in place of the config's methods, and makes tables of them."""

    sweeps: Callable[[Options, Sweep], Iterator[Sweep]]
    summarise: Callable[[Sequence[Options], Sequence[Result]], tuple[list[Result], Tables]]


STUDIES = {
    "search": Study(search.sweeps, search.summarise),
    "importance": Study(importance.sweeps, importance.summarise),
}


def settings_of(options: Options) -> tuple[Setting, ...]:
    episodes = options.episodes
    check_sampling(episodes.count, options.seed)
    sizes = episodes.ways, episodes.shots, episodes.queries
    return choose_settings(episodes.sampler, *sizes, episodes.imbalance, episodes.unknown)


def image_extractors(options: Options) -> tuple[specs.ExtractorSpec, ...]:
    given = options.extractors or options.default_extractors
    return specs.parse(given, named.weights_folder(options.data_dir))


def plan_sweeps(cells: Sequence[Options]) -> list[Sweep]:
    """One message lists every missing dataset and weight."""
    for options in cells:
        _check_fields(options)
    extractors = [functools.cache(functools.partial(image_extractors, each)) for each in cells]
    places = [
        (source, each.data_dir) for each in cells for source in (*each.datasets, *each.search.on)
    ]
    pairs = list(zip(cells, extractors, strict=True))
    datasets = open_all(places, [functools.partial(_check_weights, *pair) for pair in pairs])
    names = collections.Counter(dataset.name for dataset in datasets.values())

    def prepared(options: Options, source: str) -> Dataset:
        dataset = datasets[source, options.data_dir]
        if names[dataset.name] > 1:
            dataset = dataclasses.replace(dataset, name=source)
        dataset = dataset.cut(options.seed, options.max_classes, options.max_per_class)
        run = runs.load(options.held_out) if options.held_out else None
        return trained.held_out(dataset, run) if run else dataset

    def planned(number: int, source: str) -> list[Sweep]:
        (options, own), search = pairs[number], cells[number].search
        dataset, validation = prepared(options, source), [prepared(options, s) for s in search.on]
        title = "+".join(each.name for each in validation) or "held-out classes"
        if search.share:
            dataset, *validation = tuning.divided(dataset, search.share, options.seed)
        tests, trials = _sweeps(options, dataset, own, title), []
        for each in validation if tuning.searched(options) else ():
            tuning.check_validation(dataset, each, settings_of(options), search.share)
            trials += tuning.trials(_sweeps(options, each, own, title), tests, search.count)
        # Other datasets' trials serve all tested datasets alike.
        trials *= bool(search.share) or source == options.datasets[0]
        name = f"{number} {source * bool(search.share)}"
        return [dataclasses.replace(sweep, search=name) for sweep in (*trials, *tests)]

    attempts = (
        functools.partial(planned, number, source)
        for number, options in enumerate(cells)
        for source in dict.fromkeys(options.datasets)
    )
    return [sweep for sweeps in all_of(attempts) for sweep in sweeps]


def print_plan(sweeps: Sequence[Sweep]) -> None:
    header = ("dataset", "method", "extractors", "ways", "shots", "queries", "episodes", "images")
    special = any(type(own) is not Setting for sweep in sweeps for own in sweep.settings)
    rows = (
        (
            sweep.dataset.name + " (search)" * sweep.trial,
            *(method.title, "+".join(sweep.blocks), *setting.cells, setting.queries),
            *(sweep.count, f"{len(sweep.used):,}", *[setting] * special),
        )
        for sweep in sweeps
        for method in sweep.methods
        for setting in sweep.settings
    )
    print_table((*header, *["protocol"] * special), rows, words=3)


def open_all(
    places: Sequence[Place], checks: Sequence[Callable[[dict[Place, Dataset]], object]]
) -> dict[Place, Dataset]:
    """Opens each dataset once, and then runs the checks on those that opened."""
    opened: dict[Place, Dataset] = {}

    def open_one(place: Place) -> None:
        opened[place] = open_dataset(*place)

    attempts: list[Callable[[], object]] = [
        functools.partial(open_one, place) for place in dict.fromkeys(places)
    ]
    attempts += [functools.partial(check, opened) for check in checks]
    all_of(attempts)
    return opened


def _check_fields(options: Options) -> None:
    if options.study and options.study not in STUDIES:
        raise unknown("study", options.study, STUDIES)
    if any(type(setting) is not Setting for setting in settings_of(options)) and options.study:
        raise InputError(
            f"The study '{options.study}' takes fixed ways and shots, and balanced queries of "
            "known classes."
        )
    for method in options.methods:
        look_up(method)
    if not (options.datasets and options.methods):
        raise InputError("Give at least one value each for datasets and methods.")
    tuning.check(options)
    check_sampling(options.search.count, options.seed)
    if min(options.max_classes, options.max_per_class) < 0:
        raise InputError("max_classes and max_per_class must be positive, or 0 for no limit.")


# Stored features take the same field for the names of their blocks, so only images parse it.
Extractors = Callable[[], tuple[specs.ExtractorSpec, ...]]


def _check_weights(options: Options, extractors: Extractors, opened: dict[Place, Dataset]) -> None:
    for source in options.datasets:
        dataset = opened.get((source, options.data_dir))
        if not dataset.blocks if dataset else named.parse(source).name in DATASETS:
            specs.check_available(extractors())
            return


def _sweeps(
    options: Options, dataset: Dataset, extractors: Extractors, searched_on: str
) -> list[Sweep]:
    """A method that is trained or adapts gets a sweep for each network. The others share one."""
    chosen = () if dataset.blocks else extractors()
    from_runs = specs.runs_among(chosen)
    for spec in from_runs:
        trained.refuse_seen_classes(dataset, spec.run)
    if dataset.blocks:
        names = choose_blocks(dataset, options.extractors)
        trained_on = {name: dataset.specs.get(name, BlockSpec()).trained_on for name in names}
    else:
        trained_on = {spec.block: spec.trained_on for spec in chosen}
    base = Sweep(
        dataset,
        methods=(),
        settings=settings_of(options),
        count=options.episodes.count,
        seed=options.seed,
        extractors=chosen,
        stored_blocks=tuple(trained_on) if dataset.blocks else (),
        runs=tuple(spec.run for spec in from_runs),
        seen=tuple(leaks.seen_classes(dataset, trained_on, options.allow_seen_classes)),
        data_dir=options.data_dir,
        prompts=options.prompts,
    )
    if options.study:
        return list(STUDIES[options.study].sweeps(options, base))
    sweeps: list[Sweep] = []
    shared: list[Method] = []
    settings = overrides.parse(options.settings)
    for each in _methods(options, dataset, list(trained_on)):
        candidates = settings.get(each.name, [{}])
        where = searched_on * (len(candidates) > 1)
        if isinstance(each, Trained):
            found = trained.trained_methods(each, from_runs, base.settings, candidates, where)
            sweeps += [dataclasses.replace(base, methods=m, extractors=(s,)) for m, s in found]
            continue
        methods = tuple(each.with_values(values, where) for values in candidates)
        if each.learner.input == "pixels" and chosen:
            networks = adapted.suitable(each, chosen)
            sweeps += [
                dataclasses.replace(base, methods=methods, extractors=(s,)) for s in networks
            ]
        else:
            shared += methods
    return sweeps + [dataclasses.replace(base, methods=tuple(shared))] * bool(shared)


def _methods(options: Options, dataset: Dataset, blocks: list[str]) -> list[Method | Trained]:
    methods = list(dict.fromkeys(map(find_method if dataset.blocks else look_up, options.methods)))
    if not options.head_settings:
        return methods
    file = as_path(options.head_settings)
    settings, searched_on = read_settings(file / "head_settings.csv" if file.is_dir() else file)
    unset = [block for block in blocks if block not in settings]
    for typed in settings.keys() - {*blocks, *PUBLISHED, *PRETRAINED}:
        if close := difflib.get_close_matches(typed, unset, n=1, cutoff=0.85):
            raise InputError(f"{file} has settings for '{typed}'. Did you mean '{close[0]}'?")
    name, split, _ = named.parse(dataset.name)
    for other_name, other_split, _ in map(named.parse, searched_on):
        if name == other_name and (split == other_split or not (split and other_split)):
            raise InputError(
                f"{file} was searched on {name}, so testing on {dataset.name} would overstate "
                "the accuracy. Test on another dataset or another split."
            )
    own = head_methods(settings, options.head_settings)
    return [own.get(m.name, m) if isinstance(m, Method) and m.built_in else m for m in methods]
