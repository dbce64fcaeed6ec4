"""DenseNet (Huang et al. 2017), as torchvision builds it."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from flax import nnx

from jfsl.models.checkpoint import Checkpoint
from jfsl.models.layers import BatchNorm, Features, Maps, conv, global_average, relu
from jfsl.runtime.convolution import max_pool


class DenseLayer(nnx.Module):
    def __init__(self, weights: Checkpoint, name: str, inputs: int, growth: int) -> None:
        self.norm = BatchNorm(weights, f"{name}.norm1", inputs)
        self.squeeze = conv(weights, f"{name}.conv1", inputs, 4 * growth, 1, norm=f"{name}.norm2")
        self.grow = conv(weights, f"{name}.conv2", 4 * growth, growth, 3)

    def __call__(self, x: Maps) -> Maps:
        return jnp.concatenate([x, self.grow(relu(self.squeeze(relu(self.norm(x)))))], axis=-1)


class Transition(nnx.Module):
    def __init__(self, weights: Checkpoint, name: str, inputs: int) -> None:
        self.norm = BatchNorm(weights, f"{name}.norm", inputs)
        self.conv = conv(weights, f"{name}.conv", inputs, inputs // 2, 1)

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
        self.stem = conv(weights, "features.conv0", 3, channels, 7, 2, norm="features.norm0")
        self.layers = nnx.List[DenseLayer | Transition]()
        for stage, depth in enumerate(depths, 1):
            for index in range(1, depth + 1):
                name = f"features.denseblock{stage}.denselayer{index}"
                self.layers.append(DenseLayer(weights, name, channels, growth))
                channels += growth
            if stage < len(depths):
                self.layers.append(Transition(weights, f"features.transition{stage}", channels))
                channels //= 2
        self.norm = BatchNorm(weights, "features.norm5", channels)

    def __call__(self, x: Maps) -> Features:
        return global_average([*self.intermediates(x)][-1])

    def intermediates(self, x: Maps) -> Iterator[Maps]:
        """Each dense block's maps, after the BatchNorm that follows it."""
        x = max_pool(relu(self.stem(x)))
        for layer in self.layers:
            if isinstance(layer, Transition):
                yield (x := layer.norm(x))
            x = layer(x)
        yield self.norm(x)
