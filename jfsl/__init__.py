"""Few-shot image classification in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

from jfsl.errors import InputError

if TYPE_CHECKING:
    from jfsl.api import evaluate, extract
    from jfsl.classifier.estimator import FewShotClassifier
    from jfsl.classifier.suggestions import suggest
    from jfsl.cli.process import tune_process
    from jfsl.data.images import View
    from jfsl.evaluation.results import Result
    from jfsl.learners.base import Learner
    from jfsl.models.extractors import Extractor

__all__ = [
    "Extractor",
    "FewShotClassifier",
    "InputError",
    "Learner",
    "Result",
    "View",
    "evaluate",
    "extract",
    "suggest",
    "tune_process",
]

# Importing JAX takes a second, which commands such as --help should not wait for.
_MODULES = {
    "Extractor": "models.extractors",
    "FewShotClassifier": "classifier.estimator",
    "Learner": "learners.base",
    "Result": "evaluation.results",
    "View": "data.images",
    "evaluate": "api",
    "extract": "api",
    "suggest": "classifier.suggestions",
    "tune_process": "cli.process",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jfsl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"jfsl.{_MODULES[name]}"), name)
