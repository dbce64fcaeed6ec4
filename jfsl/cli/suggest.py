"""jfsl suggest: a table of the photos that are most worth labelling."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jfsl.classifier import saved, suggestions
from jfsl.cli.outputs import check_output
from jfsl.data.readers.labels import path_cell
from jfsl.data.readers.sheets import open_sheet
from jfsl.data.sources import image_sources
from jfsl.errors import InputError, some
from jfsl.report.spreadsheet import write_rows
from jfsl.storage.files import atomic_write

_COLUMNS = ["path", "label"]


def run(
    paths: Sequence[Path],
    count: int,
    output: Path,
    model: Path | None,
    preset: str | None,
    extractors: str | None,
    method: str | None,
) -> None:
    suggestions.check(count, None, None)
    check_output(output, "an unfilled table of suggestions", _is_unfilled)
    files: Any = image_sources(paths)
    classifier = saved.load(model, extractors, method) if model else None
    suggestions.check(count, classifier, preset)
    networks = classifier.networks if classifier else suggestions.networks_for(preset, extractors)
    places, considered, unreadable = suggestions.among_images(files, count, networks, classifier)
    if considered:
        rows = [(path_cell(files[place], output), "") for place in places]
        with atomic_write(output, "w", encoding="utf-8", newline="") as file:
            write_rows(file, [_COLUMNS, *rows])
        sampled = considered + len(unreadable) < len(files)
        among = f"a random {considered:,} of " * sampled + f"{len(files):,}"
        report = f"Suggested {len(places):,} from {among} photos."
        report += " The others are labelled already, or near-duplicates." * (len(places) < count)
        print(report, f"Fill in the labels in {output}, and give it to jfsl fit.", file=sys.stderr)
    if unreadable:
        raise InputError(
            f"Cannot read {len(unreadable):,} file(s), which are not suggested: {some(unreadable)}"
        )


def _is_unfilled(path: Path) -> bool:
    try:
        sheet = open_sheet(path, dict.fromkeys(_COLUMNS, ()), {})
    except InputError:
        return False
    return sheet.header == _COLUMNS and not (
        sheet.title or any(any(row[1:]) for _, row in sheet.rows)
    )
