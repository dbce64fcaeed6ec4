"""The report's tables, as text that any format can show."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jfsl.evaluation.results import Result, Tables, half_interval, students_half_interval
from jfsl.models.specs import beyond_ilsvrc, layer_range
from jfsl.report import chowdhury, dvornik
from jfsl.report.quoted import MARKS

_ALL_PAIRS_UP_TO = 6
STUDY_TITLES = {
    "head_settings": "The best settings of the head",
    "trials": "The settings that were tried on validation classes",
    "importance": "The extractors' percentages of the most important fifth of the features",
    "importance_pairs": "Agreement on which features matter",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    words: int = 1  # This many columns hold names, and the rest figures.
    notes: Sequence[str] = ()
    shades: Sequence[Sequence[float | None]] = ()  # From 0 to 1, per row and column of figures.
    spans: Sequence[tuple[str, int]] = ()  # Headings above the header, with their widths.
    groups: Mapping[int, str] = {}  # Headings before some rows.
    bold: Collection[tuple[int, int]] = ()  # Rows and columns.
    citations: Sequence[str] = ()  # A key for each row, or nothing.


def grouped[Key: Hashable](
    results: Iterable[Result], key: Callable[[Result], Key]
) -> dict[Key, list[Result]]:
    groups: dict[Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


class Names:
    """Short names for rows and columns, which say only what tells these results apart."""

    def __init__(self, results: Sequence[Result]) -> None:
        several = (r.extractors for r in results if len(r.extractors) > 1)
        sets = [blocks for blocks in dict.fromkeys(several) if not layer_range(blocks)]
        self._sets = {
            blocks: f"all {len(blocks)}" if len(sets) == 1 else f"set {number}"
            for number, blocks in enumerate(sets, 1)
        }
        queries = grouped(results, lambda r: (r.dataset, r.ways, r.shots)).values()
        self._mixed = {own[0].dataset for own in queries if len({r.queries for r in own}) > 1}
        self.legend = [f"{name.capitalize()}: {', '.join(b)}." for b, name in self._sets.items()]
        trainings = dict.fromkeys(run for r in results for run in r.training.split("; "))
        self.legend += [f"{text}." for text in trainings if text]
        for name, own in grouped((r for r in results if r.searched_on), lambda r: r.method).items():
            chosen = grouped(own, lambda r: r.settings)
            where = {
                k: " and ".join(dict.fromkeys(self._place(r, own) for r in v))
                for k, v in chosen.items()
            }
            texts = (text + f" for {places}" * (len(where) > 1) for text, places in where.items())
            self.legend.append(f"The search gave {name} {'; '.join(texts)}.")
        self.legend += dict.fromkeys(result.remark for result in results if result.remark)
        self._precisions = {result.precision for result in results}
        if self._precisions - {"float32"}:
            self.legend.append(f"Precision: {' and '.join(sorted(self._precisions))}.")
        for name, own in grouped((r for r in results if r.left_out), self.dataset).items():
            counts = ", ".join(dict.fromkeys(f"{r.left_out:,} at {r.setting}" for r in own))
            self.legend.append(f"Queries of {name} that would leak, and are left out: {counts}.")
        if more := beyond_ilsvrc([name for result in results for name in result.extractors]):
            self.legend.append(f"Trained on more than ILSVRC-2012: {more}.")

    def method(self, result: Result, grouped: bool = False) -> str:
        """A `grouped` table says elsewhere what kind of method it is, and if it was searched."""
        settings = "searched" * (not grouped) if result.searched_on else result.settings
        remarks = ["transductive"] * (result.transductive and not grouped)
        remarks += [settings, result.head_settings, result.variant, result.run]
        remarks += ["with class names"] * (result.class_names and not grouped)
        remarks += ["trained on these classes"] * result.seen_classes
        remarks.append(result.precision * (len(self._precisions) > 1))
        return " ".join([result.method, *(f"({remark})" for remark in remarks if remark)])

    def _place(self, result: Result, others: Sequence[Result]) -> str:
        """What tells it from the others, of all that a search's choice may depend on."""
        facts = [
            (r.dataset, self.extractors(r), f"{r.ways}-way", f"{r.shots}-shot")
            for r in (result, *others)
        ]
        return " ".join(own[0] for own in zip(*facts, strict=True) if len(set(own)) > 1)

    def extractors(self, result: Result) -> str:
        blocks = result.extractors
        return self._sets.get(blocks) or layer_range(blocks) or blocks[0]

    def row(self, result: Result) -> str:
        return f"{self.method(result)}, {self.extractors(result)}"

    def dataset(self, result: Result) -> str:
        remarks = [result.subset, f"{result.queries} queries" * (result.dataset in self._mixed)]
        return " ".join([result.dataset, *(f"({remark})" for remark in remarks if remark)])


