"""CSV in which users' text stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import IO

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def write_rows(file: IO[str], rows: Iterable[Sequence[object]]) -> None:
    csv.writer(file, lineterminator="\n").writerows([inert(cell) for cell in row] for row in rows)


def inert(cell: object) -> str:
    """Spreadsheets would run a cell such as =SUM(A1). A leading apostrophe stops them."""
    text = str(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
