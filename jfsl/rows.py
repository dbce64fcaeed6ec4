"""Tables of rows on disk, read a few rows at a time."""

import functools
import io
import itertools
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jfsl import storage

FLUSH_SECONDS = 5.0
FLUSH_BYTES = 64 * 2**20
_KEYS, _ROWS = ".keys.npy", ".rows.npy"


class ArrayFile(NamedTuple):
    """An .npy array. Unlike a memory map's, the rows that were read do not stay in memory."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
        """The shape, whether the array is stored by columns, and its type."""
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0
        return (read if first_version else np.lib.format.read_array_header_2_0)(file)

    @classmethod
    def open(cls, path: Path, offset: int = 0) -> Self:
        with storage.open_ranges(path) as file:
            file.seek(offset)
            shape, by_columns, dtype = cls.header(file)
            if by_columns or dtype.hasobject:
                raise ValueError("the array is not stored as plain rows")
            return cls(path, file.tell(), shape, dtype)

    def take(self, rows: Int[np.ndarray, " row"] | Sequence[int]) -> np.ndarray:
        rows = np.asarray(rows, np.int64)
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        target, size = memoryview(result.reshape(-1).view(np.uint8).data), result[:1].nbytes
        runs = [*np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist(), len(rows)]
        with storage.open_ranges(self.path) as file:
            for first, end in itertools.pairwise(runs):
                file.seek(self.start + size * int(rows[first]))
                if file.readinto(target[first * size : end * size]) < (end - first) * size:
                    raise OSError(f"{self.path} ends early.")
        return result


class RowStore:
    """Float rows under content keys, in shards that are written once.

    Writers never touch each other's shards, so processes share a store without locks, on a disk or
    in a bucket. Use it as a context manager: rows are saved every few seconds, and on leaving for
    any reason.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards: set[str] = set()
        self._places: dict[bytes, tuple[str, int]] = {}
        self._unsaved: dict[bytes, np.ndarray] = {}
        self._saved_at = time.monotonic()
        self._open = functools.cache(lambda name: ArrayFile.open(storage.local_copy(folder / name)))
        self.refresh()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()

    def refresh(self) -> None:
        """Finds what other processes have saved."""
        for name in storage.listed(self._folder):
            if name.endswith(_KEYS) and (shard := name.replace(_KEYS, _ROWS)) not in self._shards:
                keys = np.load(storage.local_copy(self._folder / name))
                self._index(shard, keys.view(f"V{keys.shape[1]}").ravel().tolist())

    def lacks(self, keys: Sequence[bytes]) -> Bool[np.ndarray, " key"]:
        return np.array([k not in self._places and k not in self._unsaved for k in keys], bool)

    def add(self, keys: Sequence[bytes], rows: Float[np.ndarray, "key width"]) -> None:
        self._unsaved.update(zip(keys, rows, strict=True))
        overdue = time.monotonic() - self._saved_at > FLUSH_SECONDS
        if overdue or len(self._unsaved) * rows[:1].nbytes > FLUSH_BYTES:
            self.flush()

    def read(self, keys: Sequence[bytes]) -> Float[np.ndarray, "key width"]:
        self.flush()
        places = sorted((*self._places[key], index) for index, key in enumerate(keys))
        first = self._open(places[0][0])
        result = np.empty((len(keys), first.shape[1]), first.dtype)
        for shard, own in itertools.groupby(places, lambda place: place[0]):
            _, rows, indices = zip(*own, strict=True)
            result[list(indices)] = self._open(shard).take(rows)
        return result

    def flush(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        self._saved_at = time.monotonic()
        if not unsaved:
            return
        name = uuid.uuid4().hex
        keys = np.frombuffer(b"".join(unsaved), np.uint8).reshape(len(unsaved), -1)
        # The keys go last: a shard without them is never read.
        for suffix, array in ((_ROWS, np.stack(list(unsaved.values()))), (_KEYS, keys)):
            np.save(content := io.BytesIO(), array)  # Its own writes hide the cause of a failure.
            storage.write_bytes(self._folder / f"{name}{suffix}", content.getvalue())
        self._index(f"{name}{_ROWS}", list(unsaved))

    def _index(self, shard: str, keys: Sequence[bytes]) -> None:
        self._places.update((key, (shard, row)) for row, key in enumerate(keys))
        self._shards.add(shard)


class SharedRows(RowStore):
    """A store that several hosts can reach, in front of this host's own cache."""

    def __init__(self, folder: Path, cache: RowStore) -> None:
        super().__init__(folder)
        self._cache = cache

    def __exit__(self, *exception: object) -> None:
        self.flush()
        self._cache.flush()

    def offer(self, keys: Sequence[bytes]) -> None:
        """Shares these rows if only the cache has them. Its other rows stay private."""
        only_here = list(itertools.compress(keys, self.lacks(keys) & ~self._cache.lacks(keys)))
        for start in range(0, len(only_here), 1024):
            page = only_here[start : start + 1024]
            super().add(page, self._cache.read(page))
        self.flush()

    def add(self, keys: Sequence[bytes], rows: Float[np.ndarray, "key width"]) -> None:
        super().add(keys, rows)
        self._cache.add(keys, rows)

    def read(self, keys: Sequence[bytes]) -> Float[np.ndarray, "key width"]:
        return super().read(keys) if self._cache.lacks(keys).any() else self._cache.read(keys)
