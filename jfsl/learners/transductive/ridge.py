"""Our own transductive method: ridge, which then learns from the queries in three stages.

1. Self-training. Each query is scored by a ridge regression on the support set and the soft labels
   of all other queries. Its intercept follows the classes' shares, so nothing assumes balance.
2. Smoothing. Each image's features spread over a graph of mutual neighbours, and ridge is fitted
   again. That helps with few shots, and only if the queries are of several classes, so its say
   follows the shots and the shares that the first stage estimated.
3. Self-training again, from that blend.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jfsl.learners import ridge
from jfsl.learners.base import (
    Blocks,
    Labels,
    Learner,
    Mask,
    Scores,
    Task,
    inverse_root,
    log_odds,
    one_hot,
)
from jfsl.learners.least_squares import Problem, positive_inverse, solve_dual

# The cost grows with the cube of their sum. More queries are dealt into parts, and with a larger
# support set this is plain ridge.
MOST_QUERIES, MOST_SUPPORT = 2000, 2000
Kernel = Float[Array, "image image"]


class Params(NamedTuple):
    strong: tuple[bool, ...]  # As in ridge.
    steps: int = 3  # Of each self-training.
    # For each hundred images. A fixed one would fit noise once they near the number of features.
    penalty: float = 0.2
    sharpness: float = 10.0  # Of the soft labels.
    reach: float = 2.0  # An edge fades by e for so many ranks of neighbours.
    spread: float = 0.85  # How much of its features an image passes on.
    # Smoothing starts where the queries seem to cover this share of the classes beyond the first,
    # and has its full say at twice that.
    coverage: float = 0.17


class State(NamedTuple):
    inductive: ridge.Linear
    metric: ridge.Metric
    support: Float[Array, "support dim"]
    labels: Labels
    mask: Mask


def fit(params: Params, key: PRNGKeyArray, support: Blocks, labels: Labels, mask: Mask) -> State:
    fitted = ridge.fit_in_full(ridge.RidgeParams(params.strong), support, labels, mask)
    kept = slice(len(labels) * (len(labels) <= MOST_SUPPORT))
    rows = fitted.metric.embed(tuple(block[kept] for block in support))
    return State(
        fitted.linear, fitted.metric, rows, labels[kept], mask._replace(support=mask.support[kept])
    )


def score_alone(params: Params, state: State, queries: Blocks) -> Scores:
    return ridge.score(ridge.RidgeParams(params.strong), state.inductive, queries)


def score(
    params: Params, state: State, queries: Blocks, mask: Bool[Array, " query"]
) -> tuple[Scores, Float[Array, " query"]]:
    alone = score_alone(params, state, queries)
    # Self-training grows sure of unknown classes too, so the confidence stays ridge's.
    confidence = log_odds(jnp.where(state.mask.classes, alone, -jnp.inf))
    if not len(state.labels):
        return alone, confidence
    return _in_parts(params, state, queries, alone, mask), confidence


def _in_parts(params: Params, state: State, queries: Blocks, alone: Scores, mask: Array) -> Scores:
    sharpness = state.metric.sharpness
    inputs = state.metric.embed(queries), alone / sharpness, mask
    if (count := len(mask)) <= MOST_QUERIES:
        return sharpness * _together(params, state, *inputs)
    # Dealing them by a random projection gives like parts, whatever order they came in.
    direction = np.random.RandomState(0).randn(state.support.shape[1]).astype(np.float32)
    order, parts = (
        jnp.where(mask, inputs[0] @ direction, jnp.inf).argsort(),
        -(-count // MOST_QUERIES),
    )

    def part(places: Array) -> Scores:
        rows, scores, real = (each[order[places.clip(max=count - 1)]] for each in inputs)
        return _together(params, state, rows, scores, real & (places < count))

    dealt = jax.lax.map(part, jnp.arange(parts * -(-count // parts)).reshape(-1, parts).T)
    return sharpness * dealt.swapaxes(0, 1).reshape(-1, alone.shape[1])[order.argsort()]


def _together(params: Params, state: State, queries: Array, alone: Scores, real: Array) -> Scores:
    mask, size = state.mask, len(state.labels)
    present, ways = jnp.hstack([mask.support, real]), mask.classes.sum()
    rows = jnp.vstack([state.support, queries]) * present[:, None]
    kernel = rows @ rows.T
    kernel /= jnp.trace(kernel[:size, :size]) / mask.support.sum() + 1e-12
    penalty = params.penalty * present.sum() / 100
    # The constant stands for an intercept.
    system = kernel + present * present[:, None] + penalty * jnp.eye(len(kernel))
    inverse, known = positive_inverse(system), one_hot(state.labels, mask)
    known -= mask.support[:, None] / ways
    # What the support set alone would give. It is taken off, so that one query changes nothing.
    plain = system[size:, :size] @ (positive_inverse(system[:size, :size]) @ known)

    def soft(scores: Scores, sharpness: float = params.sharpness) -> Scores:
        return jax.nn.softmax(sharpness * scores, where=mask.classes) * real[:, None]

    def self_trained(start: Scores, share: float) -> Scores:
        def step(_: int, scores: Scores) -> Scores:
            targets = jnp.vstack([known, soft(scores) - real[:, None] / ways])
            left_out = targets[size:] - inverse[size:] @ targets / jnp.diag(inverse)[size:, None]
            return (1 - share) * start + share * (alone + left_out - plain)

        return jax.lax.fori_loop(0, params.steps, step, start)

    first = self_trained(alone, 0.7)
    shares = soft(first, 3 * params.sharpness).sum(0) / real.sum()
    covered = (jnp.minimum(1 / jnp.sum(shares**2), real.sum()) - 1) / (ways - 1)
    say = jnp.clip(covered / (params.coverage + 1e-6) - 1, 0, 1) * ways / mask.support.sum()
    return self_trained(say * _smoothed(params, state, kernel, present) + (1 - say) * first, 0.5)


def _smoothed(params: Params, state: State, kernel: Kernel, present: Array) -> Scores:
    size, problem = len(state.labels), Problem.of(state.labels, state.mask)
    edges = _graph(params, kernel, present)
    edges = edges.at[:size, :size].multiply(state.labels == state.labels[:, None])
    degrees = edges.sum(1)
    scale = inverse_root(degrees + 0.02 * degrees.sum() / present.sum())
    mixing = positive_inverse(jnp.eye(len(edges)) - params.spread * edges * scale * scale[:, None])
    mixing *= inverse_root(jnp.sum(mixing**2, 1, keepdims=True))
    mixing -= problem.mean(mixing[:size])
    columns = mixing @ (kernel @ (mixing[:size] * state.mask.support[:, None]).T)
    own = columns[:size] * state.mask.support[:, None]
    return columns[size:] @ solve_dual(own, problem, jnp.asarray(ridge.RidgeParams(()).penalty))[0]


def _graph(params: Params, kernel: Kernel, present: Array) -> Kernel:
    """Two images are joined as far as each is among the other's nearest, by centred cosines."""
    count, means = len(kernel), kernel @ present / present.sum()
    centred = kernel - means - means[:, None] + means @ present / present.sum()
    others = present & present[:, None] & ~jnp.eye(count, dtype=bool)
    near = jnp.where(others, centred * inverse_root(jnp.abs(jnp.diag(centred))), -jnp.inf)
    places = jax.lax.top_k(near, min(int(10 * params.reach) + 1, count))[1]
    fading = np.exp(-np.arange(places.shape[1], dtype=np.float32) / (2 * params.reach + 1e-6))
    halves = jnp.zeros_like(kernel).at[jnp.arange(count)[:, None], places].set(fading) * others
    return halves * halves.T


def _params(task: Task) -> Params:
    return Params(ridge.params_for(task).strong)


LEARNER = Learner(
    fit,
    score,
    _params,
    "blocks",
    ridge.compress,
    lambda params, state: state.inductive.shares,
    transductive=True,
    score_alone=score_alone,
)
