"""The queries that would flatter a method, and are left out of its score."""

import collections
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int

from jfsl.data import examples
from jfsl.data.dataset import Dataset
from jfsl.data.samplers.episodes import LEFT_OUT, UNKNOWN, Episodes, Setting, WholeClasses
from jfsl.errors import InputError
from jfsl.evaluation.sweep import Sweep
from jfsl.evaluation.table import FeatureTable
from jfsl.runtime.hashing import digest

_IMAGENET = re.compile(r"ilsvrc|image.?net", re.IGNORECASE)
_WORDNET_ID = re.compile(r"n\d{8}")
_ROWS_PER_READ = 4096


class Leaks:
    """A query leaks if a run was trained on it, or if it has a support image's pixels or group."""

    def __init__(self, sweep: Sweep, table: FeatureTable) -> None:
        trained_on = np.concatenate([np.zeros(0, np.uint64), *(run.images for run in sweep.runs)])
        self._trained_on = np.isin(table.row_keys, trained_on)
        groups = sweep.dataset.groups_of(sweep.examples) or []
        kinds = _pictures(sweep, table), [g or f"\0{row}" for row, g in enumerate(groups)]
        numbered = (np.unique(kind, return_inverse=True)[1] for kind in kinds if len(kind))
        self._kinds = [own for own in numbered if own.max() + 1 < len(own)]

    def without(self, setting: Setting, page: Episodes) -> tuple[Episodes, int]:
        """Marks and counts those queries. An episode with none of a kind left is dropped."""
        leaks = self._trained_on[page.queries]
        for kind in self._kinds:
            leaks |= _in_support(kind, page)
        leaks &= page.query_mask
        if isinstance(setting, WholeClasses) or not leaks.any():  # Its queries are placeholders.
            return page, 0
        marked = page._replace(query_labels=np.where(leaks, LEFT_OUT, page.query_labels))
        scored = (page.query_mask & (marked.query_labels >= 0)).any(1)
        scored &= (marked.query_labels == UNKNOWN).any(1) == bool(setting.unknown)
        return marked.take(scored), int(leaks.sum())


def _in_support(kind: Int[np.ndarray, " row"], page: Episodes) -> Bool[np.ndarray, "episode query"]:
    offsets = len(kind) * np.arange(len(page.seeds))[:, None]
    return np.isin(kind[page.queries] + offsets, (kind[page.support] + offsets)[page.support_mask])


def _pictures(sweep: Sweep, table: FeatureTable) -> np.ndarray:
    """A key per row that is the same for the same pixels, however they were saved."""
    keys = table.row_keys.copy()
    if sweep.dataset.blocks:  # Equal rows of bare features, such as one-hot ones, prove nothing.
        return keys if sweep.dataset.specs else keys[:0]
    # Only images with equal features can have equal pixels, so only those are decoded again.
    name = min(table.widths, key=table.widths.__getitem__)
    alike: dict[int, dict[int, list[int]]] = collections.defaultdict(dict)
    for rows in np.array_split(np.arange(table.rows), -(-table.rows // _ROWS_PER_READ)):
        for row, features in zip(rows.tolist(), table.read(name, rows), strict=True):
            alike[hash(features.tobytes())].setdefault(keys[row], []).append(row)
    for same in (same for files in alike.values() if len(files) > 1 for same in files.values()):
        source = sweep.examples[same[0]]
        pixels = np.asarray(examples.decode(source, examples.load(source), None))
        keys[same] = int.from_bytes(digest(pixels)[:8])
    return keys


def shared_classes(first: Collection[str], second: Collection[str], same: bool) -> list[str]:
    """Names alone may coincide, so they count only in the `same` dataset, or if most do."""
    shared = sorted(set(first) & set(second))
    words = [name for name in shared if not name.isdigit()]
    return shared if same or 2 * len(words) >= min(len(first), len(second)) else []


def seen_classes(dataset: Dataset, trained_on: Mapping[str, str], allowed: bool) -> Sequence[str]:
    """The blocks that were trained on this dataset's classes. Every built-in one saw ILSVRC's."""
    wordnet = sum(bool(_WORDNET_ID.fullmatch(name)) for name in dataset.classes)
    if not (
        _IMAGENET.search(dataset.name.rpartition("/")[2]) or 2 * wordnet > len(dataset.classes)
    ):
        return ()
    seen = {name: data for name, data in trained_on.items() if data}
    if seen and not allowed:
        extractors = ", ".join(f"{name} ({data})" for name, data in seen.items())
        raise InputError(
            f"{dataset.name} has ImageNet's classes, which were in the training data of "
            f"{extractors}. So this is not a few-shot test. To run it anyway, and have its results "
            "marked, set --config.allow_seen_classes=true."
        )
    return list(seen)
