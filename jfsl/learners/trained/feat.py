"""FEAT (Ye et al. 2020): class means, adapted to each other by one block of attention."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from jfsl.learners.base import Labels, Mask, Scores, class_means
from jfsl.learners.options import TrainOptions
from jfsl.learners.trained import base
from jfsl.learners.trained.base import Batch, Model, closeness, mean_cross_entropy
from jfsl.models.layers import Dense, Features
from jfsl.models.runs import Recipe

Sets = Float[Array, "... member dim"]


class Attention(nnx.Module):
    def __init__(self, recipe: Recipe, shape: tuple[int, ...], rngs: nnx.Rngs) -> None:
        dim = shape[-1]
        self.beta, self.temperatures = recipe.beta, tuple(recipe.temperatures)
        kernels = jax.random.normal(rngs.params(), (4, dim, dim)) / dim**0.5
        self.query, self.key, self.value = map(nnx.Param, kernels[:3])
        self.output = Dense(kernels[3], base.uniform(rngs.params(), dim, dim))
        self.norm = nnx.LayerNorm(dim, epsilon=1e-5, rngs=rngs)
        self.drop_attention, self.drop_output = nnx.Dropout(0.1), nnx.Dropout(0.5)

    def __call__(self, x: Sets, key: PRNGKeyArray, real: Array | None = None) -> Sets:
        first, second = jax.random.split(key)
        logits = (x @ self.query[...]) @ (x @ self.key[...]).mT / x.shape[-1] ** 0.5
        attention = self.drop_attention(jax.nn.softmax(logits, where=real), rngs=first)
        update = self.output(attention @ (x @ self.value[...]))
        return self.norm(x + self.drop_output(update, rngs=second))


def fit(model: Model, key: PRNGKeyArray, support: Features, labels: Labels, mask: Mask) -> Features:
    return model.head(class_means(support, labels, mask), key, mask.classes)


def score(model: Model, prototypes: Features, queries: Features) -> Scores:
    return closeness(queries, prototypes) / model.head.temperatures[0]


def loss(model: Model, batch: Batch, key: PRNGKeyArray) -> Array:
    features, (first, second) = model.features(batch.images), jax.random.split(key)
    (support, queries), (labels, answers) = batch.split(features), batch.split(batch.labels)
    logits = score(model, fit(model, first, support, labels, batch.mask), queries)
    by_class = features[jnp.argsort(batch.labels)].reshape(batch.ways, -1, features.shape[1])
    auxiliary = (
        closeness(features, model.head(by_class, second).mean(1)) / model.head.temperatures[1]
    )
    return mean_cross_entropy(logits, answers) + model.head.beta * mean_cross_entropy(
        auxiliary, batch.labels
    )


def optimiser(train: TrainOptions, steps: int) -> optax.GradientTransformation:
    def sgd(lr: float) -> optax.GradientTransformation:
        halving = optax.exponential_decay(lr, 4000, 0.5, staircase=True)
        return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(halving, 0.9, nesterov=True))

    return base.by_part(sgd(train.backbone_lr_share * train.lr), sgd(train.lr))


METHOD = base.Trained(fit, score, Attention, loss, optimiser=optimiser)
