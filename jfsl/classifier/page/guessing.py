"""Ridge on the labels so far: a quick fit for the guesses, and a full one for the review."""

import functools
import threading
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jfsl.classifier import related
from jfsl.classifier.fitting import Choices, fit_features
from jfsl.classifier.model import Model
from jfsl.classifier.page.pile import Pile
from jfsl.classifier.solver import PaddedSolver, check_task, probabilities
from jfsl.features.extraction import read_features
from jfsl.features.network import load_networks
from jfsl.learners.registry import LEARNERS

_RIDGE = LEARNERS["ridge"]
_ENOUGH = 1000  # Held-out photos. Further folds would only delay the figure.


class Labelled(NamedTuple):
    """The labelled photos that are ready."""

    numbers: tuple[int, ...]
    labels: tuple[str, ...]
    groups: tuple[str | None, ...]


class Guesses(NamedTuple):
    classes: list[str]
    chances: Float[np.ndarray, "ready way"]


class Guesser:
    def __init__(self, pile: Pile) -> None:
        self._pile, self._lock = pile, threading.Lock()
        self._fitted: Labelled | None = None

    def guesses(self, labelled: Labelled) -> Guesses | None:
        """For all photos that are ready. It needs two classes."""
        if len(set(labelled.labels)) < 2:
            return None
        with self._lock:
            if labelled != self._fitted:
                classes, labels = np.unique(labelled.labels, return_inverse=True)
                self._linear = self._fit(
                    self._pile.rows[list(labelled.numbers)], labels, len(classes)
                )
                self._guesses = Guesses(classes.tolist(), np.zeros((0, len(classes)), np.float32))
                self._fitted = labelled
            (weights, bias), known = self._linear, self._guesses.chances
            if len(new := self._pile.rows[len(known) : self._pile.ready]):
                chances = probabilities((weights.T @ new.T).T + bias)
                self._guesses = self._guesses._replace(chances=np.vstack([known, chances]))
            return self._guesses

    def compile_for(self, examples: int, ways: int) -> None:
        """So that no key press waits for the compiler."""
        self._solver(examples, ways).compile()

    def reviewed(self, labelled: Labelled) -> Model:
        """What `fit` would make of these labels."""
        pile, numbers = self._pile, labelled.numbers
        files, keys = [pile.files[number] for number in numbers], pile.keys(numbers)
        features = read_features([*pile.networks, *self._thumbnails], files, keys)
        thumbnails = np.asarray(features.pop(related.THUMBNAILS.name))
        choices = Choices(method=_RIDGE, enough=_ENOUGH, padded=True)
        return fit_features(features, labelled.labels, choices, labelled.groups, thumbnails)

    def unfamiliar(self, model: Model) -> Bool[np.ndarray, " ready"]:
        scales = np.repeat(model.shares**0.5, list(self._pile.widths.values())).astype(np.float32)
        scaled = model.familiarity._replace(centroids=model.familiarity.centroids * scales)
        return scaled.unfamiliar(self._pile.rows[: self._pile.ready])

    @functools.cached_property
    def _thumbnails(self) -> Any:
        return load_networks(related.THUMBNAILS)

    def _solver(self, examples: int, ways: int) -> PaddedSolver:
        return PaddedSolver(_RIDGE, self._pile.widths, ways, self._pile.trusted, examples)

    def _fit(
        self, rows: np.ndarray, labels: np.ndarray, ways: int
    ) -> tuple[np.ndarray, np.ndarray]:
        check_task(_RIDGE, len(self._pile.widths), ways, len(rows))
        solver, ends = self._solver(len(rows), ways), np.cumsum(list(self._pile.widths.values()))
        support = solver.adopt(tuple(np.hsplit(rows, ends[:-1])))
        state = solver.fit(support, labels.astype(np.int32), np.ones(len(rows), bool))
        linear = jax.device_get(state["state"])
        return linear.weights[:, :ways], linear.bias[:ways]
