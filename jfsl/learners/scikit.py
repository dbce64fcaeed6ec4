"""Any classifier of scikit-learn as a learner. The host fits a clone of it for each episode."""

import inspect
import logging
import sys
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jfsl.errors import InputError
from jfsl.learners.base import Labels, Learner, Mask, Scores
from jfsl.runtime.hashing import digest


def as_classifier(given: Any) -> Any:
    """Takes an estimator, its class, or a function that returns one. Anything else gives None."""
    is_estimator = all(hasattr(given, name) for name in ("get_params", "fit", "predict"))
    if inspect.isfunction(given) or (is_estimator and inspect.isclass(given)):
        try:
            return as_classifier(given())
        except TypeError as error:
            raise InputError(f"Cannot call {given.__name__} without arguments: {error}") from error
    return given if is_estimator else None


def learner(classifier: Any) -> Learner:
    from sklearn.base import clone, is_classifier

    if not is_classifier(classifier):
        raise InputError(f"{type(classifier).__name__} is an estimator, but not a classifier.")

    # JAX would log the traceback of each failed fit, besides raising the error that we report.
    logging.getLogger("jax._src.callback").setLevel(logging.CRITICAL)

    def fit(params: Any, key: PRNGKeyArray, support: Array, labels: Labels, mask: Mask) -> Any:
        return jax.random.key_data(key)[0], support, labels, *mask

    def score(params: dict[str, Any], state: Any, queries: Array) -> Scores:
        own, last = clone(classifier).set_params(**params), dict[bytes, Any]()

        def on_host(_: Array, *arrays: Array) -> np.ndarray:
            *episode, asked = map(np.asarray, arrays)
            # A classifier scores its photos a page at a time, and one fit serves all of them.
            if (fitted := last.get(key := digest(*episode))) is None:
                last.clear()
                fitted = last[key] = _fitted(clone(own), *episode[:-1])
            return _scores(fitted, asked, len(episode[-1]))

        shape = jax.ShapeDtypeStruct((len(queries), len(state[-1])), np.float32)
        # The program does not show what its callback does, so a constant makes its key differ.
        identity = np.frombuffer(_identity(own), np.uint8)
        return jax.pure_callback(
            on_host, shape, identity, *state, queries, vmap_method="sequential"
        )

    return Learner(fit, score, lambda task: classifier.get_params())


def _fitted(own: Any, seed: Any, support: np.ndarray, labels: np.ndarray, real: np.ndarray) -> Any:
    unseeded = [k for k, v in own.get_params().items() if k.endswith("random_state") and v is None]
    return own.set_params(**dict.fromkeys(unseeded, int(seed))).fit(support[real], labels[real])


def _scores(fitted: Any, queries: np.ndarray, ways: int) -> np.ndarray:
    if hasattr(fitted, "predict_proba"):
        own = np.log(fitted.predict_proba(queries) + 1e-30)
    elif hasattr(fitted, "decision_function"):
        own = fitted.decision_function(queries)
        own = np.column_stack([0 * own, own]) if own.ndim == 1 else own
    else:
        own = np.zeros((len(queries), len(fitted.classes_)))
    # What it predicts stands, even where its own scores rank another class first.
    chosen = fitted.predict(queries)[:, None] == fitted.classes_
    best = np.nextafter(own.max(1, keepdims=True).astype(np.float32), np.inf)
    scores = np.full((len(queries), ways), -1e30, np.float32)
    scores[:, fitted.classes_] = np.where(chosen, best, own)
    return scores


def _identity(classifier: Any) -> bytes:
    """Of its settings, and of the code behind it and its parts."""
    import sklearn

    settings = classifier.get_params()
    parts = (
        part if inspect.isfunction(part) else type(part)
        for part in (classifier, *settings.values())
    )
    modules = {part.__module__ for part in parts}
    # Code that has no file, as in a notebook, may have been edited.
    code = [
        Path(file).read_bytes()
        if (file := getattr(sys.modules.get(name), "__file__", None))
        else uuid.uuid4().bytes
        for name in sorted(modules - {"builtins"})
    ]
    plain = {name: value for name, value in settings.items() if not hasattr(value, "get_params")}
    with sklearn.config_context(print_changed_only=False):
        text = repr((type(classifier), plain))
    arrays = (value for value in plain.values() if isinstance(value, np.ndarray))
    return digest(text, sklearn.__version__, *arrays, *code)