def accuracy(result: Result) -> str:
    return "failed" if result.failure else f"{result.accuracy:.2f} ± {result.ci95:.2f}"


def auroc(result: Result) -> str:
    own = np.asarray(result.aurocs)
    return "failed" if result.failure else f"{own.mean():.2f} ± {half_interval(own):.2f}"


def episodes(results: Sequence[Result]) -> str:
    least, most = (extreme(result.episodes for result in results) for extreme in (min, max))
    return f"{least:,} episodes" if least == most else f"{least:,} to {most:,} episodes"


def by_setting(results: Sequence[Result]) -> Iterator[tuple[str, list[Result]]]:
    ordered = sorted(results, key=lambda r: (r.ways * (r.sampler == "fixed"), r.shots, r.imbalance))
    return iter(grouped(ordered, lambda result: str(result.setting)).items())


def accuracy_tables(results: Sequence[Result], names: Names) -> Iterator[Table]:
    for setting, own in by_setting(results):
        columns: dict[tuple[str, bool], dict[tuple[str, str], str]] = {}
        credits: dict[str, None] = {}
        for dataset, cells in grouped(own, names.dataset).items():
            keyed = {(names.method(r), names.extractors(r)): r for r in cells}
            columns[dataset, False] = {row: accuracy(result) for row, result in keyed.items()}
            plain = own[0].sampler != "split" and not (own[0].imbalance or own[0].unknown)
            for paper in (chowdhury, dvornik) if plain else ():
                printed = {row: "" if r.settings else paper.figure(r) for row, r in keyed.items()}
                printed |= {(name, ""): figure for name, figure in paper.baselines(cells).items()}
                if any(printed.values()):
                    columns[dataset, True], credits[paper.CREDIT] = printed, None
        order = sorted(
            {row: None for c in columns.values() for row in c}, key=lambda row: not row[1]
        )
        rows = [[*row, *(column.get(row, "") for column in columns.values())] for row in order]
        header = ["method", "extractors", *("paper" if p else name for name, p in columns)]
        quoted = "".join(text for (_, p), c in columns.items() if p for text in c.values())
        notes = [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in quoted]
        notes += [*credits, *names.legend]
        yield Table(f"{setting}: accuracy in percent over {episodes(own)}", header, rows, 2, notes)


def paired_tables(results: Sequence[Result], names: Names) -> Iterator[Table]:
    """Compares all pairs of a few methods, or many methods with the most accurate one."""
    for setting, own in by_setting(results):
        methods = {
            row: {names.dataset(r): r for r in cells}
            for row, cells in grouped(own, names.row).items()
        }
        ranked = sorted(
            methods, key=lambda row: -np.mean([r.accuracy for r in methods[row].values()])
        )
        few = len(ranked) <= _ALL_PAIRS_UP_TO
        pairs = itertools.combinations(ranked, 2) if few else ((ranked[0], b) for b in ranked[1:])
        datasets = list(grouped(own, names.dataset))
        rows = [
            [a, b, *(_difference(methods[a].get(name), methods[b].get(name)) for name in datasets)]
            for a, b in pairs
        ]
        if rows := [row for row in rows if any(row[2:])]:
            title = f"{setting}: differences in points, on the same episodes"
            yield Table(title, ["method", "minus", *datasets], rows, 2)


def _difference(a: Result | None, b: Result | None) -> str:
    if not (a and b and a.sampling_key == b.sampling_key):
        return ""
    count = min(a.episodes, b.episodes)
    differences = a.accuracies[:count] - b.accuracies[:count]
    half = (students_half_interval if a.sampler == "split" else half_interval)(differences)
    return f"{differences.mean():+.2f} ± {half:.2f}"


def selection_tables(results: Sequence[Result], names: Names) -> Iterator[Table]:
    chosen = [result for result in results if result.selection]
    for row, own in grouped(chosen, names.row).items():
        own = sorted(own, key=lambda result: (result.ways, result.shots))
        rows = [
            [names.dataset(r), str(r.setting)]
            + [f"{v.mean():.3f} ± {half_interval(v):.3f}" for v in r.selection.values()]
            for r in own
        ]
        shades = [[float(np.clip(v.mean(), 0, 1)) for v in r.selection.values()] for r in own]
        what = "λ" if own[0].method == "sur" else "weight"
        header = ["dataset", "setting", *own[0].selection]
        yield Table(f"{row}: the mean {what} of each extractor", header, rows, 2, (), shades)


def study_tables(tables: Tables) -> Iterator[Table]:
    for name, title in STUDY_TITLES.items():
        if rows := tables.get(name):
            yield Table(title, list(rows[0]), [list(map(str, row.values())) for row in rows], 2)
