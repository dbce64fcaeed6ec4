"""Class means on frozen features: ProtoNet's rule, SimpleShot, and easyfsl's Finetune.

The first follows Snell et al. 2017, and the second the form of Wang et al. 2019 that needs no base
classes, L2N.
"""

from collections.abc import Callable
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
def descend(
    loss: Callable[[Float[Array, "way image"], Float[Array, "way 1"]], Array],
    rows: Float[Array, "image dim"],
    start: Prototypes,
    steps: int,
    lr: float,
) -> Prototypes:
    """Adam on a loss of the prototypes' products with the rows, and of their squared norms."""
    # Each of a step's two products is fastest with its own layout of the rows.
    adam, columns = optax.adam(lr), materialised(rows.T)

    def step(_: int, carry: PyTree) -> PyTree:
        norms = jnp.sum(carry[0] ** 2, 1, keepdims=True)
        slope, through_norms = jax.grad(loss, (0, 1))(carry[0] @ columns, norms)
        update, moments = adam.update(slope @ rows + 2 * through_norms * carry[0], carry[1])
        return carry[0] + update, moments

    return jax.lax.fori_loop(0, steps, step, (start, adam.init(start)))[0]


def finetune(
    params: FinetuneParams, key: PRNGKeyArray, support: Array, labels: Labels, mask: Mask
) -> Prototypes:
    """Minimises the cross-entropy of the cosines, starting from the class means."""

    def loss(products: Array, squared_norms: Array) -> Array:
        return cross_entropy((products * inverse_root(squared_norms)).T, labels, mask)

    return descend(loss, l2_normalise(support), class_means(support, labels, mask), *params)


@tensor_cores()
def score_cosines(params: object, prototypes: Prototypes, queries: Array) -> Scores:
    lengths = inverse_root(jnp.sum(prototypes**2, 1, keepdims=True))
    return (prototypes @ l2_normalise(queries).T * lengths).T


NEAREST_MEAN = Learner(
    fit_means,
    score_distances,
    on_products=Learner(_fit_on_products, _score_on_products, input="products"),
)
SIMPLESHOT = Learner(
    fit_means,
    score_distances,
    transform=l2_normalise,
    on_products=Learner(
        _fit_on_products, _score_on_products, input="products", transform=l2_normalise
    ),
    forms={"easyfsl": Learner(fit_means, score_cosines)},
)
FINETUNE = Learner(finetune, score_cosines, lambda task: FinetuneParams())
