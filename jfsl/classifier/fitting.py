"""Fits a classifier on images or features, and reviews its examples."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, PyTree
from numpy.typing import ArrayLike

from jfsl.classifier import embedder, presets, related, similarity
from jfsl.classifier.model import Examples, Model, not_built_in, row_keys
from jfsl.classifier.review import review
from jfsl.classifier.solver import PaddedSolver, Solver, check_task
from jfsl.data.dataset import BlockSpec
from jfsl.data.examples import ImageSource
from jfsl.data.features import Block, Features, specs_of
from jfsl.data.prompts import Prompts, Wording, read_prompts, readable, texts_of
from jfsl.data.readers.stored import as_blocks, as_labels
from jfsl.errors import InputError, some
from jfsl.features.extraction import identify_all, read_features
from jfsl.features.network import load_networks
from jfsl.features.text import embed_classes
from jfsl.learners.base import Blocks
from jfsl.learners.registry import Method
from jfsl.models import specs

_ROWS_FOR_SHARES = 256


class Choices(NamedTuple):
    """What a user may choose. The preset fills in the method and the extractors."""

    preset: str | None = None
    extractors: object = None
    method: object = None
    view: str = "whole"
    classes: Sequence[Any] = ()  # Further ones, which need no example.
    prompts: Prompts = None
    enough: float = math.inf  # So many groups are held out for the estimate of accuracy.
    padded: bool = False  # See `PaddedSolver`. Such a model cannot be saved.


class _Problem(NamedTuple):
    extractors: object
    method: Method
    classes: np.ndarray
    labels: Int[np.ndarray, " example"]
    groups: Sequence[Any]
    wording: Wording
    texts: list[list[str]]

    @classmethod
    def of(
        cls, count: int, labels: ArrayLike, groups: Iterable[object] | None, choices: Choices
    ) -> "_Problem":
        classes, indices = _encode(as_labels(labels, count), choices.classes)
        lacking = np.delete(classes, indices)
        extractors, method = presets.choose(
            *choices[:3], bool(len(lacking) or choices.prompts), bool(count)
        )
        if len(lacking) and (not method.learner.reads_names or method.learner.views):
            raise InputError(
                f"{method.name} needs an example of each class, and has none of {some(lacking)}. "
                "Use the preset best, or the method ridge_text or zero_shot."
            )
        if choices.prompts and not method.learner.reads_names:
            raise InputError(f"{method.name} does not read prompts. Use the preset best.")
        wording = read_prompts(choices.prompts)
        texts = texts_of(list(map(str, classes)), wording, {})
        given = () if groups is None else related.as_groups(groups, count)
        return cls(extractors, method, classes, indices, given, wording, texts)

    def check(self, towers: Sequence[str], images: bool) -> None:
        """Takes each block's text tower. It needs no features, so it can come first."""
        check_task(self.method, len(towers), len(self.classes), len(self.labels))
        self.method.check_inputs(any(towers), images)


def fit_images(
    sources: Sequence[ImageSource],
    labels: ArrayLike,
    choices: Choices,
    groups: Iterable[object] | None = None,
) -> Model:
    problem = _Problem.of(len(sources), labels, groups, choices)
    chosen = specs.parse(problem.extractors)
    problem.check([spec.text_tower for spec in chosen], images=True)
    keys = identify_all(sources)
    networks, records = embedder.load(chosen, choices.view)
    features: Any = {n.name: Block.of(np.zeros((0, n.width), np.float32), n.spec) for n in networks}
    thumbnails, views = None, []
    if sources:
        augmented = networks[0].augmented(problem.method.learner.views or 0)
        others = [*augmented, *load_networks(related.THUMBNAILS)]
        features = read_features([*networks, *others], sources, keys)
        *views, thumbnails = (np.asarray(features.pop(network.name)) for network in others)
    blocks = {name: np.asarray(block) for name, block in features.items()}
    model = _fit(problem, blocks, specs_of(features), choices, thumbnails, views)
    model.extractors, model.view, model.networks = records, choices.view, networks
    model.example_keys, model.own_extractors = tuple(keys), not_built_in(chosen)
    return model


