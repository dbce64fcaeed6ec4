"""DINOv2's vision transformer (Oquab et al. 2023), under the tensor names of transformers."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jfsl.models.layers import Dense, Features, Maps
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime.products import Heads, attention

PATCH, HEAD_WIDTH = 14, 64
TRAINED_GRID, GRID = 37, 16  # Patches a side, at 518 and at 224 pixels.

Tokens = Float[Array, "batch token dim"]


def dense(
    weights: Checkpoint, name: str, inputs: int, outputs: int, layer_scale: str = ""
) -> Dense:
    """Takes in the LayerScale that follows it."""
    scale = weights.take(layer_scale, outputs) if layer_scale else np.float32(1)
    kernel = np.ascontiguousarray(weights.take(f"{name}.weight", outputs, inputs).T * scale)
    return Dense(kernel, weights.take(f"{name}.bias", outputs) * scale)


class LayerNorm(nnx.Module):
    def __init__(self, weights: Checkpoint, name: str, dim: int) -> None:
        self.scale = nnx.Param(weights.take(f"{name}.weight", dim))
        self.shift = nnx.Param(weights.take(f"{name}.bias", dim))

    def __call__(self, x: Tokens) -> Tokens:
        normed = jax.nn.standardize(x, epsilon=1e-6, algorithm="stable")  # type: ignore[call-arg]
        return normed * self.scale[...] + self.shift[...]


class Block(nnx.Module):
    def __init__(self, weights: Checkpoint, name: str, dim: int) -> None:
        self.norm1, self.norm2 = (LayerNorm(weights, f"{name}.norm{i}", dim) for i in (1, 2))
        self.query, self.key, self.value = (
            dense(weights, f"{name}.attention.attention.{part}", dim, dim)
            for part in ("query", "key", "value")
        )
        scale1, scale2 = (f"{name}.layer_scale{i}.lambda1" for i in (1, 2))
        self.merge = dense(weights, f"{name}.attention.output.dense", dim, dim, scale1)
        self.widen = dense(weights, f"{name}.mlp.fc1", dim, 4 * dim)
        self.narrow = dense(weights, f"{name}.mlp.fc2", 4 * dim, dim, scale2)

    def __call__(self, x: Tokens, kept: int | None) -> Tokens:
        """Returns only the first `kept` tokens, or all of them."""

        def heads(tokens: Tokens) -> Heads:
            return tokens.reshape(*tokens.shape[:2], -1, HEAD_WIDTH)

        # The residual stream and its norms stay in float32, whatever the layers multiply in.
        normed, x = self.norm1(x), x[:, :kept]
        parts = self.query(normed[:, :kept]), self.key(normed), self.value(normed)
        x = x + self.merge(attention(*map(heads, parts)).reshape(x.shape))
        return x + self.narrow(gelu(self.norm2(x), self.widen))


def gelu(x: Tokens, layer: Dense) -> Tokens:
    rows = layer(x.reshape(-1, x.shape[-1]))
    # cuBLAS applies the tanh form for nothing, and its error is below that of 16 bits.
    if rows.dtype == jnp.float32:
        rows = rows * (1 + jax.lax.erf(rows * 0.5**0.5)) / 2
    else:
        rows = jax.nn.gelu(rows, approximate=True)
    return rows.reshape(*x.shape[:-1], -1)


class DINOv2(nnx.Module):
    """Returns the normalised class token of a 224-pixel image."""

    def __init__(self, weights: Checkpoint, depth: int, dim: int) -> None:
        projection = "embeddings.patch_embeddings.projection"
        kernel = weights.take(f"{projection}.weight", dim, 3, PATCH, PATCH)
        self.kernel = nnx.Param(np.ascontiguousarray(kernel.transpose(2, 3, 1, 0)).reshape(-1, dim))
        positions = weights.take("embeddings.position_embeddings", 1, 1 + TRAINED_GRID**2, dim)[0]
        resize = _bicubic_matrix(TRAINED_GRID, GRID)
        bias = weights.take(f"{projection}.bias", dim)
        self.patch_bias = nnx.Param(np.kron(resize, resize) @ positions[1:] + bias)
        self.class_token = nnx.Param(weights.take("embeddings.cls_token", 1, 1, dim) + positions[0])
        self.blocks = nnx.List(Block(weights, f"encoder.layer.{i}", dim) for i in range(depth))
        self.norm = LayerNorm(weights, "layernorm", dim)

    def __call__(self, images: Maps) -> Features:
        return [*self.intermediates(images)][-1]

    def intermediates(self, images: Maps) -> Iterator[Features]:
        patches = images.reshape(-1, GRID, PATCH, GRID, PATCH * 3).swapaxes(2, 3)
        x = patches.reshape(len(images), GRID**2, -1) @ self.kernel[...] + self.patch_bias[...]
        x = jnp.concatenate([jnp.repeat(self.class_token[...], len(x), axis=0), x], axis=1)
        for block in self.blocks:
            # Nothing reads the patches after the last block.
            x = block(x, kept=1 if block is self.blocks[-1] else None)
            yield self.norm(x[:, :1])[:, 0]


def _bicubic_matrix(source: int, target: int) -> Float[np.ndarray, "target source"]:
    """PyTorch's bicubic shrinking: Keys' kernel with a = −0.75, where JAX and Pillow use −0.5."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    a, d = -0.75, np.abs(taps - centres[:, None])
    weights = np.where(
        d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
    )
    return np.einsum("tk,tks->ts", weights, np.eye(source)[taps.clip(0, source - 1)]).astype("f4")
