"""Files that are either complete or absent, and a table of rows built from them."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import platformdirs
from jaxtyping import Bool, Float

FLUSH_SECONDS = 5.0
FLUSH_BYTES = 64 * 2**20


def cache_dir() -> Path:
    """Where features and compiled programs are kept between runs."""
    return Path(os.environ.get("JFSL_CACHE") or platformdirs.user_cache_dir("jfsl")).expanduser()


@contextlib.contextmanager
def atomic_write(
    path: Path, mode: str = "wb", durable: bool = True, **options: Any
) -> Iterator[IO[Any]]:
    """Opens a file that appears at `path` only once the block has finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open(mode, **options) as file:
            yield file
            if durable:  # Even through a power cut.
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class RowStore:
    """Float rows under content keys, in shards that are written once and memory-mapped.

    Writers never touch each other's shards, so processes share a store without locks. Use it as a
    context manager: rows are saved every few seconds, and on leaving for any reason.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards: list[Path] = []
        self._places: dict[bytes, tuple[int, int]] = {}
        self._unsaved: dict[bytes, np.ndarray] = {}
        self._saved_at = time.monotonic()
        for path in sorted(folder.glob("*.keys.npy")):
            keys = [key.tobytes() for key in np.load(path)]
            self._index(path.with_name(path.name.replace(".keys.", ".rows.")), keys)

    def __enter__(self) -> "RowStore":
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()

    def lacks(self, keys: Sequence[bytes]) -> Bool[np.ndarray, " key"]:
        return np.array([k not in self._places and k not in self._unsaved for k in keys], bool)

    def add(self, keys: Sequence[bytes], rows: Float[np.ndarray, "key width"]) -> None:
        self._unsaved.update(zip(keys, rows, strict=True))
        overdue = time.monotonic() - self._saved_at > FLUSH_SECONDS
        if overdue or len(self._unsaved) * rows[:1].nbytes > FLUSH_BYTES:
            self.flush()

    def read(self, keys: Sequence[bytes]) -> Float[np.ndarray, "key width"]:
        self.flush()
        shards, rows = np.array([self._places[key] for key in keys]).T
        result = None
        for shard in np.unique(shards):
            stored = np.load(self._shards[shard], mmap_mode="r")
            if result is None:
                result = np.empty((len(keys), stored.shape[1]), stored.dtype)
            result[shards == shard] = stored[rows[shards == shard]]
        assert result is not None
        return result

    def flush(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        self._saved_at = time.monotonic()
        if not unsaved:
            return
        name = uuid.uuid4().hex
        shard = self._folder / f"{name}.rows.npy"
        with atomic_write(shard) as file:
            np.save(file, np.stack(list(unsaved.values())))
        # The keys go last: a shard without them is never read.
        with atomic_write(self._folder / f"{name}.keys.npy") as file:
            np.save(file, np.frombuffer(b"".join(unsaved), np.uint8).reshape(len(unsaved), -1))
        self._index(shard, list(unsaved))

    def _index(self, shard: Path, keys: Sequence[bytes]) -> None:
        self._places.update((key, (len(self._shards), row)) for row, key in enumerate(keys))
        self._shards.append(shard)
