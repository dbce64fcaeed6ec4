"""FewShotClassifier: scikit-learn's interface to the sweeps' learners."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from jfsl.data.folders import read_folder
from jfsl.data.sources import image_sources
from jfsl.errors import InputError
from jfsl.features.extraction import features_of
from jfsl.learners.base import Blocks
from jfsl.prediction import saved
from jfsl.prediction.embedder import recorded_choices
from jfsl.prediction.model import Model, fit_features, fit_images


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies photos from a few examples of each class.

    Args:
        extractors: As for `jfsl.extract`. By default, dinov2_small and resnet18.
        method: Any method of the sweeps, `package.module:name`, or a `Learner`.
        view: "whole" sees all of a photo; "crop" sees the papers' centre crop.

    Attributes:
        classes_: The labels, sorted, in the order of `predict_proba`'s columns.
        extractor_shares_: How much each extractor counts, by name. They sum to 1.
    """

    def __init__(self, extractors: Any = None, method: Any = "ridge", view: str = "whole") -> None:
        self.extractors = extractors
        self.method = method
        self.view = view

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fits a folder of class folders, or images or stored features `X` with labels `y`."""
        if y is None:
            X, y = _labelled_folder(X)
        if _is_features(X):
            return self._adopt(fit_features(X, y, self.method)[0])
        sources = image_sources(X)
        return self._adopt(fit_images(sources, y, self.method, self.extractors, self.view)[0])

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        blocks = self._blocks(X)
        return self.model_.probabilities(blocks)

    def is_unfamiliar(self, X: Any) -> np.ndarray:
        """Whether each image is like none of the examples."""
        blocks = self._blocks(X)
        return self.model_.unfamiliar(blocks)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy on a folder of class folders, or on `X` with labels `y`."""
        if y is None:
            X, y = _labelled_folder(X)
        return float(super().score(X, y, sample_weight))

    def save(self, path: str | os.PathLike[str]) -> None:
        check_is_fitted(self)
        saved.save(self.model_, Path(path).expanduser())

    @classmethod
    def load(cls, path: str | os.PathLike[str], extractors: Any = None, method: Any = None) -> Self:
        """Opens a saved classifier. Pass any extractor or method of your own that it uses."""
        model = saved.load(Path(path).expanduser(), extractors, method)
        choices = tuple(recorded_choices(model.extractors, extractors)) or None
        method = model.solver.method.name if method is None else method
        return cls(choices, method, model.view or "whole")._adopt(model)

    def _adopt(self, model: Model) -> Self:
        self.model_ = model
        self.classes_ = model.classes
        self.extractor_shares_ = dict(zip(model.solver.widths, model.shares.tolist(), strict=True))
        return self

    def _blocks(self, X: Any) -> Blocks:
        check_is_fitted(self)
        if self.model_.networks and not isinstance(X, Mapping):
            X = features_of(self.model_.networks, image_sources(X))
        elif not _is_features(X):
            raise InputError("This classifier was fitted on stored features, and takes only those.")
        return self.model_.blocks_of(X)


def _labelled_folder(folder: Any) -> tuple[list[Path], np.ndarray]:
    if not isinstance(folder, str | os.PathLike):
        raise InputError("Give labels, or a folder of class folders.")
    dataset = read_folder(Path(folder).expanduser())
    return dataset.examples, dataset.labels


def _is_features(X: Any) -> bool:
    """Named blocks, or one row of numbers per example."""
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], list | tuple | np.ndarray) and np.ndim(X[0]) == 1
    return isinstance(X, Mapping) or (np.ndim(X) == 2 and np.asarray(X).dtype.kind in "fiub")
