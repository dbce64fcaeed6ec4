"""The table for a paper: methods in groups, against datasets and shots."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jfsl.evaluation.results import Result, students_half_interval
from jfsl.report import citations
from jfsl.report.tables import Names, Table, episodes, grouped

GROUPS = ("Inductive", "Transductive", "Using class names", "Adapting in each episode")
_MOST_COLUMNS = 6  # Of figures. More would not fit across a page.

Values = Callable[[Result], np.ndarray]
Row = tuple[int, str, str, str]  # The group, the method, the extractors and the settings' source.
Column = tuple[str, int]


def comparison_tables(results: Sequence[Result], names: Names) -> Iterator[Table]:
    """One for each protocol, and a second where that has unknown classes."""
    protocols = grouped(
        results, lambda r: (r.sampler, r.ways * (r.sampler == "fixed"), r.imbalance, r.unknown)
    )
    for _, own in sorted(protocols.items()):
        yield from _tables(own, names, "Accuracy", lambda result: result.accuracies)
        if own[0].unknown:
            yield from _tables(own, names, "AUROC", lambda result: np.asarray(result.aurocs))


def indistinct(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether a two-sided paired t-test fails to tell them apart."""
    count = min(len(first), len(second))
    differences = first[:count] - second[:count]
    return bool(count < 2 or abs(differences.mean()) <= students_half_interval(differences))


def _tables(results: Sequence[Result], names: Names, what: str, values: Values) -> Iterator[Table]:
    draws = {
        name: [*grouped(own, lambda r: r.sampling_key)]
        for name, own in grouped(results, names.dataset).items()
    }

    def dataset(result: Result) -> str:
        """Other episodes, as from another seed, get columns of their own."""
        own = draws[name := names.dataset(result)]
        return name + f" (draw {own.index(result.sampling_key) + 1})" * (len(own) > 1)

    cells: dict[Row, dict[Column, Result]] = {}
    for result in sorted(results, key=_group):
        row = (
            _group(result),
            names.method(result, grouped=True),
            names.extractors(result),
            _source(result),
        )
        cells.setdefault(row, {})[dataset(result), result.shots] = result
    by_dataset = grouped(results, dataset).items()
    blocks = [[(name, k) for k in sorted({r.shots for r in own})] for name, own in by_dataset]
    bold, ranks = _judged(cells, list(itertools.chain(*blocks)), values)

    def figure(result: Result | None) -> str:
        if result is None or result.failure:
            return "failed" if result else ""
        return f"{values(result).mean():.1f} ± {students_half_interval(values(result)):.1f}"

    total = sum(map(len, blocks))
    parts = list(itertools.batched(blocks, max(_MOST_COLUMNS // max(map(len, blocks)), 1)))
    for number, part in enumerate(parts, 1):
        columns, rows = list(itertools.chain(*part)), []
        for row, own in cells.items():
            rank = f"{np.mean(ranks[row]):.1f}" if len(ranks[row]) == total else ""
            rows.append([*row[1:], *(figure(own.get(column)) for column in columns), rank])
        shots = [f"{k}-shot" if k else "variable" for _, k in columns]
        yield Table(
            f"{what} in percent, {_protocol(results[0])}"
            + f" ({number} of {len(parts)})" * (len(parts) > 1),
            ["method", "extractors", "settings", *shots, "mean rank"],
            rows,
            3,
            [*_caption(results, what, total), *names.legend],
            spans=[("", 3), *((block[0][0], len(block)) for block in part), ("", 1)],
            groups={
                place: GROUPS[row[0]]
                for place, row in enumerate(cells)
                if not place or row[0] != [*cells][place - 1][0]
            },
            bold={
                (i, 3 + j)
                for i, row in enumerate(cells)
                for j, c in enumerate(columns)
                if (row, c) in bold
            },
            citations=[citations.paper(next(iter(own.values())).method) for own in cells.values()],
        )


def _judged(
    cells: dict[Row, dict[Column, Result]], columns: Sequence[Column], values: Values
) -> tuple[set[tuple[Row, Column]], dict[Row, list[float]]]:
    """The cells that are as good as their column's best, and each row's ranks."""
    bold, ranks = set(), {row: list[float]() for row in cells}
    for column in columns:
        present = {row: own[column] for row, own in cells.items() if column in own}
        sound = {row: values(result) for row, result in present.items() if not result.failure}
        means = np.array([own.mean() for own in sound.values()])
        for (row, own), mean in zip(sound.items(), means, strict=True):
            if indistinct(own, [*sound.values()][means.argmax()]):
                bold.add((row, column))
            ranks[row].append(np.sum(means > mean) + (np.sum(means == mean) + 1) / 2)
    return bold, ranks


def _group(result: Result) -> int:
    return max(result.transductive, 2 * result.class_names, 3 * result.adapts)


def _source(result: Result) -> str:
    if result.searched_on:
        return f"searched on {result.searched_on}"
    if result.settings or result.head_settings:
        return "config"
    return citations.defaults_from(result.method)


def _protocol(result: Result) -> str:
    if result.sampler != "fixed":
        return "with all classes" if result.sampler == "split" else "on Meta-Dataset's episodes"
    imbalanced = f"imbalanced queries (Dirichlet {result.imbalance:g})"
    text = f"{result.ways}-way with {imbalanced if result.imbalance else 'balanced queries'}"
    return text + f" and {result.unknown} unknown classes" * bool(result.unknown)


def _caption(results: Sequence[Result], what: str, columns: int) -> Iterator[str]:
    first, counts = results[0], " or ".join(map(str, sorted({r.queries for r in results})))
    yield f"Each figure is a mean over the same {episodes(results)}, with its 95% interval."
    if first.sampler == "split":
        yield "The shots come from the training split, and the whole test split is scored."
    elif first.sampler == "fixed":
        yield f"An episode has {counts} queries a class{' on average' * bool(first.imbalance)}."
    if first.unknown:
        yield (
            "The AUROC says how well a method's confidence tells known classes from unknown ones."
            if what == "AUROC"
            else "Only the queries of known classes are scored."
        )
    yield "Bold marks the best, and all that a paired t-test cannot tell from it (p ≥ 0.05)."
    yield f"The rank is the mean over {columns} column{'s' * (columns > 1)}."
