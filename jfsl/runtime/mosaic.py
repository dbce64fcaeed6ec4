"""What the kernels for Hopper GPUs share."""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

TILE = 64  # So many 16-bit values fill the widest swizzle.


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory, laid out as the tensor cores read it."""
    transforms = plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)
