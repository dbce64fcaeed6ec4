"""A sweep's learner on one support set, through the same `fit` and `score`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsl.data.samplers.episodes import MAX_SUPPORT
from jfsl.errors import InputError, located
from jfsl.learners.base import Blocks, Mask, Task
from jfsl.learners.ensembles import ENSEMBLES
from jfsl.learners.registry import Method
from jfsl.runtime import host, programs

MAX_CLASSES = 5000


def check_task(method: Method, blocks: int, classes: int, examples: int) -> None:
    """Refuses what cannot be fitted. It needs no features, so it can come first."""
    if classes < 2:
        raise InputError(
            f"A classifier needs at least 2 classes, but there is only {classes} class."
        )
    if classes > MAX_CLASSES or examples > MAX_SUPPORT:
        raise InputError(
            f"{examples:,} examples in {classes:,} classes are past the limit of {MAX_SUPPORT:,} "
            f"examples or {MAX_CLASSES:,} classes."
        )
    if method.one_per_block and blocks > 1:
        raise InputError(f"{method.name} fits each extractor alone, so give it only one.")
    if method.learner.transductive:
        raise InputError(
            f"{method.name} needs all queries at once, but a classifier takes one at a time."
        )


class Solver:
    """`params` are the method's settings, if not those that it would choose today."""

    def __init__(
        self,
        method: Method,
        widths: Mapping[str, int],
        ways: int,
        trusted: frozenset[str] = frozenset(),
        params: Any = None,
    ) -> None:
        self.method, self.widths, self.ways, self.trusted = method, dict(widths), ways, trusted
        self.params = method.learner.weights if params is None else params
        if self.params is None:
            self.params = method.learner.params(Task(ways, tuple(widths), trusted))
        self._compiler = programs.Compiler(frugal=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Solver, (self.method, self.widths, self.ways, self.trusted, self.params)

    def prepare(self, blocks: Blocks) -> Blocks:
        """The support set as `fit` takes it: transformed, and on the device."""
        transform = self.method.learner.transform
        return tuple(
            jax.block_until_ready(jax.device_put(self._compiler.in_pages(transform, block)))
            for block in blocks
        )

    def fit(
        self, support: Blocks, labels: Int[np.ndarray, " row"], kept: Bool[np.ndarray, " row"]
    ) -> PyTree:
        """Fits the `kept` rows. Masking the rest lets one program serve every fold."""
        host.keep_freed_memory()  # This gives back what earlier stages freed.
        with self._explained():
            return jax.block_until_ready(self._compiler(self._fit, support, labels, kept))

    def state_shapes(self, examples: int) -> PyTree:
        shape = jax.ShapeDtypeStruct
        blocks = tuple(shape((examples, width), np.float32) for width in self.widths.values())
        support = jax.eval_shape(lambda b: tuple(map(self.method.learner.transform, b)), blocks)
        labels, kept = shape((examples,), np.int32), shape((examples,), bool)
        return jax.eval_shape(self._fit, support, labels, kept)

    def scores(self, state: PyTree, blocks: Blocks) -> Float[np.ndarray, "query way"]:
        with self._explained():
            scores = self._compiler.in_pages(self._score, blocks, state).astype(np.float64)
        if not np.isfinite(scores).all():
            raise InputError(f"Method {self.method.name} gave scores that are not finite.")
        return scores

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.method.built_in:
                raise
            raise InputError(f"Method {self.method.name} failed. {located(error)}") from error

    def _fit(self, support: Blocks, labels: Array, kept: Array) -> dict[str, Any]:
        learner = self.method.learner
        mask = Mask(kept, jnp.ones(self.ways, bool))
        key = jax.random.key(0, impl="threefry2x32")
        state = learner.fit(self.params, key, learner.present(support, support), labels, mask)
        return {"state": state, "support": support if learner.takes_products else ()}

    def _score(self, blocks: Blocks, fitted: dict[str, Any]) -> Array:
        learner = self.method.learner
        queries = learner.present(tuple(map(learner.transform, blocks)), fitted["support"])
        real, task = jnp.ones(len(blocks[0]), bool), Task(self.ways, tuple(self.widths))
        scores = learner.scores(self.params, fitted["state"], queries, real, task)
        return ENSEMBLES[self.method.ensemble or "soft"](scores) if learner.per_block else scores


def probabilities(scores: Float[np.ndarray, "query way"]) -> Float[np.ndarray, "query way"]:
    odds = np.exp(scores - scores.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)
