"""A convolution whose gradients are fast on a CPU too."""

from jaxtyping import Array, Float

from jfsl.models.layers import Maps, plain_convolution

Kernel = Float[Array, "size size in out"]


def convolve(x: Maps, kernel: Kernel, stride: int = 1) -> Maps:
    return plain_convolution(x, kernel, stride)
