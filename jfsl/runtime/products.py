"""Matrix products and attention, in the fastest form that the device and the precision allow."""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jfsl.runtime import devices, first_use

Heads = Float[Array, "batch _token head dim"]


@contextlib.contextmanager
def tensor_cores() -> Iterator[None]:
    """In mixed precision, float32 products in this block or function round their operands to TF32.

    TF32 has float32's range and float16's 11 bits. A TPU takes three passes of bfloat16 for it.
    """
    allowed = devices.mixed_precision() and _tf32_passes()
    with jax.default_matmul_precision("tensorfloat32" if allowed else "float32"):
        yield


def _tf32_passes() -> bool:
    fast = functools.partial(jnp.matmul, precision="tensorfloat32")
    operands = _noise(2, 64, 64)
    runs = (first_use.run(product, *operands) for product in (fast, jnp.matmul))
    return first_use.passes("a product in TF32", next(runs), next(runs), 5e-3)


def materialised(matrix: Array) -> Array:
    """Has a CPU write a transposed operand out. Folded into a product, it would slow that down."""
    return jax.lax.optimization_barrier(matrix) if devices.on_cpu() else matrix


def attention(query: Heads, key: Heads, value: Heads, causal: bool = False) -> Heads:
    """On a GPU in 16 bits this is cuDNN's fused kernel, which never stores the scores."""
    fuses = devices.target().platform == "gpu" and query.dtype != jnp.float32 and not causal
    if fuses and _fused_attention_passes(key.dtype, query.shape[1], *key.shape[1:]):
        return _fused_attention(query, key, value)
    return _plain_attention(query, key, value, causal)


def _fused_attention(query: Heads, key: Heads, value: Heads) -> Heads:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


def _plain_attention(query: Heads, key: Heads, value: Heads, causal: bool = False) -> Heads:
    # With the heads ahead of the tokens, a CPU's products need no further copies.
    query, key, value = (part.swapaxes(1, 2) for part in (query, key, value))
    scaled = query * query.shape[-1] ** -0.5
    scores = jnp.matmul(scaled, key.mT, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores, where=np.tri(key.shape[2], dtype=bool) if causal else None)
    return (weights.astype(value.dtype) @ value).swapaxes(1, 2)


def _fused_attention_passes(dtype: np.dtype, queries: int, keys: int, heads: int, dim: int) -> bool:
    wide = [_noise(2, queries, heads, dim), *_noise(2, 2, keys, heads, dim)]
    fast = first_use.run(_fused_attention, *(part.astype(dtype) for part in wide))
    twin = first_use.run(_plain_attention, *wide)
    return first_use.passes("cuDNN's attention", fast, twin, 0.03, queries, keys, heads, dim)


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)
