"""Results as tables for a terminal."""

from collections.abc import Iterable, Sequence

import rich.box
from rich.console import Console
from rich.table import Table

from jfsl.evaluation.results import Result
from jfsl.models.extractors import beyond_ilsvrc


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], words: int = 1) -> None:
    """Aligns the first `words` columns left and the others, which hold figures, right."""
    table = Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for column, title in enumerate(header):
        table.add_column(title, justify="left" if column < words else "right")
    for row in rows:
        table.add_row(*map(str, row))
    # Users' names are not markup, and a narrow terminal must not cut figures off.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)


def print_pretraining(extractors: Sequence[str]) -> None:
    if more := beyond_ilsvrc(extractors):
        print(f"Trained on more than ILSVRC-2012: {more}")


def print_results(results: Sequence[Result]) -> None:
    for dataset in dict.fromkeys(result.dataset for result in results):
        own = [result for result in results if result.dataset == dataset]
        blocks = list(dict.fromkeys(name for result in own for name in result.extractors))
        settings = sorted({(result.ways, result.shots) for result in own})
        rows: dict[tuple[str, str], dict[tuple[int, int], str]] = {}
        for result in own:
            method = f"{result.method} (transductive)" if result.transductive else result.method
            everything = len(result.extractors) == len(blocks) > 1
            used = f"all {len(blocks)}" if everything else "+".join(result.extractors)
            row = rows.setdefault((method, used), {})
            figure = "failed" if result.failure else f"{result.accuracy:.2f} ± {result.ci95:.2f}"
            row[result.ways, result.shots] = figure
        title = f"{dataset} ({own[0].subset})" if own[0].subset else dataset
        print(f"\n{title}: accuracy in percent over {own[0].episodes:,} episodes, ± 95% interval")
        print(f"Extractors: {', '.join(blocks)}")
        print_pretraining(blocks)
        header = ["method", "extractors", *(f"{n}-way {k}-shot" for n, k in settings)]
        print_table(
            header, ([*name, *(row.get(s, "") for s in settings)] for name, row in rows.items()), 2
        )
