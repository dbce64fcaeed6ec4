"""Ridge regression on one-hot targets, tuned on the support set alone.

Each block is compressed, normalised and centred. The blocks' weights, the penalty and the softmax
temperature start from priors, and move as far as the closed-form leave-one-out loss justifies. With
one shot nothing can be left out, and the priors stand. With more, the scores are blended with
cosines to the class means under the within-class metric, which the same solution gives.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jfsl.learners.base import (
    Blocks,
    Labels,
    Learner,
    Mask,
    Scores,
    Task,
    has_classmate,
    inverse_root,
    l2_normalise,
    mix,
    one_hot,
    shot_numbers,
)
from jfsl.learners.least_squares import Problem, positive_inverse, solve, solve_dual
from jfsl.runtime.products import materialised, tensor_cores

# Weights and penalty are tuned on at most this many images, a few from each class.
_TUNING_IMAGES, _TUNING_SHOTS = 600, 10
# Two images are near-duplicates if their squared distance is under this share of a typical one.
NEAR_DUPLICATE = 0.05


class RidgeParams(NamedTuple):
    strong: tuple[bool, ...]  # The blocks that the prior favours.
    dominance: float = 3.0
    penalty: float = 0.1  # As a share of the mean squared norm.
    sharpness: float = 12.0  # The inverse temperature, from two shots on.
    prior_width: float = 0.5  # The priors' standard deviation, in the logarithm.
    steps: int = 6
    evenness: float = 0.5  # The power of its variance that each feature is divided by.
    blend: float = 0.5  # The cosines' share of the scores, given many shots.
    caution: float = 1.0  # The power of its own spread that a trusted block's weight follows.


class Linear(NamedTuple):
    weights: Float[Array, "dim way"]
    bias: Float[Array, " way"]
    shares: Float[Array, " block"]  # Of the weighted features' variance.


def params_for(task: Task) -> RidgeParams:
    return RidgeParams(tuple(name in task.trusted for name in task.blocks))


def compress(block: Float[Array, "image dim"]) -> Float[Array, "image dim"]:
    """Damps the few large activations. Unlike a square root, it leaves noise near zero small."""
    return l2_normalise(jnp.arcsinh(3 * block.shape[-1] ** 0.5 * l2_normalise(block)))


class HeldOut(NamedTuple):
    """Some support images' scores from fits without them. Only those in `mask` are a fair test."""

    rows: Array | slice
    scores: Scores
    labels: Labels
    mask: Mask


class Metric(NamedTuple):
    """The space in which the regression was solved, and the factor on its scores."""

    means: Float[Array, " dim"]
    scales: Float[Array, " dim"]
    sharpness: Float[Array, ""]

    def embed(self, blocks: Blocks) -> Float[Array, "image dim"]:
        return (jnp.hstack(blocks) - self.means) * self.scales


class Fit(NamedTuple):
    linear: Linear
    held_out: HeldOut | None
    metric: Metric


def fit(
    params: RidgeParams, key: PRNGKeyArray, support: Blocks, labels: Labels, mask: Mask
) -> Linear:
    return fit_in_full(params, support, labels, mask).linear


def fit_in_full(params: RidgeParams, support: Blocks, labels: Labels, mask: Mask) -> Fit:
    problem = Problem.of(labels, mask)
    variances = [problem.variance(block) for block in support]
    spreads = jnp.stack([own.sum() for own in variances])
    evening = [_evening(params, own, problem) for own in variances]
    weights, penalty = prior_weights(params, spreads), jnp.asarray(params.penalty)
    rows, several_shots = _tuning_rows(labels, mask), len(labels) > mask.ways
    subset_mask = mask._replace(support=mask.support[rows])
    centre = Problem.of(labels[rows], subset_mask).centre
    subset = [centre(block[rows]) * own for block, own in zip(support, evening, strict=True)]
    grams = jnp.stack([x @ x.T for x in subset])
    if several_shots:
        weights, penalty, judged = _tune(params, weights, grams, labels[rows], subset_mask)

    scales = jnp.hstack([own * weight for own, weight in zip(evening, weights**0.5, strict=True)])
    means = jnp.hstack([problem.mean(x) for x in support])
    if len(labels) <= _TUNING_IMAGES:  # The subset is everything, so its products serve again.
        kernel = mix(weights, grams)
        coefficients, left_out = solve_dual(kernel, problem, penalty)
        columns = materialised(coefficients.T)
        with tensor_cores():
            parts = [weight**0.5 * columns @ x for x, weight in zip(subset, weights, strict=True)]
        solution, fitted = jnp.hstack(parts).T, kernel @ coefficients
    else:

        def centred(rows: Array | slice) -> Array:
            real = (problem.weights[rows] > 0)[:, None]
            return (jnp.hstack([block[rows] for block in support]) - means) * scales * real

        solution, left_out, fitted = solve(centred, len(scales), problem, penalty, rows)
    # At one shot, the right class's lead shrinks as there are more classes to share the fit.
    ways, held_out = mask.classes.sum(), None
    at_one_shot = 13.5 * (jnp.minimum(ways, 50) / 10) ** 0.4
    sharpness = jnp.where(mask.support.sum() > ways, params.sharpness, at_one_shot)
    if several_shots:
        blending = _blending(params, fitted, labels, mask)
        solution, left_out = solution @ blending, left_out @ blending
        sharpness = _calibrate(
            params, sharpness, left_out, labels[rows], fair := mask._replace(support=judged)
        )
        held_out = HeldOut(rows, sharpness * left_out, labels[rows], fair)
    solution *= sharpness * scales[:, None]
    shares = weights * (spreads + 1e-12)
    linear = Linear(solution, -means @ solution, shares / shares.sum())
    return Fit(linear, held_out, Metric(means, scales, sharpness))


