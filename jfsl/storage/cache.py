"""The cache's size, and pruning it. Only files that jfsl wrote there are counted or removed."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jfsl.errors import InputError
from jfsl.storage.paths import cache_dir

DEFAULT_LIMIT = "20GB"
_KEY = "[0-9a-f]" * 32
PARTS = {
    "features": (f"{_KEY}/{_KEY}.*.npy",),
    "programs": ("*-cache",),
    "networks": (f"{_KEY}.npz",),
    "copies": (f"{_KEY}/*",),
    "metadata": (f"{_KEY}.json",),
    "files": ("*.sqlite",),
}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_IN_USE_SECONDS = 3600
_STARTED = time.time()
_checked: dict[Path, float] = {}


class Entry(NamedTuple):
    used: float
    part: str
    size: int
    file: Path


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) *([kmgt]?)(i?)b?", text.strip().lower())
    if not found:
        raise InputError(f"A size is written as 500MB or 2.5GB, not '{text}'.")
    unit = 1024 ** list(_UNITS).index(found[2]) if found[3] else _UNITS[found[2]]
    return int(float(found[1]) * unit)


def limit() -> int:
    return parse_size(os.environ.get("JFSL_CACHE_LIMIT") or DEFAULT_LIMIT)


def entries() -> Iterator[Entry]:
    for part, patterns in PARTS.items():
        for file in (f for pattern in patterns for f in (cache_dir() / part).glob(pattern)):
            with contextlib.suppress(OSError):
                status = file.stat()
                yield Entry(status.st_mtime, part, status.st_size, file)


def prune(size: int, unused_since: float = float("inf")) -> int:
    """Removes the least recently used files until `size` bytes are left. Returns those freed."""
    oldest_first, freed = sorted(entries()), 0
    excess = sum(entry.size for entry in oldest_first) - size
    for entry in oldest_first:
        if freed >= excess or entry.used >= unused_since:
            break
        entry.file.unlink(missing_ok=True)
        freed += entry.size
    return freed


def keep_within_limit() -> None:
    """Spares what this process, or another that is running, may still need."""
    now, size = time.time(), limit()
    if now - _checked.get(cache_dir(), 0) > 60:
        _checked[cache_dir()] = now
        with contextlib.suppress(OSError):
            prune(size, unused_since=max(min(_STARTED, now - _IN_USE_SECONDS), now - 7 * 86400))
