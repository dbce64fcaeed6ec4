"""The three ways in which Dvornik et al. 2020 train the network whose layers SUR selects among.

They are a cosine classifier, the same at every place of the map (Lifchitz et al. 2019), and a
network distilled from an ensemble whose members cooperate (Dvornik et al. 2019).
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jfsl.learners.options import TrainOptions
from jfsl.learners.trained import domain
from jfsl.learners.trained.base import Batch, Model, mean_cross_entropy

EPOCHS, STEADY_EPOCHS = 48, 36
PARTICIPATION, DROPOUT, COOPERATION = 0.7, 0.1, 10.0
TEMPERATURE, TEACHERS_SHARE = 5.0, 0.8

MemberLogits = Float[Array, "member image output"]


def optimiser(train: TrainOptions, steps: int) -> optax.GradientTransformation:
    """The last quarter of any budget lowers the rate by 10⁴, in the paper's twelve stages."""

    def rate(step: Array) -> Array:
        epoch = jnp.floor((step + 0.5) * (EPOCHS / max(steps, 1)))
        return train.lr * 10 ** (-jnp.maximum(epoch + 1 - STEADY_EPOCHS, 0) / 3)

    return optax.chain(optax.add_decayed_weights(5e-4), optax.adam(rate))


def dense_loss(model: Model, batch: Batch, key: PRNGKeyArray) -> Array:
    logits = model.head(model.maps(batch.images))
    return mean_cross_entropy(
        logits, jnp.broadcast_to(batch.labels[:, None, None], logits.shape[:3])
    )


def ensemble_loss(model: Model, batch: Batch, key: PRNGKeyArray) -> Array:
    """The batch repeats each image once per member, in as many augmentations."""
    members, (first, second) = len(model.head.scale[...]), jax.random.split(key)
    images = batch.images.reshape(-1, members, *batch.images.shape[1:])
    features = _pooled(model.backbone.each(images, axis=1))
    kept = jax.random.bernoulli(first, 1 - DROPOUT, features.shape)
    draws = jax.random.uniform(second, (members,))
    present = (draws < PARTICIPATION) | (draws == draws.min())
    # Cosines need no rescaling after dropout.
    return cooperative_loss(model.head(features * kept), batch.labels[::members], present)


def cooperative_loss(logits: MemberLogits, labels: Array, present: Array) -> Array:
    """Each member's error, and how much pairs of them disagree about the wrong classes."""
    errors = jax.vmap(mean_cross_entropy, (0, None))(logits, labels)
    wrong = jax.nn.softmax(logits) * (1 - jax.nn.one_hot(labels, logits.shape[-1]))
    disagreement = -jnp.einsum("aic,bic->ab", wrong, jnp.log(wrong + 1e-7)) / len(labels)
    pairs = present[:, None] & present & ~jnp.eye(len(present), dtype=bool)
    return errors @ present + COOPERATION * (disagreement * pairs).sum() / jnp.maximum(
        pairs.sum(), 1
    )


def student_loss(model: Model, batch: Batch, key: PRNGKeyArray) -> Array:
    teacher: Any = batch.teacher
    taught = teacher.head(_pooled(teacher.backbone.each(batch.images, axis=None)))
    return distillation_loss(model.head(model.features(batch.images)), taught, batch.labels)


def distillation_loss(logits: Array, taught: MemberLogits, labels: Array) -> Array:
    targets = jax.nn.softmax(taught / TEMPERATURE).mean(0)
    soft = TEMPERATURE**2 * optax.softmax_cross_entropy(logits / TEMPERATURE, targets).mean()
    return (1 - TEACHERS_SHARE) * mean_cross_entropy(logits, labels) + TEACHERS_SHARE * soft


def _pooled(maps: Array) -> Float[Array, "member image dim"]:
    return maps.astype(jnp.float32).reshape(*maps.shape[:2], -1, maps.shape[-1]).mean(2)


CLS = dataclasses.replace(domain.DOMAIN, optimiser=optimiser, in_bank=False)
DENSE_CLS = dataclasses.replace(CLS, loss=dense_loss)
ROBUST = dataclasses.replace(CLS, loss=ensemble_loss, ensemble=True, title="robust{members}")
ROBUST_DIST = dataclasses.replace(
    CLS, loss=student_loss, teacher="robust", title="robust{members}_dist"
)
