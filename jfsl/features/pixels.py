"""Images as a network sees them, for the methods that have no fixed features."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int, UInt8

from jfsl.data import examples
from jfsl.data.examples import ImageSource
from jfsl.data.images import UnreadableImage, View
from jfsl.errors import InputError
from jfsl.runtime import host


class Pixels:
    """Decodes on demand. Where all the images fit in memory, each is decoded only once."""

    def __init__(self, sources: Sequence[ImageSource], view: View) -> None:
        self._sources, self._view = sources, view
        self.in_memory = len(sources) * 3 * view.size**2 < host.free_memory() // 8
        count = len(sources) if self.in_memory else 0
        self._kept = np.zeros((count, view.size, view.size, 3), np.uint8)
        self._known = np.zeros(count, bool)

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, rows: Int[np.ndarray, " row"]) -> UInt8[np.ndarray, "row size size 3"]:
        if not self.in_memory:
            return self._decode_all(rows)
        if len(new := np.unique(rows[~self._known[rows]])):
            self._kept[new], self._known[new] = self._decode_all(new), True
        return self._kept[rows]

    def _decode_all(self, rows: np.ndarray) -> np.ndarray:
        def decode(part: np.ndarray) -> list[np.ndarray]:
            return [self._decode(row) for row in part.tolist()]

        parts = np.array_split(rows, -(-len(rows) // 32))
        return np.vstack(list(host.in_threads(decode, parts, host.cores())))

    def _decode(self, row: int) -> np.ndarray:
        source = self._sources[row]
        with named_failure(source, row):
            return self._view(examples.decode(source, examples.load(source), self._view.least_side))


@contextlib.contextmanager
def named_failure(source: ImageSource, index: int) -> Iterator[None]:
    try:
        yield
    except UnreadableImage as error:
        raise InputError(f"Cannot read {examples.describe(source, index)}: {error}") from error
