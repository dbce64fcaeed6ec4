"""DenseNet (Huang et al. 2017), as torchvision builds it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jfsl.models.layers import BatchNorm, Conv, ConvNorm, Features, Maps, global_average, relu
from jfsl.models.passes import FoldedConv
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime import devices
from jfsl.runtime.convolution import max_pool


class DenseLayer(nnx.Module):
    def __init__(self, weights: Checkpoint, name: str, inputs: int, growth: int) -> None:
        self.norm = BatchNorm(weights, f"{name}.norm1", inputs)
        self.squeeze = ConvNorm(
            weights, f"{name}.conv1", inputs, 4 * growth, 1, norm=f"{name}.norm2"
        )
        self.grow = Conv(weights, f"{name}.conv2", 4 * growth, growth, 3)

    def __call__(self, x: Maps) -> Maps:
        return jnp.concatenate([x, self.grow(relu(self.squeeze(relu(self.norm(x)))))], axis=-1)


def dense_block(layers: Sequence[Any], x: Maps) -> Maps:
    """On a Hopper GPU, each layer adds its maps to one array, which a kernel reads in place."""
    if devices.on_hopper() and x.dtype != jnp.float32 and isinstance(layers[0].grow, FoldedConv):
        from jfsl.runtime import hopper_dense  # Pallas is slow to import.

        if hopper_dense.serves(x):
            filled, growth = x.shape[3], len(layers[0].grow.kernel)
            # Fused into the padding, the pooling before it takes three times as long.
            x = jax.lax.optimization_barrier(x)
            x = hopper_dense.padded(x, filled + growth * len(layers))
            for layer in layers:
                norm, conv = layer.norm, layer.squeeze
                hidden = hopper_dense.squeeze(x, norm.scale, norm.shift, conv.kernel, conv.bias)
                x = jax.lax.dynamic_update_slice_in_dim(x, layer.grow(hidden), filled, axis=3)
                filled += growth
            # Without the barrier, XLA copies the array for the last layer.
            return jax.lax.optimization_barrier(x)[..., :filled]
    return functools.reduce(lambda x, layer: layer(x), layers, x)


class Transition(nnx.Module):
    def __init__(self, weights: Checkpoint, name: str, inputs: int) -> None:
        self.norm = BatchNorm(weights, f"{name}.norm", inputs)
        self.conv = Conv(weights, f"{name}.conv", inputs, inputs // 2, 1)

    def __call__(self, x: Maps) -> Maps:
        """Takes maps that have been through `norm`."""
        x = relu(x)
        # Averaging commutes with a 1×1 convolution, and leaves it a quarter of the pixels.
        return self.conv(jnp.asarray(sum(x[:, i::2, j::2] for i in (0, 1) for j in (0, 1))) / 4)


class DenseNet(nnx.Module):
    """Returns the global average of the last BatchNorm.

    As in the library paper there is no final ReLU, so unlike torchvision's pooled output the
    features can be negative.
    """

    def __init__(self, weights: Checkpoint, depths: Sequence[int], growth: int) -> None:
        channels = 2 * growth
        self.stem = ConvNorm(weights, "features.conv0", 3, channels, 7, 2, norm="features.norm0")
        self.blocks, self.transitions = nnx.List[nnx.List[DenseLayer]](), nnx.List[Transition]()
        for stage, depth in enumerate(depths, 1):
            self.blocks.append(nnx.List())
            for index in range(1, depth + 1):
                name = f"features.denseblock{stage}.denselayer{index}"
                self.blocks[-1].append(DenseLayer(weights, name, channels, growth))
                channels += growth
            if stage < len(depths):
                name = f"features.transition{stage}"
                self.transitions.append(Transition(weights, name, channels))
                channels //= 2
        self.norm = BatchNorm(weights, "features.norm5", channels)

    def __call__(self, x: Maps) -> Features:
        return global_average([*self.intermediates(x)][-1])

    def intermediates(self, x: Maps) -> Iterator[Maps]:
        """Each dense block's maps, after the BatchNorm that follows it."""
        x = max_pool(relu(self.stem(x)))
        for block, transition in zip(self.blocks, self.transitions, strict=False):
            yield (x := transition.norm(dense_block(block, x)))
            x = transition(x)
        yield self.norm(dense_block(self.blocks[-1], x))
