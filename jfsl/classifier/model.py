"""A fitted classifier: everything that prediction needs, and no support image."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree, UInt64

from jfsl.classifier import embedder, similarity
from jfsl.classifier.review import HeldOut, Review
from jfsl.classifier.solver import Solver, probabilities
from jfsl.data.features import Features
from jfsl.data.prompts import Wording
from jfsl.data.readers.stored import as_blocks
from jfsl.errors import InputError
from jfsl.features.network import Network
from jfsl.learners.base import Blocks
from jfsl.models import specs
from jfsl.runtime.hashing import digest


class Examples(NamedTuple):
    """What a fit started from, so that it can be repeated with more and without the photos."""

    features: Features
    labels: Int[np.ndarray, " example"]
    groups: Int[np.ndarray, " example"]  # Of related examples.
    given_groups: UInt64[np.ndarray, " example"]  # Keys of the user's names for those, or 0.
    wording: Wording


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
    examples: Examples | None = None  # Files of format 1 have neither these nor a review.
    review: Review | None = None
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
            self.own_extractors = not_built_in(chosen)

    def require_networks(self) -> None:
        if not self.networks:
            raise InputError(
                "This classifier was fitted on stored features, and cannot take images."
            )

    def examples_for(self, purpose: str) -> Examples:
        if self.examples is None:
            raise InputError(
                f"{purpose} needs the examples' features and held-out scores, which a classifier "
                "from jfsl 0.2.0 lacks. Fit it again."
            )
        return self.examples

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
        return probabilities(self.solver.scores(self.state, blocks, together=True))

    def unfamiliar(self, blocks: Blocks) -> Bool[np.ndarray, " query"]:
        unlike = self.familiarity.unfamiliar(similarity.points(blocks, self.shares))
        if self.counts.all():
            return unlike
        # A class that is known only by its name has no examples to be like.
        return unlike & (self.counts[self.probabilities(blocks).argmax(1)] > 0)


def row_keys(blocks: Blocks) -> tuple[bytes, ...]:
    return tuple(digest(*(row.tobytes() for row in rows)) for rows in zip(*blocks, strict=True))


def not_built_in(chosen: Sequence[specs.ExtractorSpec]) -> tuple[Any, ...]:
    return tuple(spec.given for spec in chosen if not isinstance(spec, specs.BuiltIn))
