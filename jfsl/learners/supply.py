"""Gives a learner its input for a chunk of episodes, by the cheapest route that fits in memory."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jfsl import runtime
from jfsl.learners.base import Blocks, Learner

Rows = Int[Array, " image"]
# Fetching one feature from memory takes about as long as this many multiply-adds.
_GATHER_COST = 60


class Table(NamedTuple):
    """Features in named blocks, which are read on demand."""

    rows: int
    widths: Mapping[str, int]
    read: Callable[[str, Int[np.ndarray, " row"]], Float[np.ndarray, "row dim"]]


def direct_cost(episodes: int, support: int, queries: int) -> int:
    """The multiply-adds per feature that inner products take without a Gram matrix."""
    return episodes * (support + queries) * (support + _GATHER_COST)


def from_blocks(learner: Learner, blocks: Blocks, support: Rows, queries: Rows) -> tuple[Any, Any]:
    """One episode's input, from transformed blocks."""
    own, others = (tuple(_take(block, rows) for block in blocks) for rows in (support, queries))
    return learner.present(own, own), learner.present(others, own)


def _from_grams(learner: Learner, grams: Blocks, support: Rows, queries: Rows) -> tuple[Any, Any]:
    # The matrices are symmetric, and reading along the few support rows stays in the cache.
    products = [
        tuple(_take(gram, (support[:, None], rows)).T for gram in grams)
        for rows in (support, queries)
    ]
    own, others = (each[0] if learner.input == "products" else each for each in products)
    return own, others


def _take(array: Array, index: Any) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Supply:
    """Holds a dataset's Gram matrices or its features on the device, or else reads per chunk."""

    def __init__(self, learner: Learner, table: Table, cost: int, compiler: runtime.Compiler):
        self._learner, self._table, self._compiler = learner, table, compiler
        grams = 1 if learner.input == "products" else len(table.widths)
        # Summing the blocks' products needs room for one more matrix.
        self._use_grams = (
            learner.takes_products
            and table.rows**2 < cost
            and 4 * (grams + 1) * table.rows**2 < runtime.memory_budget()
        )
        fits = 4 * table.rows * sum(table.widths.values()) < runtime.memory_budget()
        self._resident = self._use_grams or fits
        self._held: Blocks = ()
        self._gather = _batched(_from_grams if self._use_grams else from_blocks, learner)

    def bytes_per_episode(self, images: int) -> int:
        """The memory that gathering takes, besides the learner's input itself."""
        return 0 if self._use_grams else 4 * images * sum(self._table.widths.values())

    def load(self) -> None:
        """Puts on the device what stays there, unless that has been done."""
        if self._held or not self._resident:
            return
        held = self._read(np.arange(self._table.rows))
        if self._use_grams:
            held = (self._compiler(_gram, block) for block in held)
            if self._learner.input == "products":
                held = [functools.reduce(self._add, held)]
        self._held = jax.block_until_ready(tuple(held))

    def __call__(self, support: np.ndarray, queries: np.ndarray) -> tuple[Any, Any]:
        held = self._held
        if not self._resident:
            rows = np.hstack([support, queries])
            held = tuple(self._read(rows.ravel()))
            places = np.arange(rows.size, dtype=np.int32).reshape(rows.shape)
            support, queries = np.hsplit(places, [support.shape[1]])
        return self._compiler(self._gather, held, support, queries)

    def _read(self, rows: np.ndarray) -> Any:
        for name in self._table.widths:
            block = self._table.read(name, rows)
            yield self._compiler(self._learner.transform, block).block_until_ready()

    def _add(self, total: Array, gram: Array) -> Array:
        return self._compiler(jnp.add, total, gram).block_until_ready()


def _gram(block: Array) -> Array:
    return block @ block.T


@functools.lru_cache(maxsize=64)
def _batched(gather: Callable[..., Any], learner: Learner) -> Callable[..., Any]:
    return jax.vmap(functools.partial(gather, learner), in_axes=(None, 0, 0))
