"""A fitted classifier: everything that prediction needs, and no support image."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jfsl.data.examples import ImageSource
from jfsl.data.stored import as_blocks, as_labels
from jfsl.errors import InputError, some
from jfsl.features.extraction import embed_all, identify_all
from jfsl.features.network import Network
from jfsl.learners.base import Blocks
from jfsl.learners.methods import find_method
from jfsl.models.choices import as_choices
from jfsl.prediction import embedder, likeness
from jfsl.prediction.solver import Solver, check_task, probabilities

DEFAULT_EXTRACTORS = ("dinov2_small", "resnet18")
_ROWS_FOR_SHARES = 256


class Examples(NamedTuple):
    """What a model was fitted on."""

    blocks: Blocks
    labels: Int[np.ndarray, " example"]  # Indices into the classes.
    groups: Int[np.ndarray, " example"]  # Of near-duplicates, within each class.


@dataclasses.dataclass
class Model:
    solver: Solver
    state: Any
    classes: np.ndarray
    counts: Int[np.ndarray, " way"]
    shares: Float[np.ndarray, " block"]  # How much each extractor counts.
    familiarity: likeness.Familiarity
    # The rest is empty for a model of stored features.
    extractors: tuple[embedder.ExtractorRecord, ...] = ()
    view: str = ""
    example_keys: tuple[bytes, ...] = ()
    networks: Sequence[Network] = ()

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
        return self.familiarity.unfamiliar(likeness.points(blocks, self.shares))


def fit_images(
    sources: Sequence[ImageSource], labels: Any, method: Any, extractors: Any, view: str
) -> tuple[Model, Examples]:
    choices = as_choices(DEFAULT_EXTRACTORS if extractors is None else extractors)
    labels = as_labels(labels, len(sources))
    check_task(find_method(method), len(choices), len(_encode(labels)[0]), len(labels))
    keys = identify_all(sources)
    networks, records = embedder.load(choices, view)
    embed_all(networks, sources, keys)
    features = {network.name: network.store.read(keys) for network in networks}
    model, examples = fit_features(features, labels, method)
    seen = {"extractors": records, "view": view, "example_keys": tuple(keys), "networks": networks}
    return dataclasses.replace(model, **seen), examples  # type: ignore[arg-type]


def fit_features(features: Any, labels: Any, method: Any) -> tuple[Model, Examples]:
    named, method = as_blocks(features), find_method(method)
    blocks: Any = tuple(named.values())
    classes, indices = _encode(as_labels(labels, len(blocks[0])))
    check_task(method, len(blocks), len(classes), len(indices))
    solver = Solver(method, {name: block.shape[1] for name, block in named.items()}, len(classes))
    return fit_solver(solver, blocks, classes, indices)


def fit_solver(
    solver: Solver, blocks: Blocks, classes: np.ndarray, indices: Int[np.ndarray, " example"]
) -> tuple[Model, Examples]:
    state = solver.fit(blocks, indices, np.ones(len(indices), bool))
    shares = _shares(solver, state, blocks)
    points = likeness.points(blocks, shares)
    groups = likeness.duplicate_groups(points, indices)
    familiarity = likeness.Familiarity.of(points, indices, groups)
    model = Model(solver, state, classes, np.bincount(indices), shares, familiarity)
    return model, Examples(blocks, indices, groups)


def _encode(labels: np.ndarray) -> tuple[np.ndarray, Int[np.ndarray, " example"]]:
    try:
        classes, indices = np.unique(labels, return_inverse=True)
    except TypeError:
        kinds = some({type(label).__name__ for label in labels})
        raise InputError(f"Labels must be of one type that can be sorted, not {kinds}.") from None
    return classes, indices.astype(np.int32)


def _shares(solver: Solver, state: Any, blocks: Any) -> Float[np.ndarray, " block"]:
    """How far the examples' scores move when a block is replaced by its mean, for any method."""
    step = -(-len(blocks[0]) // _ROWS_FOR_SHARES)
    blocks = tuple(block[::step] for block in blocks)
    scores, moves = solver.scores(state, blocks), []
    for index, block in enumerate(blocks):
        blank: Any = np.broadcast_to(block.mean(0), block.shape)
        moved = solver.scores(state, (*blocks[:index], blank, *blocks[index + 1 :])) - scores
        moves.append(moved.std(1).mean() + 1e-12)
    return np.array(moves) / sum(moves)
