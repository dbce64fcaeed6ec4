"""One transformer (Dosovitskiy et al. 2021) for the vision and text towers of every family."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from PIL import Image

from jfsl.models.architectures.families import Config
from jfsl.models.layers import Dense, Features, Maps
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime.products import Heads, attention

Tokens = Float[Array, "batch token dim"]
Angles = Float[np.ndarray, "token 1 dim"]


class Layer(NamedTuple):
    """What a transformer's layer gives: its own summary of the image, and its patches."""

    summary: Features
    maps: Maps


def dense(
    weights: Checkpoint, name: str, inputs: int, outputs: int, bias: bool = True, scale: str = ""
) -> Dense:
    """Takes in the LayerScale that follows it."""
    factor = weights.take(scale, outputs) if scale else np.float32(1)
    kernel = np.ascontiguousarray(weights.take(f"{name}.weight", outputs, inputs).T * factor)
    shift = weights.take(f"{name}.bias", outputs) if bias else np.zeros(outputs, np.float32)
    return Dense(kernel, shift * factor)


class LayerNorm(nnx.Module):
    def __init__(self, weights: Checkpoint, name: str, config: Config) -> None:
        self.scale = nnx.Param(weights.take(f"{name}.weight", config.hidden_size))
        self.shift = nnx.Param(weights.take(f"{name}.bias", config.hidden_size))
        self.epsilon = config.layer_norm_eps

    def __call__(self, x: Array) -> Array:
        normed = jax.nn.standardize(x, epsilon=self.epsilon, algorithm="stable")  # type: ignore[call-arg]
        return normed * self.scale[...] + self.shift[...]


class Attention(nnx.Module):
    def __init__(self, heads: int, query: Dense, key: Dense, value: Dense, merge: Dense) -> None:
        self.heads, self.query, self.key, self.value, self.merge = heads, query, key, value, merge

    def __call__(
        self, asking: Tokens, x: Tokens, angles: Angles | None = None, causal: bool = False
    ) -> Tokens:
        parts = self.query(asking), self.key(x), self.value(x)
        query, key, value = (part.reshape(*part.shape[:2], self.heads, -1) for part in parts)
        if angles is not None:
            query, key = _rotated(query, angles), _rotated(key, angles)
        return self.merge(attention(query, key, value, causal).reshape(asking.shape))


class Mlp(nnx.Module):
    def __init__(self, weights: Checkpoint, name: str, config: Config, scale: str = "") -> None:
        self.activation, self.gated = config.hidden_act, config.use_gated_mlp
        dim, hidden, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        *first, last = config.family.gated_mlp if self.gated else config.family.mlp
        width = hidden * (1 + self.gated) // len(first)
        self.widen = nnx.List(dense(weights, f"{name}.{part}", dim, width, bias) for part in first)
        self.narrow = dense(weights, f"{name}.{last}", hidden, dim, bias, scale)

    def __call__(self, x: Tokens) -> Tokens:
        # Only on a matrix does XLA leave the activation to cuBLAS.
        rows = jnp.hstack([layer(x.reshape(-1, x.shape[-1])) for layer in self.widen])
        hidden, *values = jnp.hsplit(rows, 1 + self.gated)
        return self.narrow(math.prod(values, start=self._activate(hidden))).reshape(x.shape)

    def _activate(self, x: Array) -> Array:
        if self.activation == "gelu" and x.dtype == jnp.float32:
            return x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2
        # cuBLAS applies GELU's tanh form for nothing. It moves DINOv2's features by under 1%.
        if self.activation.startswith("gelu"):
            return jax.nn.gelu(x, approximate=True)
        if self.activation == "quick_gelu":
            return x * jax.nn.sigmoid(1.702 * x)
        return jax.nn.silu(x) if self.activation == "silu" else jax.nn.relu(x)


