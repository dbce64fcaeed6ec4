"""Adaptation in each episode: URL's alignment, TSA's adapters, and LN-Tune.

They follow Li et al. 2021, Li et al. 2022 and Basu et al. 2023. All minimise the support set's
cross-entropy under the cosines with its class means, and classify by those cosines.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from jfsl.learners.base import Labels, Learner, Mask, Scores, Task, class_means, cross_entropy
from jfsl.learners.prototypes import Prototypes, score_cosines
from jfsl.models.architectures.domain_resnet import DomainResNet
from jfsl.models.architectures.resnet import ResNet
from jfsl.models.architectures.transformer import LayerNorm, VisionTransformer
from jfsl.models.extractors import Extractor, normalise, pooled
from jfsl.models.layers import Features, Maps
from jfsl.models.state import Weights, weights_of, with_weights
from jfsl.runtime.products import tensor_cores

SCALE = 10.0
ALIGNMENT = "alignment"
_QUERIES_AT_ONCE = 128


class UrlParams(NamedTuple):
    """The rates here and below are those for domains that the network has not seen."""

    steps: int = 40
    lr: float = 1.0


class TsaParams(NamedTuple):
    steps: int = 40
    lr: float = 0.5
    alignment_lr: float = 1.0


class LnParams(NamedTuple):
    """These are our own choices."""

    steps: int = 40
    lr: float = 1e-3


class Adapted(NamedTuple):
    weights: Weights
    means: Prototypes


class Plan(NamedTuple):
    """What is adapted, and how."""

    embed: Callable[[Weights, Array], Features]
    start: Weights
    optimiser: optax.GradientTransformation
    steps: int


def loss(features: Features, labels: Labels, mask: Mask) -> Array:
    logits = SCALE * score_cosines(None, class_means(features, labels, mask), features)
    return cross_entropy(logits, labels, mask)


def _url(params: UrlParams, rows: Array) -> Plan:
    start = {ALIGNMENT: jnp.eye(rows.shape[1])}
    return Plan(lambda own, x: x @ own[ALIGNMENT], start, optax.adadelta(params.lr), params.steps)


def _tsa(given: tuple[TsaParams, Any], images: Maps) -> Plan:
    params, network = given[0], nnx.clone(given[1])
    for layer in (layer for block in network.blocks for layer in block.convs):
        if layer.kernel.shape[0] == 3:
            layer.adapter = nnx.Param(1e-4 * jnp.eye(*layer.kernel.shape[2:]))
    start = {name: own for name, own in weights_of(network).items() if name.endswith("/adapter")}
    rates = {"adapter": optax.adadelta(params.lr), ALIGNMENT: optax.adadelta(params.alignment_lr)}
    start[ALIGNMENT] = jnp.eye(network.blocks[-1].outputs)
    optimiser = optax.partition(rates, {name: name.rpartition("/")[2] for name in start})

    def embed(own: Weights, images: Maps) -> Features:
        return pooled(with_weights(network, own)(images), len(images)) @ own[ALIGNMENT]

    return Plan(embed, start, optimiser, params.steps)


def _ln_tune(given: tuple[LnParams, Any], images: Maps) -> Plan:
    params, network = given
    norms = {path for path, layer in nnx.iter_modules(network) if isinstance(layer, LayerNorm)}
    start = weights_of(network, lambda path, _: path[:-1] in norms)
    return Plan(
        lambda own, x: with_weights(network, own)(x), start, optax.adam(params.lr), params.steps
    )


def _learner(describe: Callable[[Any, Array], Plan], params: Any, **fields: Any) -> Learner:
    @tensor_cores()
    def fit(given: Any, key: PRNGKeyArray, support: Array, labels: Labels, mask: Mask) -> Adapted:
        embed, start, optimiser, steps = describe(given, support)

        def step(_: int, carry: PyTree) -> PyTree:
            slopes = jax.grad(lambda own: loss(embed(own, support), labels, mask))(carry[0])
            updates, moments = optimiser.update(slopes, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), moments

        weights = jax.lax.fori_loop(0, steps, step, (start, optimiser.init(start)))[0]
        return Adapted(weights, class_means(embed(weights, support), labels, mask))

    @tensor_cores()
    def score(given: Any, state: Adapted, queries: Array) -> Scores:
        embed, count = describe(given, queries).embed, len(queries)
        pages = -(-count // _QUERIES_AT_ONCE)
        places = jnp.arange(pages * -(-count // pages)).reshape(pages, -1).clip(max=count - 1)
        features = jax.lax.map(lambda rows: embed(state.weights, queries[rows]), places)
        return SCALE * score_cosines(None, state.means, features.reshape(places.size, -1)[:count])

    return Learner(fit, score, lambda task: params, adapts=True, **fields)


def with_backbone(learner: Learner, extractor: Extractor, task: Task) -> Learner:
    """A learner of pixels as one of flat rows, whose weights are the network's."""
    network: Any = extractor.network
    params, size = learner.params(task), extractor.view.size

    def images(rows: Array) -> Maps:
        return normalise(rows.reshape(len(rows), size, size, 3), extractor.mean, extractor.std)

    def fit(weights: Weights, key: PRNGKeyArray, support: Array, *rest: Any) -> Any:
        return learner.fit((params, with_weights(network, weights)), key, images(support), *rest)

    def score(weights: Weights, state: Any, queries: Array, mask: Array) -> Scores:
        given = params, with_weights(network, weights)
        return learner.score(given, state, images(queries), *[mask] * learner.takes_query_mask)

    weights = weights_of(network)
    return dataclasses.replace(learner, fit=fit, score=score, input="features", weights=weights)


URL = _learner(_url, UrlParams())
TSA = _learner(_tsa, TsaParams(), input="pixels", backbones=(ResNet, DomainResNet))
LN_TUNE = _learner(_ln_tune, LnParams(), input="pixels", backbones=(VisionTransformer,))
