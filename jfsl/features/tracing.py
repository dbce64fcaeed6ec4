"""A bundle of extractors as a function of its weights and pixels, which the cache can keep."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jfsl.data.images import View
from jfsl.errors import InputError, located
from jfsl.models.bundles import Bundle, Loaded
from jfsl.runtime import devices, programs
from jfsl.runtime.hashing import digest
from jfsl.storage import memo

_ACCELERATOR_BATCH = 256
Embed = Callable[[list[Array], Array], list[Array]]


class Traced(NamedTuple):
    embed: Embed
    weights: list[Array]
    batch: int  # On each device.
    metadata: dict[str, Any]


def preferred_batch(view: View) -> int:
    """A CPU is fastest while a batch's maps stay in its cache, a GPU once launches cost little."""
    halvings = max(224 // view.size, 1).bit_length() - 1
    if devices.on_cpu():  # It packs the weights anew for each batch, which small images feel more.
        return min(max(2 * 4**halvings, 4 * (view.size <= 168)), 64)
    return min(_ACCELERATOR_BATCH * 4**halvings, 1024)


def pixels(count: int, view: View) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, view.size, view.size, 3), np.uint8)


def trace(name: str, bundle: Bundle, batch: int | None) -> Traced:
    loaded, target = bundle.load(), devices.target()
    batch = batch or preferred_batch(loaded.view)
    closed = _jaxpr(name, loaded, batch)
    embed = functools.partial(_evaluate, closed.jaxpr)
    traced = Traced(embed, devices.replicate(closed.consts), batch, {})
    values = portable = digest(*closed.consts)
    reference = target._replace(platform="cpu", precision="float32")
    if not all(loaded.weights_ids) and target != reference:
        # A saved classifier knows such a network by its constants, which differ between devices.
        with devices.targeting(reference):
            portable = digest(*_jaxpr(name, bundle.load(), preferred_batch(loaded.view)).consts)
    # One device's program is the identity, so that features outlive a change of layout.
    lowered = programs.lower(embed, _shapes(traced.weights), pixels(batch, loaded.view))
    traced.metadata.update(
        widths=[output.shape[1] for output in closed.out_avals],
        weights_ids=[identity or portable.hex() for identity in loaded.weights_ids],
        view=dataclasses.astuple(loaded.view),
        precision=target.precision if loaded.mixed_precision else "float32",
        spec=loaded.spec,
        values=values.hex(),
        computation=digest(lowered, values, loaded.weights_ids).hex(),
    )
    return traced


def kept_function(traced: Callable[[], Traced], metadata: dict[str, Any], batch: int) -> Embed:
    """Reading it back takes a tenth of the time of loading, folding and tracing the network."""

    def exported() -> list[np.ndarray]:
        own, view = traced(), View(*metadata["view"])
        with devices.targeting(), jax.default_matmul_precision("float32"):
            export = jax.export.export(jax.jit(own.embed))
            content = export(_shapes(own.weights), pixels(batch, view)).serialize()
        return [np.frombuffer(content, np.uint8)]

    (content,) = memo.remembered_arrays(exported, metadata["computation"], batch)
    return jax.export.deserialize(bytearray(content)).call


def kept_weights(traced: Callable[[], Traced], metadata: dict[str, Any]) -> list[Array]:
    arrays = memo.remembered_arrays(lambda: jax.device_get(traced().weights), metadata["values"])
    return devices.replicate(arrays)


def _evaluate(jaxpr: Any, weights: list[Array], batch: Array) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, weights, batch)


def _shapes(arrays: list[Array]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def _jaxpr(name: str, loaded: Loaded, batch: int) -> Any:
    """Tracing finds the weights wherever they are held, be it in a module or a closure."""
    example = pixels(batch, loaded.view)
    try:
        with devices.targeting(), jax.default_matmul_precision("float32"):
            return jax.make_jaxpr(loaded.embed)(example)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Extractor {name} failed on images of shape {example.shape}. "
            f"It must be code that JAX can trace. {located(error)}"
        ) from error
