"""An extractor as a compiled program, under a key of everything that decides its output."""

import copy
import dataclasses
import functools
import inspect
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import PIL
from jaxtyping import Array, UInt8

from jfsl import runtime, storage
from jfsl.data import examples, images
from jfsl.data.images import View
from jfsl.errors import InputError, all_of
from jfsl.memo import remembered
from jfsl.models import extractors
from jfsl.rows import RowStore, SharedRows


def batch_size() -> int:
    return _batch_per_device() * jax.local_device_count()


def _batch_per_device() -> int:
    # A CPU is fastest while one batch's maps stay in its cache.
    return 2 if runtime.on_cpu() else 64


def decoder_version() -> tuple[str, ...]:
    return inspect.getsource(images), inspect.getsource(examples), PIL.__version__


class _Traced(NamedTuple):
    jaxpr: Any
    weights: list[Array]
    facts: dict[str, Any]

    def embed(self, weights: Any, batch: Array) -> Array:
        return jax.core.eval_jaxpr(self.jaxpr, weights, batch)[0]


class Network:
    """A built-in extractor that has been seen before is loaded only if an image needs it."""

    def __init__(self, choice: Any) -> None:
        self.name = extractors.extractor_name(choice)
        self._traced = functools.cache(lambda: _trace(extractors.load_extractor(choice)))
        file = extractors.weights_file(choice)
        causes = (self.name, str(file), storage.stamp(file) if file else "", runtime.settings())
        self._facts = remembered(lambda: self._traced().facts, *causes)
        self.width: int = self._facts["width"]
        self.weights_id: str = self._facts["weights_id"]
        self.view = View(*self._facts["view"])

    def seeing_whole(self) -> "Network":
        """The same network, on whole images instead of centre crops."""
        other = copy.copy(self)
        other.view = dataclasses.replace(self.view, resize=None)
        return other

    @functools.cached_property
    def key(self) -> bytes:
        return runtime.digest(self._facts["computation"], self.view, decoder_version())

    @functools.cached_property
    def store(self) -> RowStore:
        return RowStore(storage.cache_dir() / "features" / self.key.hex())

    def share_features(self, folder: Path) -> SharedRows:
        """From now on, also keeps features where other hosts can read them."""
        if not isinstance(self.store, SharedRows):
            self.store = SharedRows(folder / self.key.hex(), self.store)
        return self.store

    @functools.cached_property
    def program(self) -> jax.stages.Compiled:
        traced = self._traced()
        embed = runtime.spread(traced.embed, shared=1)
        pixels = _pixels(batch_size(), self.view)
        return runtime.compile_program(runtime.lower(embed, traced.weights, pixels))

    def __call__(self, pixels: UInt8[Array, "batch size size 3"]) -> Array:
        if self._traced().facts["computation"] != self._facts["computation"]:
            raise InputError(f"The weights of {self.name} changed during the run.")
        return self.program(self._traced().weights, pixels)


def load_networks(choices: Any) -> list[Network]:
    choices = extractors.as_choices(choices)
    extractors.check_available(choices)
    return all_of(functools.partial(Network, choice) for choice in choices)


def _pixels(count: int, view: View) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, view.size, view.size, 3), np.uint8)


def _trace(extractor: extractors.Extractor) -> _Traced:
    """Tracing finds the weights wherever they are held, be it in a module or a closure."""
    pixels = _pixels(_batch_per_device(), extractor.view)
    try:
        with jax.default_matmul_precision("float32"):
            closed = jax.make_jaxpr(lambda batch: extractor(batch))(pixels)
    except Exception as error:
        raise InputError(
            f"Extractor {extractor.name} failed on {pixels.shape} images: {error}"
        ) from error
    traced = _Traced(closed.jaxpr, runtime.replicate(closed.consts), {})
    values = runtime.digest(*closed.consts)
    # One device's program is the identity, so that features outlive a change of layout.
    shapes = [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in traced.weights]
    traced.facts.update(
        width=closed.out_avals[0].shape[1],  # type: ignore[attr-defined]
        weights_id=extractor.weights_id or values.hex(),
        view=dataclasses.astuple(extractor.view),
        computation=runtime.digest(runtime.lower(traced.embed, shapes, pixels), values).hex(),
    )
    return traced