@tensor_cores()
def score(params: RidgeParams, state: Linear, queries: Blocks) -> Scores:
    parts = jnp.split(
        state.weights, np.cumsum([block.shape[1] for block in queries[:-1]], dtype=int)
    )
    return sum((block @ part for block, part in zip(queries, parts, strict=True)), state.bias)


def prior_weights(params: RidgeParams, spreads: Float[Array, " block"]) -> Float[Array, " block"]:
    """Equal weights, except that a trusted block outweighs all other blocks together.

    Its own spread shrinks on images unlike its training data, and its say shrinks with that.
    """
    strong = jnp.array(params.strong)
    others = jnp.where(strong, 0, spreads).sum()
    return jnp.where(
        strong & (others > 1e-6), params.dominance * others * spreads**params.caution, 1.0
    )


def _evening(params: RidgeParams, variances: Array, problem: Problem) -> Float[Array, " dim"]:
    """Scales that even out the features' variances, the less the fewer images there are."""
    relative = (variances + 1e-12) / (variances.mean() + 1e-12)
    factors = (relative + 0.1 + 10 / problem.weights.sum()) ** -params.evenness
    return jnp.sqrt(factors / jnp.mean(factors * relative))


def _blending(params: RidgeParams, fitted: Array, labels: Labels, mask: Mask) -> Array:
    """A matrix that blends ridge's scores with the cosines.

    With H the classes' mean fitted scores, multiplying by (I − H)⁻¹ turns the total covariance in
    ridge's solution into the within-class one.
    """
    members, identity = one_hot(labels, mask), jnp.eye(mask.ways)
    means = members.T @ fitted / jnp.maximum(members.sum(0), 1)[:, None]
    within = positive_inverse(1.001 * identity - (means + means.T) / 2)
    cosines = within * inverse_root(jnp.abs(jnp.sum(means * within, axis=0)))
    cosines *= jnp.trace(means) / (jnp.sum(means * cosines) + 1e-12)
    share = params.blend * (1 - mask.classes.sum() / mask.support.sum())
    return (1 - share) * identity + share * cosines


def _tuning_rows(labels: Labels, mask: Mask) -> Array | slice:
    if len(labels) <= _TUNING_IMAGES:
        return slice(None)
    rounds = (shot_numbers(labels, mask) - 1) // _TUNING_SHOTS
    order = jnp.lexsort((labels, rounds, ~has_classmate(labels, mask), ~mask.support))
    return order[:_TUNING_IMAGES]


def _tune(
    params: RidgeParams, prior: Array, grams: Array, labels: Labels, mask: Mask
) -> tuple[Float[Array, " block"], Array, Bool[Array, " support"]]:
    """Returns the weights, the penalty, and the images whose left-out scores were judged."""
    problem = Problem.of(labels, mask)
    judged = _fair_to_leave_out(mix(prior, grams), problem, labels, mask)

    def loss(shift: Float[Array, " block+2"]) -> Array:
        factors = jnp.exp(shift)
        kernel = mix(prior * factors[:-2], grams)
        _, left_out = solve_dual(kernel, problem, params.penalty * factors[-2])
        logits = params.sharpness * factors[-1] * left_out
        return _negative_log_posterior(params, logits, labels, mask._replace(support=judged), shift)

    adam = optax.adam(optax.linear_schedule(0.4, 0.05, params.steps), b1=0.5, eps=0.3)

    def step(_: int, carry: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        update, moments = adam.update(jax.grad(loss)(carry[0]), carry[1])
        return carry[0] + update, moments

    start = jnp.zeros(len(prior) + 2)
    factors = jnp.exp(jax.lax.fori_loop(0, params.steps, step, (start, adam.init(start)))[0])
    return prior * factors[:-2], params.penalty * factors[-2], judged


def _fair_to_leave_out(kernel: Array, problem: Problem, labels: Labels, mask: Mask) -> Array:
    """An image is no test if it is alone in its class, or if a near-duplicate stays behind."""
    classmates = (labels == labels[:, None]) & mask.support & ~jnp.eye(len(labels), dtype=bool)
    norms = jnp.diag(kernel)
    close = norms + norms[:, None] - 2 * kernel <= NEAR_DUPLICATE * 2 * problem.mean(norms)
    return mask.support & classmates.any(1) & ~(classmates & close).any(1)


def _calibrate(
    params: RidgeParams, prior: Array, left_out: Array, labels: Labels, mask: Mask
) -> Array:
    """The posterior mean of the log sharpness, on a grid."""
    shifts = jnp.linspace(-3, 2, 21)

    def loss(shift: Array) -> Array:
        return _negative_log_posterior(
            params, prior * jnp.exp(shift) * left_out, labels, mask, shift
        )

    return prior * jnp.exp(jax.nn.softmax(-jax.vmap(loss)(shifts)) @ shifts)


def _negative_log_posterior(
    params: RidgeParams, logits: Array, labels: Labels, mask: Mask, shift: Array
) -> Array:
    """The negative log posterior of settings that lie `shift` away from their priors."""
    likelihood = jax.nn.log_softmax(jnp.where(mask.classes, logits, -1e30)) * one_hot(labels, mask)
    return jnp.sum((shift / params.prior_width) ** 2) / 2 - likelihood.sum()


LEARNER = Learner(fit, score, params_for, "blocks", compress, lambda params, state: state.shares)
