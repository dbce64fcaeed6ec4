"""An extractor as a compiled program, under a key of everything that decides its output."""

import functools
import inspect
from typing import Any

import jax
import numpy as np
import PIL
from jaxtyping import Array, UInt8

from jfsl import runtime
from jfsl.data import images
from jfsl.errors import InputError
from jfsl.models.extractors import Extractor, load_extractors
from jfsl.storage import RowStore, cache_dir


def batch_size() -> int:
    # A CPU is fastest while one batch's maps stay in its cache.
    return 2 if runtime.on_cpu() else 64


class Network:
    def __init__(self, extractor: Extractor) -> None:
        self.name, self.view = extractor.name, extractor.view
        pixels = jax.ShapeDtypeStruct((batch_size(), self.view.size, self.view.size, 3), np.uint8)
        # Tracing finds the weights wherever they are held, be it in a module or a closure.
        try:
            with jax.default_matmul_precision("float32"):
                traced = jax.make_jaxpr(lambda batch: extractor(batch))(pixels)
        except Exception as error:
            raise InputError(
                f"Extractor {self.name} failed on {pixels.shape} images: {error}"
            ) from error
        self.width: int = traced.out_avals[0].shape[1]  # type: ignore[attr-defined]
        self._weights = jax.device_put(traced.consts)
        jaxpr = traced.jaxpr

        def embed(weights: Any, batch: Array) -> Array:
            return jax.core.eval_jaxpr(jaxpr, weights, batch)[0]

        self._lowered = runtime.lower(embed, self._weights, pixels)
        values = runtime.digest(*self._weights)
        self.weights_id = extractor.weights_id or values.hex()
        decoder = inspect.getsource(images), PIL.__version__
        self.key = runtime.digest(self._lowered, values, self.view, decoder)

    @functools.cached_property
    def store(self) -> RowStore:
        return RowStore(cache_dir() / "features" / self.key.hex())

    @functools.cached_property
    def program(self) -> jax.stages.Compiled:
        return runtime.compile_program(self._lowered)

    def __call__(self, pixels: UInt8[Array, "batch size size 3"]) -> Array:
        return self.program(self._weights, pixels)


def load_networks(choices: Any) -> list[Network]:
    return [Network(extractor) for extractor in load_extractors(choices)]
