"""Meta-transfer learning (Sun et al. 2019), first-order and without hard tasks.

The kernels stay frozen. It learns a scale per pair of channels, BatchNorm, and the head's start.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from jfsl.learners.base import Labels, Mask, Scores, cross_entropy
from jfsl.learners.options import TrainOptions
from jfsl.learners.trained.base import Batch, Model, Trained, by_part, mean_cross_entropy
from jfsl.learners.trained.maml import first_order
from jfsl.models.layers import Dense, Features
from jfsl.models.runs import Recipe
from jfsl.models.state import Weights, under, weights_of


def head(recipe: Recipe, shape: tuple[int, ...], rngs: nnx.Rngs) -> Dense:
    return Dense(
        jax.random.normal(rngs.params(), (shape[-1], recipe.ways)) * (2 / shape[-1]) ** 0.5
    )


def extend(params: Weights) -> Weights:
    return params | {
        f"scale/{name}": jnp.ones(w.shape[2:]) for name, w in params.items() if w.ndim == 4
    }


def fold(params: Weights) -> Weights:
    scales = under("scale", params)
    return {
        name: jax.lax.stop_gradient(value) * scales[name] if name in scales else value
        for name, value in params.items()
        if not name.startswith("scale/")
    }


def score(model: Model, head: Weights, queries: Features) -> Scores:
    return queries @ head["kernel"] + head["bias"]


def fit(model: Model, key: PRNGKeyArray, support: Features, labels: Labels, mask: Mask) -> Weights:
    def step(_: int, head: Weights) -> Weights:
        gradient = jax.grad(lambda h: cross_entropy(score(model, h, support), labels, mask))(head)
        return jax.tree.map(lambda value, slope: value - model.inner_lr * slope, head, gradient)

    start = jax.lax.stop_gradient(weights_of(model.head))
    return jax.lax.fori_loop(0, model.inner_steps, step, start)


def loss(model: Model, batch: Batch, key: PRNGKeyArray) -> Array:
    (support, queries), (labels, answers) = batch.split(batch.images), batch.split(batch.labels)
    queries, support = model.features(queries), jax.lax.stop_gradient(model.features(support))
    adapted = first_order(weights_of(model.head), fit(model, key, support, labels, batch.mask))
    return mean_cross_entropy(score(model, adapted, queries), answers)


def optimiser(train: TrainOptions, steps: int) -> optax.GradientTransformation:
    def adam(share: float) -> optax.GradientTransformation:
        lr, floor = share * train.lr, share * train.least_lr
        return optax.adam(optax.exponential_decay(lr, 1000, 0.5, staircase=True, end_value=floor))

    return by_part(adam(train.backbone_lr_share), adam(1))


METHOD = Trained(
    fit,
    score,
    head,
    loss,
    optimiser=optimiser,
    inner={"inner_steps": 50, "inner_lr": 0.01},
    fixed_ways=True,
    extend=extend,
    fold=fold,
)
