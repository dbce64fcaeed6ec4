"""Blocks that one program computes together: a network's layers, or a family's domains."""

import dataclasses
import functools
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
from jfsl.models.extractors import Output
from jfsl.models.layers import Features
from jfsl.models.specs import BuiltIn, ExtractorSpec, runs_among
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
    outputs: tuple[Output, ...] | None = (Output(),)  # None stands for every layer.

    def load(self) -> Loaded:
        if len(self.specs) > 1:
            return _family([spec.run for spec in runs_among(self.specs)])
        extractor = self.specs[0].load()
        if size := self.specs[0].size:
            extractor = dataclasses.replace(extractor, view=extractor.view.at(size))
        if self.outputs != (Output(),) and not hasattr(extractor.network, "intermediates"):
            raise InputError(f"{extractor.name} has no method `intermediates`, and so no layers.")
        embed = functools.partial(extractor.blocks, outputs=self.outputs and list(self.outputs))
        spec = BlockSpec(extractor.trusted, extractor.trained_on)
        return Loaded(
            embed, extractor.view, [extractor.weights_id], extractor.mixed_precision, spec
        )


def bundle(specs: Sequence[ExtractorSpec]) -> list[tuple[Bundle, int]]:
    """Gives each block's bundle, and its place among that bundle's outputs."""
    families, places = _families(specs), []
    for spec in specs:
        alike = {each.output for each in specs if each.whole == spec.whole}
        # Only a built-in network's last layer is sure to be its output.
        alike -= set() if isinstance(spec, BuiltIn) else {Output()}
        if spec.output not in alike or alike == {Output()}:
            own = next((each for each in families if spec in each.specs), Bundle((spec,)))
            places.append((own, own.specs.index(spec)))
        elif all(output.layer and not output.pooling for output in alike):
            # One program for any choice of plain layers lets sweeps share their features.
            places.append((Bundle((spec.whole,), None), spec.output.layer - 1))
        else:
            outputs = tuple(sorted(alike))
            places.append((Bundle((spec.whole,), outputs), outputs.index(spec.output)))
    return places


def _families(specs: Sequence[ExtractorSpec]) -> list[Bundle]:
    """Runs of FiLM on one network, with that network."""
    members: dict[str, list[ExtractorSpec]] = {}
    for spec in sorted(runs_among(s for s in specs if s.block == s.name), key=lambda s: s.run.name):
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
