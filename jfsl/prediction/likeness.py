"""How alike images are: near-duplicates among the examples, and photos like none of them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import connected_components

from jfsl.learners.base import Blocks
from jfsl.learners.ridge import NEAR_DUPLICATE, compress
from jfsl.runtime import programs

Points = Float[np.ndarray, "image dim"]
Labels = Int[np.ndarray, " image"]

FALSE_ALARMS = 0.05  # The share of photos of listed classes that are meant to be flagged.
_compiler = programs.Compiler()


def points(blocks: Blocks, shares: Float[np.ndarray, " block"]) -> Points:
    """Unit vectors in which each block counts by its share."""
    parts = [_compiler.in_pages(compress, block) for block in blocks]
    for part, share in zip(parts, shares, strict=True):
        part *= share**0.5
    return np.hstack(parts)


def duplicate_groups(examples: Points, labels: Labels) -> Int[np.ndarray, " image"]:
    """Numbers the groups of near-duplicates within each class from 0."""
    norms = np.einsum("id,id->i", examples, examples)
    typical = 2 * (norms.mean() - np.sum(examples.mean(0, dtype=np.float64) ** 2))
    groups = np.zeros(len(labels), int)
    for label in np.unique(labels):
        own = labels == label
        distances = norms[own] + norms[own, None] - 2 * examples[own] @ examples[own].T
        groups[own] = connected_components(distances <= NEAR_DUPLICATE * typical + 1e-6)[1]
    return groups


class Familiarity(NamedTuple):
    """A photo is unfamiliar if its cosine to every class's centroid is under a threshold."""

    centroids: Float[np.ndarray, "way dim"]
    threshold: float

    @classmethod
    def of(cls, examples: Points, labels: Labels, groups: Labels) -> "Familiarity":
        classes = range(labels.max() + 1)
        centroids = _unit(np.stack([examples[labels == label].sum(0) for label in classes]))
        cosines = examples @ centroids.T
        cosines[np.arange(len(labels)), labels] = -1
        to_others, held_out = cosines.max(1), []
        for label in classes:
            own = labels == label
            if groups[own].any():
                sums = np.zeros((groups[own].max() + 1, examples.shape[1]), np.float32)
                np.add.at(sums, groups[own], examples[own])
                to_rest = np.sum(examples[own] * _unit(sums.sum(0) - sums)[groups[own]], axis=1)
                held_out += np.maximum(to_rest, to_others[own]).tolist()
        if len(held_out) >= len(classes):
            return cls(centroids, float(np.quantile(held_out, FALSE_ALARMS, method="weibull")))
        # With one shot, all that is known is how alike photos of different classes are.
        return cls(centroids, float(np.median(to_others)))

    def unfamiliar(self, queries: Points) -> Bool[np.ndarray, " image"]:
        return (queries @ self.centroids.T).max(1) < self.threshold - 1e-5


def _unit(rows: Points) -> Points:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
