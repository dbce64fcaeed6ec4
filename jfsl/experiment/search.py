"""The library paper's search for the head's settings, on a validation dataset."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jfsl.config import Options, SearchOptions
from jfsl.errors import InputError
from jfsl.evaluation.results import Result, Tables, half_interval
from jfsl.evaluation.sweep import Sweep
from jfsl.learners import grid
from jfsl.learners.registry import Method


def sweeps(options: Options, base: Sweep) -> Iterator[Sweep]:
    """Searches for each block alone, and for all of them together."""
    methods = tuple(
        Method(f"hidden={each.hidden} (part {number})", grid.learner(each))
        for number, each in enumerate(_grids(options.search), 1)
    )
    for index in range(len(base.blocks)) if len(base.blocks) > 1 else ():
        one = slice(index, index + 1)
        extractors, blocks = base.extractors[one], base.stored_blocks[one]
        yield replace(base, methods=methods, extractors=extractors, stored_blocks=blocks)
    yield replace(base, methods=methods)


def summarise(cells: Sequence[Options], results: Sequence[Result]) -> tuple[list[Result], Tables]:
    """The most accurate settings, over all datasets and shots. The first of equals wins."""
    grids = [each for options in cells for each in _grids(options.search)]
    settings = {str(params): params for each in grids for params in each.settings}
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


def _grids(values: SearchOptions) -> list[grid.Grid]:
    for name in ("steps", "hidden", "lr", "gamma"):
        if not (own := getattr(values, name)) or not all(
            value >= (name == "steps") for value in own
        ):
            raise InputError(f"search.{name} needs one or more positive values, not {own}.")
    return list(grid.grids(values.steps, values.hidden, values.lr, values.gamma))
