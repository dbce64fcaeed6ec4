"""From probabilities to decisions: the classes' shares, and which photos need a review."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Bool, Float

from jfsl.classifier import class_shares
from jfsl.classifier.class_shares import Chances, Shares
from jfsl.classifier.model import Model
from jfsl.classifier.review import Review
from jfsl.errors import InputError

RISK = 0.05  # That the held-out examples flatter a threshold.


class Rule(NamedTuple):
    factors: Shares | None  # See `class_shares.adjust`.
    least: Float[np.ndarray, " way"]  # The probability from which a label of each class is kept.
    shortfall: str = ""  # Why no label can be kept.

    def adjust(self, chances: Chances) -> Chances:
        return chances if self.factors is None else class_shares.adjust(chances, self.factors)

    def review(self, adjusted: Chances, unfamiliar: Any) -> Bool[np.ndarray, "*photo"]:
        return unfamiliar | (adjusted.max(-1) < self.least[adjusted.argmax(-1)])


class Wishes(NamedTuple):
    """What a user asks of the decisions. It is checked before any photo is read."""

    shares: Shares | None = None
    estimates: bool = False
    min_accuracy: float | None = None

    @classmethod
    def of(cls, model: Model, shares: class_shares.Given, min_accuracy: float | None) -> "Wishes":
        method = model.solver.method
        if method.learner.transductive and not (shares is None and min_accuracy is None):
            raise InputError(
                f"{method.name} estimates the classes' shares itself, and has no held-out scores "
                "for whole folders. For shares or a minimum accuracy, fit with another method."
            )
        if min_accuracy is not None:
            if not 0 < min_accuracy < 1:
                raise InputError(
                    f"The minimum accuracy is between 0 and 1, as in 0.95, not {min_accuracy:g}."
                )
            model.examples_for("A minimum accuracy")
        if shares is None or shares == class_shares.ESTIMATE:
            return cls(None, shares is not None, min_accuracy)
        return cls(class_shares.parse(shares, model.classes), False, min_accuracy)

    def rule(self, model: Model, chances: Chances) -> Rule:
        """Only an estimate of the shares looks at the photos' `chances`."""
        shares, factors = self.shares, None
        if self.estimates:
            shares = class_shares.estimate(chances, _assumed(model))
        if shares is not None:
            factors = shares / _assumed(model)
        rule = Rule(factors, np.zeros(len(model.classes)))
        if self.min_accuracy is None:
            return rule
        held_out, least, count = model.review, math.inf, 0.0
        tested = np.zeros(len(model.classes), bool)
        if held_out:
            tested[held_out.labels] = True
            weights = (
                np.ones(len(held_out.rows))
                if shares is None
                else held_out.weights * shares[held_out.labels]
            )
            adjusted = held_out._replace(chances=rule.adjust(held_out.chances))
            least, count = _threshold(adjusted, weights, self.min_accuracy)
        shortfall = _shortfall(self.min_accuracy, count, shares is not None) * math.isinf(least)
        return Rule(factors, np.where(tested, least, math.inf), shortfall)


def _assumed(model: Model) -> Shares:
    """The shares that the probabilities lean to. Some methods favour their larger classes."""
    held_out, ways = model.review, len(model.classes)
    if not held_out or len(np.unique(held_out.labels)) < ways:
        return np.full(ways, 1 / ways)
    return np.maximum(held_out.weights @ held_out.chances, 1e-3 / ways)


def _threshold(held_out: Review, weights: np.ndarray, accuracy: float) -> tuple[float, float]:
    """The lowest probability above which Clopper and Pearson's bound has that accuracy.

    Also returns Kish's effective number of examples, in which a group is one trial.
    """
    order = np.argsort(-(sureness := held_out.chances.max(1)), kind="stable")
    sureness, weights = sureness[order], weights[order]
    totals, growth = collections.defaultdict[int, float](float), []
    for group, weight in zip(held_out.groups[order].tolist(), weights.tolist(), strict=True):
        growth.append(weight * (2 * totals[group] + weight))
        totals[group] += weight
    trials = weights.cumsum() ** 2 / np.cumsum(growth)
    right = (
        trials
        * np.cumsum(weights * (held_out.guesses == held_out.labels)[order])
        / weights.cumsum()
    )
    holds = scipy.special.betaincinv(right, trials - right + 1, RISK) >= accuracy
    holds &= np.diff(sureness, append=-1) < 0  # A threshold cannot part equal probabilities.
    return float(sureness[holds].min(initial=math.inf)), float(trials[-1])


def _shortfall(accuracy: float, count: float, weighted: bool) -> str:
    needed = math.ceil(math.log(RISK) / math.log(accuracy))
    has = (
        f"At these shares, the classifier's count as {count:,.0f}"
        if weighted
        else f"The classifier has {count:,.0f}"
    )
    if count >= needed:
        has += ", but too many of even its surest are wrong"
    return (
        f"Every photo needs a review. Promising {100 * accuracy:g}% takes at least {needed:,} "
        f"unrelated examples that are labelled surely and rightly when held out. {has}. Add "
        "examples, or ask for less."
    )
