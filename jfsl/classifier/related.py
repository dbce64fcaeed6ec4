"""Finds the examples that show the same thing, so that they can be held out together."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.ndimage
import scipy.sparse
from jaxtyping import Array, Bool, Float, Int, UInt64
from scipy.sparse.csgraph import connected_components

from jfsl.classifier.similarity import Labels, Points
from jfsl.data.images import View
from jfsl.data.readers.stored import is_missing
from jfsl.errors import InputError
from jfsl.features.identity import shorten
from jfsl.learners.ridge import NEAR_DUPLICATE
from jfsl.models.extractors import Extractor
from jfsl.runtime.hashing import digest

_SIDE, _PATCH = 32, 16
_SCALES, _SHIFT, _TILTS = (1, 0.9, 0.8, 0.7, 0.6), 0.05, range(-30, 31, 6)
# Unrelated photos seldom correlate as well as the first of these, but drawings and digits do.
_CORRELATIONS = (0.76, 0.88, 0.94, 0.98)
_ALWAYS_LIKELY = 0.8  # However alike the unrelated images are.
_SAMPLE, _MARGIN = 64, 0.23
_MOST_COPIES, _LEAST_DENSITY = 12, 0.3
_VALUES_AT_ONCE = 2**23
Thumbnails = Float[np.ndarray, "image pixel"]


def _shrink(images: Array) -> Array:
    cell = images.shape[1] // _SIDE
    return images.reshape(-1, _SIDE, cell, _SIDE, cell * 3).mean((2, 4)).reshape(len(images), -1)


# As an extractor, it shares the others' decoding and cache.
THUMBNAILS = Extractor("jfsl.thumbnails", _shrink, View(resize=None), (0, 0, 0), (1, 1, 1))


def as_groups(groups: Any, count: int) -> list[Any]:
    """Checks a user's groups. An example with none stands alone."""
    values = np.asarray(groups, object).ravel().tolist()
    if len(values) != count:
        raise InputError(f"Expected {count:,} groups, one per example, not {len(values):,}.")
    return [None if is_missing(value) else value for value in values]


def group_keys(given: Sequence[Any], count: int) -> UInt64[np.ndarray, " example"]:
    """A saved file can match groups by these, without naming patients. No group is 0."""
    keys = [bytes(8) if group is None else digest(str(group)) for group in given or [None] * count]
    return shorten(keys)


class Groups(NamedTuple):
    """Each image's group. Missing a copy flatters a figure, and a false one dulls the flags."""

    likely: Int[np.ndarray, " image"]
    sure: Int[np.ndarray, " image"]


def related_groups(
    points: Points, labels: Labels, thumbnails: Thumbnails | None, given: Sequence[Any] = ()
) -> Groups:
    """Numbers the groups: those given, joined by near-duplicates and copies within each class.

    Plain shapes can pass for crops of each other, so a group for every example overrules that test.
    """
    if len(given) and None not in given:
        thumbnails = None
    first: dict[Any, int] = {}
    groups = np.arange(len(labels))
    groups[: len(given)] = [i if g is None else first.setdefault(g, i) for i, g in enumerate(given)]
    norms = np.einsum("id,id->i", points, points)
    typical = 2 * (norms.mean() - np.sum(points.mean(0, dtype=np.float64) ** 2))
    links, copies = [(np.arange(len(labels)), groups)], []
    chance = 0 if thumbnails is None else _by_chance(thumbnails, labels)
    floors = min(chance, _ALWAYS_LIKELY), chance
    for own in (np.flatnonzero(labels == label) for label in np.unique(labels)):
        close = _Components(len(own))
        for start, linked in _close(points[own], NEAR_DUPLICATE * typical + 1e-6):
            close.add(start, linked)
        links.append((own, own[close.firsts]))
        if thumbnails is not None:
            copies.append([(own, own[firsts]) for firsts in _copies(thumbnails[own], floors)])
    joined = (np.hstack([*links, *(each[kind] for each in copies)]) for kind in range(2))
    return Groups._make(_connected(starts, ends, len(labels)) for starts, ends in joined)


def _connected(starts: np.ndarray, ends: np.ndarray, count: int) -> Int[np.ndarray, " image"]:
    graph = scipy.sparse.coo_array((np.ones(len(ends), bool), (starts, ends)), (count, count))
    return connected_components(graph, directed=False)[1]


class _Components:
    """Each image's first relative. It keeps no links, which could number the square of them."""

    def __init__(self, count: int) -> None:
        self.firsts, self.links = np.arange(count), np.zeros(count, int)

    def add(self, start: int, linked: Bool[np.ndarray, "row image"]) -> None:
        (rows, columns), everyone = np.nonzero(linked), np.arange(len(self.firsts))
        starts, ends = np.r_[everyone, start + rows], np.r_[self.firsts, columns]
        numbers = _connected(starts, ends, len(everyone))
        self.firsts = np.unique(numbers, return_index=True)[1][numbers]
        self.links[start : start + len(linked)] = linked.sum(1)


