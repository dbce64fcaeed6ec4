"""Meta-Dataset's episodes (Triantafillou et al. 2020), whose ways and shots vary."""

import collections
import dataclasses
from typing import ClassVar

import numpy as np
from jaxtyping import Int, UInt64

from jfsl.data.dataset import Dataset
from jfsl.data.samplers.episodes import (
    Episodes,
    Padding,
    Setting,
    entries,
    random_bits,
    without_replacement,
)
from jfsl.errors import InputError, some

LEAST_WAYS, MOST_WAYS, MOST_QUERIES = 5, 50, 10
MOST_SUPPORT, MOST_PER_CLASS = 500, 100
MOST_LEAVES = 392
# The paper's head changes its settings after 12 and 30 ways, so it needs no further programs.
_WAYS, _SUPPORTS = (range(LEAST_WAYS, 13), range(13, 31), range(31, MOST_WAYS + 1)), (128, 500)
_MOST_IMAGES = MOST_SUPPORT + MOST_WAYS * MOST_QUERIES

Counts = Int[np.ndarray, "episode way"]


@dataclasses.dataclass(frozen=True)
class Variable(Setting):
    """Each episode takes its classes from one pool. Results give its ways and shots as 0."""

    ways: int = 0
    shots: int = 0
    queries: int = MOST_QUERIES
    pools: tuple[tuple[int, ...], ...] = dataclasses.field(default=(), repr=False)
    whole_pools: bool = False  # Whether an episode takes as many of its pool's classes as it can.
    sampler: ClassVar[str] = "meta_dataset"
    varies: ClassVar[bool] = True

    def __str__(self) -> str:
        return "Meta-Dataset"

    @property
    def cells(self) -> tuple[str, str]:
        return "variable", "variable"

    @property
    def paddings(self) -> list[Padding]:
        return [
            Padding(ways, size, ways[-1] * MOST_QUERIES) for ways in _WAYS for size in _SUPPORTS
        ]

    def within(self, dataset: Dataset) -> "Variable":
        """The pools are the nodes of a hierarchy, or alphabets, or else all classes as one."""
        self.check(dataset)
        places = {name: place for place, name in enumerate(dataset.classes)}
        spans = {tuple(sorted(places[n] for n in node if n in places)) for node in dataset.nodes}
        if nodes := sorted(span for span in spans if LEAST_WAYS <= len(span) <= MOST_LEAVES):
            return Variable(pools=tuple(nodes), whole_pools=True)
        alphabets = collections.defaultdict(list)
        for name, place in places.items():
            alphabets[name.rpartition("/")[0]].append(place)
        usable = min(map(len, alphabets.values())) >= LEAST_WAYS
        return Variable(
            pools=tuple(map(tuple, alphabets.values() if usable else [places.values()]))
        )

    def check(self, dataset: Dataset) -> None:
        if len(dataset.classes) < LEAST_WAYS:
            raise InputError(
                f"{self} episodes need {LEAST_WAYS} classes, but {dataset.title} has "
                f"{len(dataset.classes)}."
            )
        if short := [name for name, members in dataset.classes.items() if len(members) < 2]:
            raise InputError(
                f"{self} episodes need 2 images of every class, but {dataset.title} has only one "
                f"of {some(map(repr, short), 20)}."
            )

    def sample(self, sizes: Int[np.ndarray, " class"], seed: int, numbers: range) -> Episodes:
        """Pads to the largest size. Real classes and images come first."""
        bits = random_bits([seed, 0, 0], numbers, 5 + 2 * MOST_WAYS + _MOST_IMAGES)
        cuts = np.cumsum([2, 2, MOST_WAYS, 1 + MOST_WAYS])
        seeds, for_ways, for_classes, for_shots, for_images = np.hsplit(bits, cuts)
        classes, real = self._classes(for_ways, for_classes)
        queries, shots = _counts(sizes[classes] * real, (for_shots >> 11) / 2**53)
        images = _images(for_images, sizes[classes], queries + shots)
        first = (np.cumsum(sizes) - sizes)[classes]
        starts = np.cumsum(queries + shots, 1) - queries - shots

        def part(counts: Counts, offsets: Counts, size: int) -> list[np.ndarray]:
            episode, way, rank = entries(counts)
            mask = np.arange(size) < counts.sum(1, keepdims=True)
            rows, labels = np.zeros((2, *mask.shape), np.int32)
            rows[mask] = first[episode, way] + images[episode, offsets[episode, way] + rank]
            labels[mask] = way
            return [np.where(mask, rows, rows[:, :1]), labels, mask]

        support = part(shots, starts, MOST_SUPPORT)
        asked = part(queries, starts + shots, MOST_WAYS * MOST_QUERIES)
        return Episodes._make([*support, *asked, real, seeds.astype(np.uint32)]).shuffled()

    def _classes(self, for_ways: np.ndarray, for_classes: np.ndarray) -> tuple[Counts, np.ndarray]:
        lengths = np.array([len(pool) for pool in self.pools])
        pool = (for_ways[:, 0] % len(lengths)).astype(int)
        ways = np.minimum(lengths[pool], MOST_WAYS)
        if not self.whole_pools:
            ways = LEAST_WAYS + (for_ways[:, 1] >> 1).astype(int) % (ways - LEAST_WAYS + 1)
        real = np.arange(MOST_WAYS) < ways[:, None]
        picks = without_replacement(for_classes.T, lengths[pool]).T * real
        return np.concatenate(self.pools)[(np.cumsum(lengths) - lengths)[pool, None] + picks], real


def _counts(sizes: Counts, uniform: np.ndarray) -> tuple[Counts, Counts]:
    """Each class's queries and shots, by the paper's formulas. Padding has the size 0."""
    real = sizes > 0
    queries = (sizes // 2).min(1, keepdims=True, where=real, initial=MOST_QUERIES) * real
    spare = sizes - queries
    offers = (uniform[:, :1] * np.minimum(spare, MOST_PER_CLASS)).astype(int) + real
    beyond_one = np.minimum(offers.sum(1), MOST_SUPPORT) - real.sum(1)
    weights = sizes * 4 ** (uniform[:, 1:] - 0.5)
    shares = weights / weights.sum(1, keepdims=True)
    return queries, np.minimum((shares * beyond_one[:, None]).astype(int) + 1, spare)


def _images(bits: UInt64[np.ndarray, "episode image"], sizes: Counts, counts: Counts) -> np.ndarray:
    """Draws distinct images of each class, and lists them class after class."""
    images, starts = np.zeros(bits.shape, np.int32), np.cumsum(counts, 1) - counts
    # Decoding takes the square of the longest draw, so draws of like length go together.
    for longest in 2 ** np.arange(1, _MOST_IMAGES.bit_length()):
        episode, way = np.nonzero((longest // 2 < counts) & (counts <= longest))
        if len(episode):
            rank = np.arange(longest)[:, None].repeat(len(episode), 1)
            wanted = rank < counts[episode, way]
            rows, places = (
                np.broadcast_to(episode, rank.shape),
                starts[episode, way] + rank * wanted,
            )
            picks = without_replacement(bits[rows, places], sizes[episode, way])
            images[rows[wanted], places[wanted]] = picks[wanted]
    return images
