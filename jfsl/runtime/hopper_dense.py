"""A DenseNet layer's BatchNorm, ReLU and 1×1 convolution as one Pallas kernel, for Hopper GPUs.

It reads a block's maps once, where they lie. XLA would first write out a normalised copy.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jfsl.runtime import first_use
from jfsl.runtime.convolution import Maps
from jfsl.runtime.mosaic import TILE, swizzled

ROWS, STAGES = 64, 3  # The pixels of a band, and the tiles in shared memory at a time.


def serves(maps: Maps) -> bool:
    return not math.prod(maps.shape[:3]) % ROWS and _passes(maps.dtype)


def padded(array: Any, channels: int = 0) -> Any:
    """With zeros up to whole tiles. Weights that are NumPy's are padded before the program runs."""
    channels = channels or array.shape[-1]
    extra = channels - array.shape[-1] + -channels % TILE
    return array.__array_namespace__().pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)])


def squeeze(
    maps: Maps,
    scale: Float[np.ndarray, " used"],
    shift: Float[np.ndarray, " used"],
    kernel: Float[np.ndarray, "out 1 1 used"],
    bias: Float[np.ndarray, " out"],
) -> Maps:
    """relu(relu(maps × scale + shift) @ kernel + bias), on the first channels of `padded` maps."""
    weights = *map(padded, (scale, shift, kernel[:, 0, 0])), bias.astype(np.float32)
    return _launch(maps.reshape(-1, maps.shape[3]), *weights).reshape(*maps.shape[:3], -1)


def _plain(maps: Maps, scale: Array, shift: Array, kernel: Array, bias: Array) -> Maps:
    x = jnp.maximum(maps[..., : len(scale)] * scale + shift, 0)
    return jnp.maximum(x @ kernel[:, 0, 0].T + bias, 0)


def _passes(dtype: np.dtype) -> bool:
    rng, shapes = np.random.default_rng(0), ((4, 8, 8, 384), 288, 288, (128, 1, 1, 288), 128)
    maps, scale, shift, kernel, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
    fast = first_use.run(squeeze, maps.astype(dtype), scale, shift, kernel.astype(dtype), bias)
    twin = first_use.run(_plain, maps, scale, shift, kernel, bias)
    return first_use.passes("DenseNet's Hopper kernel", fast, twin, 0.02)


@jax.jit  # The layers of one shape are traced once.
def _launch(maps: Array, scale: Array, shift: Array, kernel: Array, bias: Array) -> Array:
    stages = min(STAGES, len(scale) // TILE)

    def body(*arrays: Any) -> None:
        pl.run_scoped(
            lambda *shared: pl.run_scoped(
                functools.partial(_block, *arrays, *shared),
                plgpu.ACC((ROWS, len(kernel)), jnp.float32),
            ),
            swizzled((stages, ROWS, TILE), maps.dtype),
            swizzled((stages, len(kernel), TILE), maps.dtype),
            swizzled((ROWS, len(kernel)), maps.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        )

    return pl.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(maps), len(kernel)), maps.dtype),
        mesh=plgpu.Mesh(grid=(len(maps) // ROWS,), grid_names=("band",)),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        name="squeeze",
    )(maps, scale, shift, kernel, bias)


def _block(*references: Any) -> None:
    """One band of pixels, a tile of channels at a time."""
    maps, scale, shift, kernel, bias, out, own_maps, own_kernel, own_out, here, total = references
    rows = pl.ds(jax.lax.axis_index("band") * ROWS, ROWS)
    count, stages = scale.shape[0] // TILE, own_maps.shape[0]

    def channels(number: Any) -> Any:
        return pl.ds(number * TILE, TILE)

    def fetch(number: Any) -> None:
        slot = number % stages
        plgpu.copy_gmem_to_smem(maps.at[rows, channels(number)], own_maps.at[slot], here.at[slot])
        plgpu.copy_gmem_to_smem(kernel.at[:, channels(number)], own_kernel.at[slot], here.at[slot])

    def step(number: Array, _: None) -> None:
        slot = number % stages
        factor, offset = (_per_column(each.at[channels(number)]) for each in (scale, shift))
        plgpu.barrier_wait(here.at[slot])
        x = jnp.maximum(own_maps[slot].astype(jnp.float32) * factor + offset, 0)
        own_maps[slot] = x.astype(maps.dtype)  # Pallas's interpreter takes no operand in registers.
        plgpu.commit_smem()
        plgpu.wgmma(total, own_maps.at[slot], own_kernel.at[slot].transpose((1, 0)))
        plgpu.wgmma_wait(0)
        plgpu.commit_smem()
        pl.when(number + stages < count)(lambda: fetch(number + stages))

    for number in range(stages):
        fetch(number)
    jax.lax.fori_loop(0, count, step, None)
    own_out[...] = jnp.maximum(total[...] + _per_column(bias), 0).astype(out.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(own_out, out.at[rows])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _per_column(vector: Any) -> Array:
    values = plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return jax.lax.broadcast_in_dim(values, (ROWS, len(values)), (1,))
