"""The paper's head under many settings at once, for the search."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jfsl.learners import head
from jfsl.learners.base import Labels, Learner, Mask
from jfsl.learners.settings import HeadParams
from jfsl.runtime.products import tensor_cores

_UNITS_AT_ONCE = 4096  # On the whole library, this many hidden units take 2 GB.


class Grid(NamedTuple):
    """Rates and penalties are batched. Fewer steps are a stop on the way to more."""

    steps: tuple[int, ...]  # Rising.
    hidden: int
    rates_and_penalties: tuple[tuple[float, float], ...]

    @property
    def settings(self) -> list[HeadParams]:
        pairs = itertools.product(self.steps, self.rates_and_penalties)
        return [HeadParams(steps, self.hidden, *pair) for steps, pair in pairs]


def grids(
    steps: Sequence[int], hidden: Sequence[int], lr: Sequence[float], gamma: Sequence[float]
) -> Iterator[Grid]:
    pairs = tuple(dict.fromkeys(itertools.product(lr, gamma)))
    for units in dict.fromkeys(hidden):
        size = max(_UNITS_AT_ONCE // max(units, 1), 1)
        for start in range(0, len(pairs), size):
            yield Grid(tuple(sorted(set(steps))), units, pairs[start : start + size])


def fit(
    grid: Grid, key: PRNGKeyArray, support: Array, labels: Labels, mask: Mask
) -> list[head.AnyHead]:
    start = head.initial_head(key, support.shape[1], grid.hidden, mask)

    def stops(lr: float, gamma: float) -> list[head.AnyHead]:
        heads, state = [], (start, None)
        for done, steps in itertools.pairwise((0, *grid.steps)):
            params = HeadParams(steps - done, grid.hidden, lr, gamma)
            state, _ = head.descend(params, *state, support, labels, mask)
            heads.append(state[0])
        return heads

    return jax.vmap(stops)(*jnp.array(grid.rates_and_penalties, jnp.float32).T)


@tensor_cores()
def score(
    grid: Grid, stops: list[head.AnyHead], queries: Array
) -> Float[Array, "setting query way"]:
    return jnp.concatenate([jax.vmap(lambda one: one(queries))(heads) for heads in stops])


def learner(grid: Grid) -> Learner:
    return Learner(fit, score, lambda task: grid, variants=tuple(map(str, grid.settings)))
