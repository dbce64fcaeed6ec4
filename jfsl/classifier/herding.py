"""MaxHerding (Bae et al. 2024): picks the photos that best stand for all that are not labelled."""

from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jfsl.classifier import similarity
from jfsl.classifier.similarity import Points
from jfsl.learners import ridge
from jfsl.learners.base import Blocks

_ROWS_AT_ONCE = 256
_DUPLICATE = np.exp(-2 * ridge.NEAR_DUPLICATE)  # Two typical unit vectors are √2 apart.


def compressed(blocks: Blocks) -> Points:
    """The blocks side by side, as ridge transforms them."""
    return similarity.points(blocks, np.ones(len(blocks)))


class Herd:
    """Some photos, and the Gaussian kernel between them. Their rows are `compressed` features."""

    def __init__(self, rows: Points, widths: Mapping[str, int], trusted: frozenset[str]) -> None:
        self._mean, sizes = rows.mean(0), list(widths.values())
        self._points = rows - self._mean
        variances = np.einsum("id,id->d", self._points, self._points) / len(rows)
        spreads = np.add.reduceat(variances, np.cumsum([0, *sizes[:-1]]))
        params = ridge.RidgeParams(tuple(name in trusted for name in widths))
        weights = ridge.prior_weights(params, jnp.asarray(spreads))
        self._scales = np.repeat(np.sqrt(np.asarray(weights)), sizes)
        self._kernel = self._between(self._scaled(self._points))
        # A burst of near-duplicates counts as one photo.
        self._mass = 1 / np.count_nonzero(self._kernel > _DUPLICATE, axis=1).astype(np.float32)

    def picks(self, labelled: Points) -> Iterator[int]:
        """Yields the best photo first, until only near-duplicates of earlier ones are left."""
        covered = np.zeros(len(self._kernel), np.float32)
        for start in range(0, len(labelled), _ROWS_AT_ONCE):
            points = self._scaled(labelled[start : start + _ROWS_AT_ONCE] - self._mean)
            covered = np.maximum(covered, self._between(points).max(0))
        gains = self._gains(np.arange(len(covered)), covered, np.ones_like(covered))
        while (free := covered <= _DUPLICATE).any():
            yield (best := int(np.where(free, gains, -np.inf).argmax()))
            raised = np.maximum(covered, self._kernel[best])
            gains -= self._gains(np.flatnonzero(raised > covered), covered, raised)
            covered = raised

    def _gains(
        self, rows: Int[np.ndarray, " row"], low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        """How far each photo would raise the cover of these rows, from `low` and up to `high`."""
        gains = np.zeros(len(low))
        for own in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
            reached = self._kernel[own].clip(low[own, None], high[own, None])
            gains += self._mass[own] @ reached - self._mass[own] @ low[own]
        return gains

    def _scaled(self, centred: Points) -> Points:
        centred *= self._scales
        # The floor keeps the rounding errors of identical photos from looking like differences.
        centred /= np.maximum(np.sqrt(np.einsum("id,id->i", centred, centred)), 1e-3)[:, None]
        return centred

    def _between(self, points: Points) -> Float[np.ndarray, "point photo"]:
        kernel = points @ self._points.T
        kernel *= 2
        kernel -= np.einsum("id,id->i", points, points)[:, None]
        kernel -= np.einsum("id,id->i", self._points, self._points)
        return np.exp(kernel, out=kernel)
