"""The CSV file of labels, which is the page's only state. All else in it is kept as it is."""

import collections
import csv
import functools
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from jfsl.data.readers import labels, sheets
from jfsl.errors import InputError, some
from jfsl.report.spreadsheet import inert
from jfsl.runtime.hashing import digest
from jfsl.storage.files import atomic_write, write_bytes
from jfsl.storage.paths import as_url

MAX_NAME = 200
Changes = Mapping[str, str | None]  # New labels by the cell of the path. None removes the row.


class Entry(NamedTuple):
    cell: str
    file: Path | None  # As `located` gives it.
    label: str
    group: str


def located(file: Path) -> Path:
    """One spelling for each photo. A link to a photo is a photo of its own."""
    return file if as_url(file) else _resolved(file.parent) / file.name


_resolved = functools.lru_cache(2**16)(Path.resolve)


class LabelTable:
    """It looks at the file before each use, since a person or a process may have edited it."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in sheets.SUFFIXES:
            raise InputError(f"The labels go into a CSV file, such as labels.csv, and not {path}.")
        if not (path.exists() and path.stat().st_size):
            write_bytes(path.resolve(), b"path,label\n")
        self.path, self._content, self._lock = path, b"", threading.RLock()
        self._writing = FileLock(
            Path(tempfile.gettempdir(), f"jfsl-{digest(path.resolve()).hex()}.lock")
        )
        self._matches = functools.cache(labels.Finder(path).matches)
        self._located = functools.cache(located)
        self._undo: list[Changes] = []
        self.entries()

    @property
    def can_undo(self) -> bool:
        return bool(self._undo)

    def entries(self) -> list[Entry]:
        with self._lock:
            if (content := self.path.read_bytes()) != self._content or not content:
                self._adopt(sheets.open_sheet(self.path, labels.REQUIRED, labels.OPTIONAL), content)
            return self._entries

    def problems(self) -> list[str]:
        given = collections.defaultdict(set)
        for entry in (entries := [entry for entry in self.entries() if entry.label]):
            given[entry.file].add(entry.label)
        kinds = {
            "No single file matches these rows, so they are not used": (
                e.cell for e in entries if not e.file
            ),
            "These photos have two labels, and the last counts": (
                e.cell for e in entries if e.file and len(given[e.file]) > 1
            ),
        }
        return [
            f"{kind}: {names}"
            for kind, cells in kinds.items()
            if (names := some(dict.fromkeys(cells)))
        ]

    def label(self, wanted: Mapping[Path, str]) -> None:
        """An empty label takes a photo's away."""

        def changes(entries: list[Entry]) -> Changes:
            cells, names = collections.defaultdict(list), _Spellings(entries)
            for entry in entries:
                cells[entry.file].append(entry.cell)
            return {
                cell: names.of(label) if label else None
                for file, label in wanted.items()
                for cell in cells.get(file) or [labels.path_cell(file, self.path)]
            }

        self._change(changes)

    def rename(self, old: str, new: str) -> str:
        """Another class's name merges the two. Returns the name as it is written."""
        with self._lock:
            name = _Spellings([entry for entry in self.entries() if entry.label != old]).of(new)
            self._change(lambda entries: {e.cell: name for e in entries if e.label == old})
            return name

    def undo(self) -> list[Path]:
        """Returns the photos whose labels it restores."""
        with self._lock, self._writing:
            if not self._undo:
                return []
            self._write(changes := self._undo[-1])
            self._undo.pop()
            return [file for file in map(self._file, changes) if file]

    def _change(self, changes_for: Callable[[list[Entry]], Changes]) -> None:
        with self._lock, self._writing:
            before = {entry.cell: entry.label for entry in self.entries()}
            changes = changes_for(self._entries)
            if changes := {cell: new for cell, new in changes.items() if before.get(cell) != new}:
                self._write(changes)
                self._undo.append({cell: before.get(cell) for cell in changes})

    def _write(self, changes: Changes) -> None:
        present, sheet = {entry.cell for entry in self.entries()}, self._sheet
        path, label = sheet.places["path"], sheet.places["label"]
        added = ([""] * path + [inert(cell)] for cell in changes if cell not in present)
        rows = []
        for row in (*(row for _, row in sheet.rows), *added):
            if (named := sheet.named(row)) and (cell := labels.as_typed(named["path"])) in changes:
                row = row + [""] * (len(sheet.header) - len(row))
                row[label] = inert(changes[cell] or "")
                if changes[cell] is None and sum(map(bool, row)) == 1:
                    continue
            rows.append(row)
        target = self.path.resolve()
        with atomic_write(target, "w", encoding=sheet.encoding, newline="") as file:
            shutil.copymode(target, file.name)
            file.write(sheet.title)
            csv.writer(file, delimiter=sheet.delimiter, lineterminator="\n").writerows(
                [sheet.header, *rows]
            )
            file.flush()
            content = Path(file.name).read_bytes()
        self._adopt(sheet._replace(rows=list(enumerate(rows))), content)

    def _adopt(self, sheet: sheets.Sheet, content: bytes) -> None:
        named = filter(None, (sheet.named(row) for _, row in sheet.rows))
        self._entries = [
            Entry(
                cell,
                self._file(cell),
                labels.clean_label(labels.as_typed(row["label"])),
                row["group"],
            )
            for row in named
            if (cell := labels.as_typed(row["path"]))
        ]
        self._sheet, self._content = sheet, content

    def _file(self, cell: str) -> Path | None:
        return self._located(found[0]) if len(found := self._matches(cell)) == 1 else None


class _Spellings:
    """`fit` refuses labels that differ only in case, so a new one takes the earlier spelling."""

    def __init__(self, entries: list[Entry]) -> None:
        self._exact = {entry.label for entry in entries}
        self._folded = {name.casefold(): name for name in self._exact if len(name) > 1}

    def of(self, typed: str) -> str:
        name = labels.clean_label(labels.as_typed(typed.strip()))
        if name and name in self._exact:
            return name
        if not 0 < len(name) <= MAX_NAME or any(c < " " or "\ud800" <= c <= "\udfff" for c in name):
            raise InputError(f"A class's name has 1 to {MAX_NAME} characters of plain text.")
        return self._folded.get(name.casefold(), name)
