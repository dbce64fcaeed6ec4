"""Extractors as users give them (names, weights, layers and training runs), parsed once."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jfsl.errors import InputError, all_of, some, unknown
from jfsl.models import runs, timm_models
from jfsl.models.architectures.families import towers
from jfsl.models.extractors import (
    ILSVRC,
    PRETRAINED,
    Extractor,
    Output,
    Pretrained,
    adopt,
    pretraining,
    transformer,
)
from jfsl.models.porting import hub, weights
from jfsl.models.porting.checkpoint import Checkpoint, read_tensors
from jfsl.models.text import TOKENIZER, TextTower
from jfsl.runtime import plugins
from jfsl.storage.paths import as_path, file_stamp, listed

_LAYERS = r"(?P<first>\d{1,3})(?:-(?P<last>\d{1,3}))?"
_POOLING = r"mean|max|std|2x2|3x3|4x4"
_WITH_OPTIONS = re.compile(
    rf"(?P<name>[^=]+?)(?:@(?P<layers>{_LAYERS}))?"
    rf"(?P<more>(?:@(?P<pooling>{_POOLING}))?(?:@(?P<size>\d{{2,4}})px)?)(?P<rest>=.*)?"
)
_SIZES = range(32, 1025)
_PREPROCESSOR = "preprocessor_config.json"


@dataclasses.dataclass(frozen=True)
class ExtractorSpec:
    """Where one block of features comes from. This class itself stands for a user's own network.

    Attributes:
        name: The network's name in results.
        given: What the user gave for this block: text, or an object.
        source: The same without what follows an @.
        output: Which of the network's `intermediates` it takes, and how that is pooled.
        size: The side of its images, if not the network's own.
    """

    name: str
    given: Any = dataclasses.field(compare=False)
    source: Any = dataclasses.field(compare=False)
    output: Output = Output()  # noqa: RUF009 (it is frozen)
    size: int = 0
    _identity: str | int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        identity = self.source if isinstance(self.source, str) else id(self.source)
        object.__setattr__(self, "_identity", identity)

    @property
    def block(self) -> str:
        options = *self.output, self.size and f"{self.size}px"
        return self.name + "".join(f"@{option}" for option in options if option)

    @property
    def whole(self) -> "ExtractorSpec":
        return dataclasses.replace(self, given=self.source, output=Output())

    @property
    def trained_on(self) -> str:
        return getattr(self.source, "trained_on", "")

    @property
    def stamp(self) -> str:
        """Changes with the weights. It is empty where that cannot be promised."""
        return ""

    @property
    def text_tower(self) -> str:
        """The extractor whose text tower these features can be compared with, or nothing."""
        return ""

    def load(self) -> Extractor:
        is_text = isinstance(self.source, str)
        return adopt(self.name, plugins.resolve(self.source) if is_text else self.source)

    @property
    def architecture(self) -> type:
        return type(self.load().network)

    def load_trainable(self) -> Extractor:
        return self.load()


class RawPixels(ExtractorSpec):
    """In place of an extractor, for a method that adapts its whole network. `source` is a View."""


@dataclasses.dataclass(frozen=True)
class BuiltIn(ExtractorSpec):
    """A pretrained network that jfsl finds by its name, without any code of the user's."""

    location: str = ""  # Where the user keeps its weights, if not in the usual places.

    @property
    def entry(self) -> Pretrained:
        return PRETRAINED[self.name]

    @property
    def trained_on(self) -> str:
        return pretraining(self.name)

    @property
    def stamp(self) -> str:
        return _stamp([self.file()])

    @property
    def text_tower(self) -> str:
        comparable = self.output == Output() and self.entry.text
        return self.name + f"={self.location}" * bool(self.location) if comparable else ""

    def file(self) -> Path | None:
        """Its weights, if they need no download."""
        return weights.locate(self.name, self.entry.repository, self.location)

    def check_available(self) -> int:
        """Returns the bytes that are still to be downloaded."""
        return weights.bytes_to_download(self.name, self.entry.repository, self.location)

    def checkpoint(self) -> Checkpoint:
        return weights.find_checkpoint(self.name, self.entry.repository, self.location)

    def tokenizer(self) -> Path:
        """From beside the weights, or else from the hub."""
        file, repository = self.file(), self.entry.repository
        beside = (file.with_name(n) for n in (f"{self.name}.{TOKENIZER}", TOKENIZER) if file)
        found = next(filter(Path.is_file, beside), None) or weights.cached(repository, TOKENIZER)
        return found or weights.download(self.name, repository, TOKENIZER)

    def load(self) -> Extractor:
        return self.entry.load(self.name, self.checkpoint())

    @property
    def architecture(self) -> Any:
        return self.entry.build.func

    def load_trainable(self) -> Extractor:
        return adopt(self.name, self.entry.load(self.name, self.checkpoint(), frozen=False))

    def load_text(self) -> TextTower:
        assert self.entry.text
        return TextTower(self.checkpoint(), self.entry.text, self.tokenizer())


