"""First-order MAML (Finn et al. 2017), as Chen et al. 2019 run it.

Support and queries are each normalised by their own statistics, so it is transductive. Running
statistics are kept only so that the backbone can also serve as an extractor.
"""

import jax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from jfsl.learners.base import Labels, Mask, Scores, cross_entropy
from jfsl.learners.trained.base import Batch, Model, Trained, mean_cross_entropy, uniform
from jfsl.models.layers import Dense, Maps
from jfsl.models.runs import Recipe
from jfsl.models.state import Weights, weights_of, with_weights


def head(recipe: Recipe, shape: tuple[int, ...], rngs: nnx.Rngs) -> Dense:
    return Dense(uniform(rngs.params(), shape[-1], shape[-1], recipe.ways))


def _adapted(model: Model, params: Weights) -> Model:
    copy = with_weights(model, params)
    copy.set_attributes(use_running_average=False, raise_if_not_found=False)
    return copy


def score(model: Model, params: Weights, images: Maps) -> Scores:
    adapted = _adapted(model, params)
    return adapted.head(adapted.features(images))


def fit(model: Model, key: PRNGKeyArray, support: Maps, labels: Labels, mask: Mask) -> Weights:
    def step(_: int, params: Weights) -> Weights:
        gradient = jax.grad(lambda p: cross_entropy(score(model, p, support), labels, mask))(params)
        return jax.tree.map(lambda value, slope: value - model.inner_lr * slope, params, gradient)

    # Nothing differentiates through the steps, so memory holds one pass however many there are.
    start = jax.lax.stop_gradient(weights_of(model, nnx.Param))
    return jax.lax.fori_loop(0, model.inner_steps, step, start)


def first_order(start: Weights, adapted: Weights) -> Weights:
    """Has the adapted values, and passes their gradient on to the start unchanged."""
    return jax.tree.map(
        lambda s, a: jax.lax.stop_gradient(a) + (s - jax.lax.stop_gradient(s)), start, adapted
    )


def loss(model: Model, batch: Batch, key: PRNGKeyArray) -> Array:
    (support, queries), (labels, answers) = batch.split(batch.images), batch.split(batch.labels)
    params = fit(model, key, support, labels, batch.mask)
    adapted = _adapted(model, first_order(weights_of(model, nnx.Param), params))
    logits = adapted.head(adapted.features(queries))
    nnx.update(model, nnx.state(adapted, nnx.Not(nnx.Param)))
    return mean_cross_entropy(logits, answers)


METHOD = Trained(
    fit,
    score,
    head,
    loss,
    "pixels",
    inner={"inner_steps": 5, "inner_lr": 0.01},
    episodes_per_step=4,
    fixed_ways=True,
    transductive=True,
)
