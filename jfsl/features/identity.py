"""Identifies images by their content, remembering files so that they are read once."""

import collections
import contextlib
import hashlib
import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jfsl import runtime
from jfsl.data import images
from jfsl.data.images import ImageSource, UnreadableImage
from jfsl.errors import some
from jfsl.storage import cache_dir

# A file could change again within the same tick of its clock, which on FAT lasts two seconds.
_SETTLED_NANOSECONDS = 2 * 10**9
_FILES_PER_TRANSACTION = 512


def identify(sources: Sequence[ImageSource]) -> list[bytes | UnreadableImage]:
    """Returns each image's content key, or why it cannot be read."""
    cache_dir().mkdir(parents=True, exist_ok=True)
    keys: list[bytes | UnreadableImage] = []
    with contextlib.closing(sqlite3.connect(cache_dir() / "files.sqlite", timeout=60)) as memory:
        memory.execute("CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, stamp, key)")
        for start in range(0, len(sources), _FILES_PER_TRANSACTION):
            learned: list[tuple[bytes, str, bytes]] = []
            for source in sources[start : start + _FILES_PER_TRANSACTION]:
                try:
                    keys.append(_key(source, memory, learned))
                except UnreadableImage as error:
                    keys.append(UnreadableImage(str(error)))  # Its traceback holds the whole file.
                except OSError as error:
                    keys.append(UnreadableImage(error.strerror))
            with memory:
                memory.executemany("REPLACE INTO files VALUES (?, ?, ?)", learned)
    return keys


def _key(
    source: ImageSource, memory: sqlite3.Connection, learned: list[tuple[bytes, str, bytes]]
) -> bytes:
    if not isinstance(source, Path):
        return runtime.digest(np.asarray(images.decode(source)))
    path, status = os.fsencode(source.absolute()), source.stat()
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    query = "SELECT key FROM files WHERE path = ? AND stamp = ?"
    if known := memory.execute(query, (path, stamp)).fetchone():
        return bytes(known[0])
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
    if status.st_size > images.MAX_FILE_BYTES:
        raise UnreadableImage(f"the file is past the limit of {images.MAX_FILE_BYTES:,} bytes")
    data = source.read_bytes()
    images.check(data)
    key = content_key(data)
    if settled:
        learned.append((path, stamp, key))
    return key


def content_key(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def describe_copies(keys: Sequence[bytes], sources: Sequence[ImageSource]) -> str:
    """Reports identical images, which let a query be its own example."""
    groups = collections.defaultdict(list)
    for index, (key, source) in enumerate(zip(keys, sources, strict=True)):
        groups[key].append(images.describe(source, index))
    copies = [" = ".join(group[:3]) for group in groups.values() if len(group) > 1]
    if not copies:
        return ""
    return f"{len(keys) - len(groups):,} image(s) are identical copies of others: {some(copies, 3)}"
