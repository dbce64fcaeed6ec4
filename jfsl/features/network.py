"""An extractor as a compiled program, under a key of everything that decides its output."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import PIL
from jaxtyping import Array, UInt8

from jfsl import hardware, runtime, storage
from jfsl.data import examples, images
from jfsl.data.images import View
from jfsl.errors import InputError, all_of
from jfsl.memo import remembered
from jfsl.models import bundles, choices
from jfsl.models.bundles import Bundle
from jfsl.rows import RowStore, SharedRows


def _batch_per_device(view: View) -> int:
    """A power of two. A CPU is fastest while one batch's maps stay in its cache."""
    halvings = max(224 // view.size, 1).bit_length() - 1
    return min(2 * 4**halvings, 64) if hardware.on_cpu() else 64


def decoder_version() -> tuple[str, ...]:
    return inspect.getsource(images), inspect.getsource(examples), PIL.__version__


class _Traced(NamedTuple):
    jaxpr: Any
    weights: list[Array]
    facts: dict[str, Any]

    def embed(self, weights: Any, batch: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.jaxpr, weights, batch)


class Program:
    """Computes a bundle's blocks. A known built-in one is loaded only if an image needs it."""

    def __init__(self, bundle: Bundle) -> None:
        self.name = "+".join(choices.extractor_name(choice) for choice in bundle.choices)
        self._traced = functools.cache(lambda: _trace(self.name, bundle.load()))
        causes = (self.name, bundle.layered, choices.weights_stamp(bundle.choices[0]))
        self.facts = remembered(lambda: self._traced().facts, *causes, runtime.settings())
        self.view = View(*self.facts["view"])
        self.batch_size = _batch_per_device(self.view) * jax.local_device_count()

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        traced = self._traced()
        embed = runtime.spread(traced.embed, shared=1)
        pixels = _pixels(self.batch_size, self.view)
        return runtime.compile_program(runtime.lower(embed, traced.weights, pixels))

    def __call__(self, pixels: UInt8[Array, "batch size size 3"]) -> list[Array]:
        if self._traced().facts["computation"] != self.facts["computation"]:
            raise InputError(f"The weights of {self.name} changed during the run.")
        return self.compiled(self._traced().weights, pixels)


@dataclasses.dataclass(eq=False)
class Network:
    """One block of features: an output of a program, on one view of the images."""

    name: str
    program: Program
    output: int
    view: View

    @property
    def width(self) -> int:
        return self.program.facts["widths"][self.output]

    @property
    def weights_id(self) -> str:
        identities = self.program.facts["weights_ids"]
        return identities[self.output % len(identities)]

    def seeing_whole(self) -> "Network":
        """The same network, on whole images instead of centre crops."""
        return dataclasses.replace(self, view=dataclasses.replace(self.view, resize=None))

    @functools.cached_property
    def key(self) -> bytes:
        computation = self.program.facts["computation"]
        return runtime.digest(computation, self.output, self.view, decoder_version())

    @functools.cached_property
    def store(self) -> RowStore:
        return RowStore(storage.cache_dir() / "features" / self.key.hex())

    def share_features(self, folder: Path) -> SharedRows:
        """From now on, also keeps features where other hosts can read them."""
        if not isinstance(self.store, SharedRows):
            self.store = SharedRows(folder / self.key.hex(), self.store)
        return self.store


def load_networks(given: Any) -> list[Network]:
    chosen = choices.as_choices(given)
    choices.check_available(chosen)
    return networks_of(chosen)


def networks_of(chosen: Sequence[Any]) -> list[Network]:
    """One network per block, for choices that have been checked."""
    program = functools.cache(Program)

    def network(choice: Any, bundle: Bundle, output: int) -> Network:
        own = program(bundle)
        if output >= (count := len(own.facts["widths"])):
            raise InputError(f"{own.name} has the layers 1 to {count}.")
        return Network(choices.extractor_name(choice), own, output, own.view)

    pairs = zip(chosen, bundles.bundle(chosen), strict=True)
    return all_of(functools.partial(network, choice, *place) for choice, place in pairs)


def _pixels(count: int, view: View) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, view.size, view.size, 3), np.uint8)


def _trace(name: str, loaded: bundles.Loaded) -> _Traced:
    """Tracing finds the weights wherever they are held, be it in a module or a closure."""
    pixels = _pixels(_batch_per_device(loaded.view), loaded.view)
    try:
        with jax.default_matmul_precision("float32"):
            closed = jax.make_jaxpr(loaded.embed)(pixels)
    except Exception as error:
        raise InputError(f"Extractor {name} failed on {pixels.shape} images: {error}") from error
    traced = _Traced(closed.jaxpr, runtime.replicate(closed.consts), {})
    values = runtime.digest(*closed.consts)
    # One device's program is the identity, so that features outlive a change of layout.
    shapes = [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in traced.weights]
    traced.facts.update(
        widths=[output.shape[1] for output in closed.out_avals],  # type: ignore[attr-defined]
        weights_ids=[identity or values.hex() for identity in loaded.weights_ids],
        view=dataclasses.astuple(loaded.view),
        computation=runtime.digest(runtime.lower(traced.embed, shapes, pixels), values).hex(),
    )
    return traced
