"""jfsl predict: one CSV row per file."""

import contextlib
import io
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from jfsl.classifier import contact_sheet, saved
from jfsl.classifier.decisions import Rule, Wishes
from jfsl.classifier.labelling import Prediction, decided, label_files, label_rows
from jfsl.classifier.model import Model
from jfsl.classifier.sorting import Sorter
from jfsl.cli.outputs import check_folder, check_output, starts_with
from jfsl.data.readers.stored import load_npz
from jfsl.data.sources import image_sources
from jfsl.errors import InputError, some
from jfsl.models.specs import beyond_ilsvrc
from jfsl.report.spreadsheet import write_rows
from jfsl.report.terminal import print_table
from jfsl.storage.files import atomic_write

_COLUMNS = ["path", "label", "probability", "unfamiliar", "error"]


def run(
    model: Path,
    paths: Sequence[Path],
    output: Path | None,
    top: int,
    html: Path | None,
    shares: str | None,
    min_accuracy: float | None,
    sort_into: Path | None,
    link: bool,
    extractors: str | None,
    method: str | None,
) -> None:
    if top < 1:
        raise InputError(f"--top must be at least 1, not {top}.")
    stored = [path for path in paths if path.suffix.lower() == ".npz"]
    if html and (stored or html == output):
        raise InputError("--html needs photos, and a file name of its own.")
    if sort_into and stored:
        raise InputError("--sort-into needs photos.")
    if link and not sort_into:
        raise InputError("--link needs --sort-into.")
    check_folder(sort_into)
    check_output(output, "a table of predictions", starts_with(",".join(_COLUMNS)))
    check_output(html, "a contact sheet", starts_with(contact_sheet.OPENING))
    if html:
        contact_sheet.thumbnails_folder(html)
    files = image_sources([path for path in paths if path not in stored]) if stored != paths else []
    sorter = Sorter(sort_into, saved.class_names(model), paths) if sort_into else None
    files = sorter.outside(files) if sorter else files
    classifier = saved.load(model, extractors, method)
    wishes, top = Wishes.of(classifier, shares, min_accuracy), min(top, len(classifier.classes))
    rule, predictions = decided(classifier, _predictions(classifier, files, stored), wishes, top)
    if rule.shortfall:
        print(rule.shortfall, file=sys.stderr)

    tally, kept, marks = _Tally(classifier), [], min_accuracy is not None
    with _when_complete(output) as file:
        runners_up = [f"{name}_{rank}" for rank in range(2, top + 1) for name in _COLUMNS[1:3]]
        write_rows(file, [_COLUMNS + runners_up + ["review"] * marks])
        for prediction in predictions:
            write_rows(
                file,
                [_row(prediction, top) + [prediction.review or bool(prediction.error)] * marks],
            )
            tally.add(prediction)
            if html or sorter:
                kept.append(prediction._replace(chances=None))
    more = beyond_ilsvrc(list(classifier.solver.widths))
    remark = f"Trained on more than ILSVRC-2012: {more}." if more else ""
    if html:
        contact_sheet.write_contact_sheet(html, kept, remark)
    tally.report(rule, marks, remark)
    if sorter:
        _sort(sorter, kept, link)
    if failed := tally.failed:
        raise InputError(f"Cannot read {len(failed):,} file(s), each with its row: {some(failed)}")


class _Tally:
    def __init__(self, classifier: Model) -> None:
        self._classifier, self._unfamiliar, self._review = classifier, 0, 0
        self._labelled = np.zeros(len(classifier.classes), int)
        self._expected = np.zeros(len(classifier.classes))
        self.failed: list[str] = []

    def add(self, prediction: Prediction) -> None:
        if prediction.error:
            return self.failed.append(f"{prediction.path} ({prediction.error})")
        self._unfamiliar += prediction.unfamiliar
        self._review += prediction.review
        self._labelled[prediction.chances.argmax()] += 1
        self._expected += prediction.chances

    def report(self, rule: Rule, marks: bool, remark: str) -> None:
        total, has_examples = self._labelled.sum(), bool(self._classifier.counts.any())
        flagged = f"; {self._unfamiliar:,} like none of the examples" * has_examples
        marked = f"; {self._review:,} marked for review" * marks
        print(f"Labelled {total:,}{flagged}{marked}.", remark, file=sys.stderr)
        if rule.factors is not None and total:
            counts = zip(self._classifier.classes, self._labelled, self._expected, strict=True)
            rows = ((c, f"{n:,}", f"{own:,.0f}", f"{own / total:.1%}") for c, n, own in counts)
            print_table(("class", "labelled", "estimated count", "share"), rows, stderr=True)


def _sort(sorter: Sorter, predictions: Sequence[Prediction], link: bool) -> None:
    added, already, elsewhere = sorter.sort(predictions, link)
    report = f"{'Linked' if link else 'Copied'} {added:,} photo(s) into {sorter.folder}."
    report += f" Those to check are in {sorter.review}/." * any(p.review for p in predictions)
    report += f" {already:,} were there already, and stay where they are." * bool(already)
    if elsewhere:
        report += f" {elsewhere:,} of them would now go to another folder, as a new one would show."
    print(report, file=sys.stderr)


def _predictions(
    classifier: Model, files: Sequence, stored: Sequence[Path]
) -> Iterator[Prediction]:
    if files:
        yield from label_files(classifier, files)
    for path in stored:
        blocks = classifier.blocks_of(load_npz(path)[0])
        names = [f"{path}[{row}]" for row in range(len(blocks[0]))]
        yield from label_rows(classifier, blocks, names)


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
