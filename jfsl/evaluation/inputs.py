"""The features that a plan needs, whether they are stored or still to be extracted."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt64

from jfsl.data.images import View
from jfsl.data.stored import choose_blocks
from jfsl.evaluation.plan import Plan
from jfsl.features.identity import shorten
from jfsl.features.network import Network, decoder_version
from jfsl.features.pixels import Pixels
from jfsl.learners.supply import Table
from jfsl.runtime.hashing import digest

_ROWS_PER_READ = 1024


class Inputs(NamedTuple):
    """A plan's table, with keys that change whenever its values would."""

    table: Table
    row_keys: UInt64[np.ndarray, " row"]
    block_keys: tuple[bytes, ...]
    trusted: frozenset[str] = frozenset()


def stored_inputs(plan: Plan, chosen: Sequence[str] = ()) -> Inputs:
    """Reads and checks every row once. With none chosen, all of the dataset's blocks are used."""
    readers, examples = plan.dataset.blocks, plan.examples
    names = choose_blocks(plan.dataset, chosen)
    hashes, widths = [hashlib.sha256() for _ in examples], {}
    for name in names:
        for start in range(0, len(examples), _ROWS_PER_READ):
            # The first example goes along, so that the reader compares every width with one.
            rows = readers[name]([examples[0], *examples[start : start + _ROWS_PER_READ]])[1:]
            widths[name] = rows.shape[1]
            for running, row in zip(hashes[start : start + len(rows)], rows, strict=True):
                running.update(row.tobytes())
    table = Table(
        len(examples), widths, lambda name, rows: readers[name]([examples[r] for r in rows])
    )
    trusted = frozenset(name for name, spec in plan.dataset.specs.items() if spec.trusted)
    return Inputs(table, shorten([running.digest() for running in hashes]), (), trusted)


def extracted_inputs(networks: Sequence[Network], keys: Sequence[bytes]) -> Inputs:
    """Reads from the networks' cache. It does not keep their weights alive."""
    stores = {network.name: network.store for network in networks}
    widths = {network.name: network.width for network in networks}
    table = Table(len(keys), widths, lambda name, rows: stores[name].read([keys[r] for r in rows]))
    trusted = frozenset(network.name for network in networks if network.spec.trusted)
    return Inputs(table, shorten(keys), tuple(network.key for network in networks), trusted)


def pixel_inputs(plan: Plan, keys: Sequence[bytes], name: str, view: View) -> Inputs:
    view = dataclasses.replace(view, resize=None) if plan.dataset.whole else view
    pixels, widths = Pixels(plan.examples, view), {name: 3 * view.size**2}
    table = Table(len(keys), widths, lambda _, rows: pixels[rows].reshape(len(rows), -1))
    return Inputs(table, shorten(keys), (digest(view, decoder_version()),))
