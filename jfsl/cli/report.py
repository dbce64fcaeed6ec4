"""jfsl report: one page for one or more runs."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jfsl.cli.outputs import check_output, starts_with
from jfsl.evaluation.results import Result, Tables
from jfsl.report import page, stored
from jfsl.storage.files import write_bytes
from jfsl.storage.paths import as_path


def run(workdirs: Sequence[str], output: str | None) -> None:
    folders = {name: as_path(name) for name in workdirs}
    default = (
        next(iter(folders.values())) / "report.html" if len(folders) == 1 else Path("report.html")
    )
    target = as_path(output) if output else default
    if target.suffix != ".html":
        target /= "report.html"
    for suffix, opening in page.OPENINGS.items():
        check_output(target.with_suffix(suffix), "a report", starts_with(opening))
    runs = {name: stored.load(folder) for name, folder in folders.items()}
    tables: Tables = {}
    for name, (_, own) in runs.items():
        for title, rows in own.items():
            tables.setdefault(title, []).extend(
                {"run": name, **row} if len(runs) > 1 else row for row in rows
            )
    results = _merged({name: results for name, (results, _) in runs.items()})
    for suffix, text in page.render(results, tables).items():
        write_bytes(target.with_suffix(suffix), text.encode(errors="replace"))
    print(f"Wrote {target}, and beside it {target.stem}.md, .tex and .bib")


def _merged(runs: dict[str, list[Result]]) -> list[Result]:
    """Runs that agree on a cell share its row. Where they differ, each row names its run."""
    first: dict[object, Result] = {}
    clashing = set()
    for result in (result for results in runs.values() for result in results):
        other = first.setdefault(result.label, result)
        if other.sampling_key != result.sampling_key or not np.array_equal(
            other.accuracies, result.accuracies
        ):
            clashing.add((result.method, result.extractors))
    merged = (
        dataclasses.replace(result, run=name)
        if (result.method, result.extractors) in clashing
        else result
        for name, results in runs.items()
        for result in results
    )
    # Format 1 holds results that differ only in their seed under one label.
    return list(
        {(result.label, result.sampling_key, result.run): result for result in merged}.values()
    )
