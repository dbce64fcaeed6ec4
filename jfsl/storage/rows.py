"""Tables of rows on disk, read a few rows at a time."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import threading
import time
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jfsl.errors import InputError
from jfsl.storage.files import atomic_write, local_copy, remove_abandoned
from jfsl.storage.paths import as_url, listed, open_ranges

FLUSH_SECONDS = 5.0
FLUSH_BYTES = 16 * 2**20
_KEYS, _ROWS = ".keys.npy", ".rows.npy"
_SMALL_BYTES, _MOST_SMALL_SHARDS = 2**20, 16
_PAGE = 4096
# Parsing a damaged header raises many types. A bucket's other errors say nothing of the shard.
_UNREADABLE = (
    FileNotFoundError,
    EOFError,
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    TokenError,
)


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
        with open_ranges(path) as file:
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
        with open_ranges(self.path) as file:
            for first, end in itertools.pairwise(runs):
                file.seek(self.start + size * int(rows[first]))
                if file.readinto(target[first * size : end * size]) < (end - first) * size:
                    raise InputError(f"{self.path} ends early.")
        return result


class LostRows(OSError):
    """Rows that were there have since been damaged or deleted."""


class RowStore:
    """float32 rows under content keys, in shards that are written once.

    Processes share a store without locks, on a disk or in a bucket. Each row has a checksum, and a
    damaged one counts as missing. Use it as a context manager: rows are saved every few seconds,
    and on leaving for any reason.

    Args:
        folder: With None, the rows stay in memory.
        is_cache: Whether they also stay there if they cannot be saved.
    """

    def __init__(self, folder: Path | None, is_cache: bool = False) -> None:
        self._folder, self._is_cache, self._lock = folder, is_cache, threading.RLock()
        self._shards: dict[str, _Shard] = {}
        self._places: dict[bytes, tuple[str, int]] = {}
        self._unsaved: dict[bytes, np.ndarray] = {}
        self._saved_at, self._listed, self._failed = time.monotonic(), False, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self.flush()
            local = {} if as_url(self._folder) else self._shards
            small = [name for name, shard in local.items() if shard.size < _SMALL_BYTES]
            if len(small) > _MOST_SMALL_SHARDS:
                self._rewrite(small)

    def refresh(self) -> None:
        """Finds what other processes have saved."""
        with self._lock, self._tolerating():
            self._listed = True
            for name in listed(self._folder) if self._folder else ():
                if name.endswith(_KEYS) and name.removesuffix(_KEYS) not in self._shards:
                    self._index(name.removesuffix(_KEYS))
                elif self._folder and name.endswith(".partial") and not as_url(self._folder):
                    remove_abandoned(self._folder)

    def is_empty(self) -> bool:
        self._find([])
        return not (self._places or self._unsaved)

    def lacks(self, keys: Sequence[bytes]) -> Bool[np.ndarray, " key"]:
        """Reads the rows that it has, to check them."""
        pages = (keys[start : start + _PAGE] for start in range(0, len(keys), _PAGE))
        return np.hstack([np.zeros(0, bool), *(~self._find(page)[1] for page in pages)])

    def add(self, keys: Sequence[bytes], rows: Float[np.ndarray, "key width"]) -> None:
        with self._lock:
            self._unsaved.update(zip(keys, rows.astype(np.float32, copy=False), strict=True))
            overdue = time.monotonic() - self._saved_at > FLUSH_SECONDS
            full = len(self._unsaved) * rows[:1].nbytes > FLUSH_BYTES
            if (overdue or full) and not self._failed:
                self.flush()

    def read(self, keys: Sequence[bytes]) -> Float[np.ndarray, "key width"]:
        rows, found = self._find(keys)
        if not found.all():
            raise LostRows(f"{self._folder} was damaged or pruned meanwhile. Run this again")
        return rows

    def flush(self) -> None:
        with self._lock, self._tolerating():
            self._saved_at = time.monotonic()
            if not (self._unsaved and self._folder):
                return
            self._failed, name = True, uuid.uuid4().hex
            keys = np.frombuffer(b"".join(self._unsaved), np.uint8).reshape(len(self._unsaved), -1)
            rows = np.stack(list(self._unsaved.values()))
            checksums = _checksums(list(self._unsaved), rows).view(np.uint8).reshape(-1, 4)
            # The keys go last: a shard without them is never read.
            for suffix, array in ((_ROWS, rows), (_KEYS, np.hstack([keys, checksums]))):
                path = self._folder / f"{name}{suffix}"
                # What a power cut damages in a cache fails its checksum, and is computed again.
                with atomic_write(path, durable=not self._is_cache) as file:
                    header = np.lib.format.header_data_from_array_1_0(array)
                    np.lib.format.write_array_header_1_0(file, header)
                    file.write(array.data)  # `np.save` would hide a failure's cause.
            self._unsaved, self._failed = {}, False
            self._index(name)

    def _tolerating(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.suppress(*[OSError] * self._is_cache)

    def _index(self, name: str) -> None:
        assert self._folder
        try:
            table = np.load(local_copy(self._folder / f"{name}{_KEYS}"))
            keys = table[:, :-4].copy().view(f"V{table.shape[1] - 4}").ravel().tolist()
            shard = _Shard(self._folder / f"{name}{_ROWS}", keys, table[:, -4:].copy().view("<u4"))
        except _UNREADABLE:
            return self._remove(name)
        self._shards[name] = shard
        self._places.update((key, (name, row)) for row, key in enumerate(keys))

    def _find(self, keys: Sequence[bytes]) -> tuple[np.ndarray, Bool[np.ndarray, " key"]]:
        """The rows, and which of them are there and sound."""
        with self._lock:
            if not self._listed:
                self.refresh()
            while True:
                rows, found, faulty = self._gather(keys)
                if not faulty:
                    return rows, found
                self._rewrite(faulty)
                self.refresh()  # Another process may have merged them into a new one.

    def _gather(self, keys: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray, list[str]]:
        wanted = collections.defaultdict(list)
        for index, key in enumerate(keys):
            if key in self._unsaved:
                wanted[""].append((0, index))
            elif place := self._places.get(key):
                wanted[place[0]].append((place[1], index))
        rows, found, faulty = np.zeros((0, 0), np.float32), np.zeros(len(keys), bool), []
        for name, own in wanted.items():
            places, indices = map(list, zip(*sorted(own), strict=True))
            if name:
                part, sound = self._shards[name].take(places)
                if not sound.all():
                    faulty.append(name)
                    continue
            else:
                part = np.stack([self._unsaved[keys[index]] for index in indices])
            if not rows.size:
                rows = np.empty((len(keys), part.shape[1]), np.float32)
            rows[indices], found[indices] = part, True
        return rows, found, faulty

    def _rewrite(self, names: Sequence[str]) -> None:
        """Moves the sound rows of these shards into new ones."""
        for name in names:
            shard = self._shards[name]
            rows, sound = shard.take(range(len(shard.keys)))
            self.add(list(itertools.compress(shard.keys, sound)), rows[sound])
        self.flush()
        for name in names:
            for key in self._shards[name].keys:
                if self._places.get(key, ("",))[0] == name:
                    del self._places[key]
            self._remove(name)

    def _remove(self, name: str) -> None:
        assert self._folder
        self._shards[name] = _Shard(self._folder, [], np.zeros(0))  # It is not listed again.
        for suffix in (_KEYS, _ROWS) if not self._failed else ():
            with contextlib.suppress(OSError):
                (self._folder / f"{name}{suffix}").unlink()


@dataclasses.dataclass
class _Shard:
    path: Path
    keys: list[bytes]
    checksums: np.ndarray

    @functools.cached_property
    def size(self) -> float:
        with contextlib.suppress(OSError):
            return self.path.stat().st_size if self.keys else math.inf
        return math.inf

    @functools.cached_property
    def _file(self) -> ArrayFile:
        file = ArrayFile.open(local_copy(self.path))
        if file.dtype != np.float32 or file.path.stat().st_size < 4 * math.prod(file.shape):
            raise ValueError("its header is damaged")
        for name in (self.path.name, self.path.name.replace(_ROWS, _KEYS)):
            with contextlib.suppress(OSError):  # Pruning takes the least recently used first.
                os.utime(file.path.with_name(name))
        return file

    def take(self, places: Sequence[int]) -> tuple[np.ndarray, Bool[np.ndarray, " row"]]:
        try:
            rows = self._file.take(places)
        except _UNREADABLE:
            return np.zeros((len(places), 0), np.float32), np.zeros(len(places), bool)
        checksums = _checksums([self.keys[place] for place in places], rows)
        return rows, checksums == self.checksums[places].ravel()


def _checksums(keys: Sequence[bytes], rows: np.ndarray) -> np.ndarray:
    pairs = zip(keys, rows, strict=True)
    return np.array([zlib.crc32(row.data, zlib.crc32(key)) for key, row in pairs], "<u4")


class SharedRows(RowStore):
    """A store that several hosts can reach, in front of this host's own cache."""

    def __init__(self, folder: Path, cache: RowStore) -> None:
        super().__init__(folder)
        self._cache = cache

    def __exit__(self, *exception: object) -> None:
        self.flush()
        self._cache.__exit__()

    def offer(self, keys: Sequence[bytes]) -> None:
        """Shares these rows if only the cache has them. Its other rows stay private."""
        only_here = list(itertools.compress(keys, self.lacks(keys) & ~self._cache.lacks(keys)))
        for start in range(0, len(only_here), _PAGE):
            page = only_here[start : start + _PAGE]
            super().add(page, self._cache.read(page))
        self.flush()

    def add(self, keys: Sequence[bytes], rows: Float[np.ndarray, "key width"]) -> None:
        super().add(keys, rows)
        self._cache.add(keys, rows)

    def read(self, keys: Sequence[bytes]) -> Float[np.ndarray, "key width"]:
        try:
            return self._cache.read(keys)
        except LostRows:
            return super().read(keys)
