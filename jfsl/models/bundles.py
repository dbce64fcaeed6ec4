"""Blocks that one program computes together: a network's layers, or a family's domains."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jfsl.data.dataset import Spec
from jfsl.data.images import View
from jfsl.errors import InputError
from jfsl.models import runs
from jfsl.models.choices import load_extractor, runs_among, split_layer
from jfsl.models.layers import Features
from jfsl.models.state import weights_of, with_weights
from jfsl.models.trainable import BACKBONES, FILM


class Loaded(NamedTuple):
    embed: Callable[[Array], list[Features]]
    view: View
    weights_ids: list[str]  # One for all blocks, or one each. They may be empty.
    mixed_precision: bool
    spec: Spec = Spec()


@dataclasses.dataclass(frozen=True, eq=False)
class Bundle:
    choices: tuple[Any, ...]  # One, or a family's.
    layered: bool = False

    def load(self) -> Loaded:
        if len(self.choices) > 1:
            return _family([runs.load(choice) for choice in self.choices])
        extractor = load_extractor(self.choices[0])
        if self.layered and not hasattr(extractor.network, "intermediates"):
            raise InputError(f"{extractor.name} has no method `intermediates`, and so no layers.")
        embed = extractor.layers if self.layered else lambda pixels: [extractor(pixels)]
        spec = Spec(extractor.trusted, extractor.trained_on)
        return Loaded(
            embed, extractor.view, [extractor.weights_id], extractor.mixed_precision, spec
        )


def bundle(choices: Sequence[Any]) -> list[tuple[Bundle, int]]:
    """Gives each block's bundle, and its place among that bundle's outputs."""
    families = _families(choices)
    layered: dict[str, Bundle] = {}
    places = []
    for choice in choices:
        whole, layer = split_layer(choice)
        if layer is not None:
            places.append((layered.setdefault(whole, Bundle((whole,), True)), layer - 1))
        elif family := next((each for each in families if choice in each.choices), None):
            places.append((family, family.choices.index(choice)))
        else:
            places.append((Bundle((choice,)), 0))
    return places


def _families(choices: Sequence[Any]) -> list[Bundle]:
    """Runs of FiLM on one network, with that network."""
    members: dict[str, list[str]] = {}
    for run in runs_among([choice for choice in choices if split_layer(choice)[1] is None]):
        if run.recipe.backbone.removesuffix(FILM) + FILM in BACKBONES:
            members.setdefault(run.kernels_id, []).append(run.name)
    return [Bundle(tuple(sorted(own))) for own in members.values() if len(own) > 1]


def _family(members: Sequence[runs.Run]) -> Loaded:
    """The kernels stay single, so each convolution sees all domains as one larger batch."""
    name = members[0].recipe.backbone.removesuffix(FILM) + FILM
    network = runs.new_backbone(name, 0)
    network.eval()
    each = [weights_of(network) | run.backbone_weights for run in members]
    same = {k: v for k, v in each[0].items() if all(np.array_equal(v, own[k]) for own in each)}
    stacked = {k: np.stack([own[k] for own in each]) for k in each[0] if k not in same}
    first = members[0].extractor()

    def embed(pixels: Array) -> list[Features]:
        def domain(own: Any) -> Features:
            return dataclasses.replace(first, network=with_weights(network, same | own))(pixels)

        return list(jax.vmap(domain, axis_size=len(members))(stacked))

    return Loaded(embed, first.view, [run.weights_id for run in members], first.mixed_precision)
