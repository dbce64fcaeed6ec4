"""One block of features, under a key of everything that decides it."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from pathlib import Path

import PIL

from jfsl.data import examples, images, tones, unusual_files
from jfsl.data.dataset import BlockSpec
from jfsl.data.images import View
from jfsl.errors import InputError, all_of
from jfsl.features.program import Program
from jfsl.models import bundles, specs
from jfsl.models.bundles import Bundle
from jfsl.models.extractors import Output
from jfsl.runtime import host
from jfsl.runtime.hashing import digest
from jfsl.storage.paths import cache_dir
from jfsl.storage.rows import RowStore, SharedRows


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
    given: specs.ExtractorSpec | None = None

    def __post_init__(self) -> None:
        folder = cache_dir() / "features" / self.key.hex()
        self.store = RowStore(folder if self.cached else None, is_cache=True)

    @property
    def spec(self) -> BlockSpec:
        spec = BlockSpec(*self.program.metadata["spec"])
        if self.given is None:
            return spec
        # A trusted network's inner layers and maps are no better than any other's.
        trusted = spec.trusted and self.given.output == Output()
        return spec._replace(trusted=trusted, text_tower=self.given.text_tower)

    @property
    def width(self) -> int:
        return self.program.metadata["widths"][self.output]

    @property
    def weights_id(self) -> str:
        identities = self.program.metadata["weights_ids"]
        return identities[self.output % len(identities)]

    def seeing_whole(self) -> "Network":
        """The same network, on whole images instead of centre crops."""
        return dataclasses.replace(self, view=dataclasses.replace(self.view, resize=None))

    def augmented(self, count: int) -> list["Network"]:
        """The same network, on so many random crops of each image."""
        views = (
            dataclasses.replace(self.view, resize=self.view.size, augmentation=n + 1)
            for n in range(count)
        )
        return [
            dataclasses.replace(self, name=f"{self.name}#{v.augmentation}", view=v) for v in views
        ]

    @functools.cached_property
    def key(self) -> bytes:
        computation = self.program.metadata["computation"]
        return digest(computation, self.output, self.view, decoder_version())

    def share_features(self, folder: Path) -> SharedRows:
        """From now on, also keeps features where other hosts can read them."""
        if not isinstance(self.store, SharedRows):
            self.store = SharedRows(folder / self.key.hex(), self.store)
        return self.store


def load_networks(given: object) -> list[Network]:
    chosen = specs.parse(given)
    specs.check_available(chosen)
    return networks_of(chosen)


def networks_of(chosen: Sequence[specs.ExtractorSpec]) -> list[Network]:
    """One network per block."""
    program = functools.cache(Program)

    def network(spec: specs.ExtractorSpec, bundle: Bundle, output: int) -> Network:
        own = program(bundle)
        if output >= (count := len(own.metadata["widths"])):
            raise InputError(f"{own.name} has only the layers 1 to {count}.")
        return Network(spec.block, own, output, own.view, given=spec)

    pairs = zip(chosen, bundles.bundle(chosen), strict=True)
    networks = all_of(functools.partial(network, spec, *place) for spec, place in pairs)
    # A first use compiles two programs for each, which other threads can do meanwhile.
    fast = list(dict.fromkeys(each.program for each in networks))
    checked = dict(zip(fast, host.in_threads(Program.checked, fast, host.cores()), strict=True))
    chosen_programs = (checked[each.program] for each in networks)
    return [
        dataclasses.replace(each, program=own, view=own.view)
        for each, own in zip(networks, chosen_programs, strict=True)
    ]
