"""The library paper's head (Chowdhury et al. 2021): tanh(x·W₁ + b₁)·W₂ + b₂, fitted by Adam.

The loss is the support set's mean cross-entropy plus γ·(‖W₁‖ + ‖W₂‖), with Frobenius norms that
are not squared. With no hidden units the head is x·W + b, and the penalty γ·‖W‖.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jfsl.learners.base import Labels, Learner, Mask, Scores, cross_entropy
from jfsl.learners.settings import HeadParams, head_params
from jfsl.runtime import devices, first_use
from jfsl.runtime.fused_adam import Factors, FusedAdam, MixedAdam, TiledAdam
from jfsl.runtime.products import tensor_cores


class Head(NamedTuple):
    w1: Float[Array, "dim hidden"]
    b1: Float[Array, " hidden"]
    w2: Float[Array, "hidden way"]
    b2: Float[Array, " way"]

    def __call__(self, x: Float[Array, "image dim"]) -> Scores:
        return self.logits(x @ self.w1)

    def logits(self, first_layer: Float[Array, "image hidden"]) -> Scores:
        return jnp.tanh(first_layer + self.b1) @ self.w2 + self.b2

    def norms(self) -> Array:
        return jnp.linalg.norm(self.w1) + jnp.linalg.norm(self.w2)


class LinearHead(NamedTuple):
    w: Float[Array, "dim way"]
    b: Float[Array, " way"]

    def __call__(self, x: Float[Array, "image dim"]) -> Scores:
        return x @ self.w + self.b

    def norms(self) -> Array:
        return jnp.linalg.norm(self.w)


AnyHead = Head | LinearHead


def initial_head(key: PRNGKeyArray, dim: int, hidden: int, mask: Mask) -> AnyHead:
    """PyTorch's default: every weight and bias from U(±1/√fan_in)."""
    inputs = hidden or dim
    shapes = ((dim, hidden), (hidden,), (mask.ways, inputs + 1))
    w1, b1, per_class = (
        jax.random.uniform(own, shape, minval=-1, maxval=1)
        for own, shape in zip(jax.random.split(key, 3), shapes, strict=True)
    )
    # The nth real class gets the nth row, and padding gets zeros, so padding changes nothing.
    output = per_class[mask.classes.cumsum() - 1].T * mask.classes / inputs**0.5
    if not hidden:
        return LinearHead(output[:-1], output[-1])
    return Head(w1 / dim**0.5, b1 / dim**0.5, output[:-1], output[-1])


@tensor_cores()
def descend(
    params: HeadParams,
    head: AnyHead,
    moments: optax.OptState,
    support: Array,
    labels: Labels,
    mask: Mask,
) -> tuple[tuple[AnyHead, optax.OptState], Float[Array, " step"]]:
    """Takes full-batch Adam steps, from rest if `moments` is None. Also gives each step's loss."""
    adam = optax.adam(params.lr)

    def loss(head: AnyHead) -> Array:
        penalty = head.norms()
        return cross_entropy(head(support), labels, mask) + params.gamma * penalty

    def step(carry: tuple[AnyHead, optax.OptState], _: None) -> tuple[PyTree, Array]:
        head, moments = carry
        value, gradient = jax.value_and_grad(loss)(head)
        updates, moments = adam.update(gradient, moments)
        return (optax.apply_updates(head, updates), moments), value

    return jax.lax.scan(step, (head, moments or adam.init(head)), length=params.steps)


def train(
    params: HeadParams, head: AnyHead, support: Array, labels: Labels, mask: Mask
) -> tuple[AnyHead, Float[Array, " step"]]:
    (head, _), losses = descend(params, head, None, support, labels, mask)
    return head, losses


@tensor_cores()
def train_fused(
    params: HeadParams, head: Head, support: Array, labels: Labels, mask: Mask, fused: FusedAdam
) -> Head:
    """The same steps, with less traffic to memory."""
    adam = optax.adam(params.lr)

    def loss(outputs: Array, rest: Head) -> Array:
        penalty = params.gamma * jnp.linalg.norm(rest.w2)
        return cross_entropy(rest.logits(outputs), labels, mask) + penalty

    def step(number: Array, carry: PyTree) -> PyTree:
        layer, rest, moments = carry
        slope, gradient = jax.grad(loss, (0, 1))(layer.outputs, rest)
        updates, moments = adam.update(gradient, moments)
        factors = Factors.of(layer, params.gamma, params.lr, number + 1)
        layer = fused.step(inputs, layer, slope, factors)
        return layer, optax.apply_updates(rest, updates), moments

    inputs, rest = fused.inputs(support), head._replace(w1=jnp.zeros(0))
    start = fused.start(inputs, head.w1), rest, adam.init(rest)
    layer, rest, _ = jax.lax.fori_loop(0, params.steps, step, start)
    return rest._replace(w1=fused.weights(layer)[: support.shape[1]])


def fit(
    params: HeadParams, key: PRNGKeyArray, support: Array, labels: Labels, mask: Mask
) -> AnyHead:
    head = initial_head(key, support.shape[1], params.hidden, mask)
    if isinstance(head, Head) and (fused := _fused_adam(params, *support.shape)):
        return train_fused(params, head, support, labels, mask, fused)
    return train(params, head, support, labels, mask)[0]


def _fused_adam(params: HeadParams, images: int, dim: int) -> FusedAdam | None:
    precision = devices.target().precision
    if precision == "float32":
        # The plain loop is as fast if the weights fit the cache, or each takes much arithmetic.
        pays = devices.on_cpu() and images <= 128 and dim * params.hidden > 2**22
        return TiledAdam() if pays else None
    # Weights start below 1/√dim, so such a step spans ten or more of float16's own.
    resolved = precision == "float16" and params.lr * dim**0.5 >= 0.01
    plain = MixedAdam(precision, "float16" if resolved else "float32")
    if resolved and devices.on_hopper():
        from jfsl.runtime.hopper_adam import HopperAdam  # Pallas is slow to import.

        kernel = HopperAdam()
        if kernel.serves(images, params.hidden) and _passes("Hopper kernel", kernel, images):
            return kernel
    return plain if _passes("Adam", plain, 16) else None


def _passes(name: str, fused: FusedAdam, images: int) -> bool:
    features = np.random.default_rng(0).random((2, images, 1024), np.float32)
    fast, twin = (first_use.run(functools.partial(_probe, own), *features) for own in (fused, None))
    return first_use.passes(f"the exact head's {name}", fast, twin, 0.05, fused, images)


def _probe(fused: FusedAdam | None, support: Array, queries: Array) -> Scores:
    """A small fit, for the check at first use."""
    params, mask = (
        HeadParams(20, 128, 1e-3, 0.1),
        Mask(jnp.ones(len(support), bool), jnp.ones(8, bool)),
    )
    head: Any = initial_head(jax.random.key(0), support.shape[1], params.hidden, mask)
    episode = params, head, support, jnp.arange(len(support)) % 8, mask
    return (train_fused(*episode, fused) if fused else train(*episode)[0])(queries)


@tensor_cores()
def score(params: HeadParams, head: AnyHead, queries: Float[Array, "query dim"]) -> Scores:
    return head(queries)


LEARNER = Learner(fit, score, head_params)
