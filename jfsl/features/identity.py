"""Identifies images by their content, remembering files so that they are read once."""

import collections
import contextlib
import itertools
import os
import platform
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt64
from tqdm.auto import tqdm

from jfsl.data import examples, images
from jfsl.data.examples import ImageSource
from jfsl.data.images import UnreadableImage
from jfsl.errors import some
from jfsl.runtime import host
from jfsl.storage.paths import cache_dir

_FILES_PER_TRANSACTION = 512
_RECALL = "SELECT key, checksum FROM files WHERE path = ?"
_REMEMBER = "REPLACE INTO files VALUES (?, ?, ?)"
Outcome = bytes | UnreadableImage


def identify(sources: Sequence[ImageSource]) -> list[Outcome]:
    """Returns each image's content key, or why it cannot be read."""
    keys: list[Outcome] = []
    with tqdm(desc="Checking", total=len(sources), unit="image", delay=2, leave=False) as bar:
        for start in range(0, len(sources), _FILES_PER_TRANSACTION):
            keys += _identify_page(sources[start : start + _FILES_PER_TRANSACTION])
            bar.update(len(keys) - start)
    return keys


def _with_memory(use: Callable[[sqlite3.Connection], Any]) -> Any:
    """Gives None if the database cannot be used, as where NFS has no locks. It only saves time."""
    # Hosts that share a home folder would corrupt one file.
    file = cache_dir() / "files" / f"{platform.node()}.sqlite"
    with contextlib.suppress(sqlite3.DatabaseError, OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with contextlib.closing(sqlite3.connect(file, timeout=10)) as memory, memory:
                memory.execute("CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, key, checksum)")
                return use(memory)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                file.unlink()
    return None


def _identify_page(sources: Sequence[ImageSource]) -> list[Outcome]:
    versions = []
    for source in sources:
        try:
            place, stamp = examples.version(source)
        except OSError:  # Reading it will say why.
            place, stamp = "", ""
        versions.append((os.fsencode(place), stamp))
    rows = _with_memory(
        lambda memory: [memory.execute(_RECALL, v[:1]).fetchone() for v in versions]
    )
    keys: list[Any] = [
        row[0] if row and row[1] == _checksum(version, row[0]) else None
        for version, row in zip(versions, rows or [None] * len(sources), strict=True)
    ]
    new = [index for index, key in enumerate(keys) if key is None]
    readers = host.readers(b"://" in versions[0][0])
    # Handing a thread one small file would take as long as reading it.
    tasks = [new[start::readers] for start in range(readers)]
    outcomes = host.in_threads(lambda task: [_read(sources[i]) for i in task], tasks, readers)
    for index, key in zip(itertools.chain(*tasks), itertools.chain(*outcomes), strict=True):
        keys[index] = key
    learned = [
        (versions[i][0], keys[i], _checksum(versions[i], keys[i]))
        for i in new
        if versions[i][1] and isinstance(keys[i], bytes)
    ]
    if learned:
        _with_memory(lambda memory: memory.executemany(_REMEMBER, learned))
    return keys


def _checksum(version: tuple[bytes, str], key: object) -> int:
    """It fails if the file has changed, or if the database is damaged."""
    return zlib.crc32(ascii((version, key)).encode())


def _read(source: ImageSource) -> Outcome:
    try:
        content = examples.load(source)
        if isinstance(content, bytes):
            images.check(content)
        return examples.content_key(source, content)
    except UnreadableImage as error:
        return UnreadableImage(str(error))  # Its traceback holds the whole file.
    except OSError as error:
        return UnreadableImage(error.strerror or repr(error))


def shorten(keys: Sequence[bytes]) -> UInt64[np.ndarray, " key"]:
    return np.frombuffer(b"".join(key[:8] for key in keys), np.uint64)


def describe_copies(keys: Sequence[bytes], sources: Sequence[ImageSource]) -> str:
    """Reports identical images, which let a query be its own example."""
    repeated = {key for key, count in collections.Counter(keys).items() if count > 1}
    groups = collections.defaultdict(list)
    for index, (key, source) in enumerate(zip(keys, sources, strict=True)):
        if key in repeated:
            groups[key].append(examples.describe(source, index))
    if not groups:
        return ""
    copies = some((" = ".join(group[:3]) for group in groups.values()), 3)
    return f"{len(keys) - len(set(keys)):,} image(s) are identical copies of others: {copies}"
