"""A sweep's learner on one support set, through the same `fit` and `score`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsl.data.samplers.episodes import MAX_SUPPORT
from jfsl.errors import InputError, located
from jfsl.learners.base import Blocks, Mask, Task, Texts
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
    if method.learner.views is not None and blocks > 1:
        raise InputError(f"{method.name} uses a single extractor, so give it only one.")
    if method.learner.transductive:
        raise InputError(
            f"{method.name} needs all queries at once, but a classifier takes one at a time."
        )


class Support(NamedTuple):
    blocks: Blocks  # Transformed, and followed by any augmented views.
    texts: Texts


class Solver:
    """`params` are the method's settings, if not those that it would choose today."""

    def __init__(
        self,
        method: Method,
        widths: Mapping[str, int],
        ways: int,
        trusted: frozenset[str] = frozenset(),
        with_text: frozenset[str] = frozenset(),
        params: Any = None,
    ) -> None:
        self.method, self.widths, self.ways, self.trusted = method, dict(widths), ways, trusted
        self.with_text = with_text
        self.params = method.learner.weights if params is None else params
        if self.params is None:
            self.params = method.learner.params(Task(ways, tuple(widths), trusted))
        self._compiler = programs.Compiler(frugal=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Solver, (
            self.method,
            self.widths,
            self.ways,
            self.trusted,
            self.with_text,
            self.params,
        )

    def prepare(self, blocks: Blocks, texts: Mapping[str, np.ndarray]) -> Support:
        """The support set as `fit` takes it, on the device."""
        transform, in_pages = self.method.learner.transform, self._compiler.in_pages
        own = (in_pages(transform, block) if len(block) else block for block in blocks)
        held = tuple(jax.block_until_ready(jax.device_put(block)) for block in own)
        return Support(held, jax.device_put(tuple(map(texts.get, self.widths))))

    def fit(
        self, support: Support, labels: Int[np.ndarray, " row"], kept: Bool[np.ndarray, " row"]
    ) -> PyTree:
        """Fits the `kept` rows. Masking the rest lets one program serve every fold."""
        host.keep_freed_memory()  # This gives back what earlier stages freed.
        with self._explained():
            return jax.block_until_ready(self._compiler(self._fit, support, labels, kept))

    def state_shapes(self, examples: int) -> PyTree:
        shape, learner = jax.ShapeDtypeStruct, self.method.learner
        widths = [*self.widths.values()] * (1 + (learner.views or 0))
        blocks = tuple(shape((examples, width), np.float32) for width in widths)
        texts = {name: shape((self.ways, self.widths[name]), np.float32) for name in self.with_text}
        blocks = jax.eval_shape(lambda own: tuple(map(learner.transform, own)), blocks)
        support = Support(blocks, tuple(map(texts.get, self.widths)))  # type: ignore[arg-type]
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

    def _fit(self, prepared: Support, labels: Array, kept: Array) -> dict[str, Any]:
        learner, (support, texts) = self.method.learner, prepared
        mask = Mask(kept, jnp.ones(self.ways, bool))
        key = jax.random.key(0, impl="threefry2x32")
        state = learner.fitted(
            self.params, key, learner.present(support, support), labels, mask, texts
        )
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
