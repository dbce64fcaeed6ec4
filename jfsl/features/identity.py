"""Identifies images by their content, remembering files so that they are read once."""

import collections
import contextlib
import itertools
import os
import sqlite3
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import UInt64
from tqdm.auto import tqdm

from jfsl.data import examples, images
from jfsl.data.examples import ImageSource
from jfsl.data.images import UnreadableImage
from jfsl.errors import some
from jfsl.runtime import host
from jfsl.storage import cache_dir

_FILES_PER_TRANSACTION = 512
Outcome = bytes | UnreadableImage


def identify(sources: Sequence[ImageSource]) -> list[Outcome]:
    """Returns each image's content key, or why it cannot be read."""
    keys: list[Outcome] = []
    with (
        _memory() as memory,
        tqdm(desc="Checking", total=len(sources), unit="image", delay=2, leave=False) as bar,
    ):
        for start in range(0, len(sources), _FILES_PER_TRANSACTION):
            keys += _identify_page(sources[start : start + _FILES_PER_TRANSACTION], memory)
            bar.update(len(keys) - start)
    return keys


@contextlib.contextmanager
def _memory() -> Iterator[sqlite3.Connection]:
    cache_dir().mkdir(parents=True, exist_ok=True)
    file = cache_dir() / "files.sqlite"
    try:
        with contextlib.closing(sqlite3.connect(file, timeout=60)) as memory:
            memory.execute("CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, stamp, key)")
            yield memory
    except sqlite3.DatabaseError as error:
        raise OSError(f"Cannot use {file}: {error}. Is its disk full?") from error


def _identify_page(sources: Sequence[ImageSource], memory: sqlite3.Connection) -> list[Outcome]:
    versions, query = [], "SELECT key FROM files WHERE path = ? AND stamp = ?"
    for source in sources:
        try:
            place, stamp = examples.version(source)
        except OSError:  # Reading it will say why.
            place, stamp = "", ""
        versions.append((os.fsencode(place), stamp))
    keys = [(memory.execute(query, version).fetchone() or [None])[0] for version in versions]
    new = [index for index, key in enumerate(keys) if key is None]
    readers = host.readers(b"://" in versions[0][0])
    # Handing a thread one small file would take as long as reading it.
    tasks = [new[start::readers] for start in range(readers)]
    outcomes = host.in_threads(lambda task: [_read(sources[i]) for i in task], tasks, readers)
    for index, key in zip(itertools.chain(*tasks), itertools.chain(*outcomes), strict=True):
        keys[index] = key
    learned = [
        (*versions[i], keys[i]) for i in new if versions[i][1] and isinstance(keys[i], bytes)
    ]
    with memory:
        memory.executemany("REPLACE INTO files VALUES (?, ?, ?)", learned)
    return keys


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
