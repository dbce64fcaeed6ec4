"""Reads CSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from jfsl.errors import InputError

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_BYTES = 1_000_000_000
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100
Columns = Mapping[str, Sequence[str]]  # Each one's name, and its other names.


class Sheet(NamedTuple):
    """All of a file, so that it can also be written back."""

    title: str  # The lines above the header.
    delimiter: str
    header: list[str]
    rows: list[tuple[int, list[str]]]  # Each with its line.
    places: dict[str, int]  # Of the known columns. One that is absent lies past the header.
    encoding: str  # UTF-8, with the mark that a spreadsheet needs if the file may be one's.

    def named(self, row: Sequence[str]) -> dict[str, str] | None:
        """A row's cells in the known columns. An empty row, or the header again, has none."""
        cells = [cell.strip() for cell in row]
        if not any(cells) or cells == [cell.strip() for cell in self.header]:
            return None
        cells += [""] * (len(self.header) + 1)
        return {name: cells[place] for name, place in self.places.items()}


def read_sheet(path: Path, required: Columns, optional: Columns) -> Iterator[tuple[int, dict]]:
    """Yields each row's line and cells. Empty rows, and those above the header, are passed over."""
    sheet = open_sheet(path, required, optional)
    return ((line, cells) for line, row in sheet.rows if (cells := sheet.named(row)))


def open_sheet(path: Path, required: Columns, optional: Columns) -> Sheet:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES:,} bytes.")
    encodings = ["utf_8", "utf_16", "cp1252"]
    found = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=1)
    # Its ranking can prefer Windows-1252 for a short text, but UTF-8 is never valid by chance.
    text = next((each for each in found if "utf_8" in each.could_be_from_charset), found.best())
    lines = io.StringIO(str(text or "").replace("\0", ""), newline="").readlines()
    for first, line in enumerate(lines[:_MOST_TITLE_LINES]):  # noqa: B007
        if len(_places(re.split(f"[{_DELIMITERS}]", line), required)) == len(required):
            break
    else:
        raise InputError(f"{path} needs a header row with the columns {', '.join(required)}.")
    delimiter = csv.Sniffer().sniff(re.sub("[\"']", "", line), _DELIMITERS).delimiter
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=False)
    try:
        header = next(reader)
        rows = [(first + reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {first + reader.line_num}: {error}") from error
    for number, row in rows:
        if any(map(str.strip, row[len(header) :])):
            raise InputError(
                f"{path}, line {number}, has more cells than the header. Put quotes around a "
                f"cell that holds {delimiter!r}."
            )
    places = dict.fromkeys(optional, len(header)) | _places(header, {**required, **optional})
    encoding = "utf-8" if text and text.encoding == "utf_8" and not text.bom else "utf-8-sig"
    return Sheet("".join(lines[:first]), delimiter, header, rows, places, encoding)


def _places(header: Sequence[str], columns: Columns) -> dict[str, int]:
    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name).casefold()

    given = [plain(cell) for cell in header]
    found = {
        name: [given.index(plain(each)) for each in (name, *others) if plain(each) in given]
        for name, others in columns.items()
    }
    return {name: places[0] for name, places in found.items() if places}
