"""Which photos of a pile are most worth labelling."""

import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jfsl.classifier import embedder, presets
from jfsl.classifier.herding import Herd, compressed
from jfsl.classifier.labelling import embed_readable
from jfsl.classifier.model import Model
from jfsl.data import examples
from jfsl.data.examples import ImageSource
from jfsl.data.features import specs_of
from jfsl.data.readers.stored import as_blocks, is_features
from jfsl.data.sources import image_sources
from jfsl.errors import InputError, some
from jfsl.features.network import Network
from jfsl.models import specs

MAX_COUNT = 10_000
# A random sample of this size shows a pile's structure, and gives up to so many suggestions.
_SAMPLE, _PICKS_PER_SAMPLE = 6000, 1000
Places = Int[np.ndarray, " photo"]


class Suggestions(NamedTuple):
    places: list[int]  # The most useful first.
    considered: int
    unreadable: list[str]


def suggest(
    images: Any,
    count: int,
    classifier: Any = None,
    preset: str | None = None,
    extractors: Any = None,
) -> list[Any]:
    """Picks the images that are most worth labelling, and skips near-duplicates.

    Args:
        images: Folders, paths, Pillow images, arrays or stored features.
        count: How many to pick. There are fewer if only near-duplicates are left.
        classifier: A fitted `FewShotClassifier`, whose examples count as labelled.
        preset, extractors: As for `FewShotClassifier`, if no classifier is given.

    Returns:
        The images, the most useful first. Files are given as paths, and all else as positions.
    """
    if classifier is not None and not hasattr(classifier, "model_"):
        raise InputError("The classifier must be a fitted or loaded FewShotClassifier.")
    model = classifier and classifier.model_
    check(count, model, preset or extractors)
    if is_features(images):
        return among_features(images, count, model).places
    sources = image_sources(images)
    networks = model.networks if model else networks_for(preset, extractors)
    found = among_images(sources, count, networks, model)
    if found.unreadable:
        raise InputError(
            f"Cannot read {len(found.unreadable):,} image(s): {some(found.unreadable)}"
        )
    return (
        found.places
        if any(map(examples.in_memory, sources))
        else [sources[i] for i in found.places]
    )


def check(count: int, model: Model | None, other_extractors: object) -> None:
    if not (isinstance(count, numbers.Integral) and 1 <= count <= MAX_COUNT):
        raise InputError(f"The count must be from 1 to {MAX_COUNT:,}, not {count}.")
    if model and other_extractors:
        raise InputError("A classifier brings its own extractors, so give no preset or others.")
    if model:
        model.examples_for("Suggesting beside a classifier's examples")


def networks_for(preset: str | None, extractors: object) -> list[Network]:
    """Those that `fit` would take, so that it finds their features in the cache."""
    chosen, _ = presets.choose(preset, extractors, None, names=False, examples=True)
    return embedder.load(specs.parse(chosen), "whole")[0]


def among_images(
    sources: Sequence[ImageSource], count: int, networks: Sequence[Network], model: Model | None
) -> Suggestions:
    """It embeds only the samples, and goes on past the images that it cannot read."""
    if model:
        model.require_networks()
    unreadable: list[str] = []

    def read(places: Places) -> tuple[Places, Any]:
        outcomes = embed_readable(networks, [sources[place] for place in places])
        pairs = list(zip(places, outcomes, strict=True))
        unreadable.extend(
            f"{examples.describe(sources[place], place)} ({own})"
            for place, own in pairs
            if not isinstance(own, bytes)
        )
        keys = [own for own in outcomes if isinstance(own, bytes)]
        readable = places[[isinstance(own, bytes) for own in outcomes]]
        return readable, tuple(network.store.read(keys) for network in networks)

    widths = {network.name: network.width for network in networks}
    trusted = frozenset(network.name for network in networks if network.spec.trusted)
    return _choose(len(sources), count, read, widths, trusted, model)._replace(
        unreadable=unreadable
    )


def among_features(features: Any, count: int, model: Model | None) -> Suggestions:
    if model:
        named: Any = dict(zip(model.solver.widths, model.blocks_of(features), strict=True))
        trusted = model.solver.trusted
    else:
        named = as_blocks(features)
        trusted = frozenset(name for name, spec in specs_of(features).items() if spec.trusted)

    def read(places: Places) -> tuple[Places, Any]:
        return places, tuple(block[places] for block in named.values())

    widths = {name: block.shape[1] for name, block in named.items()}
    return _choose(len(next(iter(named.values()))), count, read, widths, trusted, model)


def _choose(
    total: int,
    count: int,
    read: Callable[[Places], tuple[Places, Any]],
    widths: Mapping[str, int],
    trusted: frozenset[str],
    model: Model | None,
) -> Suggestions:
    labelled, chosen, considered = np.zeros((0, sum(widths.values())), np.float32), list[int](), 0
    if model and model.examples and len(model.examples.labels):
        labelled = compressed(tuple(map(np.asarray, model.examples.features.values())))  # type: ignore[arg-type]
    samples = np.array_split(
        np.random.default_rng(0).permutation(total), math.ceil(total / _SAMPLE)
    )
    for number, sample in enumerate(samples):
        if not (wanted := count - len(chosen)):
            break
        places, blocks = read(np.sort(sample))
        if not len(places):
            continue
        rows = compressed(blocks)
        del blocks
        quota = min(wanted, max(_PICKS_PER_SAMPLE, math.ceil(wanted / (len(samples) - number))))
        picks = list(itertools.islice(Herd(rows, widths, trusted).picks(labelled), quota))
        chosen += places[picks].tolist()
        labelled, considered = np.vstack([labelled, rows[picks]]), considered + len(places)
    return Suggestions(chosen, considered, [])
