"""What a sweep will run, checked before any heavy work."""

import dataclasses
import functools
import itertools
import numbers
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jfsl.data.dataset import BlockSpec, Dataset
from jfsl.data.prompts import Prompts, texts_of
from jfsl.data.readers.stored import choose_blocks
from jfsl.data.samplers.episodes import Episodes, Setting
from jfsl.data.samplers.variable import Variable
from jfsl.errors import InputError, unknown
from jfsl.learners.registry import Method
from jfsl.models.runs import Run
from jfsl.models.specs import ExtractorSpec
from jfsl.runtime import host
from jfsl.runtime.hashing import digest

MAX_EPISODES = 10_000_000
SAMPLERS = ("fixed", "meta_dataset")
_INDICES_PER_PAGE, _INDICES_PER_PART = 2**20, 2**17


def choose_settings(
    sampler: str, ways: Sequence[int], shots: Sequence[int], queries: int
) -> tuple[Setting, ...]:
    if sampler not in SAMPLERS:
        raise unknown("sampler", sampler, SAMPLERS)
    if sampler == "meta_dataset":
        return (Variable(),)
    if not (ways and shots):
        raise InputError("Give at least one value each for ways and shots.")
    _check_integers(*ways, *shots, queries)
    pairs = dict.fromkeys(itertools.product(ways, shots))
    return tuple(Setting(int(n), int(k), int(queries)) for n, k in pairs)


def check_sampling(count: int, seed: int) -> None:
    _check_integers(count, seed)
    if not 1 <= count <= MAX_EPISODES:
        raise InputError(f"The count of episodes must be 1 to {MAX_EPISODES:,}, not {count}.")
    if seed < 0:
        raise InputError(f"The seed must not be negative, but is {seed}.")


def _check_integers(*values: object) -> None:
    for value in values:
        if not isinstance(value, numbers.Integral):
            raise InputError(f"Ways, shots, queries, counts and seeds are integers, not {value!r}.")


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """Methods on one dataset, at several settings. Creating it checks that the dataset fills those.

    Attributes:
        count: How many episodes each cell has.
        extractors: What embeds the dataset's images.
        stored_blocks: Or else, which blocks of its stored features to use.
        runs: The training runs among the config's extractors.
        seen: The blocks whose extractors were trained on the dataset's classes.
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
    def used(self) -> Int[np.ndarray, " example"]:
        used = np.zeros(self.dataset.sizes.sum(), bool)
        for page in (
            setting.sample(self.dataset.sizes, self.seed, part)
            for setting in self.settings
            for part in _split(range(self.count), setting, _INDICES_PER_PART)
        ):
            used[page.support] = used[page.queries] = True
            if used.all():  # A few episodes often use every example.
                break
        return np.flatnonzero(used)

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
