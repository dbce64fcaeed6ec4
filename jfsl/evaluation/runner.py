"""Runs a learner on many episodes: one `vmap`, one `jit`, and chunks that fit the devices."""

import contextlib
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jfsl.data.samplers.episodes import LEFT_OUT, UNKNOWN, Episodes
from jfsl.evaluation import metrics
from jfsl.evaluation.loader import Loader, from_blocks, unpack
from jfsl.evaluation.table import FeatureTable
from jfsl.learners.base import Blocks, Extras, Learner, Mask, Task, Validation, log_odds
from jfsl.learners.ensembles import ENSEMBLES
from jfsl.runtime import devices, host, programs
from jfsl.runtime.hashing import digest
from jfsl.storage.memo import remembered

MAX_CHUNK = 1024
# A CPU batches small episodes while they stay in its cache. It takes larger ones in turn, where a
# chunk only spreads the cost of a call, and a batch axis would cost copies of every matrix.
_SMALL_EPISODE_BYTES, _BATCHED_BYTES, _IN_TURN_BYTES = 2**20, 8 * 2**20, 32 * 2**20
# Passes over this much take milliseconds, beside which launching their kernels costs nothing.
_ACCELERATOR_BYTES = 8 * 2**30
# While it is fitted, a state has a gradient, two moments and some scratch space beside it.
_STATE_COPIES = 6