def fit_features(
    features: Any,
    labels: ArrayLike,
    choices: Choices,
    groups: Iterable[object] | None = None,
    thumbnails: related.Thumbnails | None = None,
) -> Model:
    blocks, known = as_blocks(features), specs_of(features)
    problem = _Problem.of(len(next(iter(blocks.values()))), labels, groups, choices)
    problem.check(
        [known[name].text_tower if name in known else "" for name in blocks], images=False
    )
    return _fit(problem, blocks, known, choices, thumbnails)


def _fit(
    problem: _Problem,
    named: dict[str, np.ndarray],
    known: dict[str, BlockSpec],
    choices: Choices,
    thumbnails: related.Thumbnails | None = None,
    views: Sequence[Any] = (),
) -> Model:
    method, classes, labels = problem.method, problem.classes, problem.labels
    blocks: Any = tuple(named.values())
    widths = tuple((name, block.shape[1]) for name, block in named.items())
    trusted = frozenset(name for name, spec in known.items() if spec.trusted)
    towers = {n: spec.text_tower for n, spec in known.items() if method.learner.reads_names}
    texts = {name: embed_classes(tower, problem.texts) for name, tower in towers.items() if tower}
    if choices.padded:
        solver: Solver = PaddedSolver(method, dict(widths), len(classes), trusted, len(labels))
    else:
        # A user's own learner may close over values that have changed since.
        make = _solver if method.built_in else _solver.__wrapped__
        solver = make(method, widths, len(classes), trusted, frozenset(texts))
    features = Features({name: Block.of(block, known.get(name)) for name, block in named.items()})
    given_groups = related.group_keys(problem.groups, len(labels))
    examples = Examples(features, labels, labels, given_groups, problem.wording)

    support = solver.prepare((*blocks, *views), texts)
    state = solver.fit(support, labels, np.ones(len(labels), bool))
    counts = np.bincount(labels, minlength=len(classes))
    if not len(labels):
        shares = np.array([name in texts for name in named]) / len(texts)
        nothing = np.zeros((0, sum(solver.widths.values())), np.float32)
        familiarity = similarity.Familiarity(nothing, np.zeros(0))
        return Model(solver, state, classes, counts, shares, familiarity, examples=examples)
    shares = _shares(solver, state, blocks)
    points, with_examples = (
        similarity.points(blocks, shares),
        np.unique(labels, return_inverse=True)[1],
    )
    found, sure = related.related_groups(points, with_examples, thumbnails, problem.groups)
    familiarity = similarity.Familiarity.of(points, with_examples, sure)
    del points
    reviewed = review(solver, blocks, support, labels, found, choices.enough)
    held_out = reviewed.held_out(labels, found, len(classes)) if reviewed else None
    model = Model(solver, state, classes, counts, shares, familiarity, held_out, row_keys(blocks))
    model.examples, model.review = examples._replace(groups=found), reviewed
    return model


@functools.lru_cache(4)
def _solver(
    method: Method, widths: tuple[tuple[str, int], ...], ways: int, *kinds: frozenset[str]
) -> Solver:
    """Fits of one shape, as in a cross-validation, share their compiled programs."""
    return Solver(method, dict(widths), ways, *kinds)


def _encode(
    labels: np.ndarray, further: Sequence[Any]
) -> tuple[np.ndarray, Int[np.ndarray, " example"]]:
    count = len(labels)
    if len(further):  # `sweet pea` is the class of the folder `sweet_pea`, not another.
        seen = set(map(readable, labels))
        new = {readable(name): name for name in as_labels(further, len(further)).tolist()}
        labels = np.array(
            [*labels.tolist(), *(own for name, own in new.items() if name not in seen)]
        )
    try:
        classes, indices = np.unique(labels, return_inverse=True)
    except TypeError:
        kinds = some(sorted({type(label).__name__ for label in labels}))
        raise InputError(f"Labels must be of one type that can be sorted, not {kinds}.") from None
    fractions = classes.dtype.kind == "f" and (classes != np.round(classes)).any()
    if fractions and len(classes) > max(len(labels) / 2, 5):
        raise InputError("Unknown label type: these are continuous values, and not classes.")
    return classes, indices[:count].astype(np.int32)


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
