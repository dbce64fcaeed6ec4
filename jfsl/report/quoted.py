"""The papers' figures, and the marks for what we did otherwise."""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

MARKS = {
    "†": "Our data or number of queries differs from the paper's.",
    "‡": "Our extractors, or their training, differ from the paper's.",
    "§": "Our solver or settings differ from the paper's head.",
    "‖": "Not like for like: the paper's FC100 seems to be a JPEG copy, which is harder.",
    "¶": "Printed before Meta-Dataset's images were shuffled, which flatters Traffic Sign most.",
}


class Cell(NamedTuple):
    method: str
    extractor: str
    dataset: str
    ways: int
    shots: int


@functools.cache
def figures(paper: str) -> dict[Cell, str]:
    rows = csv.DictReader(Path(__file__).with_name(f"{paper}.csv").read_text().splitlines())
    return {
        Cell(r["method"], r["extractor"], r["dataset"], int(r["ways"]), int(r["shots"])): (
            f"{r['accuracy']} ± {r['ci95']}" if r["ci95"] else r["accuracy"]
        )
        for r in rows
    }
