"""The library paper's study of which features matter.

A linear head is fitted per episode. A feature's importance is the L1 norm of its weights over the
classes, averaged over the episodes.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jfsl.config import Options
from jfsl.data.samplers.episodes import WholeClasses
from jfsl.evaluation.results import Result, Tables
from jfsl.evaluation.sweep import Sweep
from jfsl.learners import head
from jfsl.learners.registry import Method
from jfsl.learners.settings import HeadParams

TOP_SHARE = 0.2


def _linear(name: str, gamma: float) -> Method:
    learner = dataclasses.replace(
        head.LEARNER,
        params=lambda task: HeadParams(steps=200, hidden=0, lr=1e-3, gamma=gamma),
        selection=lambda params, state: abs(state.w).sum(1),
    )
    return Method(name, learner)


_FEW, _ALL = _linear("linear head", gamma=0.8), _linear("linear head on whole classes", gamma=0)


def sweeps(options: Options, base: Sweep) -> Iterator[Sweep]:
    largest = int(base.dataset.sizes.max())
    whole = dict.fromkeys(WholeClasses(each.ways, largest, 1) for each in base.settings)
    yield dataclasses.replace(base, methods=(_FEW,))
    yield dataclasses.replace(base, methods=(_ALL,), settings=tuple(whole))


def summarise(cells: Sequence[Options], results: Sequence[Result]) -> tuple[list[Result], Tables]:
    """Whole classes leave no queries, so only the few-shot fits have an accuracy."""
    results = [result for result in results if not result.failure]
    importance = {
        result: np.hstack([part.mean(0) for part in result.selection.values()])
        for result in results
    }
    top = {result: _top(values) for result, values in importance.items()}
    shares = []
    for result in results:
        widths = [part[0].size for part in result.selection.values()]
        for name, own in zip(
            result.selection, np.split(top[result], np.cumsum(widths)[:-1]), strict=True
        ):
            shares.append(
                {"dataset": result.dataset, "ways": result.ways, "shots": _shots(result)}
                | {"extractor": name, "features": len(own)}
                | {"share_of_top": f"{100 * own.sum() / top[result].sum():.2f}"}
                | {"own_in_top": f"{100 * own.mean():.2f}"}
            )
    pairs = [
        {"ways": a.ways, "dataset": a.dataset, "shots": _shots(a)}
        | {"other_dataset": b.dataset, "other_shots": _shots(b)}
        | {"jaccard": f"{(top[a] & top[b]).sum() / (top[a] | top[b]).sum():.4f}"}
        | {"pearson": f"{np.corrcoef(importance[a], importance[b])[0, 1]:.4f}"}
        for a, b in itertools.combinations(results, 2)
        if (a.ways, a.extractors, len(top[a])) == (b.ways, b.extractors, len(top[b]))
        and (a.dataset == b.dataset or _shots(a) == _shots(b))
    ]
    few = [dataclasses.replace(r, selection={}) for r in results if r.method == _FEW.name]
    return few, {"importance": shares, "importance_pairs": pairs}


def _shots(result: Result) -> object:
    return "all" if result.method == _ALL.name else result.shots


def _top(importance: np.ndarray) -> np.ndarray:
    ranks = np.argsort(np.argsort(-importance, kind="stable"))
    return ranks < max(round(TOP_SHARE * len(importance)), 1)