@dataclasses.dataclass(frozen=True)
class FromHub(BuiltIn):
    @functools.cached_property
    def _files(self) -> hub.Files:
        return hub.Files.of(self.name, self.location)

    @functools.cached_property
    def entry(self) -> Pretrained:  # type: ignore[override]
        config = self._files.read("config.json")
        try:
            vision = towers(config)[0]
            content = self._files.read(_PREPROCESSOR)
            fields = hub.preprocessing(content, vision.model_type, vision.image_size)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = error if isinstance(error, InputError) else f"Its files are unusual: {error!r}"
            raise InputError(f"Cannot use {self.name}. {cause}") from error
        return transformer(config, weights.Repository(self.name), **fields)

    @property
    def stamp(self) -> str:
        names = "config.json", _PREPROCESSOR, *self._files.weight_files()
        return _stamp([self._files.at_hand(name) for name in names])

    def file(self) -> None:
        return None

    def check_available(self) -> int:
        assert self.entry  # Reading it refuses an architecture that we lack.
        return self._files.bytes_to_download()

    def checkpoint(self) -> Checkpoint:
        parts: Any = [read_tensors(self._files.get(name)) for name in self._files.weight_files()]
        return Checkpoint(collections.ChainMap(*parts), self.name)

    def tokenizer(self) -> Path:
        return self._files.get(TOKENIZER)


@dataclasses.dataclass(frozen=True)
class FromTimm(BuiltIn):
    text_tower = stamp = ""
    architecture = object  # It is not written in Flax.

    def file(self) -> None:
        return None

    def check_available(self) -> int:
        timm_models.check_available(self.name)
        repository = weights.Repository(timm_models.repository(self.name), "main")
        if self.location or not repository.name or weights.cached(repository, weights.HUB_FILE):
            return 0
        return weights.size(self.name, repository, weights.HUB_FILE)

    def load(self) -> Extractor:
        return timm_models.load(self.name, self.location)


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
        source, output, size = each, Output(), 0
        if found := _match_options(each):
            source, size = found["name"] + (found["rest"] or ""), int(found["size"] or 0)
            output = Output(int(found["first"] or 0), found["pooling"] or "")
            if found["size"] and size not in _SIZES:
                raise InputError(f"The size in {each} must be {_SIZES[0]} to {_SIZES[-1]} pixels.")
        fields = each, source, output, size
        if not isinstance(source, str):
            name = getattr(source, "__name__", type(source).__name__)
            spec = ExtractorSpec(source.name if isinstance(source, Extractor) else name, *fields)
        elif (name := source.partition("=")[0]).startswith((hub.PREFIX, timm_models.PREFIX)):
            kind = FromHub if name.startswith(hub.PREFIX) else FromTimm
            folder = as_path(name.removeprefix(hub.PREFIX))
            # What remembers this extractor may be used from another working folder.
            own = str(folder.absolute()) if kind is FromHub and folder.is_dir() else ""
            spec = kind(name, *fields, source.partition("=")[2] or own)
        elif name in PRETRAINED:
            location = source.partition("=")[2]
            file = weights_folder and not location and weights.search(weights_folder, name)
            spec = BuiltIn(name, *fields, str(file or location))
        elif runs.is_run(source):
            spec = FromRun(load_run(source).title, *fields, run=load_run(source))
        elif plugins.is_reference(source):
            spec = ExtractorSpec(source, *fields)
        else:
            hint = " Or give hf:OWNER/NAME, timm:NAME, a run's workdir or package.module:name."
            raise unknown("extractor", name, PRETRAINED, hint)
        specs.append(spec)
    return tuple(specs)


def spelled_out(given: object) -> list[Any]:
    """One entry per block: lists, ranges of layers and folders of runs are taken apart."""
    if isinstance(given, str):
        given = [each.strip() for each in given.split(",") if each.strip()]
    given = given if isinstance(given, list | tuple) else [given]
    return [block for each in given for block in _blocks(each)]


def check_available(specs: Sequence[ExtractorSpec]) -> dict[str, int]:
    """Refuses within seconds, naming all weights that are neither here nor on the hub.

    Returns the bytes that are still to be downloaded, by name.
    """
    names = [spec.block for spec in specs]
    if not names or len(set(names)) < len(names):
        raise InputError(f"Give one or more extractors with distinct names, not {names}.")
    own = {spec.name: spec for spec in specs if isinstance(spec, BuiltIn)}
    with ThreadPoolExecutor(len(PRETRAINED)) as pool:
        sizes = all_of([pool.submit(spec.check_available).result for spec in own.values()])
    return {name: size for name, size in zip(own, sizes, strict=True) if size}


def is_built_in(block: str) -> bool:
    return bool(pretraining(block))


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


def beyond_ilsvrc(blocks: Sequence[str]) -> str:
    """Names the extractors that were trained on more than ILSVRC-2012, with their data."""
    data = {block.partition("@")[0]: pretraining(block) for block in blocks}
    return ", ".join(f"{name} ({seen})" for name, seen in data.items() if seen not in ("", ILSVRC))


def _stamp(files: Sequence[Path | None]) -> str:
    stamps = [file and file_stamp(file) for file in files]
    return f"{files} {stamps}" if all(stamps) else ""


def _match_options(given: object) -> re.Match[str] | None:
    found = _WITH_OPTIONS.fullmatch(given) if isinstance(given, str) else None
    return (
        found if found and (found["layers"] or found["more"]) and not runs.is_run(given) else None
    )


def _blocks(given: object) -> list[Any]:
    if found := _match_options(given):
        layers = [f"@{n}" for n in layer_numbers(found["layers"])] if found["layers"] else [""]
        return [f"{found['name']}{layer}{found['more']}{found['rest'] or ''}" for layer in layers]
    if not isinstance(given, str) or is_built_in(given.partition("=")[0]) or runs.is_run(given):
        return [given]
    folder, names = given.rstrip("/"), listed(as_path(given))
    members = [f"{folder}/{n}" for n in names if as_path(f"{folder}/{n}").is_dir()]
    untrained = [member for member in members if not runs.is_run(member)]
    if 0 < len(untrained) < len(members):
        raise InputError(f"{given} holds runs, but {some(untrained)} is not a finished run.")
    return [given] if len(untrained) == len(members) else members
