"""What holding examples out says about a support set."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jfsl.prediction.model import Examples
from jfsl.prediction.solver import Solver, probabilities

MAX_FOLDS = 5
_SUSPICIOUS_ODDS = 10  # Of another class against an example's own.


class Review(NamedTuple):
    rows: Int[np.ndarray, " held"]  # The examples that could be held out.
    labels: Int[np.ndarray, " held"]
    guesses: Int[np.ndarray, " held"]
    guess_probabilities: Float[np.ndarray, " held"]
    label_probabilities: Float[np.ndarray, " held"]

    @property
    def accuracy(self) -> float:
        """The mean over the classes, which stays at chance on noise however unequal they are."""
        right = self.guesses == self.labels
        return float(np.mean([right[self.labels == c].mean() for c in np.unique(self.labels)]))

    @property
    def suspects(self) -> Int[np.ndarray, " suspect"]:
        """Places in `rows` that look mislabelled, the surest first."""
        sure, own = self.guess_probabilities, self.label_probabilities
        places = np.flatnonzero((sure > 0.5) & (sure > _SUSPICIOUS_ODDS * own))
        return places[np.argsort(-sure[places], kind="stable")]


def review(solver: Solver, examples: Examples) -> Review | None:
    """Cross-validates the whole fit, tuning included, keeping near-duplicates in one fold.

    A class with one distinct example stays in every fit. If all are such, there is no review.
    """
    blocks, labels, groups = examples
    can_leave = np.bincount(labels, groups > 0)[labels] > 0
    folds = np.where(can_leave, groups % MAX_FOLDS, -1)
    parts = []
    for fold in range(folds.max() + 1):
        rows = np.flatnonzero(folds == fold)
        state = solver.fit(blocks, labels, folds != fold)
        chances = probabilities(solver.scores(state, tuple(block[rows] for block in blocks)))
        own = chances[np.arange(len(rows)), labels[rows]]
        parts.append((rows, labels[rows], chances.argmax(1), chances.max(1), own))
    return Review(*map(np.concatenate, zip(*parts, strict=True))) if parts else None
