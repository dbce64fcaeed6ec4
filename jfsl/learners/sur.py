"""SUR (Dvornik et al. 2020): nearest centroid by cosine, with a learned weight λ per block."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jfsl.learners.base import (
    Blocks,
    Labels,
    Learner,
    Mask,
    Scores,
    class_means,
    cross_entropy,
    inverse_root,
    l2_normalise,
    mix,
)
from jfsl.runtime.products import tensor_cores


class SurParams(NamedTuple):
    """As in the authors' code. The paper's text has a scale of 1 and a fixed rate of 100."""

    steps: int = 40
    scale: float = 10.0
    lr_times_ways: float = 3000.0


class Centroids(NamedTuple):
    blocks: tuple[Float[Array, "way _dim"], ...]
    selection: Float[Array, " block"]


class _Geometry(NamedTuple):
    """All that the cosines need of the features, so that a step never touches those."""

    products: Float[Array, "block way image"]
    image_norms: Float[Array, "block image"]  # Squared, as are the centroids'.
    centroid_norms: Float[Array, "block way"]

    @classmethod
    def of(cls, images: Blocks, centroids: Blocks) -> "_Geometry":
        products = jnp.stack([x @ c.T for x, c in zip(images, centroids, strict=True)]).mT
        norms = (jnp.stack([(x * x).sum(1) for x in blocks]) for blocks in (images, centroids))
        return cls(products, *norms)

    def cosines(self, selection: Float[Array, " block"]) -> Scores:
        products, images, centroids = (mix(selection**2, part) for part in self)
        return (products * inverse_root(images) * inverse_root(centroids)[:, None]).T


def fit_centroids(
    params: SurParams, key: PRNGKeyArray, support: Blocks, labels: Labels, mask: Mask
) -> Centroids:
    means = tuple(class_means(block, labels, mask) for block in support)
    return Centroids(means, jnp.ones(len(support)))


def fit(
    params: SurParams, key: PRNGKeyArray, support: Blocks, labels: Labels, mask: Mask
) -> Centroids:
    centroids = fit_centroids(params, key, support, labels, mask).blocks
    return Centroids(centroids, _select(params, _Geometry.of(support, centroids), labels, mask))


@tensor_cores()
def score(params: SurParams, state: Centroids, queries: Blocks) -> Scores:
    return params.scale * _Geometry.of(queries, state.blocks).cosines(state.selection)


def _select(params: SurParams, geometry: _Geometry, labels: Labels, mask: Mask) -> Array:
    adadelta = optax.adadelta(params.lr_times_ways / mask.classes.sum(), rho=0.9, eps=1e-6)

    def loss(alpha: Array) -> Array:
        return cross_entropy(params.scale * geometry.cosines(jax.nn.sigmoid(alpha)), labels, mask)

    def step(_: int, carry: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        alpha, moments = carry
        update, moments = adadelta.update(jax.grad(loss)(alpha), moments, alpha)
        return alpha + update, moments

    start = jnp.zeros(len(geometry.products))
    alpha, _ = jax.lax.fori_loop(0, params.steps, step, (start, adadelta.init(start)))
    return jax.nn.sigmoid(alpha)


class _Mixes(NamedTuple):
    """Centroids, scaled to the norm 1, as mixes of the support images."""

    weights: Float[Array, "way support"]
    selection: Float[Array, " block"]


def _fit_on_products(
    params: SurParams, key: PRNGKeyArray, grams: Blocks, labels: Labels, mask: Mask
) -> _Mixes:
    averaging = class_means(jnp.eye(len(labels)), labels, mask)
    products = jnp.stack([averaging @ gram for gram in grams])
    norms = jnp.abs(jnp.sum(products * averaging, axis=2))
    geometry = _Geometry(products, jnp.stack([jnp.diag(gram) for gram in grams]), norms)
    selection = _select(params, geometry, labels, mask) if params.steps else jnp.ones(1)
    return _Mixes(averaging * inverse_root(selection**2 @ norms)[:, None], selection)


def _score_on_products(params: SurParams, state: _Mixes, products: Blocks) -> Scores:
    """Leaves out each query's own norm, which ranks no class above another."""
    selected = sum(share**2 * own.T for share, own in zip(state.selection, products, strict=True))
    return jnp.matmul(state.weights, selected).T


def _selection(params: SurParams, state: Centroids | _Mixes) -> Array:
    return state.selection


_ON_PRODUCTS = Learner(
    _fit_on_products,
    _score_on_products,
    lambda task: SurParams(),
    "block_products",
    l2_normalise,
    _selection,
)
LEARNER = dataclasses.replace(
    _ON_PRODUCTS, fit=fit, score=score, input="blocks", on_products=_ON_PRODUCTS
)
# With every λ at 1, the sum of the blocks' products is enough.
_NCC_ON_PRODUCTS = Learner(
    lambda params, key, gram, *rest: _fit_on_products(SurParams(steps=0), key, (gram,), *rest),
    lambda params, state, products: _score_on_products(params, state, (products,)),
    input="products",
    transform=l2_normalise,
)
NCC = dataclasses.replace(LEARNER, fit=fit_centroids, selection=None, on_products=_NCC_ON_PRODUCTS)
