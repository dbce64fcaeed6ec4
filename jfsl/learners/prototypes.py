"""The rules of ProtoNet (Snell et al. 2017) and of easyfsl's Finetune, on any frozen features."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jfsl.learners.base import (
    Labels,
    Learner,
    Mask,
    Scores,
    class_means,
    cross_entropy,
    inverse_root,
    l2_normalise,
)
from jfsl.runtime.products import materialised, tensor_cores

Prototypes = Float[Array, "way dim"]


class FinetuneParams(NamedTuple):
    steps: int = 200
    lr: float = 1e-4


def fit_means(
    params: object, key: PRNGKeyArray, support: Array, labels: Labels, mask: Mask
) -> Array:
    return class_means(support, labels, mask)


@tensor_cores()
def score_distances(
    params: object, means: Prototypes, queries: Float[Array, "query dim"]
) -> Scores:
    """Minus the squared distances, but for a term that is the same for all classes."""
    return 2 * queries @ means.T - jnp.sum(means**2, axis=1)


def _fit_on_products(
    params: object, key: PRNGKeyArray, gram: Array, labels: Labels, mask: Mask
) -> PyTree:
    """Each class mean as a mix of the support images, and its squared norm."""
    averaging = class_means(jnp.eye(len(gram)), labels, mask)
    return averaging, jnp.sum(averaging @ gram * averaging, axis=1)


def _score_on_products(
    params: object, state: PyTree, products: Float[Array, "query support"]
) -> Scores:
    averaging, squared_norms = state
    return 2 * (averaging @ products.T).T - squared_norms


@tensor_cores()
def finetune(
    params: FinetuneParams, key: PRNGKeyArray, support: Array, labels: Labels, mask: Mask
) -> Prototypes:
    """Adam on the cross-entropy of the cosines, starting from the class means."""
    adam, directions = optax.adam(params.lr), l2_normalise(support)

    # Each of a step's two products is fastest with its own layout of the support set.
    columns = materialised(directions.T)

    def loss(products: Array, prototypes: Prototypes) -> Array:
        return cross_entropy(_cosines(products, prototypes), labels, mask)

    def step(_: int, carry: PyTree) -> PyTree:
        slope, through_norms = jax.grad(loss, (0, 1))(carry[0] @ columns, carry[0])
        update, moments = adam.update(slope @ directions + through_norms, carry[1])
        return carry[0] + update, moments

    start = class_means(support, labels, mask)
    return jax.lax.fori_loop(0, params.steps, step, (start, adam.init(start)))[0]


@tensor_cores()
def score_cosines(params: object, prototypes: Prototypes, queries: Array) -> Scores:
    return _cosines(prototypes @ l2_normalise(queries).T, prototypes)


def _cosines(products: Float[Array, "way image"], prototypes: Prototypes) -> Scores:
    return (products * inverse_root(jnp.sum(prototypes**2, 1, keepdims=True))).T


NEAREST_MEAN = Learner(
    fit_means,
    score_distances,
    on_products=Learner(_fit_on_products, _score_on_products, input="products"),
)
FINETUNE = Learner(finetune, score_cosines, lambda task: FinetuneParams())
