"""Extractors as users give them (names, weights, layers and training runs), parsed once."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jfsl.errors import InputError, all_of, some, unknown
from jfsl.models import runs
from jfsl.models.extractors import ILSVRC, PRETRAINED, Extractor, adopt
from jfsl.models.porting import weights
from jfsl.models.porting.checkpoint import Checkpoint
from jfsl.runtime import plugins
from jfsl.storage.paths import as_path, file_stamp, listed

_LAYERS = r"(?P<first>\d{1,3})(?:-(?P<last>\d{1,3}))?"
_WITH_LAYERS = re.compile(rf"(?P<name>[^=]+)@(?P<layers>{_LAYERS})(?P<rest>=.*)?")


@dataclasses.dataclass(frozen=True)
class ExtractorSpec:
    """Where one block of features comes from. This class itself stands for a user's own network.

    Attributes:
        name: The network's name in results.
        given: What the user gave for this block: text, or an object.
        source: The same without its layer.
        layer: Which of the network's `intermediates` it takes, from 1, in place of the output.
    """

    name: str
    given: Any = dataclasses.field(compare=False)
    source: Any = dataclasses.field(compare=False)
    layer: int | None = None
    _identity: str | int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        identity = self.source if isinstance(self.source, str) else id(self.source)
        object.__setattr__(self, "_identity", identity)

    @property
    def block(self) -> str:
        return self.name if self.layer is None else f"{self.name}@{self.layer}"

    @property
    def whole(self) -> "ExtractorSpec":
        return dataclasses.replace(self, given=self.source, layer=None)

    @property
    def trained_on(self) -> str:
        return getattr(self.source, "trained_on", "")

    @property
    def stamp(self) -> str:
        """Changes with the weights. It is empty where that cannot be promised."""
        return ""

    def load(self) -> Extractor:
        is_text = isinstance(self.source, str)
        return adopt(self.name, plugins.resolve(self.source) if is_text else self.source)


@dataclasses.dataclass(frozen=True)
class BuiltIn(ExtractorSpec):
    location: str = ""  # Where the user keeps its weights, if not in the usual places.

    @property
    def trained_on(self) -> str:
        return PRETRAINED[self.name].trained_on

    @property
    def stamp(self) -> str:
        file = self.file()
        return f"{file} {stamp}" if file and (stamp := file_stamp(file)) else ""

    def file(self) -> Path | None:
        """Its weights, if they need no download."""
        return weights.locate(self.name, PRETRAINED[self.name].repository, self.location)

    def check_available(self) -> None:
        weights.check_available(self.name, PRETRAINED[self.name].repository, self.location)

    def checkpoint(self) -> Checkpoint:
        return weights.find_checkpoint(self.name, PRETRAINED[self.name].repository, self.location)

    def load(self) -> Extractor:
        return PRETRAINED[self.name].load(self.name, self.checkpoint())


@dataclasses.dataclass(frozen=True)
class FromRun(ExtractorSpec):
    run: runs.Run = dataclasses.field(compare=False, kw_only=True)

    def load(self) -> Extractor:
        return adopt(self.name, self.run.extractor())


def parse(given: object, weights_folder: Path | None = None) -> tuple[ExtractorSpec, ...]:
    """Takes one extractor, several, or several in one string with commas. Gives one per block.

    Built-in extractors take their weights from `weights_folder`, where it has them.
    """
    load_run = functools.cache(runs.load)
    specs = []
    for each in spelled_out(given):
        found = _match_layers(each)
        source = found["name"] + (found["rest"] or "") if found else each
        fields = each, source, int(found["first"]) if found else None
        if not isinstance(source, str):
            name = getattr(source, "__name__", type(source).__name__)
            spec = ExtractorSpec(source.name if isinstance(source, Extractor) else name, *fields)
        elif (name := source.partition("=")[0]) in PRETRAINED:
            location = source.partition("=")[2]
            file = weights_folder and not location and weights.search(weights_folder, name)
            spec = BuiltIn(name, *fields, str(file or location))
        elif runs.is_run(source):
            spec = FromRun(load_run(source).title, *fields, run=load_run(source))
        elif plugins.is_reference(source):
            spec = ExtractorSpec(source, *fields)
        else:
            hint = " Or give the workdir of a training run, or your own as package.module:name."
            raise unknown("extractor", name, PRETRAINED, hint)
        specs.append(spec)
    return tuple(specs)


def spelled_out(given: object) -> list[Any]:
    """One entry per block: lists, ranges of layers and folders of runs are taken apart."""
    if isinstance(given, str):
        given = [each.strip() for each in given.split(",") if each.strip()]
    given = given if isinstance(given, list | tuple) else [given]
    return [block for each in given for block in _blocks(each)]


def check_available(specs: Sequence[ExtractorSpec]) -> None:
    """Refuses within seconds, naming all weights that are neither here nor on the hub."""
    names = [spec.block for spec in specs]
    if not names or len(set(names)) < len(names):
        raise InputError(f"Give one or more extractors with distinct names, not {names}.")
    wholes = dict.fromkeys(spec.whole for spec in specs)
    with ThreadPoolExecutor(len(PRETRAINED)) as pool:
        all_of([pool.submit(s.check_available).result for s in wholes if isinstance(s, BuiltIn)])


def runs_among(specs: Iterable[ExtractorSpec]) -> list[FromRun]:
    wholes = dict.fromkeys(spec.whole for spec in specs)
    return [spec for spec in wholes if isinstance(spec, FromRun)]


def layer_numbers(text: str) -> range:
    """Reads `12` or `7-12`."""
    found = re.fullmatch(_LAYERS, text)
    numbers = range(int(found["first"]), int(found["last"] or found["first"]) + 1) if found else ()
    if not numbers or 0 in numbers:
        raise InputError(f"'{text}' names no layers. They count upwards from 1, as in 12 or 7-12.")
    return numbers


def layer_range(blocks: Sequence[str]) -> str:
    """Writes consecutive layers of one extractor as they are typed, and others as nothing."""
    whole, _, first = blocks[0].rpartition("@")
    layers = range(int(first), int(first) + len(blocks)) if first.isdecimal() else range(0)
    if list(blocks) != [f"{whole}@{layer}" for layer in layers]:
        return ""
    return blocks[0] + f"-{layers[-1]}" * (len(blocks) > 1)


def pretraining(block: str) -> str:
    """What a built-in extractor was trained on, for stored results, which keep only names."""
    known = PRETRAINED.get(block.partition("@")[0])
    return known.trained_on if known else ""


def beyond_ilsvrc(blocks: Sequence[str]) -> str:
    """Names the extractors that were trained on more than ILSVRC-2012, with their data."""
    data = {block.partition("@")[0]: pretraining(block) for block in blocks}
    return ", ".join(f"{name} ({seen})" for name, seen in data.items() if seen not in ("", ILSVRC))


def _match_layers(given: object) -> re.Match[str] | None:
    found = _WITH_LAYERS.fullmatch(given) if isinstance(given, str) else None
    return None if not found or runs.is_run(given) else found


def _blocks(given: object) -> list[Any]:
    if found := _match_layers(given):
        layers = layer_numbers(found["layers"])
        return [f"{found['name']}@{layer}{found['rest'] or ''}" for layer in layers]
    if not isinstance(given, str) or given.partition("=")[0] in PRETRAINED or runs.is_run(given):
        return [given]
    folder, names = given.rstrip("/"), listed(as_path(given))
    members = [f"{folder}/{n}" for n in names if as_path(f"{folder}/{n}").is_dir()]
    untrained = [member for member in members if not runs.is_run(member)]
    if 0 < len(untrained) < len(members):
        raise InputError(f"{given} holds runs, but {some(untrained)} is not a finished run.")
    return [given] if len(untrained) == len(members) else members