class Block(nnx.Module):
    def __init__(self, weights: Checkpoint, number: int, config: Config) -> None:
        family, dim = config.family, config.hidden_size
        name = f"{family.layers}.{number}"
        scales = [f"{name}.layer_scale{i}.lambda1" * family.layer_scale for i in (1, 2)]
        self.norm1, self.norm2 = (LayerNorm(weights, f"{name}.{n}", config) for n in family.norms)
        biases = config.query_bias, config.key_bias, config.value_bias, config.proj_bias
        parts = zip(family.attention, biases, ("", "", "", scales[0]), strict=True)
        layers = (dense(weights, f"{name}.{part}", dim, dim, *rest) for part, *rest in parts)  # type: ignore[arg-type]
        self.attention = Attention(config.num_attention_heads, *layers)
        self.mlp = Mlp(weights, name, config, scales[1])

    def __call__(
        self, x: Tokens, kept: int | None = None, angles: Angles | None = None, causal: bool = False
    ) -> Tokens:
        """Returns only the first `kept` tokens, or all of them."""
        # The residual stream and its norms stay in float32, whatever the layers multiply in.
        normed = self.norm1(x)
        x = x[:, :kept] + self.attention(normed[:, :kept], normed, angles, causal)
        return x + self.mlp(self.norm2(x))


class AttentionPool(nnx.Module):
    """SigLIP's head, in which one learned query reads all patches."""

    def __init__(self, weights: Checkpoint, config: Config) -> None:
        dim = config.hidden_size
        self.probe = nnx.Param(weights.take("head.probe", 1, 1, dim))
        kernels = np.split(weights.take("head.attention.in_proj_weight", 3 * dim, dim), 3)
        biases = np.split(weights.take("head.attention.in_proj_bias", 3 * dim), 3)
        parts = (Dense(k.T.copy(), b) for k, b in zip(kernels, biases, strict=True))
        layers = *parts, dense(weights, "head.attention.out_proj", dim, dim)
        self.attention = Attention(config.num_attention_heads, *layers)
        self.norm = LayerNorm(weights, "head.layernorm", config)
        self.mlp = Mlp(weights, "head", config)

    def __call__(self, x: Tokens) -> Features:
        x = self.attention(jnp.repeat(self.probe[...], len(x), axis=0), x).astype(jnp.float32)
        return (x + self.mlp(self.norm(x)))[:, 0]


class VisionTransformer(nnx.Module):
    """Returns the normalised class token or, for CLIP and SigLIP, what is compared with text."""

    def __init__(self, weights: Checkpoint, config: Config) -> None:
        family, dim, patch = config.family, config.hidden_size, config.patch_size
        self.config = config
        if config.model_type == "siglip2":
            kernel = weights.take(f"{family.patches}.weight", dim, 3 * patch**2).T
        else:
            kernel = weights.take(f"{family.patches}.weight", dim, 3, patch, patch)
            kernel = kernel.transpose(2, 3, 1, 0)
        self.kernel = nnx.Param(np.ascontiguousarray(kernel).reshape(-1, dim))
        is_clip = config.model_type == "clip"
        bias = np.zeros(dim, np.float32) if is_clip else weights.take(f"{family.patches}.bias", dim)
        shape = (dim,) if is_clip else (1, 1, dim)
        tokens = np.array([weights.take(name, *shape) for name in family.class_tokens], np.float32)
        for_tokens, for_patches = _positions(weights, config)
        self.positions, self.bias = nnx.Param(for_patches), nnx.Param(bias)
        tokens = tokens.reshape(-1, dim) + for_tokens
        if (registers := config.num_register_tokens) or not family.positions:
            own = weights.take("embeddings.register_tokens", 1, registers, dim)[0]
            tokens = np.vstack([tokens, own])
        self.tokens = nnx.Param(tokens[None])
        self.first_norm = LayerNorm(weights, family.first_norm, config) if is_clip else None
        self.blocks = nnx.List(Block(weights, i, config) for i in range(config.num_hidden_layers))
        self.norm = LayerNorm(weights, family.last_norm, config)
        self.pool = None if family.class_tokens else AttentionPool(weights, config)
        width = config.projection_dim
        self.projection = dense(weights, "visual_projection", dim, width, False) if width else None

    def __call__(self, images: Maps) -> Features:
        return [*self.intermediates(images)][-1].summary

    def intermediates(self, images: Maps) -> Iterator[Layer]:
        """The compiler drops whatever the caller does not read."""
        patch, count, positions = self.config.patch_size, len(images), self.positions[...]
        grid, trained = images.shape[1] // patch, math.isqrt(len(positions))
        if trained not in (1, grid):
            resize = _bicubic_matrix(trained, grid, self.config.family.antialias)
            positions = np.kron(resize, resize) @ positions
        x = images[:, : grid * patch, : grid * patch].reshape(-1, grid, patch, grid, patch * 3)
        x = x.swapaxes(2, 3).reshape(count, grid**2, -1) @ self.kernel[...] + (
            positions + self.bias[...]
        )
        x = jnp.concatenate([jnp.repeat(self.tokens[...], count, axis=0), x], axis=1)
        x = self.first_norm(x) if self.first_norm else x
        angles = None if self.config.family.positions else _angles(self.config, grid, x.shape[1])
        for block in self.blocks:
            last, before, x = block is self.blocks[-1], x, block(x, None, angles)
            patches = self.norm(x[:, -(grid**2) :])
            if self.pool:
                summary = self.pool(patches) if last else patches.mean(1)
            else:  # The last block need not compute the patches for the class token's sake.
                summary = self.norm((block(before, 1, angles) if last else x)[:, 0])
            summary = self.projection(summary) if self.projection and last else summary
            yield Layer(summary, patches.reshape(count, grid, grid, -1))