def _by_chance(thumbnails: Thumbnails, labels: Labels) -> float:
    """A correlation that look-alikes seldom pass, judged by that between different classes."""
    rows = np.argsort(labels, kind="stable")
    rows = rows[thumbnails.any(1)[rows]]  # A saved classifier's examples have none.
    if not len(rows):
        return 0
    rows = rows[:: -(-len(rows) // _SAMPLE)]
    values = np.vstack([page for _, page in correlations(thumbnails[rows])])
    between = np.maximum(values, values.T)[labels[rows, None] != labels[rows]]
    return min(np.quantile(between, 0.9) + _MARGIN, _CORRELATIONS[-2]) if len(between) else 0


def _copies(thumbnails: Thumbnails, floors: Sequence[float]) -> list[Int[np.ndarray, " image"]]:
    """Each image's first copy, for each floor under the correlations that count."""
    ladders = [[max(least, floor) for least in _CORRELATIONS] for floor in floors]
    levels = {least: _Components(len(thumbnails)) for least in itertools.chain(*ladders)}
    for start, page in correlations(thumbnails):
        for least, level in levels.items():
            level.add(start, page > least)
    return [_unchained([levels[least] for least in ladder]) for ladder in ladders]


def _unchained(levels: list[_Components]) -> Int[np.ndarray, " image"]:
    """Copies all match each other. Chance matches form chains, which a stricter test breaks."""
    firsts = levels.pop().firsts
    for level in reversed(levels):
        sizes, links = (
            np.bincount(level.firsts, each)[level.firsts] for each in (None, level.links)
        )
        plausible = (sizes <= _MOST_COPIES) | (links >= _LEAST_DENSITY * sizes**2)
        firsts = np.where(plausible, level.firsts, firsts)
    return firsts


def _close(points: Points, distance: float) -> Iterator[tuple[int, np.ndarray]]:
    norms, step = np.einsum("id,id->i", points, points), max(_VALUES_AT_ONCE // len(points), 1)
    for start in range(0, len(points), step):
        products = points[start : start + step] @ points[: start + step].T
        yield (
            start,
            2 * products + distance >= norms[start : start + step, None] + norms[: start + step],
        )


def correlations(thumbnails: Thumbnails) -> Iterator[tuple[int, Float[np.ndarray, "row image"]]]:
    """How well any crop or tilt of each row's image matches each image, mirrored or turned."""
    windows, count = _windows(), len(thumbnails)
    whole = _patches(thumbnails, windows[: _PATCH**2]).reshape(count, _PATCH, _PATCH)
    turned = [np.rot90(each, k, (1, 2)) for each in (whole, whole[:, ::-1]) for k in range(4)]
    targets = np.reshape(turned, (8 * count, -1))
    step = max(_VALUES_AT_ONCE // (windows.shape[0] * max(count // 32, 1)), 1)
    for start in range(0, count, step):
        patches = _patches(thumbnails[start : start + step], windows)
        products = patches.reshape(-1, _PATCH**2) @ targets.T
        yield start, products.reshape(len(patches), -1, count).max(1)


def _patches(thumbnails: Thumbnails, windows: Any) -> Float[np.ndarray, "image window pixel"]:
    """Fine detail, at unit length, which neither exposure nor one strong edge decides."""
    patches = (thumbnails @ windows.T).reshape(len(thumbnails), -1, _PATCH, _PATCH)
    blur = scipy.ndimage.gaussian_filter1d(np.eye(_PATCH, dtype=np.float32), 1.5, axis=0)
    detail = patches - blur @ patches @ blur.T
    # A tilted copy has blank corners.
    radius = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, _PATCH, dtype=np.float32)] * 2))
    detail = np.sign(detail) * np.sqrt(np.abs(detail)) * (2.5 - 2.5 * radius**2).clip(0, 1)
    detail = detail.reshape(*detail.shape[:2], -1)
    return detail / (np.linalg.norm(detail, axis=2, keepdims=True) + 1e-2)


@functools.cache
def _windows() -> Any:
    """A sparse matrix that samples a patch for each crop and tilt. The first is the whole image."""
    poses: list[tuple[float, ...]] = [(1, 0, 0, 0)]
    poses += [(scale, tilt, 0, 0) for tilt in _TILTS for scale in (1, 0.85)]
    for scale in _SCALES[1:]:
        shifts = np.linspace(scale - 1, 1 - scale, round((1 - scale) / _SHIFT) + 1) / 2
        poses += [(scale, 0, *shift) for shift in itertools.product(shifts, repeat=2)]
    line, parts = (np.arange(_PATCH) + 0.5) / _PATCH - 0.5, []
    for scale, tilt, right, down in poses:
        places = scale * np.exp(1j * np.radians(tilt)) * (line + 1j * line[:, None]).ravel()
        y, x = (
            (
                1
                - np.abs(
                    ((along + 0.5) * _SIDE - 0.5).clip(0, _SIDE - 1)[:, None] - np.arange(_SIDE)
                )
            ).clip(0)
            for along in (places.imag + down, places.real + right)
        )
        bilinear = (y[:, :, None] * x[:, None]).reshape(_PATCH**2, -1)
        parts.append(scipy.sparse.csr_array(bilinear.astype(np.float32)))
    return scipy.sparse.vstack(parts, "csr")
