"""A sweep's result files."""

import datetime
import io
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jfsl.evaluation.results import Result, half_interval
from jfsl.models.extractors import beyond_ilsvrc
from jfsl.report.spreadsheet import write_rows
from jfsl.storage import atomic_write

RESULTS_VERSION = 1
_FILES = ("results.csv", "selection.csv", "block_weights.csv", "config.json")


def write_results(workdir: Path, results: Sequence[Result], run: Mapping[str, Any]) -> Path | None:
    """Writes the files. If that replaces other results, returns the folder where they are kept."""
    texts = {
        "results.csv": _csv([_row(result) for result in results]),
        "selection.csv": _csv(list(_selection([r for r in results if r.method == "sur"]))),
        "block_weights.csv": _csv(list(_selection([r for r in results if r.method != "sur"]))),
        "config.json": json.dumps({"format": RESULTS_VERSION, **run}, indent=2, default=repr)
        + "\n",
    }
    contents = {name: text.encode(errors="replace") for name, text in texts.items()}
    current, kept = workdir / "results.csv", None
    if current.exists() and current.read_bytes() != contents["results.csv"]:
        kept = workdir / "earlier" / datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")
        kept.mkdir(parents=True)
        for name in _FILES:
            if (workdir / name).exists():
                shutil.copy2(workdir / name, kept)
    for name, content in contents.items():
        if content:
            with atomic_write(workdir / name) as file:
                file.write(content)
        else:
            (workdir / name).unlink(missing_ok=True)
    return kept


def _cell(result: Result) -> dict[str, object]:
    return {
        "dataset": result.dataset,
        "method": result.method,
        "extractors": "+".join(result.extractors),
        "ways": result.ways,
        "shots": result.shots,
    }


def _row(result: Result) -> dict[str, object]:
    return _cell(result) | {
        "episodes": result.episodes,
        "accuracy": f"{result.accuracy:.3f}",
        "ci95": f"{result.ci95:.3f}",
        "queries": result.queries,
        "seconds": f"{result.seconds:.4f}",
        "transductive": result.transductive,
        "subset": result.subset,
        "beyond_ilsvrc": beyond_ilsvrc(result.extractors),
    }


def _selection(results: Sequence[Result]) -> Iterator[dict[str, object]]:
    for result in results:
        for name, values in result.selection.items():
            mean, ci95 = f"{values.mean():.5f}", f"{half_interval(values):.5f}"
            yield _cell(result) | {"extractor": name, "selection": mean, "ci95": ci95}


def _csv(rows: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    if rows:
        write_rows(text, [list(rows[0]), *(list(row.values()) for row in rows)])
    return text.getvalue()
