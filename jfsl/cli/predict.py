"""jfsl predict: one CSV row per file."""

import contextlib
import io
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from jfsl.classifier import contact_sheet, saved
from jfsl.classifier.labelling import Prediction, label_files, label_rows
from jfsl.classifier.model import Model
from jfsl.cli.outputs import check_output, starts_with
from jfsl.data.readers.stored import load_npz
from jfsl.data.sources import image_sources
from jfsl.errors import InputError, some
from jfsl.models.specs import beyond_ilsvrc
from jfsl.report.spreadsheet import write_rows
from jfsl.storage.files import atomic_write

_COLUMNS = ["path", "label", "probability", "unfamiliar", "error"]


def run(
    model: Path,
    paths: Sequence[Path],
    output: Path | None,
    top: int,
    html: Path | None,
    extractors: str | None,
    method: str | None,
) -> None:
    if top < 1:
        raise InputError(f"--top must be at least 1, not {top}.")
    stored = [path for path in paths if path.suffix.lower() == ".npz"]
    if html and (stored or html == output):
        raise InputError("--html needs photos, and a file name of its own.")
    check_output(output, "a table of predictions", starts_with(",".join(_COLUMNS)))
    check_output(html, "a contact sheet", starts_with(contact_sheet.OPENING))
    if html:
        contact_sheet.thumbnails_folder(html)
    files = image_sources([path for path in paths if path not in stored]) if stored != paths else []
    classifier = saved.load(model, extractors, method)
    top = min(top, len(classifier.classes))

    total, unfamiliar, failed, kept = 0, 0, [], []
    with _when_complete(output) as file:
        runners_up = [f"{name}_{rank}" for rank in range(2, top + 1) for name in _COLUMNS[1:3]]
        write_rows(file, [_COLUMNS + runners_up])
        for prediction in _predictions(classifier, files, stored, top):
            write_rows(file, [_row(prediction, top)])
            total, unfamiliar = total + 1, unfamiliar + prediction.unfamiliar
            if prediction.error:
                failed.append(f"{prediction.path} ({prediction.error})")
            if html:
                kept.append(prediction)
    more = beyond_ilsvrc(list(classifier.solver.widths))
    remark = f"Trained on more than ILSVRC-2012: {more}." if more else ""
    if html:
        contact_sheet.write_contact_sheet(html, kept, remark)
    summary = f"Labelled {total - len(failed):,}; {unfamiliar:,} like none of the examples."
    print(summary, remark, file=sys.stderr)
    if failed:
        raise InputError(f"Cannot read {len(failed):,} file(s), each with its row: {some(failed)}")


def _predictions(
    classifier: Model, files: Sequence, stored: Sequence[Path], top: int
) -> Iterator[Prediction]:
    if files:
        yield from label_files(classifier, files, top)
    for path in stored:
        blocks = classifier.blocks_of(load_npz(path)[0])
        names = [f"{path}[{row}]" for row in range(len(blocks[0]))]
        yield from label_rows(classifier, blocks, names, top)


def _row(prediction: Prediction, top: int) -> list[object]:
    ranked = [cell for label, chance in prediction.best for cell in (label, f"{chance:.6f}")]
    ranked = ranked or [""] * 2 * top
    flag = "" if prediction.error else prediction.unfamiliar
    return [prediction.path, *ranked[:2], flag, prediction.error, *ranked[2:]]


@contextlib.contextmanager
def _when_complete(output: Path | None) -> Iterator[IO[str]]:
    """The output file, or standard output. Neither gets anything from a run that is cut off."""
    text: dict = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    if output:
        with atomic_write(output, "w", **text) as file:
            yield file
        return
    with tempfile.TemporaryFile("w+", **text) as file:
        yield file
        file.seek(0)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="surrogateescape")
        shutil.copyfileobj(file, sys.stdout)
