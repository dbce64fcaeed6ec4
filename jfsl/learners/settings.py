"""The head's settings: the published ones, or those that a search wrote."""

import contextlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jfsl.data.readers.sheets import read_sheet
from jfsl.errors import InputError
from jfsl.learners.base import Task


class HeadParams(NamedTuple):
    steps: int
    hidden: int
    lr: float
    gamma: float  # The weight of the penalty.


Settings = Mapping[str, Mapping[int, HeadParams]]  # By block, or "library", and by ways.

# From the supplement of Chowdhury et al. 2021, who searched on CUB at one shot.
_WAYS = (5, 20, 40)
_SETTINGS = {
    "densenet121": ((200, 1024, 1e-3, 0.2), (100, 1024, 5e-4, 0.2), (100, 2048, 5e-4, 0.1)),
    "densenet161": ((100, 1024, 5e-4, 0.2), (100, 512, 1e-3, 0.1), (100, 512, 5e-4, 0.1)),
    "densenet169": ((300, 1024, 5e-4, 0.5), (300, 512, 5e-4, 0.1), (100, 512, 1e-3, 0.2)),
    "densenet201": ((100, 512, 5e-4, 0.5), (200, 1024, 5e-4, 0.1), (100, 1024, 5e-4, 0.1)),
    "resnet18": ((200, 512, 1e-3, 0.2), (200, 2048, 5e-4, 0.1), (100, 512, 1e-3, 0.1)),
    "resnet34": ((100, 1024, 5e-4, 0.2), (100, 1024, 5e-4, 0.1), (100, 2048, 5e-4, 0.2)),
    "resnet50": ((300, 2048, 5e-4, 0.1), (100, 1024, 5e-4, 0.1), (100, 512, 5e-4, 0.1)),
    "resnet101": ((100, 512, 1e-3, 0.1), (200, 2048, 5e-4, 0.2), (100, 512, 5e-4, 0.1)),
    "resnet152": ((300, 512, 5e-4, 0.1), (100, 512, 5e-4, 0.2), (100, 1024, 5e-4, 0.1)),
    "library": ((300, 1024, 5e-4, 0.1), (100, 512, 5e-4, 0.1), (100, 1024, 5e-4, 0.1)),
    "bit_r101x3": ((300, 4096, 1e-3, 0.7), (300, 2048, 5e-4, 0.5), (300, 512, 5e-4, 0.7)),
    "bit_r152x4": ((300, 2048, 5e-4, 0.7), (300, 1024, 5e-4, 0.5), (200, 1024, 5e-4, 0.5)),
    "bit_r50x1": ((200, 2048, 5e-4, 0.5), (100, 2048, 5e-4, 0.9), (300, 1024, 5e-4, 0.5)),
}
PUBLISHED: Settings = {
    block: {ways: HeadParams(*row) for ways, row in zip(_WAYS, rows, strict=True)}
    for block, rows in _SETTINGS.items()
}


def head_params(task: Task, block: str = "library", settings: Settings = PUBLISHED) -> HeadParams:
    """The settings for the nearest number of ways. Other blocks take the full library's."""
    by_ways = settings.get(block) or settings["library"]
    return by_ways[min(sorted(by_ways), key=lambda ways: abs(ways - task.ways))]


def read_settings(path: Path) -> tuple[Settings, set[str]]:
    """Reads a search's head_settings.csv. Also returns the datasets that it was searched on."""
    settings: dict[str, dict[int, HeadParams]] = {}
    searched: set[str] = set()
    numbers = {"ways": int, **HeadParams.__annotations__}
    for line, row in read_sheet(
        path, dict.fromkeys(["extractor", *numbers], ()), {"searched_on": ()}
    ):
        ways, *values = (_number(row, name, kind, path, line) for name, kind in numbers.items())
        # Spreadsheets capitalise a word as it is typed.
        name = (
            row["extractor"].lower() if row["extractor"].lower() in PUBLISHED else row["extractor"]
        )
        params = HeadParams(*values)
        if settings.setdefault(name, {}).setdefault(ways, params) != params:
            raise InputError(
                f"{path}, line {line}, has a second setting for {name} at {ways} ways."
            )
        searched.update(row["searched_on"].split("+"))
    if "library" not in settings:
        raise InputError(f"{path} has no row whose extractor is 'library'.")
    return settings, searched


def _number(row: Mapping[str, str], name: str, kind: type, path: Path, line: int) -> Any:
    """Takes a decimal comma too. In a count, three digits after one are its thousands."""
    text = re.sub(r"\s", "", row[name])
    if kind is int and re.fullmatch(r"[1-9]\d{0,2}([,']\d{3})+", text):
        text = re.sub("[,']", "", text)
    with contextlib.suppress(ValueError, OverflowError):
        value = float(text.replace(",", "."))
        unclear = kind is int and re.fullmatch(r"\d+\.000", text)
        if 0 <= value < math.inf and kind(value) == value and not unclear:
            return kind(value)
    wanted = "a whole number" if kind is int else "a number"
    raise InputError(f"{path}, line {line}: {name} must be {wanted}, 0 or more, not '{row[name]}'.")
