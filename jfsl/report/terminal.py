"""Results as tables for a terminal."""

from collections.abc import Iterable, Sequence

import rich.box
from rich.console import Console
from rich.table import Table

from jfsl.evaluation.results import Result, Tables
from jfsl.models.specs import beyond_ilsvrc
from jfsl.report import tables


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], words: int = 1, stderr: bool = False
) -> None:
    """Aligns the first `words` columns left and the others, which hold figures, right."""
    table = Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for column, title in enumerate(header):
        table.add_column(title, justify="left" if column < words else "right")
    for row in rows:
        table.add_row(*map(str, row))
    # Users' names are not markup, and a narrow terminal must not cut figures off.
    Console(markup=False, emoji=False, highlight=False, width=10_000, stderr=stderr).print(table)


def print_pretraining(extractors: Sequence[str]) -> None:
    if more := beyond_ilsvrc(extractors):
        print(f"Trained on more than ILSVRC-2012: {more}")


def print_results(results: Sequence[Result]) -> None:
    names = tables.Names(results)
    for dataset, own in tables.grouped(results, names.dataset).items():
        open_set = [result for result in own if result.unknown]
        for what, figure, shown in (
            ("accuracy", tables.accuracy, own),
            ("AUROC", tables.auroc, open_set),
        ):
            if not shown:
                continue
            columns = {
                setting: {(names.method(r), names.extractors(r)): figure(r) for r in cells}
                for setting, cells in tables.by_setting(shown)
            }
            rows = tables.grouped(shown, lambda r: (names.method(r), names.extractors(r)))
            print(f"\n{dataset}: {what} in percent over {tables.episodes(shown)}, ± 95% interval")
            figures = ([*row, *(own.get(row, "") for own in columns.values())] for row in rows)
            print_table(["method", "extractors", *columns], figures, words=2)
    for line in names.legend:
        print(line)


def print_study(studies: Tables) -> None:
    for table in tables.study_tables(studies):
        print(f"\n{table.title}")
        print_table(table.header, table.rows, table.words)