class TextTransformer(nnx.Module):
    """Takes the embeddings of tokens. Their table is large, and stays on the host."""

    def __init__(self, weights: Checkpoint, config: Config) -> None:
        dim, self.causal = config.hidden_size, config.model_type == "clip"
        length, width = config.max_position_embeddings, config.projection_dim
        self.positions = nnx.Param(weights.take(config.family.positions, length, dim))
        self.blocks = nnx.List(Block(weights, i, config) for i in range(config.num_hidden_layers))
        self.norm = LayerNorm(weights, config.family.text_norm, config)
        name = "text_projection" if self.causal else "head"
        self.projection = dense(weights, name, dim, width, bias=not self.causal)

    def __call__(self, x: Tokens, ends: Int[Array, " batch"]) -> Features:
        """Each text's embedding is read at its place in `ends`."""
        x = x + self.positions[...]
        for block in self.blocks:
            x = block(x, causal=self.causal)
        return self.projection(self.norm(x[jnp.arange(len(x)), ends]))


def _positions(weights: Checkpoint, config: Config) -> list[np.ndarray]:
    """Those of the class tokens, and those of the patches."""
    family, trained = config.family, config.image_size // config.patch_size
    tokens, dim = len(family.class_tokens), config.hidden_size
    if not family.positions:
        return [np.zeros((1, dim), np.float32)] * 2
    shape = *[1] * (not family.text_norm), tokens + trained**2, dim
    return np.split(weights.take(family.positions, *shape).reshape(-1, dim), [tokens])


def _bicubic_matrix(
    source: int, target: int, antialias: bool
) -> Float[np.ndarray, "target source"]:
    """As PyTorch resizes. With antialiasing that is Pillow's way; without, Keys' a is −0.75."""
    if antialias:
        identity = Image.fromarray(np.eye(source, dtype=np.float32))
        return np.asarray(identity.resize((source, target), Image.Resampling.BICUBIC))
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    a, d = -0.75, np.abs(taps - centres[:, None])
    weights = np.where(
        d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
    )
    return np.einsum("tk,tks->ts", weights, np.eye(source)[taps.clip(0, source - 1)]).astype("f4")


def _angles(config: Config, grid: int, tokens: int) -> Angles:
    """DINOv3's rotary positions (Su et al. 2021). Tokens that are not patches do not turn."""
    width = config.hidden_size // config.num_attention_heads
    frequencies = config.rope_theta ** -np.arange(0, 1, 4 / width)
    centres = (np.indices((grid, grid)).reshape(2, -1).T + 0.5) * 2 / grid - 1
    angles = np.tile((2 * np.pi * centres[..., None] * frequencies).reshape(grid**2, -1), 2)
    return np.pad(angles, ((tokens - grid**2, 0), (0, 0)))[:, None].astype(np.float32)


def _rotated(x: Heads, angles: Angles) -> Heads:
    (first, second), own = jnp.split(x, 2, axis=-1), angles[: x.shape[1]]
    return (x * np.cos(own) + jnp.concatenate([-second, first], -1) * np.sin(own)).astype(x.dtype)
