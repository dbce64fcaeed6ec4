"""Gives a learner its input for a chunk of episodes, by the cheapest route that fits in memory."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jfsl.data.samplers.episodes import Episodes
from jfsl.evaluation.table import FeatureTable
from jfsl.learners.base import Blocks, Extras, Learner, Texts, Validation
from jfsl.runtime import devices, host, programs

Rows = Int[Array, " image"]
# Fetching one feature from memory takes about as long as this many multiply-adds.
_GATHER_COST = 60


def direct_cost(episodes: int, support: int, queries: int) -> int:
    """The multiply-adds per feature that inner products take without a Gram matrix."""
    return episodes * (support + queries) * (support + _GATHER_COST)


def from_blocks(
    learner: Learner, blocks: Blocks, support: Rows, queries: Rows
) -> tuple[PyTree, PyTree]:
    """One episode's input, from transformed blocks."""
    own, others = (tuple(_take(block, rows) for block in blocks) for rows in (support, queries))
    return _inputs(learner, own, others)


def _inputs(learner: Learner, own: Blocks, others: Blocks) -> tuple[PyTree, PyTree]:
    """Queries have no augmented views."""
    return learner.present(own, own), learner.present(others[:1] if learner.views else others, own)


def _from_rows(learner: Learner, support: Blocks, queries: Blocks) -> tuple[PyTree, PyTree]:
    own, others = (tuple(map(learner.transform, blocks)) for blocks in (support, queries))
    return _inputs(learner, own, others)


class _Products(NamedTuple):
    """As they are fastest to gather: the Gram matrices' support rows, at an episode's images."""

    rows: tuple[Float[Array, "support image"], ...]


def _from_grams(learner: Learner, grams: Blocks, support: Rows, queries: Rows) -> _Products:
    images = jnp.concatenate([support, queries])
    return _Products(tuple(_take(gram, (support[:, None], images)) for gram in grams))


def unpack(learner: Learner, supplied: PyTree) -> tuple[PyTree, PyTree]:
    """One episode's input. Inside the learner's program, transposing it costs nothing."""
    if not isinstance(supplied, _Products):
        return supplied
    own = tuple(rows[:, : len(rows)] for rows in supplied.rows)
    others = tuple(rows[:, len(rows) :].T for rows in supplied.rows)
    return (own[0], others[0]) if learner.input == "products" else (own, others)


def _take(array: Array, index: Array | tuple[Array, Array]) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def grams_pay(learner: Learner, table: FeatureTable, cost: int) -> bool:
    grams = 1 if learner.input == "products" else len(table.widths)
    # Summing the blocks' products needs room for one more matrix.
    fit = 4 * (grams + 1) * table.rows**2 < devices.memory_budget()
    return learner.takes_products and table.rows**2 < cost and fit


class Loader:
    """Holds a dataset's Gram matrices or its features on the device, or else reads per chunk.

    A learner of ours has a `name`, under which its programs are kept.
    """

    def __init__(
        self,
        learner: Learner,
        table: FeatureTable,
        cost: int,
        compiler: programs.Compiler,
        name: str = "",
    ):
        self.learner, self._table, self._compiler = learner, table, compiler
        self._use_grams = grams_pay(learner, table, cost)
        fits = 4 * table.rows * sum(table.widths.values()) < devices.memory_budget()
        self.resident = self._use_grams or fits
        self._held: Blocks = ()
        self._texts = devices.replicate(tuple(map(table.texts.get, table.widths)))
        route = _from_grams if self._use_grams else from_blocks if fits else _from_rows
        axes = (None, 0, 0) if self.resident else (0, 0)
        batched = jax.vmap(functools.partial(route, learner), axes)
        self.gather = devices.spread(batched, shared=int(self.resident))
        self._name = name and f"{name} of {learner.input}, by {route.__name__}"

    def bytes_per_episode(self, images: int) -> int:
        """The memory that gathering takes, besides the learner's input itself."""
        return 0 if self._use_grams else 4 * images * sum(self._table.widths.values())

    def load(self) -> None:
        """Puts on the device what stays there, unless that has been done."""
        if self._held or not self.resident:
            return
        held: Any = map(self._read_whole, self._table.widths)
        if not devices.on_cpu():  # Reading takes longer than all that an accelerator does with it.
            held = host.in_threads(self._read_whole, self._table.widths, min(host.cores(), 4))
        if self._use_grams:
            held = (self._compiler(_gram, block, key="gram") for block in held)
            if self.learner.input == "products":
                held = [functools.reduce(self._add, held)]
        self._held = _settled(devices.replicate(tuple(held)))

    def unload(self) -> None:
        self._held = ()

    def __call__(self, support: np.ndarray, queries: np.ndarray) -> PyTree:
        """A chunk's inputs, for `unpack`."""
        if self.resident:
            return self._compiler(self.gather, self._held, support, queries, key=self._name)
        return self._compiler(self.gather, self._read(support), self._read(queries), key=self._name)

    def extras(self, chunk: Episodes) -> Extras:
        """Each episode's texts and validation images, if the learner takes them."""
        texts = self._texts_of(chunk) if self.learner.reads_names else ()
        if not len(rows := self._table.validation):
            return Extras(texts)
        rows = np.broadcast_to(rows, (len(chunk.seeds), len(rows)))
        labels = self._table.classes[rows].astype(np.int32)
        return Extras(texts, Validation(self(chunk.support, rows)[1], labels))

    def _texts_of(self, chunk: Episodes) -> Texts:
        classes = np.zeros(chunk.class_mask.shape, np.int32)
        episode, place = np.nonzero(chunk.support_mask)
        labels, rows = chunk.support_labels[episode, place], chunk.support[episode, place]
        classes[episode, labels] = self._table.classes[rows]
        take = devices.spread(lambda own, rows: jax.tree.map(lambda t: t[rows], own), shared=1)
        return self._compiler(take, self._texts, classes, key="texts")

    def _read(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        read = self._table.read
        return tuple(
            read(name, rows.ravel()).reshape(*rows.shape, -1) for name in self._table.widths
        )

    def _read_whole(self, name: str) -> Array:
        block = self._table.read(name, np.arange(self._table.rows))
        key = self._name and f"transform of {self._name}"
        return _settled(self._compiler(self.learner.transform, block, key=key))

    def _add(self, total: Array, gram: Array) -> Array:
        return _settled(self._compiler(jnp.add, total, gram, key="add"))


def _settled(arrays: PyTree) -> PyTree:
    """Reading ahead of a CPU would only fill the memory that the two share."""
    return jax.block_until_ready(arrays) if devices.on_cpu() else arrays


def _gram(block: Array) -> Array:
    return block @ block.T
