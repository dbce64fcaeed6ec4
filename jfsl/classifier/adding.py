"""Fits a classifier again with further examples or classes, from the features that it kept."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jfsl.classifier import related
from jfsl.classifier.fitting import Choices, fit_features
from jfsl.classifier.model import Examples, Model, row_keys
from jfsl.data import examples
from jfsl.data.examples import ImageSource
from jfsl.data.features import Block, specs_of
from jfsl.data.readers.stored import as_labels
from jfsl.errors import InputError
from jfsl.features.extraction import identify_all, read_features
from jfsl.features.network import load_networks
from jfsl.learners.base import Blocks


class More(NamedTuple):
    labels: Any
    groups: Any
    classes: Sequence[Any]  # Further ones, which need no example.
    enough: float  # As in `Choices`.


def add_classes(model: Model, classes: Sequence[Any], enough: float) -> Model:
    nothing: Any = tuple(block[:0] for block in _earlier(model).features.values())
    return add_features(model, nothing, More([], None, classes, enough))


def add_images(model: Model, sources: Sequence[ImageSource], more: More) -> Model:
    _earlier(model)
    _checked(model, more, len(sources))
    keys, cached = identify_all(sources), not any(map(examples.in_memory, sources))
    networks = (*model.networks, *load_networks(related.THUMBNAILS))
    features = read_features(
        [dataclasses.replace(n, cached=cached) for n in networks], sources, keys
    )
    thumbnails = np.asarray(features.pop(related.THUMBNAILS.name))
    blocks: Any = tuple(map(np.asarray, features.values()))
    return add_features(model, blocks, more, thumbnails, keys)


def add_features(
    model: Model,
    blocks: Blocks,
    more: More,
    thumbnails: related.Thumbnails | None = None,
    keys: Sequence[bytes] = (),
) -> Model:
    old, method = _earlier(model), model.solver.method
    labels, groups = _checked(model, more, len(blocks[0]))
    # Features differ a little between machines, and a photo's key does not.
    again, photos = {*row_keys(blocks), *keys}, model.example_keys or model.example_rows
    kept = np.flatnonzero(
        [again.isdisjoint(own) for own in zip(model.example_rows, photos, strict=True)]
    )
    specs, pairs = specs_of(old.features), zip(old.features.items(), blocks, strict=True)
    features = {
        name: Block.of(np.vstack([own[kept], new]), specs.get(name)) for (name, own), new in pairs
    }
    if thumbnails is not None:
        thumbnails = np.pad(thumbnails, ((len(kept), 0), (0, 0)))

    # Earlier examples stay with their relatives, and a group that is named again joins them.
    earlier = [f"earlier {group}" for group in old.groups]
    named = {key: own for key, own in zip(old.given_groups.tolist(), earlier, strict=True) if key}
    given = related.group_keys(groups, len(labels))
    joined = [earlier[row] for row in kept] + [
        named.get(key, key or None) for key in given.tolist()
    ]

    reads_names = method.learner.reads_names
    without_examples = model.classes[model.counts == 0].tolist()
    choices = Choices(method=method, classes=[*without_examples, *more.classes], enough=more.enough)
    choices = choices._replace(prompts=old.wording if reads_names else None)
    labels = [*model.classes[old.labels[kept]].tolist(), *labels]
    grown = fit_features(features, labels, choices, joined, thumbnails)
    assert grown.examples
    grown.examples = grown.examples._replace(given_groups=np.r_[old.given_groups[kept], given])
    grown.extractors, grown.view, grown.networks = model.extractors, model.view, model.networks
    grown.own_extractors = model.own_extractors
    if model.networks:
        earlier_keys = (model.example_keys[row] for row in kept)
        grown.example_keys = (*earlier_keys, *(keys or row_keys(blocks)))
    return grown


def _earlier(model: Model) -> Examples:
    if model.solver.method.learner.views:
        raise InputError(
            f"{model.solver.method.name} needs random crops of the earlier photos, so nothing can "
            "be added to it. Fit it again, or use ridge_text."
        )
    return model.examples_for("Adding examples or classes")


def _checked(model: Model, more: More, count: int) -> tuple[list[Any], list[Any]]:
    labels = as_labels(more.labels, count).tolist()
    if len({isinstance(label, str) for label in (*model.classes.tolist(), *labels)}) > 1:
        raise InputError(
            f"The classifier has labels such as {model.classes.tolist()[0]!r}, and the new ones "
            f"must be of that kind, not {labels[0]!r}."
        )
    return labels, [] if more.groups is None else related.as_groups(more.groups, count)
