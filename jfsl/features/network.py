"""One block of features, under a key of everything that decides it."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import PIL

from jfsl import storage
from jfsl.data import examples, images, tones, unusual_files
from jfsl.data.dataset import Spec
from jfsl.data.images import View
from jfsl.errors import InputError, all_of
from jfsl.features.program import Program
from jfsl.models import bundles, choices
from jfsl.models.bundles import Bundle
from jfsl.rows import RowStore, SharedRows
from jfsl.runtime import host
from jfsl.runtime.hashing import digest


@functools.cache
def decoder_version() -> tuple[str, ...]:
    return *map(inspect.getsource, (images, tones, unusual_files, examples)), PIL.__version__


@dataclasses.dataclass(eq=False)
class Network:
    """One block of features: an output of a program, on one view of the images."""

    name: str
    program: Program
    output: int
    view: View
    cached: bool = True

    def __post_init__(self) -> None:
        folder = storage.cache_dir() / "features" / self.key.hex()
        self.store = RowStore(folder if self.cached else None, is_cache=True)

    @property
    def spec(self) -> Spec:
        return Spec(*self.program.facts["spec"])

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
        return digest(computation, self.output, self.view, decoder_version())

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
    networks = all_of(functools.partial(network, choice, *place) for choice, place in pairs)
    # A first use compiles two programs for each, which other threads can do meanwhile.
    fast = list(dict.fromkeys(each.program for each in networks))
    checked = dict(zip(fast, host.in_threads(Program.checked, fast, host.cores()), strict=True))
    chosen_programs = (checked[each.program] for each in networks)
    return [
        dataclasses.replace(each, program=own, view=own.view)
        for each, own in zip(networks, chosen_programs, strict=True)
    ]
