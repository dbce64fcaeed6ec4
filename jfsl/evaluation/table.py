"""The features that a sweep needs, whether they are stored or still to be extracted."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Num, UInt64

from jfsl.data.images import View
from jfsl.data.readers.stored import choose_blocks
from jfsl.evaluation.sweep import Sweep
from jfsl.features.identity import shorten
from jfsl.features.network import Network, decoder_version
from jfsl.features.pixels import Pixels
from jfsl.features.text import embed_classes
from jfsl.learners.base import Learner, Task
from jfsl.runtime.hashing import digest

_ROWS_PER_READ = 1024


class FeatureTable(NamedTuple):
    """A row per example, in named blocks that are read on demand. Keys change with the values."""

    rows: int
    widths: Mapping[str, int]
    read: Callable[[str, Int[np.ndarray, " row"]], Num[np.ndarray, "row dim"]]  # Pixels are uint8.
    row_keys: UInt64[np.ndarray, " row"] = np.zeros(0, np.uint64)
    block_keys: tuple[bytes, ...] = ()
    trusted: frozenset[str] = frozenset()
    texts: Mapping[str, Float[np.ndarray, "class dim"]] = {}  # For blocks that have a text tower.
    classes: Int[np.ndarray, " row"] = np.zeros(0, int)
    views: tuple[str, ...] = ()  # The last blocks, which are augmented views of one of the others.
    validation: Int[np.ndarray, " row"] = np.zeros(0, int)

    def task(self, ways: int) -> Task:
        return Task(ways, tuple(self.widths), self.trusted)

    def for_learner(self, learner: Learner) -> "FeatureTable":
        """Only the blocks, texts and validation rows that it takes."""
        names, views = [name for name in self.widths if name not in self.views], self.views[:0]
        if learner.views is not None:
            views = self.views[: learner.views]
            names = [next(iter(self.texts)), *views]
        keys = dict(zip(self.widths, self.block_keys, strict=False))
        return self._replace(
            widths={name: self.widths[name] for name in names},
            block_keys=tuple(keys[name] for name in names if keys),
            texts={n: self.texts[n] for n in names if n in self.texts and learner.reads_names},
            views=views,
            validation=self.validation if learner.tunes else self.validation[:0],
        )

    def content_keys(self) -> UInt64[np.ndarray, " row"]:
        """The rows' keys, which with texts also change with those of their class."""
        if not self.texts:
            return self.row_keys
        keys = [digest(*own) for own in zip(*self.texts.values(), strict=True)]
        return self.row_keys ^ shorten(keys)[self.classes]


def with_texts(table: FeatureTable, sweep: Sweep) -> FeatureTable:
    """Embeds the classes' texts, if any method reads them, and marks the validation rows."""
    if not any(method.learner.reads_names for method in sweep.methods):
        return table
    texts = {name: embed_classes(tower, sweep.texts) for name, tower in sweep.text_towers.items()}
    validation = np.searchsorted(sweep.used, sweep.validation)
    return table._replace(texts=texts, classes=sweep.classes, validation=validation)


def stored_table(sweep: Sweep) -> FeatureTable:
    """Reads and checks every row once. With none chosen, all of the dataset's blocks are used."""
    readers, examples = sweep.dataset.blocks, sweep.examples
    names = choose_blocks(sweep.dataset, sweep.stored_blocks)
    hashes, widths = [hashlib.sha256() for _ in examples], {}
    for name in names:
        for start in range(0, len(examples), _ROWS_PER_READ):
            # The first example goes along, so that the reader compares every width with one.
            rows = readers[name]([examples[0], *examples[start : start + _ROWS_PER_READ]])[1:]
            widths[name] = rows.shape[1]
            for running, row in zip(hashes[start : start + len(rows)], rows, strict=True):
                running.update(row.tobytes())

    def read(name: str, rows: np.ndarray) -> np.ndarray:
        return readers[name]([examples[row] for row in rows])

    trusted = frozenset(name for name, spec in sweep.dataset.specs.items() if spec.trusted)
    keys = shorten([running.digest() for running in hashes])
    return FeatureTable(len(examples), widths, read, keys, (), trusted)


def extracted_table(
    sweep: Sweep, networks: Sequence[Network], keys: Sequence[bytes]
) -> FeatureTable:
    """Reads from the networks' cache. It does not keep their weights alive."""
    stores = {network.name: network.store for network in networks}
    views = tuple(network.name for network in networks if network.view.augmentation)

    def read(name: str, rows: np.ndarray) -> np.ndarray:
        if name in views:  # Only support images have views, and no learner sees the others'.
            rows = np.where(np.isin(rows, sweep.support_rows), rows, sweep.support_rows[0])
        return stores[name].read([keys[row] for row in rows])

    return FeatureTable(
        len(keys),
        {network.name: network.width for network in networks},
        read,
        shorten(keys),
        tuple(network.key for network in networks),
        frozenset(network.name for network in networks if network.spec.trusted),
        views=views,
    )


def pixel_table(sweep: Sweep, keys: Sequence[bytes], view: View) -> FeatureTable:
    view = dataclasses.replace(view, resize=None) if sweep.dataset.whole else view
    pixels = Pixels(sweep.examples, view)
    return FeatureTable(
        len(keys),
        dict.fromkeys(sweep.blocks, 3 * view.size**2),
        lambda _, rows: pixels[rows].reshape(len(rows), -1),
        shorten(keys),
        (digest(view, decoder_version()),),
    )
