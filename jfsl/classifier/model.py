"""A fitted classifier: everything that prediction needs, and no support image."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree
from numpy.typing import ArrayLike

from jfsl.classifier import embedder, related, similarity
from jfsl.classifier.review import HeldOut, Review, review
from jfsl.classifier.solver import Solver, check_task, probabilities
from jfsl.data.examples import ImageSource
from jfsl.data.features import specs_of
from jfsl.data.readers.stored import as_blocks, as_labels
from jfsl.errors import InputError, some
from jfsl.features.extraction import identify_all, read_features
from jfsl.features.network import Network, load_networks
from jfsl.learners.base import Blocks
from jfsl.learners.registry import Method, find_method
from jfsl.models import specs
from jfsl.runtime.hashing import digest

DEFAULT_EXTRACTORS = ("dinov2_small", "resnet18")
_ROWS_FOR_SHARES = 256


class Fitted(NamedTuple):
    model: "Model"
    groups: Int[np.ndarray, " example"]  # Of related examples.
    review: Review | None


@dataclasses.dataclass
class Model:
    solver: Solver
    state: PyTree
    classes: np.ndarray
    counts: Int[np.ndarray, " way"]
    shares: Float[np.ndarray, " block"]  # How much each extractor counts.
    familiarity: similarity.Familiarity
    held_out: HeldOut | None = None
    example_rows: tuple[bytes, ...] = ()  # Keys of the examples' features.
    # The rest is empty for a model of stored features.
    extractors: tuple[embedder.ExtractorRecord, ...] = ()
    view: str = ""
    example_keys: tuple[bytes, ...] = ()
    own_extractors: tuple[Any, ...] = ()  # Those that are not built in, as they were given.
    networks: Sequence[Network] = ()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"state": jax.device_get(self.state), "networks": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, state=jax.device_put(state["state"]))
        self.load_networks(self.own_extractors)

    def load_networks(self, given: object) -> None:
        if self.extractors:
            chosen = embedder.recorded_specs(self.extractors, given)
            self.networks, self.extractors = embedder.reload(self.extractors, self.view, chosen)
            self.own_extractors = _not_built_in(chosen)

    def blocks_of(self, features: Any) -> Blocks:
        """Checks stored features against those that the model was fitted on."""
        widths = self.solver.widths
        blocks: dict[str, Any] = as_blocks(features)
        if len(widths) == 1 and not isinstance(features, Mapping):
            blocks = dict(zip(widths, blocks.values(), strict=True))
        found = {name: block.shape[1] for name, block in blocks.items()}
        if any(found.get(name) != width for name, width in widths.items()):
            raise InputError(f"This classifier takes blocks of widths {widths}, not {found}.")
        return tuple(blocks[name] for name in widths)

    def probabilities(self, blocks: Blocks) -> Float[np.ndarray, "query way"]:
        return probabilities(self.solver.scores(self.state, blocks))

    def unfamiliar(self, blocks: Blocks) -> Bool[np.ndarray, " query"]:
        return self.familiarity.unfamiliar(similarity.points(blocks, self.shares))


def fit_images(
    sources: Sequence[ImageSource],
    labels: ArrayLike,
    method: object,
    extractors: object,
    view: str,
    groups: Iterable[object] | None = None,
    enough: float = math.inf,
) -> Fitted:
    chosen = specs.parse(DEFAULT_EXTRACTORS if extractors is None else extractors)
    labels = as_labels(labels, len(sources))
    groups = None if groups is None else related.as_groups(groups, len(sources))
    check_task(find_method(method), len(chosen), len(_encode(labels)[0]), len(labels))
    keys = identify_all(sources)
    networks, records = embedder.load(chosen, view)
    features = read_features([*networks, *load_networks(related.THUMBNAILS)], sources, keys)
    thumbnails = np.asarray(features.pop(related.THUMBNAILS.name))
    fitted = fit_features(features, labels, method, groups, enough, thumbnails)
    model = fitted.model
    model.extractors, model.view, model.networks = records, view, networks
    model.example_keys, model.own_extractors = tuple(keys), _not_built_in(chosen)
    return fitted


def fit_features(
    features: Any,
    labels: ArrayLike,
    method: object,
    groups: Iterable[object] | None = None,
    enough: float = math.inf,
    thumbnails: related.Thumbnails | None = None,
) -> Fitted:
    """`enough` groups are held out for the estimate of accuracy, or all that there are."""
    named, method = as_blocks(features), find_method(method)
    blocks: Any = tuple(named.values())
    classes, indices = _encode(as_labels(labels, len(blocks[0])))
    given = () if groups is None else related.as_groups(groups, len(indices))
    check_task(method, len(blocks), len(classes), len(indices))
    widths = tuple((name, block.shape[1]) for name, block in named.items())
    trusted = frozenset(name for name, spec in specs_of(features).items() if spec.trusted)
    # A user's own learner may close over values that have changed since.
    solver = (_solver if method.built_in else _solver.__wrapped__)(
        method, widths, len(classes), trusted
    )

    support = solver.prepare(blocks)
    state = solver.fit(support, indices, np.ones(len(indices), bool))
    shares = _shares(solver, state, blocks)
    points = similarity.points(blocks, shares)
    found, sure = related.related_groups(points, indices, thumbnails, given)
    familiarity = similarity.Familiarity.of(points, indices, sure)
    del points
    reviewed = review(solver, blocks, support, indices, found, enough)
    counts, held_out = np.bincount(indices), reviewed.held_out(indices, found) if reviewed else None
    model = Model(solver, state, classes, counts, shares, familiarity, held_out, row_keys(blocks))
    return Fitted(model, found, reviewed)


def row_keys(blocks: Blocks) -> tuple[bytes, ...]:
    return tuple(digest(*(row.tobytes() for row in rows)) for rows in zip(*blocks, strict=True))


@functools.lru_cache(4)
def _solver(
    method: Method, widths: tuple[tuple[str, int], ...], ways: int, trusted: frozenset[str]
) -> Solver:
    """Fits of one shape, as in a cross-validation, share their compiled programs."""
    return Solver(method, dict(widths), ways, trusted)


def _not_built_in(chosen: Sequence[specs.ExtractorSpec]) -> tuple[Any, ...]:
    return tuple(spec.given for spec in chosen if not isinstance(spec, specs.BuiltIn))


def _encode(labels: np.ndarray) -> tuple[np.ndarray, Int[np.ndarray, " example"]]:
    try:
        classes, indices = np.unique(labels, return_inverse=True)
    except TypeError:
        kinds = some(sorted({type(label).__name__ for label in labels}))
        raise InputError(f"Labels must be of one type that can be sorted, not {kinds}.") from None
    fractions = classes.dtype.kind == "f" and (classes != np.round(classes)).any()
    if fractions and len(classes) > max(len(labels) / 2, 5):
        raise InputError("Unknown label type: these are continuous values, and not classes.")
    return classes, indices.astype(np.int32)


def _shares(solver: Solver, state: PyTree, blocks: Blocks) -> Float[np.ndarray, " block"]:
    """How far the examples' scores move when a block is replaced by its mean, for any method."""
    step = -(-len(blocks[0]) // _ROWS_FOR_SHARES)
    blocks = tuple(block[::step] for block in blocks)
    scores, moves = solver.scores(state, blocks), []
    for index, block in enumerate(blocks):
        blank: Any = np.broadcast_to(block.mean(0), block.shape)
        moved = solver.scores(state, (*blocks[:index], blank, *blocks[index + 1 :])) - scores
        moves.append(moved.std(1).mean() + 1e-12)
    return np.array(moves) / sum(moves)
