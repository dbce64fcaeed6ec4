"""What a sweep will run, checked before any heavy work."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jfsl.data.dataset import BlockSpec, Dataset
from jfsl.data.prompts import Prompts, texts_of
from jfsl.data.readers.stored import choose_blocks
from jfsl.data.samplers.episodes import Episodes, Setting
from jfsl.learners.registry import Method
from jfsl.models.runs import Run
from jfsl.models.specs import ExtractorSpec
from jfsl.runtime import host
from jfsl.runtime.hashing import digest

_INDICES_PER_PAGE, _INDICES_PER_PART = 2**20, 2**17


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """Methods on one dataset, at several settings. Creating it checks that the dataset fills those.

    Attributes:
        count: How many episodes each cell has.
        extractors: What embeds the dataset's images.
        stored_blocks: Or else, which blocks of its stored features to use.
        runs: The training runs among the config's extractors.
        seen: The blocks whose extractors were trained on the dataset's classes.
        search: The same for a sweep of candidates and for the trials that choose among them.
        trial: Whether it runs on validation classes, only to choose settings.
    """

    dataset: Dataset
    methods: tuple[Method, ...]
    settings: tuple[Setting, ...]
    count: int
    seed: int
    extractors: tuple[ExtractorSpec, ...] = ()
    stored_blocks: tuple[str, ...] = ()
    runs: tuple[Run, ...] = ()
    seen: tuple[str, ...] = ()
    data_dir: str = ""
    prompts: Prompts = None
    search: str = ""
    trial: bool = False

    def __post_init__(self) -> None:
        allowed = tuple(setting.within(self.dataset) for setting in self.settings)
        object.__setattr__(self, "settings", allowed)
        for method in self.methods:
            method.check_inputs(bool(self.text_towers), images=not self.dataset.blocks)
            assert self.texts or not method.learner.reads_names  # This refuses bad prompts.

    @functools.cached_property
    def text_towers(self) -> dict[str, str]:
        """For each block that can be compared with text, the extractor that embeds that."""
        towers = {spec.block: spec.text_tower for spec in self.extractors}
        for name in choose_blocks(self.dataset, self.stored_blocks):
            towers[name] = self.dataset.specs.get(name, BlockSpec()).text_tower
        return {name: tower for name, tower in towers.items() if tower}

    @functools.cached_property
    def texts(self) -> list[list[str]]:
        return texts_of(list(self.dataset.classes), self.prompts, self.dataset.names)

    @property
    def blocks(self) -> tuple[str, ...]:
        return self.stored_blocks or tuple(spec.block for spec in self.extractors)

    @property
    def origin(self) -> dict[str, str]:
        """What may tell its results from others of the same name."""
        typed = [s.given if isinstance(s.given, str) else s.block for s in self.extractors]
        fields = {"seed": str(self.seed), "episodes": str(self.count), "data_dir": self.data_dir}
        fields["prompts"] = str(self.prompts or "")
        return {"extractors": "+".join(self.stored_blocks or typed)} | fields

    def runs_behind(self, blocks: Sequence[str]) -> list[Run]:
        names = {*blocks, *(re.sub(r"(@\w+)+$", "", block) for block in blocks)}
        return [run for run in self.runs if run.title in names]

    @functools.cached_property
    def sampling_key(self) -> str:
        """Equal for sweeps whose episodes are the same at each setting, and so can be paired."""
        return digest(list(self.dataset.classes), self.dataset.sizes, self.seed).hex()

    @functools.cached_property
    def validation(self) -> Int[np.ndarray, " example"]:
        tuned = any(method.learner.tunes for method in self.methods)
        return self.settings[0].validation if tuned else np.zeros(0, int)

    @functools.cached_property
    def used(self) -> Int[np.ndarray, " example"]:
        return np.union1d(self._drawn("support", "queries"), self.validation)

    @functools.cached_property
    def support_rows(self) -> Int[np.ndarray, " row"]:
        """The places in `examples` of those that are in some support set."""
        return np.searchsorted(self.used, self._drawn("support"))

    def _drawn(self, *fields: str) -> Int[np.ndarray, " example"]:
        drawn = np.zeros(self.dataset.sizes.sum(), bool)
        for page in (
            setting.sample(self.dataset.sizes, self.seed, part)
            for setting in self.settings
            for part in _split(range(self.count), setting, _INDICES_PER_PART)
        ):
            for field in fields:
                drawn[getattr(page, field)] = True
            if drawn.all():  # A few episodes often use every example.
                break
        return np.flatnonzero(drawn)

    @property
    def classes(self) -> Int[np.ndarray, " example"]:
        """Of the examples that are used."""
        return np.searchsorted(np.cumsum(self.dataset.sizes), self.used, "right")

    @functools.cached_property
    def examples(self) -> list[Any]:
        """Those that some episode uses. No others are ever read."""
        listing = self.dataset.examples
        return [listing[index] for index in self.used]

    def episodes[Part](
        self, setting: Setting, prepare: Callable[[Episodes], Part]
    ) -> Iterator[list[Part]]:
        """Yields pages of the setting's episodes, as indices into `examples`, in prepared parts.

        Threads share a page, since one would prepare it slower than an accelerator solves it.
        """
        places = np.zeros(self.used[-1] + 1, np.int32)
        places[self.used] = np.arange(len(self.used))

        def part(numbers: range) -> Part:
            own = setting.sample(self.dataset.sizes, self.seed, numbers)
            return prepare(own._replace(support=places[own.support], queries=places[own.queries]))

        for page in _split(range(self.count), setting, _INDICES_PER_PAGE):
            parts = _split(page, setting, _INDICES_PER_PART)
            yield list(host.in_threads(part, parts, host.cores()))


def _split(numbers: range, setting: Setting, indices: int) -> list[range]:
    step = max(indices // (setting.paddings[-1].support + setting.paddings[-1].queries), 1)
    return [numbers[start : start + step] for start in range(0, len(numbers), step)]
