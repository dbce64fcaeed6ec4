"""How alike images are, and which photos are like none of the examples."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int

from jfsl.learners.base import Blocks
from jfsl.learners.ridge import compress
from jfsl.runtime import programs

Points = Float[np.ndarray, "image dim"]
Labels = Int[np.ndarray, " image"]

FALSE_ALARMS = 0.05  # The share of photos of listed classes that are meant to be flagged.
# For a class of one example, the threshold is this quantile of the cosines between classes.
LONE_QUANTILE = 0.15
_compiler = programs.Compiler()


def points(blocks: Blocks, shares: Float[np.ndarray, " block"]) -> Points:
    """Unit vectors in which each block counts by its share."""
    ends = np.cumsum([block.shape[1] for block in blocks])
    result = np.empty((len(blocks[0]), ends[-1]), np.float32)
    for part, block, share in zip(np.hsplit(result, ends[:-1]), blocks, shares, strict=True):
        _compiler.in_pages(compress, block, out=part)
        part *= share**0.5
    return result


class Familiarity(NamedTuple):
    """A photo is unfamiliar if its cosine to each class's centroid is under a threshold."""

    centroids: Float[np.ndarray, "way dim"]
    thresholds: Float[np.ndarray, " way"]

    @classmethod
    def of(cls, examples: Points, labels: Labels, groups: Labels) -> "Familiarity":
        centroids = _unit(_sums(examples, labels))
        cosines = examples @ centroids.T
        cosines[np.arange(len(labels)), labels] = -1
        to_others, counts = cosines.max(1), np.bincount(labels)
        held_out = np.full(len(labels), np.nan)
        for own in (np.flatnonzero(labels == label) for label in range(len(counts))):
            if (numbers := np.unique(groups[own], return_inverse=True)[1]).any():
                sums = _sums(examples[own], numbers)
                rest = _unit(np.subtract(sums.sum(0), sums, out=sums))
                to_rest = np.einsum("id,id->i", examples[own], rest[numbers])
                held_out[own] = np.maximum(to_rest, to_others[own])
        # Each class has an equal say, so that a large one does not set the bar for the others.
        known, weights = ~np.isnan(held_out), 1 / counts[labels]
        lone = _quantile(to_others, weights, LONE_QUANTILE)
        if not known.any():
            return cls(centroids, np.full(len(counts), lone))
        usual = _quantile(held_out[known], weights[known], FALSE_ALARMS)
        if known.all():
            return cls(centroids, np.full(len(counts), usual))
        several = (np.bincount(labels, known) > 0) & (known.sum() >= 1 / FALSE_ALARMS - 1)
        return cls(centroids, np.where(several, usual, min(lone, usual)))

    def unfamiliar(self, queries: Points) -> Bool[np.ndarray, " image"]:
        return (queries @ self.centroids.T < self.thresholds - 1e-5).all(1)


def _quantile(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    """With equal weights it is Weibull's, which a new value falls under with that probability."""
    order = np.argsort(values)
    places = np.cumsum(weights[order]) / (weights.sum() + weights.mean())
    # A handful of values reaches no low quantile, so the line goes on below the least of them.
    least = values.min() - (1 - values.min()) * places[0] / 2 * (len(values) < 10)
    return float(np.interp(share, np.r_[0, places], np.r_[least, values[order]]))


def _sums(rows: Points, numbers: Labels) -> Points:
    ones = np.ones(len(rows), np.float32)
    return scipy.sparse.csr_array((ones, (numbers, np.arange(len(rows))))) @ rows


def _unit(rows: Points) -> Points:
    rows /= np.maximum(np.sqrt(np.einsum("id,id->i", rows, rows)), 1e-12)[:, None]
    return rows
