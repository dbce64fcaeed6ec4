"""A bundle of extractors as a compiled program, at a batch size that fits the device."""

import dataclasses
import functools
import threading
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from jfsl.data.images import View
from jfsl.errors import InputError
from jfsl.features import tracing
from jfsl.models.bundles import Bundle
from jfsl.runtime import devices, first_use, programs
from jfsl.storage.memo import remembered

Rows = tuple[int, ...]
Send = Callable[[Rows, int], Array]  # Puts some rows' pixels on the devices, padded to a size.
Outputs = list[Float[np.ndarray, "image _dim"]]
# How far features may be from float32's at first use. Real networks stay five times closer.
_TOLERANCES = {"float16": 0.03, "bfloat16": 0.2}


class Program:
    """Computes a bundle's blocks. A known built-in one is loaded only if an image needs it."""

    def __init__(self, bundle: Bundle, batch: int = 0) -> None:
        self.name = "+".join(spec.name for spec in bundle.specs)
        self.bundle, self._target, self._lock = bundle, devices.target(), threading.RLock()
        self._traced: tracing.Traced | None = None
        self._weights: list[Array] = []
        self._compiled: dict[int, jax.stages.Compiled] = {}
        self._twin: Program | None = None
        causes: tuple[object, ...] = (
            self.name,
            bundle.outputs,
            bundle.specs[0].size,
            bundle.specs[0].stamp,
        )
        causes += (batch, programs.settings())
        self.metadata = remembered(lambda: self._trace(batch or None).metadata, *causes)
        # Beside the rounding of 16 bits, that of the faster crop does not show.
        mixed = self.metadata["precision"] != "float32"
        self.view = dataclasses.replace(View(*self.metadata["view"]), crop_first=mixed)
        self._batch = batch or tracing.preferred_batch(self.view)
        # Beside an accelerator's compiling, what the cache would save does not show.
        self._is_kept = bool(bundle.specs[0].stamp) and devices.on_cpu() and not mixed

    @property
    def batch_size(self) -> int:
        return self._batch * jax.local_device_count()

    def checked(self) -> "Program":
        """This program or, if it fails its check at first use, its float32 twin."""
        if (precision := self.metadata["precision"]) == "float32":
            return self
        pixels = _probe(self.view)

        def send(rows: Rows, size: int) -> Array:
            return devices.scatter(np.resize(pixels[list(rows)], (size, *pixels.shape[1:])))

        rows = tuple(range(len(pixels)))
        with devices.targeting(self._target):
            passes = first_use.passes(
                f"{self.name} in {precision}",
                lambda: self._finish(self._dispatch(rows, send), rows, send),
                lambda: self._float32(len(rows)).start(rows, send)(),
                _TOLERANCES[precision],
                self.metadata["computation"],
            )
        self._twin = None  # Its weights would stay on the device, and its batch is the probe's.
        return self if passes else self._float32()

    def prepare(self, alone: bool = False) -> None:
        """Compiles for the largest batch that, by the compiler's analysis, fits."""
        self._retreating(lambda: self._program(self._batch_for(alone)))

    def start(self, rows: Rows, send: Send, alone: bool = False) -> Callable[[], Outputs]:
        """Sets the devices to work on these rows. Calling the result waits for their features."""
        parts = self._dispatch(rows, send, alone)

        @functools.cache
        def finish() -> Outputs:
            outputs = self._finish(parts, rows, send)
            overflowed = np.flatnonzero(~np.isfinite(np.hstack(outputs)).all(1))
            if len(overflowed) and self.metadata["precision"] == "float16":
                again = self._float32().start(tuple(rows[i] for i in overflowed), send)()
                for output, exact in zip(outputs, again, strict=True):
                    output[overflowed] = exact
            return outputs

        return finish

    def __call__(self, pixels: UInt8[Array, "batch size size 3"]) -> list[Array]:
        program, weights = self._program(len(pixels) // jax.local_device_count())
        return program(weights, pixels)

    def _dispatch(self, rows: Rows, send: Send, alone: bool = False) -> list[list[Array]]:
        def run() -> list[list[Array]]:
            size = self._batch_for(alone) * jax.local_device_count()
            return [self(send(rows[i : i + size], size)) for i in range(0, len(rows), size)]

        return self._retreating(run)

    def _finish(self, parts: list[list[Array]], rows: Rows, send: Send) -> Outputs:
        # A device may report that it ran out of memory only when its result is read.
        waiting = [parts]
        done = self._retreating(
            lambda: jax.device_get(waiting.pop() if waiting else self._dispatch(rows, send))
        )
        return [np.vstack(output)[: len(rows)] for output in zip(*done, strict=True)]

    def _retreating[Result](self, attempt: Callable[[], Result]) -> Result:
        while True:
            batch = self._batch
            try:
                return attempt()
            except (jax.errors.JaxRuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error) or batch == 1:
                    raise
                self._batch = min(self._batch, programs.smaller_batch(batch, error))

    def _batch_for(self, alone: bool) -> int:
        """Padding would double a CPU's time. Only a kept network is quick to get at two sizes."""
        return 1 if alone and self._is_kept else self._batch

    def _program(self, batch: int) -> tuple[jax.stages.Compiled, list[Array]]:
        with self._lock, devices.targeting(self._target):
            if batch not in self._compiled:
                traced = functools.partial(self._unchanged, batch)
                if self._is_kept:
                    embed = tracing.kept_function(traced, self.metadata, batch)
                    self._weights = self._weights or tracing.kept_weights(traced, self.metadata)
                    self._traced = None
                else:
                    embed, self._weights = traced()[:2]
                pixels = tracing.pixels(batch * jax.local_device_count(), self.view)
                lowered = programs.lower(devices.spread(embed, shared=1), self._weights, pixels)
                program = programs.compile_program(lowered)
                if batch > 1:
                    programs.check_fits(program, devices.memory_budget())
                self._compiled[batch] = program
            return self._compiled[batch], self._weights

    def _unchanged(self, batch: int) -> tracing.Traced:
        if (traced := self._trace(batch)).metadata["values"] != self.metadata["values"]:
            raise InputError(f"The weights of {self.name} changed during the run.")
        return traced

    def _trace(self, batch: int | None = None) -> tracing.Traced:
        if self._traced is None or batch not in (None, self._traced.batch):
            self._traced = tracing.trace(self.name, self.bundle, batch)
        return self._traced

    def _float32(self, batch: int = 0) -> "Program":
        with self._lock, devices.targeting(self._target, precision="float32"):
            self._twin = self._twin or Program(self.bundle, batch)
            return self._twin


def _probe(view: View) -> UInt8[np.ndarray, "2 size size 3"]:
    """Synthetic images that, like photos, are smooth in places and have edges."""
    steps = np.random.default_rng(0).normal(size=(2, view.size, view.size, 3))
    return (2 * steps.cumsum(1).cumsum(2) % 256).astype(np.uint8)
