"""A step of the exact head's Adam as one Pallas kernel, for Hopper GPUs (H100 and H200).

A tile of the weights and moments is read once, and both products use it before it is written back.
That moves 12 bytes a weight. Tiles are stored whole and transposed, as `[hidden, feature]`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jfsl.runtime.fused_adam import Factors, Layer, Outputs, Scaled, Support, Weights, rounded_step
from jfsl.runtime.mosaic import TILE, swizzled

_MAX_SUPPORT = 256  # The widest result of one tensor-core instruction.


class HopperAdam(NamedTuple):
    parts: int = 4  # Of the features. More blocks fill the GPU more evenly.
    stages: int = 3  # Tiles in shared memory at a time.

    def serves(self, images: int, hidden: int) -> bool:
        return images <= _MAX_SUPPORT and hidden % TILE == 0

    def inputs(self, support: Support) -> tuple[Scaled, int]:
        """Padded with zeros to whole tiles, and the number of real rows."""
        padding = (0, -len(support) % TILE), (0, -support.shape[1] % (self.parts * TILE))
        return Scaled.of(jnp.pad(support, padding), "float16"), len(support)

    def start(self, inputs: tuple[Scaled, int], w1: Weights) -> Layer:
        x, images = inputs
        weights = jnp.pad(w1, ((0, x.matrix.shape[1] - len(w1)), (0, 0))).astype(jnp.float16)
        tiles = weights.reshape(len(weights) // TILE, TILE, -1, TILE).transpose(2, 0, 3, 1)
        rest, (outputs, norm) = jnp.zeros(tiles.shape, jnp.bfloat16), x.forward(weights)
        return Layer(tiles, rest, rest, outputs[:images], norm)

    def step(
        self, inputs: tuple[Scaled, int], layer: Layer, slope: Outputs, factors: Factors
    ) -> Layer:
        (x, images), slopes = inputs, Scaled.of(slope, "float16")
        transposed = jnp.pad(slopes.matrix, ((0, -images % TILE), (0, 0))).T
        scalars = jnp.stack([x.peak * slopes.peak, *factors])
        *state, outputs, squares = _one_episode(self)(x.matrix, transposed, scalars, *layer[:3])
        return Layer._make([*state, x.peak * outputs.sum(0).T[:images], jnp.sqrt(squares.sum())])

    def weights(self, layer: Layer) -> Weights:
        tiles = layer.weights.transpose(1, 3, 0, 2)
        return tiles.reshape(len(tiles) * TILE, -1).astype(jnp.float32)


def _one_episode(adam: HopperAdam) -> Any:
    """Pallas's own rule for `vmap` cannot update in place."""

    @jax.custom_batching.custom_vmap
    def call(*arrays: Array) -> list[Array]:
        return [each[0] for each in _launch(adam, *(array[None] for array in arrays))]

    @call.def_vmap
    def batched(size: int, mapped: list[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        pairs = zip(arrays, mapped, strict=True)
        whole = (a if has_axis else jnp.broadcast_to(a, (size, *a.shape)) for a, has_axis in pairs)
        return _launch(adam, *whole), [True] * 5

    return call


def _launch(
    adam: HopperAdam,
    x: Float[Array, "episode support dim"],
    slopes: Float[Array, "episode hidden support"],
    scalars: Float[Array, "episode 4"],
    *state: Float[Array, "episode band tile 64 64"],
) -> list[Array]:
    episodes, hidden, support = slopes.shape
    references = [jax.new_ref(array.reshape(-1, TILE)) for array in state]
    shapes = (episodes, adam.parts, hidden, support), (episodes, adam.parts, hidden)
    grid = {"band": hidden // TILE, "part": adam.parts, "episode": episodes}

    def body(*arrays: Any) -> None:
        block = functools.partial(_block, adam, *arrays[:3], arrays[3:6], *arrays[6:])
        pl.run_scoped(
            lambda *shared: pl.run_scoped(
                functools.partial(block, *shared), plgpu.ACC((TILE, support), jnp.float32)
            ),
            swizzled((TILE, support), jnp.float16),
            swizzled((adam.stages, support, TILE), jnp.float16),
            [swizzled((adam.stages, TILE, TILE), array.dtype) for array in state],
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=4, num_barriers=adam.stages),
        )

    sums = pl.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        mesh=plgpu.Mesh(grid=tuple(grid.values())[::-1], grid_names=tuple(grid)[::-1]),
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
        name="adam_step",
    )(x, slopes, scalars, *references)
    return [*(jax.freeze(each).reshape(state[0].shape) for each in references), *sums]


def _block(adam: HopperAdam, *references: Any) -> None:
    """One band of hidden units, over one part of the features."""
    x, slopes, scalars, state, outputs, squares, *shared = references
    own_slopes, own_x, own_state, slopes_here, tile_here, own_outputs = shared
    episode, part, band = map(jax.lax.axis_index, ("episode", "part", "band"))
    tiles, units = x.shape[2] // TILE, pl.ds(band * TILE, TILE)
    count, first_row = tiles // adam.parts, (episode * jax.lax.axis_size("band") + band) * tiles

    def rows(number: Any) -> Any:
        return pl.ds((first_row + part * count + number) * TILE, TILE)

    def fetch(number: Any) -> None:
        slot, features = number % adam.stages, pl.ds((part * count + number) * TILE, TILE)
        plgpu.copy_gmem_to_smem(x.at[episode, :, features], own_x.at[slot], tile_here.at[slot])
        for far, near in zip(state, own_state, strict=True):
            plgpu.copy_gmem_to_smem(far.at[rows(number)], near.at[slot], tile_here.at[slot])

    def step(number: Array, own_squares: Array) -> Array:
        slot = number % adam.stages
        plgpu.barrier_wait(tile_here.at[slot])
        product = _product(own_slopes, own_x.at[slot])
        weights, first, second = (near[slot] for near in own_state)
        new = rounded_step(weights, first, second, scale * product, factors)
        for near, value in zip(own_state, new, strict=True):
            near[slot] = value
        plgpu.commit_smem()
        for far, near in zip(state, own_state, strict=True):
            plgpu.copy_smem_to_gmem(near.at[slot], far.at[rows(number)])
        # The previous tile's slot is free once it has been read out.
        plgpu.wait_smem_to_gmem(len(state), wait_read_only=True)
        pl.when(number + adam.stages - 1 < count)(lambda: fetch(number + adam.stages - 1))
        plgpu.wgmma(own_outputs, own_state[0].at[slot], own_x.at[slot].transpose((1, 0)))
        plgpu.wgmma_wait(0)
        return own_squares + jnp.square(new[0].astype(jnp.float32)).sum(1)

    plgpu.copy_gmem_to_smem(slopes.at[episode, units], own_slopes, slopes_here)
    for number in range(min(adam.stages - 1, count)):
        fetch(number)
    scale, factors = scalars[episode, 0], Factors(*(scalars[episode, i] for i in (1, 2, 3)))
    plgpu.barrier_wait(slopes_here)
    zeros = plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
    squares[episode, part, units] = jax.lax.fori_loop(0, count, step, zeros)
    outputs[episode, part, units] = own_outputs[...]
    plgpu.wait_smem_to_gmem(0)


def _product(left: Any, right: Any) -> Array:
    def multiply(result: Any) -> Array:
        plgpu.wgmma(result, left, right)
        return result[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
