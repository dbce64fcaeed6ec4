"""What holding examples out says about a support set."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jfsl.classifier.similarity import Labels
from jfsl.classifier.solver import Solver, Support, probabilities
from jfsl.learners.base import Blocks

MAX_FOLDS = 5
_SUSPICIOUS_ODDS = 10  # Of another class against an example's own.
_SATURATION = 0.05
_Z = 1.96
# The folds share their examples, so their errors vary more than those of independent trials.
_DEPENDENCE = 1.5


class HeldOut(NamedTuple):
    """The accuracy to expect on new photos, as a mean over the classes, with a 95% interval."""

    accuracy: float
    low: float
    high: float


class Review(NamedTuple):
    rows: Int[np.ndarray, " held"]  # The examples that were held out.
    labels: Int[np.ndarray, " held"]
    groups: Int[np.ndarray, " held"]
    chances: Float[np.ndarray, "held way"]  # The probabilities from the fit without each.

    @property
    def guesses(self) -> Int[np.ndarray, " held"]:
        return self.chances.argmax(1)

    @property
    def accuracy(self) -> float:
        """The mean over the classes, which stays at chance on noise however unequal they are."""
        return min(float(self.weights @ (self.guesses == self.labels)), 1)

    @property
    def weights(self) -> Float[np.ndarray, " held"]:
        """They sum to 1, and each class has an equal part."""
        weights = 1 / np.bincount(self.labels)[self.labels]
        return weights / weights.sum()

    def held_out(self, labels: Labels, groups: Labels, ways: int) -> HeldOut:
        """Wilson's interval with a group as one trial, raised by what each fold's fit lacked.

        With three groups a class, a fold has two, and scores five points below the whole fit. The
        odds of beating chance grow about as 1 / (1 / shots + `_SATURATION`).
        """
        accuracy, spread = (
            self.accuracy,
            _Z**2 * _DEPENDENCE * np.sum(np.bincount(self.groups, self.weights) ** 2),
        )
        centre = (accuracy + spread / 2) / (1 + spread)
        half = np.sqrt(spread * accuracy * (1 - accuracy) + spread**2 / 4) / (1 + spread)
        shots = np.bincount(np.unique(np.column_stack([labels, groups]), axis=0)[:, 0])
        shots = shots[shots > 1]
        in_fold = shots * (1 - 1 / np.minimum(shots, MAX_FOLDS))
        gain = np.mean((1 / in_fold + _SATURATION) / (1 / shots + _SATURATION))

        def raised(value: float) -> float:
            skill = (value - 1 / ways) / (1 - 1 / ways)
            skill *= gain / (1 + (gain - 1) * abs(skill))
            return float(np.clip(1 / ways + skill * (1 - 1 / ways), 0, 1))

        best = raised(accuracy)
        # The gain is itself a guess, so the interval runs from none of it to twice as much.
        low, high = float(np.clip(centre - half, 0, best)), max(raised(raised(centre + half)), best)
        # Rounding errors would leave a perfect score just outside its own interval.
        return HeldOut(*(round(value, 9) for value in (best, low, high)))

    @property
    def suspects(self) -> Int[np.ndarray, " suspect"]:
        """Places in `rows` that look mislabelled, the surest first."""
        sure, own = self.chances.max(1), self.chances[np.arange(len(self.rows)), self.labels]
        places = np.flatnonzero((sure > 0.5) & (sure > _SUSPICIOUS_ODDS * own))
        return places[np.argsort(-sure[places], kind="stable")]


def review(
    solver: Solver, blocks: Blocks, support: Support, labels: Labels, groups: Labels, enough: float
) -> Review | None:
    """Cross-validates the whole fit, tuning included, until `enough` groups have been held out.

    A class of one group stays in every fit. If all are such, there is no review.
    """
    folds, parts, done = _folds(labels, groups), [], 0
    for fold in range(folds.max() + 1):
        has_others = np.bincount(labels, folds != fold)[labels] > 0
        if done >= enough or not len(rows := np.flatnonzero((folds == fold) & has_others)):
            continue
        state = solver.fit(support, labels, ~((folds == fold) & has_others))
        chances = probabilities(solver.scores(state, tuple(block[rows] for block in blocks)))
        parts.append((rows, labels[rows], groups[rows], chances.astype(np.float32)))
        done += len(np.unique(groups[rows]))
    return Review(*map(np.concatenate, zip(*parts, strict=True))) if parts else None


def _folds(labels: Labels, groups: Labels) -> Int[np.ndarray, " example"]:
    """Deals each group to the fold that has the fewest groups of its classes so far."""
    pairs = np.unique(np.column_stack([groups, labels]), axis=0)
    dealt, folds = np.zeros((labels.max() + 1, MAX_FOLDS), int), []
    for classes in np.split(pairs[:, 1], np.flatnonzero(np.diff(pairs[:, 0])) + 1):
        folds.append(dealt[classes].sum(0).argmin())
        dealt[classes, folds[-1]] += 1
    return np.array(folds)[groups]
