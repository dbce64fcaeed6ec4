"""ResNet12 (Oreshkin et al. 2018), whose twelve layers SUR selects among on mini-ImageNet."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx

from jfsl.models.layers import ConvNorm
from jfsl.runtime.convolution import Maps, max_pool


class ResNet12(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 64) -> None:
        self.convs, self.shortcuts = nnx.List[ConvNorm](), nnx.List[ConvNorm]()
        inputs = 3
        for outputs in (width, 2 * width, 4 * width, 8 * width):
            self.convs.extend(ConvNorm(rngs, "", n, outputs, 3) for n in (inputs, outputs, outputs))
            self.shortcuts.append(ConvNorm(rngs, "", inputs, outputs, 1))
            inputs = outputs

    def __call__(self, x: Maps) -> Maps:
        return [*self.intermediates(x)][-1]

    def intermediates(self, x: Maps) -> Iterator[Maps]:
        for block, shortcut in enumerate(self.shortcuts):
            if block:  # Repeating an odd map's edge pools it as `SAME` padding would.
                odd = [(0, side % 2) for side in x.shape[1:3]]
                x = max_pool(jnp.pad(x, ((0, 0), *odd, (0, 0)), "edge"), 2)
            first, second, third = self.convs[3 * block : 3 * block + 3]
            yield (residual := jax.nn.swish(first(x)))
            yield (residual := jax.nn.swish(second(residual)))
            yield (x := jax.nn.swish(third(residual) + shortcut(x)))
