"""A sweep's learner on one support set, through the same `fit` and `score`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsl.data.samplers.episodes import MAX_SUPPORT
from jfsl.errors import InputError, located
from jfsl.learners.base import Blocks, Extras, Mask, Task, Texts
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
    if method.learner.input == "pixels":
        raise InputError(f"{method.name} adapts its network, which only sweeps can do.")
    if method.learner.transductive and not method.learner.score_alone:
        raise InputError(
            f"{method.name} needs all queries at once, but a classifier must also take one at a "
            "time. Use ridge_transductive."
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
        self,
        support: Support,
        labels: Int[np.ndarray, " row"],
        kept: Bool[np.ndarray, " row"],
        classes: Bool[np.ndarray, " way"] | None = None,
    ) -> PyTree:
        """Fits the `kept` rows. Masking the rest lets one program serve every fold."""
        host.keep_freed_memory()  # This gives back what earlier stages freed.
        with self._explained():
            return jax.block_until_ready(self._compiler(self._fit, support, labels, kept, classes))

    def state_shapes(self, examples: int) -> PyTree:
        shape, learner = jax.ShapeDtypeStruct, self.method.learner
        widths = [*self.widths.values()] * (1 + (learner.views or 0))
        blocks = tuple(shape((examples, width), np.float32) for width in widths)
        texts = {name: shape((self.ways, self.widths[name]), np.float32) for name in self.with_text}
        blocks = jax.eval_shape(lambda own: tuple(map(learner.transform, own)), blocks)
        support = Support(blocks, tuple(map(texts.get, self.widths)))  # type: ignore[arg-type]
        labels, kept = shape((examples,), np.int32), shape((examples,), bool)
        return jax.eval_shape(self._fit, support, labels, kept)

    def scores(
        self, state: PyTree, blocks: Blocks, together: bool = False
    ) -> Float[np.ndarray, "query way"]:
        """Only with `together` does a transductive method see more than one query at a time."""
        with self._explained():
            if together and self.method.learner.transductive:
                count = len(blocks[0])
                places = np.arange(count + -count % programs.PAGE_ROWS)
                padded = tuple(block[places.clip(max=count - 1)] for block in blocks)
                found = self._compiler(self.score, padded, state, places < count)[:count]
            else:
                found = self._compiler.in_pages(self.score, blocks, state)
        scores = np.asarray(found, np.float64)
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

    def _fit(
        self, prepared: Support, labels: Array, kept: Array, classes: Array | None = None
    ) -> dict[str, Any]:
        learner, (support, texts) = self.method.learner, prepared
        mask = Mask(kept, jnp.ones(self.ways, bool) if classes is None else classes)
        key = jax.random.key(0, impl="threefry2x32")
        state = learner.fitted(
            self.params, key, learner.present(support, support), labels, mask, Extras(texts)
        )
        return {"state": state, "support": support if learner.takes_products else ()}

    def score(self, blocks: Blocks, fitted: dict[str, Any], real: Array | None = None) -> Array:
        """What `scores` compiles."""
        learner = self.method.learner
        if real is None:
            real = jnp.ones(len(blocks[0]), bool)
            learner = dataclasses.replace(learner, score=learner.score_alone or learner.score)
        queries = learner.present(tuple(map(learner.transform, blocks)), fitted["support"])
        task = Task(self.ways, tuple(self.widths))
        scores = learner.scores(self.params, fitted["state"], queries, real, task)[0]
        return ENSEMBLES[self.method.ensemble or "soft"](scores) if learner.per_block else scores


class PaddedSolver(Solver):
    """Pads examples and classes to a few sizes, so that a set that grows is seldom compiled for."""

    def __init__(
        self,
        method: Method,
        widths: Mapping[str, int],
        ways: int,
        trusted: frozenset[str],
        rows: int,
    ) -> None:
        super().__init__(method, widths, ways, trusted)
        self.rows, room = (
            max(least, 1 << (n - 1).bit_length()) for least, n in ((256, rows), (32, ways))
        )
        self._padded = _of_size(method, tuple(widths.items()), room, trusted, self.rows)

    def prepare(self, blocks: Blocks, texts: Mapping[str, np.ndarray]) -> Support:
        return self._padded.prepare(tuple(map(self._pad, blocks)), texts)

    def adopt(self, transformed: Any) -> Support:
        """Like `prepare`, for blocks that are transformed already."""
        return Support(
            jax.device_put(tuple(map(self._pad, transformed))), (None,) * len(transformed)
        )

    def compile(self) -> None:
        """Compiles `fit` before it is needed."""
        padded = self._padded
        if not padded._compiler.seconds:
            blocks = tuple(np.zeros((0, width), np.float32) for width in self.widths.values())
            self.fit(self.adopt(blocks), np.zeros(1, np.int32), np.ones(1, bool))

    def fit(self, support: Support, labels: Any, kept: Any, classes: Any = None) -> PyTree:
        real = np.arange(self._padded.ways) < self.ways
        return self._padded.fit(support, self._pad(labels), self._pad(kept), real)

    def scores(self, state: PyTree, blocks: Blocks, together: bool = False) -> np.ndarray:
        return self._padded.scores(state, blocks, together)[:, : self.ways]

    def _pad(self, rows: Any) -> Any:
        return np.pad(rows, [(0, self.rows - len(rows))] + [(0, 0)] * (rows.ndim - 1))


@functools.lru_cache(4)
def _of_size(
    method: Method,
    widths: tuple[tuple[str, int], ...],
    ways: int,
    trusted: frozenset[str],
    rows: int,
) -> Solver:
    """Each size has a solver of its own, so that compiling for one holds up no other."""
    return Solver(method, dict(widths), ways, trusted)


def probabilities(scores: Float[np.ndarray, "query way"]) -> Float[np.ndarray, "query way"]:
    odds = np.exp(scores - scores.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)
