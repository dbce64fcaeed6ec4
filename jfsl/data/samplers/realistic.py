"""Episodes whose queries are imbalanced (Veilleux et al. 2021), or partly of unknown classes.

They have the classes and the support set of the plain episode with the same number.
"""

import dataclasses
import math

import numpy as np
from jaxtyping import Float, Int, UInt64

from jfsl.data.dataset import Dataset
from jfsl.data.samplers.episodes import (
    UNKNOWN,
    Episodes,
    Setting,
    entries,
    without_replacement,
)
from jfsl.errors import InputError

Counts = Int[np.ndarray, "episode way"]


@dataclasses.dataclass(frozen=True)
class Realistic(Setting):
    def __str__(self) -> str:
        parts = [super().__str__(), *[f"imbalance {self.imbalance:g}"] * bool(self.imbalance)]
        return ", ".join(parts + [f"{self.unknown} unknown"] * bool(self.unknown))

    def check(self, dataset: Dataset) -> None:
        if not 0 <= self.imbalance < math.inf or self.unknown < 0:
            raise InputError(
                "The imbalance and the number of unknown classes must be positive, or 0 for none, "
                f"not {self.imbalance} and {self.unknown}."
            )
        super().check(dataset)
        if self.ways + self.unknown > len(dataset.classes):
            raise InputError(
                f"{self.ways} ways and {self.unknown} unknown classes need "
                f"{self.ways + self.unknown} classes, but {dataset.title} has "
                f"{len(dataset.classes)}. Ask for fewer of either."
            )

    def check_classes(self, dataset: Dataset) -> None:
        """Under imbalance a class may be small, as long as any others make up for it."""
        room = np.sort(dataset.sizes)[: self.ways] - self.shots
        enough = room[0] >= 0 and room.sum() >= self.ways * self.queries
        if not (
            self.imbalance and enough and (not self.unknown or room[0] + self.shots >= self.queries)
        ):
            super().check_classes(dataset)

    def remark(self, dataset: Dataset) -> str:
        room = int(np.median(dataset.sizes)) - self.shots
        if not self.imbalance or room >= 2 * self.queries:
            return ""
        return (
            f"At {self.shots} shot(s), a typical class of {dataset.name} has only {room} images "
            f"left for queries. That limits the imbalance of {self.queries} queries a class."
        )

    def sample(self, sizes: Int[np.ndarray, " class"], seed: int, numbers: range) -> Episodes:
        ways, count, starts = self.ways, len(numbers), np.cumsum(sizes) - sizes
        further = self.rounds(seed, numbers, 2, ways, stream=1)
        counts, plain = np.full((count, ways), self.queries), self.rounds(seed, numbers, 2, ways)
        unknown = self.rounds(seed, numbers, 1 + self.queries, self.unknown, stream=2)
        classes = without_replacement(np.vstack([plain[1].T, unknown[0].T]), np.array(len(sizes))).T
        known, others = np.hsplit(classes, [ways])
        if self.imbalance:
            shares = _log_dirichlet(self.imbalance, further)
            counts = apportion(shares, sizes[known] - self.shots, ways * self.queries)

        bits = self.rounds(seed, numbers, 2 + self.shots + counts.max(), ways)
        images = starts[known] + without_replacement(bits[2:], sizes[known])
        episode, way, rank = entries(counts)
        strangers = starts[others] + without_replacement(unknown[1:], sizes[others])
        queries = images[self.shots + rank, episode, way].reshape(count, -1)
        queries = np.hstack([queries, strangers.swapaxes(0, 1).reshape(count, -1)])
        labels = np.full(queries.shape, UNKNOWN, np.int32)
        labels[:, : ways * self.queries] = way.reshape(count, -1)
        return self.episodes(images[: self.shots], queries, labels, plain[0, :, :2])


def _log_dirichlet(
    alpha: float, bits: UInt64[np.ndarray, "2 episode way"]
) -> Float[np.ndarray, "episode way"]:
    """Up to a constant. For a small α, the gamma variates themselves would underflow."""
    from scipy.special import gammaincinv  # It is slow to import.

    first, second = ((bits >> 12) + 0.5) / 2**52
    return np.log(gammaincinv(alpha + 1, first)) + np.log(second) / alpha


def apportion(log_shares: Float[np.ndarray, "episode way"], room: Counts, total: int) -> Counts:
    """Whole numbers in those proportions. A class gives at most its room, and others the rest."""
    full, wanted = np.zeros(room.shape, bool), np.zeros(room.shape)
    for _ in range(room.shape[1]):
        free = np.where(full, -1e300, log_shares)
        shares = np.exp(free - free.max(1, keepdims=True))
        rest = total - (room * full).sum(1, keepdims=True)
        wanted = np.where(full, room, rest * shares / shares.sum(1, keepdims=True))
        if not (over := wanted > room + 1e-9).any():
            break
        full |= over
    counts = np.floor(wanted + 1e-9).astype(int)
    # The largest remainders get one more.
    ranks = np.argsort(np.where(counts < room, counts - wanted, 1), kind="stable").argsort()
    return counts + (ranks < total - counts.sum(1, keepdims=True))
