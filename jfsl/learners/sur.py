"""SUR (Dvornik et al. 2020): nearest centroid by cosine, with a learned weight λ per block."""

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
    cross_entropy,
    inverse_root,
    l2_normalise,
    one_hot,
)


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
        products, images, centroids = (jnp.tensordot(selection**2, part, 1) for part in self)
        return (products * inverse_root(images) * inverse_root(centroids)[:, None]).T


def fit_centroids(
    params: SurParams, key: PRNGKeyArray, support: Blocks, labels: Labels, mask: Mask
) -> Centroids:
    members = one_hot(labels, mask).T
    averaging = members / jnp.maximum(members.sum(1, keepdims=True), 1)
    return Centroids(tuple(averaging @ block for block in support), jnp.ones(len(support)))


def fit(
    params: SurParams, key: PRNGKeyArray, support: Blocks, labels: Labels, mask: Mask
) -> Centroids:
    centroids = fit_centroids(params, key, support, labels, mask).blocks
    geometry = _Geometry.of(support, centroids)
    adadelta = optax.adadelta(params.lr_times_ways / mask.classes.sum(), rho=0.9, eps=1e-6)

    def loss(alpha: Array) -> Array:
        return cross_entropy(params.scale * geometry.cosines(jax.nn.sigmoid(alpha)), labels, mask)

    def step(_: int, carry: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        alpha, moments = carry
        update, moments = adadelta.update(jax.grad(loss)(alpha), moments, alpha)
        return alpha + update, moments

    start = jnp.zeros(len(support))
    alpha, _ = jax.lax.fori_loop(0, params.steps, step, (start, adadelta.init(start)))
    return Centroids(centroids, jax.nn.sigmoid(alpha))


def score(params: SurParams, state: Centroids, queries: Blocks) -> Scores:
    return params.scale * _Geometry.of(queries, state.blocks).cosines(state.selection)


NCC = Learner(fit_centroids, score, lambda task: SurParams(), "blocks", l2_normalise)
LEARNER = Learner(
    fit, score, NCC.params, "blocks", l2_normalise, selection=lambda params, state: state.selection
)
