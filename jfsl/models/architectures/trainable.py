"""Backbones that can be trained. Each maps NHWC images to feature maps, in the images' type."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jfsl.models.architectures.domain_resnet import DomainResNet
from jfsl.models.architectures.resnet import ResNet
from jfsl.models.architectures.resnet12 import ResNet12
from jfsl.models.layers import ConvNorm, Source
from jfsl.runtime import devices
from jfsl.runtime.convolution import Maps

FILM = "_film"


class Conv4(nnx.Module):
    """Four blocks of 64 channels, of which the first `pools` halve the map."""

    def __init__(self, rngs: nnx.Rngs, pools: int = 4) -> None:
        self.pools = pools
        self.layers = nnx.List(ConvNorm(rngs, "", inputs, 64, 3) for inputs in (3, 64, 64, 64))

    def __call__(self, x: Maps) -> Maps:
        return [*self.intermediates(x)][-1]

    def intermediates(self, x: Maps) -> Iterator[Maps]:
        for index, layer in enumerate(self.layers):
            yield (x := jax.nn.relu(layer(x, pool=index < self.pools)))


class ResNet18(ResNet):
    def __init__(self, source: Source) -> None:
        super().__init__(source, (2, 2, 2, 2), bottleneck=False)

    def __call__(self, x: Maps) -> Maps:
        return [*self.intermediates(x)][-1]


class Ensemble(nnx.Module):
    """Backbones of one architecture, with their weights stacked."""

    def __init__(self, members: Sequence[nnx.Module]) -> None:
        self.members = jax.tree.map(lambda *arrays: jnp.stack(arrays), *members)

    def __call__(self, x: Maps) -> Maps:
        """The members' maps, side by side."""
        return jnp.concatenate(self.each(x, axis=None), axis=-1)

    def each(self, x: Array, axis: int | None) -> Float[Array, "member batch ..."]:
        """With an `axis`, each member gets its own images along it."""
        # A batch gains nothing on a CPU, and holds all members' Winograd kernels at once.
        over_members: Any = nnx.scan if devices.on_cpu() else nnx.vmap
        apply = over_members(lambda member, own: member(own), in_axes=(0, axis), out_axes=0)
        return apply(self.members, x)


_DOMAIN_RESNETS = {"sur_resnet18": ((2, 2, 2, 2), 64), "sur_resnet10_small": ((1, 1, 1, 1), 32)}
BACKBONES: dict[str, Callable[[Any], Any]] = {
    "conv4": Conv4,
    "conv4_maps": partial(Conv4, pools=2),
    "resnet18": ResNet18,
    "resnet12": ResNet12,
    "resnet12_small": partial(ResNet12, width=16),
    **{
        name + FILM * film: partial(DomainResNet, depths=depths, width=width, film=film)
        for name, (depths, width) in _DOMAIN_RESNETS.items()
        for film in (False, True)
    },
}
