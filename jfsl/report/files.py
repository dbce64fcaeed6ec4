"""A sweep's result files."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jfsl.evaluation.results import Result, Tables, half_interval
from jfsl.models.specs import beyond_ilsvrc
from jfsl.report import page, stored
from jfsl.report.spreadsheet import write_rows
from jfsl.report.tables import STUDY_TITLES
from jfsl.storage.files import copy_file, write_bytes
from jfsl.storage.paths import earlier_folder, listed

RESULTS_VERSION = 1
_SHEETS = ("results", "selection", "block_weights", "search", *STUDY_TITLES)


def write_results(
    workdir: Path, results: Sequence[Result], tables: Tables, run: Mapping[str, Any]
) -> Path | None:
    """Writes the files. If that replaces other results, returns the folder where they are kept."""
    whole, present = stored.to_bytes(results, tables), set(listed(workdir))
    sound = [result for result in results if not result.failure]
    sheets = {
        "results": [_row(result) for result in sound],
        "selection": list(_selection([r for r in sound if r.method == "sur"])),
        "block_weights": list(_selection([r for r in sound if r.method != "sur"])),
        **tables,
    }
    texts = {f"{name}.csv": _csv(rows) for name, rows in sheets.items() if rows}
    texts["config.json"] = json.dumps({"format": RESULTS_VERSION, **run}, indent=2, default=repr)
    unchanged = stored.FILE in present and (workdir / stored.FILE).read_bytes() == whole
    pages = {f"report{suffix}" for suffix in page.OPENINGS}
    if not (unchanged and pages <= present):
        texts |= {f"report{suffix}": text for suffix, text in page.render(results, tables).items()}

    ours = {stored.FILE, "config.json", *pages, *(f"{name}.csv" for name in _SHEETS)} & present
    kept = None
    if ours and not unchanged:
        kept = earlier_folder(workdir)
        for name in ours:
            copy_file(workdir / name, kept / name)
        for name in sorted(ours - texts.keys()):
            (workdir / name).unlink()
    for name, text in texts.items():
        write_bytes(workdir / name, text.encode(errors="replace"))
    write_bytes(workdir / stored.FILE, whole)  # Last, so that it vouches for the others.
    return kept


def _cell(result: Result) -> dict[str, object]:
    return {
        "dataset": result.dataset,
        "method": f"{result.method} ({result.variant})" if result.variant else result.method,
        "extractors": "+".join(result.extractors),
        **dict(zip(("ways", "shots"), result.setting.cells, strict=True)),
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
        "head_settings": result.head_settings,
        "training": result.training,
        "beyond_ilsvrc": beyond_ilsvrc(result.extractors),
        "precision": result.precision,
        "left_out": result.left_out,
        "seen_classes": result.seen_classes,
        "class_names": result.class_names,
        "adapts": result.adapts,
        **_protocol(result),
        "auroc": "" if result.aurocs is None else f"{result.auroc:.3f}",
        "auroc_ci95": "" if result.aurocs is None else f"{half_interval(result.aurocs):.3f}",
    }


def _protocol(result: Result) -> dict[str, object]:
    fields = "sampler", "imbalance", "unknown", "settings", "searched_on"
    return {name: getattr(result, name) for name in fields}


def _selection(results: Sequence[Result]) -> Iterator[dict[str, object]]:
    for result in results:
        for name, values in result.selection.items():
            mean, ci95 = f"{values.mean():.5f}", f"{half_interval(values):.5f}"
            yield _cell(result) | {
                "extractor": name,
                "selection": mean,
                "ci95": ci95,
                "seen_classes": result.seen_classes,
                **_protocol(result),
            }


def _csv(rows: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    write_rows(text, [list(rows[0]), *(list(row.values()) for row in rows)])
    return text.getvalue()
