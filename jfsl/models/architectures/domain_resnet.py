"""The ResNet of SUR's banks (Dvornik et al. 2020), and its FiLM layers (Perez et al. 2018)."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jfsl.models.architectures.resnet import stages
from jfsl.models.layers import ConvNorm, Source
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime.convolution import Maps, convolve


class Film(nnx.Module):
    """A scale and a shift per channel, which start as the identity."""

    def __init__(self, source: Source, name: str, channels: int) -> None:
        self.gamma, self.beta = nnx.Param(jnp.ones(channels)), nnx.Param(jnp.zeros(channels))
        if isinstance(source, Checkpoint):
            self.gamma[...] = jnp.asarray(source.take(f"{name}.gamma", 1, channels)[0])
            self.beta[...] = jnp.asarray(source.take(f"{name}.beta", 1, channels)[0])

    def __call__(self, x: Maps) -> Maps:
        return (self.gamma[...] * x + self.beta[...]).astype(x.dtype)


class Modulated(ConvNorm):
    """As in the authors' code, and unlike their paper, shortcuts have no FiLM."""

    def __init__(self, source: Source, name: str, *shape: int, norm: str) -> None:
        super().__init__(source, name, *shape, norm=norm)
        own, on_main_path = re.subn(r"conv(\d)$", r"film\1", name)
        self.film = Film(source, own, shape[1]) if on_main_path else None

    def __call__(self, x: Maps, pool: bool = False) -> Maps:
        x = super().__call__(x, pool)
        return x if self.film is None else self.film(x)


class DomainResNet(nnx.Module):
    """Its stem is a 5 × 5 convolution with stride 2 and padding 1, and no pooling."""

    def __init__(self, source: Source, depths: Sequence[int], width: int, film: bool) -> None:
        self.film = Film(source, "film_normalize", 3) if film else None
        self.stem = ConvNorm(source, "conv1", 3, width, 5, 2, norm="bn1")
        layer: Any = Modulated if film else ConvNorm
        self.blocks = stages(partial(layer, source), depths, width, bottleneck=False)

    def __call__(self, x: Maps) -> Maps:
        return [*self.intermediates(x)][-1]

    def intermediates(self, x: Maps) -> Iterator[Maps]:
        rows, columns = ((side - 1) // 2 for side in x.shape[1:3])
        # `convolve` pads by 2. Shifted by a pixel, its second window is the first of padding 1.
        x = jnp.pad(x if self.film is None else self.film(x), ((0, 0), (1, 0), (1, 0), (0, 0)))
        x = convolve(x, self.stem.kernel[...].astype(x.dtype), 2)
        x = jax.nn.relu(self.stem.norm(x[:, 1 : 1 + rows, 1 : 1 + columns]))
        for block in self.blocks:
            yield (x := block(x))