class Runner:
    """A learner on episodes of one shape.

    Each episode gives one row of `outcomes`: an accuracy per result, which is NaN if any score was
    not finite. With unknown classes, an AUROC per result follows, and then the learner's selection
    if it has one. A learner has one result, one per variant, or one per block followed by one per
    ensemble.

    A learner of ours has a `name`, under which its programs and what tracing it revealed are kept.
    """

    def __init__(
        self,
        learner: Learner,
        table: FeatureTable,
        ways: int,
        example: Episodes,
        name: str = "",
    ) -> None:
        self._learner, self._widths = learner, table.widths
        self._params = learner.params(table.task(ways))
        self.weights = devices.replicate(learner.weights)
        episode = example.take(0)
        self._images = len(episode.support) + len(episode.queries)
        self._open_set = bool((episode.query_labels == UNKNOWN).any())
        self._extras = _extras(learner, table, len(episode.class_mask))
        shapes = [field.shape for field in episode]
        causes = name, self._params, table.widths, shapes, self._extras, self._open_set
        key, self._in_turn, self._bytes = remembered(
            lambda: self._trace(episode), *causes, programs.settings()
        )
        self.key, self._kept_as = bytes.fromhex(key), name and f"{key} {self._in_turn}"
        self.solve_chunk = devices.spread(self._solve, shared=1)

    def _trace(self, episode: Episodes) -> tuple[str, bool, int]:
        learner, shape = self._learner, jax.ShapeDtypeStruct
        blocks = tuple(shape((self._images, width), np.float32) for width in self._widths.values())

        def from_features(
            blocks: Blocks, episode: PyTree, weights: PyTree, extras: Extras
        ) -> tuple[Array, PyTree]:
            blocks = tuple(learner.transform(block) for block in blocks)
            inputs = from_blocks(learner, blocks, episode.support, episode.queries)
            state = self._fit(weights, inputs[0], episode, extras)
            return self._judge(weights, state, inputs[1], episode), (
                inputs,
                extras,
                [state] * _STATE_COPIES,
            )

        # The program itself identifies the learner, so any edit that matters changes the key.
        lowered = programs.lower(
            from_features, blocks, episode, jax.eval_shape(lambda: learner.weights), self._extras
        )
        held = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(lowered.out_info[1]))
        # In jaxlib 0.10 a batched LAPACK call blocks its thread until others have done the work.
        # Two at once can take every thread and hang, so such learners take episodes in turn.
        unbatched = held > _SMALL_EPISODE_BYTES or "@lapack_" in lowered.as_text()
        key = digest(lowered, *jax.tree.leaves(learner.weights))
        return key.hex(), devices.on_cpu() and unbatched, int(held)

    def outcomes(
        self, episodes: Episodes, loader: Loader, compiler: programs.Compiler, most: int
    ) -> Iterator[Float[np.ndarray, "episode column"]]:
        """Yields the episodes' rows in order, about `most` or fewer at a time."""
        parts, budget = jax.local_device_count(), devices.memory_budget()
        size, workers = self.layout(loader, -(-most // parts), budget)
        done, count = 0, len(episodes.seeds)
        if count:
            loader.load()

        def run(start: int) -> np.ndarray:
            # The last chunk repeats an episode, so that one program serves all of them.
            chunk = episodes.take(np.arange(start, start + size * parts).clip(max=count - 1))
            arguments = (
                self.weights,
                loader(chunk.support, chunk.queries),
                chunk,
                loader.extras(chunk),
            )
            program = compiler.compiled(self.solve_chunk, *arguments, key=self._kept_as)
            if size > 1:  # Only the compiler knows what the activations take.
                programs.check_fits(program, budget // workers)
            return np.asarray(program(*arguments))[: count - start]

        while done < count:
            try:
                with host.single_threaded_blas() if devices.on_cpu() else contextlib.nullcontext():
                    for rows in host.in_threads(run, range(done, count, size * parts), workers):
                        done += len(rows)
                        yield rows
            except (jax.errors.JaxRuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error) or size == workers == 1:
                    raise
                size, workers = programs.smaller_batch(size, error), workers if size > 1 else 1

    def layout(self, loader: Loader, most: int, budget: int) -> tuple[int, int]:
        """How many episodes a chunk holds on each device, and how many chunks run at once."""
        each = self._bytes + loader.bytes_per_episode(self._images)
        fitting, most = max(budget // each, 1), max(most, 1)
        if devices.on_cpu():
            # Each chunk keeps about one core busy.
            room = _IN_TURN_BYTES if self._in_turn else _BATCHED_BYTES
            workers = min(max(host.cores() // jax.local_device_count(), 1), fitting)
            size = min(room // each, fitting // workers, most // workers, MAX_CHUNK)
            # Powers of two let other runs reuse the compiled program.
            return 1 << (max(size, 1).bit_length() - 1), workers
        # The host prepares one chunk while the devices run another.
        workers = min(2, fitting)
        largest = max(min(_ACCELERATOR_BYTES // each, fitting // workers, MAX_CHUNK), 1)
        # Equal chunks leave the last one next to no repeats.
        return math.ceil(most / math.ceil(most / largest)), workers

    def _solve(self, weights: PyTree, *chunk: PyTree) -> Array:
        def outcome(inputs: tuple[PyTree, Episodes, Extras]) -> Array:
            (support, queries), (episode, extras) = unpack(self._learner, inputs[0]), inputs[1:]
            state = self._fit(weights, support, episode, extras)
            return self._judge(weights, state, queries, episode)

        return jax.lax.map(outcome, chunk) if self._in_turn else jax.vmap(outcome)(chunk)

    def _arguments(self, weights: PyTree) -> PyTree:
        return self._params if weights is None else weights

    def _fit(self, weights: PyTree, support: PyTree, episode: PyTree, extras: Extras) -> PyTree:
        key = jax.random.wrap_key_data(episode.seeds, impl="threefry2x32")
        mask = Mask(episode.support_mask, episode.class_mask)
        return self._learner.fitted(
            self._arguments(weights), key, support, episode.support_labels, mask, extras
        )

    def _judge(self, weights: PyTree, state: PyTree, queries: PyTree, episode: PyTree) -> Array:
        learner, params, real = self._learner, self._arguments(weights), episode.query_mask
        padded = Task(len(episode.class_mask), tuple(self._widths))
        scores, confidence = learner.scores(params, state, queries, real, padded)
        scores = jnp.where(jnp.isfinite(scores), scores, jnp.nan)
        scores = jnp.where(episode.class_mask, scores, -jnp.inf)
        if learner.per_block:
            scores = jnp.vstack(
                [scores, *(combine(scores)[None] for combine in ENSEMBLES.values())]
            )
        labels = jnp.where(real, episode.query_labels, LEFT_OUT)
        columns = [metrics.accuracy(scores, labels)]
        if self._open_set:
            own = log_odds(scores) if confidence is None else confidence
            columns.append(jnp.broadcast_to(metrics.auroc(own, labels), columns[0].shape))
        selection = [learner.selection(params, state)] if learner.selection else []
        return jnp.hstack([*columns, *selection]).astype(np.float32)


def _extras(learner: Learner, table: FeatureTable, ways: int) -> Extras:
    """The shapes of those of one episode."""
    shape, widths, count = jax.ShapeDtypeStruct, table.widths, len(table.validation)
    texts: PyTree = {name: shape((ways, widths[name]), np.float32) for name in table.texts}
    own = tuple(shape((count, w), np.float32) for n, w in widths.items() if n not in table.views)
    images = jax.eval_shape(lambda blocks: learner.present(blocks, blocks), own) if count else ()
    labels: PyTree = shape((count,), np.int32)
    return Extras(
        tuple(map(texts.get, widths)) if learner.reads_names else (),
        Validation(images, labels) if count else None,
    )
