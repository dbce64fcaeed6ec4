"""The photos to label, which are embedded in the background and can be used as they arrive."""

import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jfsl.classifier.herding import compressed
from jfsl.classifier.labelling import embed_readable
from jfsl.classifier.page.table import located
from jfsl.errors import InputError
from jfsl.features.network import Network
from jfsl.learners.base import Blocks
from jfsl.runtime import host

_FIRST, _MOST_AT_ONCE, _SECONDS_AT_ONCE = 32, 2048, 2


class Pile:
    """A photo's number is its place: the labelled ones first, and the others shuffled.

    So the photos that are `ready` are always a fair sample.
    """

    def __init__(
        self, files: Sequence[Path], labelled: Sequence[Path], networks: Sequence[Network]
    ) -> None:
        order = np.random.default_rng(0).permutation(len(files)).tolist()
        shuffled = (located(files[place]) for place in order)
        self.files, self.networks = list(dict.fromkeys([*labelled, *shuffled])), networks
        self.numbers = {file: number for number, file in enumerate(self.files)}
        self.widths = {network.name: network.width for network in networks}
        self.trusted = frozenset(network.name for network in networks if network.spec.trusted)
        shape = len(self.files), sum(self.widths.values())
        if (needed := 4 * shape[0] * shape[1]) > (free := host.free_memory()) * 0.8:
            raise InputError(
                f"The features of {shape[0]:,} photos need {needed / 1e9:.1f} GB of memory, and "
                f"{free / 1e9:.1f} GB are free. Label a part of the pile."
            )
        self.rows = np.zeros(shape, np.float32)  # `compressed`.
        self.usable, self.ready = np.zeros(len(self.files), bool), 0
        self.unreadable: list[str] = []
        self._keys: dict[int, bytes] = {}

    def embed(self, stop: threading.Event, arrived: Callable[[], None]) -> None:
        """Takes as many at a time as need a few seconds, be they new or in the cache."""
        size = _FIRST
        while self.ready < len(self.files) and not stop.is_set():
            started, files = time.monotonic(), self.files[self.ready : self.ready + size]
            numbers = []
            for number, outcome in enumerate(embed_readable(self.networks, files), self.ready):
                if isinstance(outcome, bytes):
                    self._keys[number] = outcome
                    numbers.append(number)
                else:
                    self.unreadable.append(f"{self.files[number]} ({outcome})")
            if numbers:
                self.rows[numbers] = compressed(self.blocks(numbers))
            self.usable[numbers], self.ready = True, self.ready + len(files)
            arrived()
            pace = min(_SECONDS_AT_ONCE / (time.monotonic() - started + 1e-3), 4)
            size = int(np.clip(size * pace, _FIRST, _MOST_AT_ONCE))

    def keys(self, numbers: Sequence[int]) -> list[bytes]:
        return [self._keys[number] for number in numbers]

    def blocks(self, numbers: Sequence[int]) -> Blocks:
        return tuple(network.store.read(self.keys(numbers)) for network in self.networks)  # type: ignore[misc]
