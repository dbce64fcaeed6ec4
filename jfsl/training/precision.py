"""The type that a backbone is trained in. Its weights, statistics and losses stay in float32."""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jfsl.learners.trained.base import Model
from jfsl.models.state import Weights, weights_of, with_weights
from jfsl.runtime import devices, first_use
from jfsl.runtime.products import tensor_cores

# Of the features and of their gradient. Ours move by up to 0.05 and 0.4, as rounding flips ReLUs.
_TOLERANCES = (0.15, 0.8)


def default_precision(model: Model, size: int) -> str:
    """Mixed precision trains in bfloat16, whose range holds small gradients without scaling."""
    if not devices.mixed_precision():
        return "float32"
    backbone = Model(model.backbone, None)
    params = weights_of(backbone, nnx.Param)
    images = np.random.default_rng(0).standard_normal((8, size, size, 3), np.float32)
    fast, twin = (
        first_use.run(functools.partial(_probe, backbone, precision), params, images)
        for precision in ("bfloat16", "float32")
    )
    causes = type(model.backbone), size, {name: each.shape for name, each in params.items()}
    passes = first_use.passes("training in bfloat16", fast, twin, _TOLERANCES, *causes)
    return "bfloat16" if passes else "float32"


@contextlib.contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """Beside a backbone in 16 bits, a method's own products take tensor cores."""
    with devices.targeting(precision=precision), tensor_cores():
        yield


def _probe(backbone: Model, precision: str, params: Weights, images: Array) -> tuple[Array, Array]:
    def features(params: Weights) -> Array:
        model = with_weights(backbone, params)
        model.train()
        return model.features(images.astype(precision))

    values, backward = jax.vjp(features, params)
    slope = jnp.sin(jnp.arange(values.size, dtype=jnp.float32)).reshape(values.shape)
    return values, ravel_pytree(backward(slope))[0]
