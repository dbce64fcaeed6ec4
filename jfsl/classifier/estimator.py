"""FewShotClassifier: scikit-learn's interface to the sweeps' learners."""

import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from jfsl.classifier import adding, class_shares, saved
from jfsl.classifier.decisions import Rule, Wishes
from jfsl.classifier.embedder import recorded_specs
from jfsl.classifier.fitting import Choices, fit_features, fit_images
from jfsl.classifier.model import Model
from jfsl.data.dataset import Dataset
from jfsl.data.features import Block
from jfsl.data.prompts import Prompts, split_names
from jfsl.data.readers.stored import is_features, read_blocks
from jfsl.data.sources import image_sources, open_path
from jfsl.errors import InputError, some
from jfsl.features.extraction import features_of
from jfsl.learners.base import Blocks
from jfsl.storage.paths import as_path

_ENOUGH = 2000  # So many held-out groups fix the accuracy to two points. Further folds are skipped.


class FewShotClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """Classifies photos from a few examples of each class.

    Args:
        extractors: As for `jfsl.extract`. By default, the preset's.
        method: Any method of the sweeps, `package.module:name`, or a `Learner`. By default, the
            preset's.
        view: "whole" sees all of a photo; "crop" sees the papers' centre crop.
        preset: "fast", "default" or "best". Only "best" reads the classes' names, so it is also the
            default wherever those are needed.
        prompts: Templates with `{}` for a class's name, a dictionary of each class's descriptions,
            or a CSV file of those.

    Attributes:
        classes_: The labels, sorted, in the order of `predict_proba`'s columns.
        extractor_shares_: How much each extractor counts, by name. They sum to 1.
        held_out_: The `accuracy` to expect, and the `low` and `high` ends of its 95% interval, from
            0 to 1. It is None if no class has two unrelated examples.
    """

    def __init__(
        self,
        extractors: Any = None,
        method: Any = None,
        view: str = "whole",
        preset: str | None = None,
        prompts: Prompts = None,
    ) -> None:
        self.extractors = extractors
        self.method = method
        self.view = view
        self.preset = preset
        self.prompts = prompts

    def fit(self, X: Any = None, y: Any = None, groups: Any = None, classes: Any = None) -> Self:
        """Fits class folders or a CSV of labels, or images or stored features `X` with labels `y`.

        Examples with the same value in `groups`, such as a patient, are held out together.
        `classes` names further classes, which need no example. With it, `X` may be left out.
        """
        further = _names(classes)
        choices = Choices(
            self.preset, self.extractors, self.method, self.view, further, self.prompts, _ENOUGH
        )
        if X is None and further:
            return self._adopt(fit_images([], [], choices))
        X, y, groups = _examples(X, y, groups)
        if is_features(X):
            return self._adopt(fit_features(self._checked(X, reset=True), y, choices, groups))
        return self._adopt(fit_images(image_sources(X), y, choices, groups))

    def partial_fit(
        self, X: Any = None, y: Any = None, classes: Any = None, groups: Any = None
    ) -> Self:
        """Adds examples or classes to a fitted or loaded classifier, without the earlier photos.

        It takes what `fit` takes, and fits again on all examples. An example that the classifier
        has already is not added twice, but takes its new label.
        """
        if not hasattr(self, "model_"):
            return self.fit(X, y, groups, classes)
        model, further = self.model_, _names(classes)
        if X is None and further:
            return self._adopt(adding.add_classes(model, further, _ENOUGH))
        X, y, groups = _examples(X, y, groups, model.classes.astype(str).tolist())
        more = adding.More(y, groups, further, _ENOUGH)
        if model.networks and not isinstance(X, Mapping):
            return self._adopt(adding.add_images(model, image_sources(X), more))
        return self._adopt(adding.add_features(model, self._blocks(X), more))

    def transform(self, X: Any) -> np.ndarray:
        """Each image's features, with the extractors side by side as in `extractor_shares_`."""
        return np.hstack(self._blocks(X))

    def predict(self, X: Any, shares: class_shares.Given = None) -> np.ndarray:
        """The most likely class of each image, or of each row of stored features."""
        best = self.predict_proba(X, shares).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any, shares: class_shares.Given = None) -> np.ndarray:
        """Each class's probability for each image, with the columns in the order of `classes_`.

        `shares` says how common the classes are among the images, as `{"good": 0.9}` does. With
        "estimate", that is estimated from `X`. A column's sum is then its class's estimated count.
        """
        rule, _, chances = self._decide(X, shares)
        return rule.adjust(chances)

    def needs_review(
        self, X: Any, min_accuracy: float, shares: class_shares.Given = None
    ) -> np.ndarray:
        """Which images to check, so that the labels of the others have this accuracy.

        If the held-out examples cannot promise that, it marks all images and warns with the reason.
        """
        rule, blocks, chances = self._decide(X, shares, min_accuracy)
        if rule.shortfall:
            warnings.warn(rule.shortfall, stacklevel=2)
        return rule.review(rule.adjust(chances), self.model_.unfamiliar(blocks))

    def is_unfamiliar(self, X: Any) -> np.ndarray:
        """Whether each image is like none of the examples."""
        blocks = self._blocks(X)
        return self.model_.unfamiliar(blocks)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy on class folders or a CSV of labels, or on `X` with labels `y`."""
        if y is None:
            check_is_fitted(self)
            known = [str(label) for label in self.classes_]
            dataset = _labelled(X, known)
            if not dataset.classes.keys() & known:
                found = some(dataset.classes)
                raise InputError(f"{X} has the classes {found}; the classifier has {some(known)}.")
            guesses = self.predict(_content(dataset)).astype(str)
            return float(np.average(guesses == dataset.labels, weights=sample_weight))
        return float(super().score(X, y, sample_weight))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which holds no photos and no code."""
        check_is_fitted(self)
        saved.save(self.model_, Path(path).expanduser())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes one ONNX file, which runs without jfsl, after checking it against `predict`."""
        from jfsl.classifier.export import export  # The converter takes seconds to import.

        check_is_fitted(self)
        export(self.model_, Path(path).expanduser())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    @classmethod
    def load(cls, path: str | os.PathLike[str], extractors: Any = None, method: Any = None) -> Self:
        """Opens a saved classifier. Pass any extractor or method of your own that it uses."""
        model = saved.load(Path(path).expanduser(), extractors, method)
        given = tuple(spec.given for spec in recorded_specs(model.extractors, extractors)) or None
        method = model.solver.method.name if method is None else method
        return cls(given, method, model.view or "whole")._adopt(model)

    def _adopt(self, model: Model) -> Self:
        self.model_ = model
        self.classes_, self.held_out_ = model.classes, model.held_out
        self.extractor_shares_ = dict(zip(model.solver.widths, model.shares.tolist(), strict=True))
        return self

    def _decide(
        self, X: Any, shares: class_shares.Given, min_accuracy: float | None = None
    ) -> tuple[Rule, Blocks, np.ndarray]:
        check_is_fitted(self)
        wishes = Wishes.of(self.model_, shares, min_accuracy)
        blocks = self._blocks(X)
        chances = self.model_.probabilities(blocks)
        return wishes.rule(self.model_, chances), blocks, chances

    def _blocks(self, X: Any) -> Blocks:
        check_is_fitted(self)
        if self.model_.networks and not isinstance(X, Mapping):
            X = features_of(self.model_.networks, image_sources(X), cache_arrays=False)
        elif not is_features(X):
            raise InputError(
                "This classifier was fitted on stored features, and takes only those. Reshape your "
                "data to one row per example."
            )
        return self.model_.blocks_of(self._checked(X, reset=False))

    def _checked(self, X: Any, reset: bool) -> Any:
        """One table gets scikit-learn's own checks."""
        if isinstance(X, Mapping) and not scipy.sparse.issparse(X):  # Some are dictionaries too.
            return X
        try:
            return Block.of(validate_data(self, X, reset=reset), getattr(X, "spec", None))
        except ValueError as error:
            raise InputError(str(error)) from error


def _names(classes: Any) -> list[Any]:
    if isinstance(classes, str):
        return split_names(classes)
    return [] if classes is None else list(classes)


def _examples(X: Any, y: Any, groups: Any, known: Collection[str] = ()) -> tuple[Any, Any, Any]:
    if y is None:
        dataset = _labelled(X, known)
        groups = dataset.groups_of(dataset.examples) if groups is None else groups
        return _content(dataset), dataset.labels, groups
    if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
        column_or_1d(y, warn=True)
    return X, y, groups


def _labelled(source: Any, known: Collection[str] = ()) -> Dataset:
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "Give labels, or a folder of class folders, or a CSV of labels. Anything else "
            "requires y to be passed, but the target y is None."
        )
    return open_path(as_path(source), known)


def _content(dataset: Dataset) -> Any:
    return read_blocks(dataset) if dataset.blocks else dataset.examples
