"""Chooses among a method's settings on validation classes, and never on those of the test."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from jfsl.config import Options
from jfsl.data.benchmarks import named
from jfsl.data.dataset import Dataset, seeded_order
from jfsl.data.samplers.episodes import Setting
from jfsl.errors import InputError, some, unknown
from jfsl.evaluation.cells import Cell
from jfsl.evaluation.leaks import shared_classes
from jfsl.evaluation.results import Result, Tables, half_interval
from jfsl.evaluation.sweep import Sweep
from jfsl.learners import overrides
from jfsl.learners.registry import LEARNERS, TRAINED, Method, look_up


def searched(options: Options) -> list[str]:
    """The methods that have several candidates."""
    settings, names = overrides.parse(options.settings), (look_up(m).name for m in options.methods)
    return [name for name in names if len(settings.get(name, ())) > 1]


def check(options: Options) -> None:
    """A shipped config may have settings for a method that is left out, but not for a typo."""
    settings, search = overrides.parse(options.settings), options.search
    methods = {method.name: method for method in map(look_up, options.methods)}
    for name, candidates in settings.items():
        if name not in (known := LEARNERS | TRAINED | methods):
            raise unknown("method in the settings", name, known)
        for values in candidates:
            if isinstance(method := known[name], Method):
                method.with_values(values)
    if not 0 <= search.share < 1 or (search.on and search.share):
        raise InputError("Give either search.on, or a search.share from 0 up to 1.")
    if searched(options) and not (search.on or search.share):
        raise InputError(
            f"{some(searched(options))} has several settings to choose among, and that must not be "
            "done on the test. Give validation datasets as search.on, or hold out some classes, as "
            "with search.share=0.3."
        )


def divided(dataset: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset]:
    """The classes for the test, and those for validation."""
    held = set(
        seeded_order(dataset.classes, f"search/{seed}")[: round(share * len(dataset.classes))]
    )

    def part(kept: bool, mark: str) -> Dataset:
        classes = {name: own for name, own in dataset.classes.items() if (name in held) == kept}
        return dataclasses.replace(
            dataset, classes=classes, subset=f"{dataset.subset} {mark}".strip()
        )

    return part(False, f"search.share={share:g}"), part(True, "validation classes")


def unused(cells: Sequence[Options]) -> list[str]:
    """The methods that have settings, and are not run."""
    given = {name for options in cells for name in overrides.parse(options.settings)}
    return sorted(given - {look_up(m).name for options in cells for m in options.methods})


def check_validation(
    tested: Dataset, validation: Dataset, settings: Sequence[Setting], share: float
) -> None:
    needed = max(max(own.paddings[0].ways[0], 2) + own.unknown for own in settings)
    if share and len(validation.classes) < needed:
        raise InputError(
            f"The search needs {needed} validation classes of {validation.name}, but gets "
            f"{len(validation.classes)}. Raise search.share."
        )
    same = named.parse(tested.name).name == named.parse(validation.name).name
    if shared := shared_classes(tested.classes, validation.classes, same):
        raise InputError(
            f"{validation.name} has {len(shared):,} of the classes of {tested.name} "
            f"({some(shared, 3)}), so a search on it would overstate the accuracy. Search on other "
            "classes, or use search.share."
        )


def trials(sweeps: Sequence[Sweep], tests: Sequence[Sweep], count: int) -> list[Sweep]:
    """Keeps only the methods that are searched."""
    if [sweep.blocks for sweep in sweeps] != [test.blocks for test in tests]:
        raise InputError(
            f"{sweeps[0].dataset.name} has other blocks than {tests[0].dataset.name}, so a search "
            "on it cannot serve. Choose the same ones as extractors."
        )
    kept = ((sweep, tuple(m for m in sweep.methods if m.candidate)) for sweep in sweeps)
    return [dataclasses.replace(s, methods=own, count=count, trial=True) for s, own in kept if own]


def choose(cells: Sequence[Cell], tried: Sequence[Cell]) -> tuple[list[Cell], Tables]:
    """Keeps the cells of each method's best settings. The first of equals wins."""
    scores: dict[Hashable, dict[str, list[Result]]] = collections.defaultdict(dict)
    for cell in tried:
        for method, results in cell.results().items():
            scores[_contest(cell)].setdefault(method.settings, []).extend(results)

    def mean(results: Sequence[Result]) -> float:
        return float(np.nan_to_num(np.mean([result.accuracy for result in results]), nan=-1))

    best = {contest: max(own, key=lambda name: mean(own[name])) for contest, own in scores.items()}
    rows = [
        {"method": r.method, "settings": settings, "dataset": r.dataset, "episodes": str(r.setting)}
        | {"extractors": "+".join(r.extractors), "accuracy": f"{r.accuracy:.2f}"}
        | {"ci95": f"{half_interval(r.accuracies):.2f}", "chosen": settings == best[contest]}
        for contest, own in scores.items()
        for settings, results in own.items()
        for r in results
    ]
    kept = [
        c for c in cells if not c.methods[0].candidate or c.methods[0].settings == best[_contest(c)]
    ]
    return kept, {"trials": rows} if rows else {}


def _contest(cell: Cell) -> Hashable:
    """One choice serves all validation datasets and imbalances, at given ways and shots."""
    setting, sweep = cell.setting, cell.sweep
    ways = setting.ways if setting.sampler == "fixed" else 0
    return sweep.search, cell.methods[0].name, sweep.blocks, ways, setting.shots
