"""Reads CSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import charset_normalizer

from jfsl.errors import InputError

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_BYTES = 1_000_000_000
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100
Columns = Mapping[str, Sequence[str]]  # Each one's name, and its other names.


def read_sheet(path: Path, required: Columns, optional: Columns) -> Iterator[tuple[int, dict]]:
    """Yields each row's line and cells. Empty rows, and those above the header, are passed over."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES:,} bytes.")
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=encodings, threshold=1
    ).best()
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
        places = dict.fromkeys(optional, len(header)) | _places(header, {**required, **optional})
        for row in reader:
            number, cells = first + reader.line_num, [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {number}, has more cells than the header. Put quotes around a "
                    f"cell that holds {delimiter!r}."
                )
            if any(cells) and cells != [cell.strip() for cell in header]:
                cells += [""] * (len(header) + 1)
                yield number, {name: cells[place] for name, place in places.items()}
    except csv.Error as error:
        raise InputError(f"{path}, line {first + reader.line_num}: {error}") from error


def _places(header: Sequence[str], columns: Columns) -> dict[str, int]:
    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name).casefold()

    given = [plain(cell) for cell in header]
    found = {
        name: [given.index(plain(each)) for each in (name, *others) if plain(each) in given]
        for name, others in columns.items()
    }
    return {name: places[0] for name, places in found.items() if places}
