"""Labels any number of files, a page at a time, carrying on past those that cannot be read."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from jfsl.classifier.decisions import Rule, Wishes
from jfsl.classifier.model import Model, row_keys
from jfsl.data.examples import ImageSource
from jfsl.features.extraction import embed
from jfsl.features.identity import Outcome, identify
from jfsl.features.network import Network

_PAGE, _TRANSDUCTIVE_PAGE = 256, 20_000


class Prediction(NamedTuple):
    path: str
    best: tuple[tuple[str, float], ...] = ()  # Labels and their probabilities, the likeliest first.
    unfamiliar: bool = False
    error: str = ""
    key: bytes = b""
    is_example: bool = False  # Whether the classifier was fitted on it.
    chances: Any = None  # Of every class.
    review: bool = False


def embed_readable(networks: Sequence[Network], files: Sequence[ImageSource]) -> list[Outcome]:
    """Gives each image's key in the networks' stores, or why it cannot be read."""
    outcomes: list[Any] = identify(files)
    readable = [i for i, outcome in enumerate(outcomes) if isinstance(outcome, bytes)]
    done = embed(networks, [files[i] for i in readable], [outcomes[i] for i in readable])
    return [done.failures.get(outcome, outcome) for outcome in outcomes]


def label_files(model: Model, files: Sequence[ImageSource]) -> Iterator[Prediction]:
    """Embeds into the cache first, so that a run that is cut off resumes from there."""
    model.require_networks()
    outcomes = embed_readable(model.networks, files)
    known, size = set(model.example_keys), _page_size(model)
    for start in range(0, len(files), size):
        page = outcomes[start : start + size]
        keys = [outcome for outcome in page if isinstance(outcome, bytes)]
        blocks = tuple(network.store.read(keys) for network in model.networks) if keys else ()
        labelled = label_rows(model, blocks, [""] * len(keys))
        for file, outcome in zip(files[start : start + size], page, strict=True):
            if isinstance(outcome, bytes):
                own = next(labelled)
                is_example = own.is_example or outcome in known
                yield own._replace(path=str(file), key=outcome, is_example=is_example)
            else:
                yield Prediction(str(file), error=str(outcome))


def label_rows(model: Model, blocks: PyTree, names: Sequence[str]) -> Iterator[Prediction]:
    known, size = set(model.example_rows), _page_size(model)
    for start in range(0, len(names), size):
        page = tuple(block[start : start + size] for block in blocks)
        rows = zip(
            names[start : start + size],
            model.probabilities(page),
            model.unfamiliar(page),
            row_keys(page),
            strict=True,
        )
        for name, chances, unfamiliar, key in rows:
            yield Prediction(name, (), bool(unfamiliar), is_example=key in known, chances=chances)


def decided(
    model: Model, predictions: Iterable[Prediction], wishes: Wishes, top: int = 1
) -> tuple[Rule, Iterator[Prediction]]:
    """Ranks the labels, and marks for review. Only estimating the shares needs all at once."""
    chances = np.zeros((0, len(model.classes)))
    if wishes.estimates:
        predictions = list(predictions)
        chances = np.vstack([chances, *(own.chances for own in predictions if not own.error)])
    rule = wishes.rule(model, chances)

    def decide(own: Prediction) -> Prediction:
        chances = rule.adjust(own.chances)
        order = np.argsort(-chances, kind="stable")[:top]
        best = tuple((str(model.classes[c]), float(chances[c])) for c in order)
        return own._replace(
            best=best, chances=chances, review=bool(rule.review(chances, own.unfamiliar))
        )

    return rule, (own if own.error else decide(own) for own in predictions)


def _page_size(model: Model) -> int:
    return _TRANSDUCTIVE_PAGE if model.solver.method.learner.transductive else _PAGE
