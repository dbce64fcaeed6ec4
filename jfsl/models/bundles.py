"""Blocks that one program computes together: a network's layers, or a family's domains."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jfsl.data.dataset import BlockSpec
from jfsl.data.images import View
from jfsl.errors import InputError
from jfsl.models import runs
from jfsl.models.architectures.trainable import BACKBONES, FILM
from jfsl.models.layers import Features
from jfsl.models.specs import ExtractorSpec, runs_among
from jfsl.models.state import weights_of, with_weights


class Loaded(NamedTuple):
    embed: Callable[[Array], list[Features]]
    view: View
    weights_ids: list[str]  # One for all blocks, or one each. They may be empty.
    mixed_precision: bool
    spec: BlockSpec = BlockSpec()


@dataclasses.dataclass(frozen=True)
class Bundle:
    specs: tuple[ExtractorSpec, ...]  # One whole network, or a family's.
    layered: bool = False

    def load(self) -> Loaded:
        if len(self.specs) > 1:
            return _family([spec.run for spec in runs_among(self.specs)])
        extractor = self.specs[0].load()
        if self.layered and not hasattr(extractor.network, "intermediates"):
            raise InputError(f"{extractor.name} has no method `intermediates`, and so no layers.")
        embed = extractor.layers if self.layered else lambda pixels: [extractor(pixels)]
        spec = BlockSpec(extractor.trusted, extractor.trained_on)
        return Loaded(
            embed, extractor.view, [extractor.weights_id], extractor.mixed_precision, spec
        )


def bundle(specs: Sequence[ExtractorSpec]) -> list[tuple[Bundle, int]]:
    """Gives each block's bundle, and its place among that bundle's outputs."""
    families, places = _families(specs), []
    for spec in specs:
        if spec.layer is not None:
            places.append((Bundle((spec.whole,), layered=True), spec.layer - 1))
        else:
            own = next((each for each in families if spec in each.specs), Bundle((spec,)))
            places.append((own, own.specs.index(spec)))
    return places


def _families(specs: Sequence[ExtractorSpec]) -> list[Bundle]:
    """Runs of FiLM on one network, with that network."""
    members: dict[str, list[ExtractorSpec]] = {}
    for spec in sorted(runs_among(s for s in specs if s.layer is None), key=lambda s: s.run.name):
        if spec.run.recipe.backbone.removesuffix(FILM) + FILM in BACKBONES:
            members.setdefault(spec.run.kernels_id, []).append(spec)
    return [Bundle(tuple(own)) for own in members.values() if len(own) > 1]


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
        def domain(own: PyTree) -> Features:
            return dataclasses.replace(first, network=with_weights(network, same | own))(pixels)

        return list(jax.vmap(domain, axis_size=len(members))(stacked))

    return Loaded(embed, first.view, [run.weights_id for run in members], first.mixed_precision)
