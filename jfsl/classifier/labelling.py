"""Labels any number of files, a page at a time, carrying on past those that cannot be read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from jfsl.classifier.model import Model, row_keys
from jfsl.data.examples import ImageSource
from jfsl.errors import InputError
from jfsl.features.extraction import embed
from jfsl.features.identity import identify

_PAGE = 256


class Prediction(NamedTuple):
    path: str
    best: tuple[tuple[str, float], ...] = ()  # Labels and their probabilities, the likeliest first.
    unfamiliar: bool = False
    error: str = ""
    key: bytes = b""
    is_example: bool = False  # Whether the classifier was fitted on it.


def label_files(model: Model, files: Sequence[ImageSource], top: int) -> Iterator[Prediction]:
    """Embeds into the cache first, so that a run that is cut off resumes from there."""
    if not model.networks:
        raise InputError("This classifier was fitted on stored features, and cannot take images.")
    outcomes: list[Any] = identify(files)
    readable = [i for i, outcome in enumerate(outcomes) if isinstance(outcome, bytes)]
    done = embed(model.networks, [files[i] for i in readable], [outcomes[i] for i in readable])
    known = set(model.example_keys)
    for start in range(0, len(files), _PAGE):
        page = [done.failures.get(outcome, outcome) for outcome in outcomes[start : start + _PAGE]]
        keys = [outcome for outcome in page if isinstance(outcome, bytes)]
        blocks = tuple(network.store.read(keys) for network in model.networks) if keys else ()
        labelled = label_rows(model, blocks, [""] * len(keys), top)
        for file, outcome in zip(files[start : start + _PAGE], page, strict=True):
            if isinstance(outcome, bytes):
                own = next(labelled)
                is_example = own.is_example or outcome in known
                yield own._replace(path=str(file), key=outcome, is_example=is_example)
            else:
                yield Prediction(str(file), error=str(outcome))


def label_rows(
    model: Model, blocks: PyTree, names: Sequence[str], top: int
) -> Iterator[Prediction]:
    known = set(model.example_rows)
    for start in range(0, len(names), _PAGE):
        page = tuple(block[start : start + _PAGE] for block in blocks)
        rows = zip(
            names[start : start + _PAGE],
            model.probabilities(page),
            model.unfamiliar(page),
            row_keys(page),
            strict=True,
        )
        for name, chances, unfamiliar, key in rows:
            order = np.argsort(-chances, kind="stable")[:top]
            best = tuple((str(model.classes[c]), float(chances[c])) for c in order)
            yield Prediction(name, best, bool(unfamiliar), is_example=key in known)
