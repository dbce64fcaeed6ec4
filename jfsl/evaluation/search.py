"""The library paper's search for the head's settings, on a validation dataset."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jfsl.data.dataset import Dataset
from jfsl.errors import InputError
from jfsl.evaluation.plan import Sweep
from jfsl.evaluation.results import Result, Tables, half_interval
from jfsl.learners import grid
from jfsl.learners.methods import Method


def sweeps(config: Any, dataset: Dataset, blocks: Sequence[Any]) -> Iterator[tuple[Sweep, Any]]:
    """Searches for each block alone, and for all of them together."""
    if config.episodes.sampler != "fixed":
        raise InputError("The search takes fixed ways and shots.")
    methods = [
        Method(f"hidden={each.hidden} (part {number})", grid.learner(each))
        for number, each in enumerate(_grids(config), 1)
    ]
    for chosen in [*([block] for block in blocks if len(blocks) > 1), blocks]:
        yield Sweep.from_config(config, methods), tuple(chosen)


def summarise(config: Any, results: Sequence[Result]) -> tuple[list[Result], Tables]:
    """The most accurate settings, over all datasets and shots. The first of equals wins."""
    settings = {str(params): params for each in _grids(config) for params in each.settings}
    failed = {(r.extractors, r.ways, r.method) for r in results if r.failure}
    trials: dict[Any, dict[str, list[Result]]] = collections.defaultdict(dict)
    for result in results:
        if (result.extractors, result.ways, result.method) not in failed:
            trials[result.extractors, result.ways].setdefault(result.method, []).append(result)
    most, rows, winners = max(len(result.extractors) for result in results), [], []
    for (blocks, ways), tried in trials.items():
        best = max(tried.values(), key=lambda own: np.mean([r.accuracy for r in own]))
        accuracies = np.concatenate([result.accuracies for result in best])
        winners += best
        for name in [*blocks * (len(blocks) == 1), *["library"] * (len(blocks) == most)]:
            rows.append(
                {"ways": ways, "extractor": name, **settings[best[0].method]._asdict()}
                | {
                    "accuracy": f"{accuracies.mean():.2f}",
                    "ci95": f"{half_interval(accuracies):.2f}",
                }
                | {"searched_on": "+".join(dict.fromkeys(result.dataset for result in best))}
            )
    everything = [
        {"dataset": r.dataset, "extractors": "+".join(r.extractors), "ways": r.ways}
        | {"shots": r.shots, **settings[r.method]._asdict()}
        | {"accuracy": f"{r.accuracy:.3f}", "ci95": f"{r.ci95:.3f}"}
        for r in results
    ]
    return winners, {"head_settings": rows, "search": everything}


def _grids(config: Any) -> list[grid.Grid]:
    values = config.search
    for name, own in values.items():
        if not own or not all(value >= (name == "steps") for value in own):
            raise InputError(f"search.{name} needs one or more positive values, not {own}.")
    return list(grid.grids(values.steps, values.hidden, values.lr, values.gamma))
