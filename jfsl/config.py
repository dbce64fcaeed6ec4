"""A config: its fields, its file, and overrides from the command line."""

import dataclasses
import inspect
import os
import runpy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_type_hints

from ml_collections import ConfigDict, FieldReference

from jfsl.errors import InputError, unknown
from jfsl.learners.options import TrainOptions

# A wheel carries the configs inside the package; a checkout has them beside it.
_SHIPPED = (Path(__file__).parent / "configs", Path(__file__).parent.parent / "configs")


@dataclasses.dataclass(frozen=True)
class EpisodeOptions:
    ways: tuple[int, ...] = (40,)
    shots: tuple[int, ...] = (1, 5)
    queries: int = 15
    count: int = 600
    # Or meta_dataset, whose ways, shots and queries vary, or split, for the whole test split.
    sampler: str = "fixed"
    imbalance: tuple[float, ...] = (0.0,)  # The Dirichlet's parameter, or 0 for equal shares.
    unknown: int = 0  # Further classes, which appear only among the queries.


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    # Settings that have several values are tried on these datasets, or else on this share of each
    # tested dataset's classes.
    on: tuple[str, ...] = ()
    share: float = 0.0
    count: int = 200  # Of episodes for each trial.
    # The rest is the grid of the study "search".
    steps: tuple[int, ...] = (100, 200, 300)
    hidden: tuple[int, ...] = (0, 512, 1024, 2048, 4096)
    lr: tuple[float, ...] = (5e-4, 1e-3)
    gamma: tuple[float, ...] = tuple(tenths / 10 for tenths in range(1, 10))


@dataclasses.dataclass(frozen=True)
class BankOptions:
    compare: tuple[str, ...] = ()  # Any of networks, film, union, reduced and others.
    without: tuple[str, ...] = ()  # The domains that the reduced bank lacks.
    trained: str = ""  # A bank to test, in place of training one.
    job: int = 0  # Which share of the trainings to take.
    jobs: int = 1


@dataclasses.dataclass(frozen=True)
class Options:
    """Every field of a config, with its default. `parse` makes one for each of its cells."""

    seed: int = 0
    datasets: tuple[str, ...] = ("synthetic",)
    data_dir: str = ""
    max_classes: int = 0
    max_per_class: int = 0
    # If empty, images go through `default_extractors` and stored features keep all their blocks.
    extractors: tuple[Any, ...] = ()
    default_extractors: tuple[Any, ...] = ("resnet18", "resnet34", "densenet121")
    methods: tuple[Any, ...] = ("library_span", "ridge", "sur", "ncc")
    episodes: EpisodeOptions = EpisodeOptions()
    settings: tuple[str, ...] = ()  # Such as "tim.lr=1e-3", or "tim.lr=1e-4,1e-3" to search.
    head_settings: str = ""  # A search's workdir or head_settings.csv; if empty, the paper's.
    # For methods that read class names: a template with {}, or a CSV file of descriptions.
    prompts: str = ""
    study: str = ""  # "search" or "importance", in place of the methods.
    search: SearchOptions = SearchOptions()
    # Whether extractors may be tested on the ImageNet classes that they were trained on.
    allow_seen_classes: bool = False
    held_out: str = ""  # A training run: test only on the classes that it has not seen.
    # With a method here, `datasets` is what it trains on, at the ways and shots of `episodes`.
    train: TrainOptions = TrainOptions()  # noqa: RUF009 (it is frozen)
    # With something to compare here, each of `datasets` is a domain with a network of its own.
    bank: BankOptions = BankOptions()

    @property
    def trains(self) -> bool:
        return bool(self.train.method or self.bank.compare)


def default_config() -> ConfigDict:
    """The fields of `Options`, for config files to start from."""
    config = ConfigDict(dataclasses.asdict(Options()))
    # Dictionaries of fields. Each is a sweep of its own, which takes its other fields from above.
    config.cells = ()
    del config.episodes.imbalance  # This one takes a number as well as several.
    config.episodes.imbalance = FieldReference(EpisodeOptions.imbalance, object)
    return config.lock()


def paper_config() -> ConfigDict:
    """The protocol of Chowdhury et al. 2021, for config files to narrow down."""
    from jfsl.models.extractors import LIBRARY  # Importing JAX would slow --help down.

    config = default_config()
    config.datasets = (
        *("aircraft", "fc100", "omniglot", "texture"),
        *("traffic", "fungi", "quickdraw", "flowers"),
    )
    config.default_extractors = LIBRARY
    config.methods = ("library",)
    config.episodes.update(ways=(5, 20, 40), shots=(1,))
    return config


def comparison_config(variant: str) -> ConfigDict:
    """Five-way episodes on one network's features, as most recent papers compare methods."""
    if variant not in ("small", "full"):
        raise unknown("variant", variant, ("small", "full"))
    config = default_config()
    config.default_extractors = ("resnet18",)
    config.episodes.update(ways=(5,), queries=10, count=200)
    if variant == "full":
        config.datasets = ("aircraft", "texture", "traffic", "flowers", "quickdraw")
        config.episodes.update(queries=15, count=10_000)
    return config


def parse_overrides(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Reads `--config.FIELD=VALUE`, or the same with a space."""
    overrides, remaining = [], iter(arguments)
    for argument in remaining:
        if not argument.startswith("--config."):
            raise InputError(f"Unknown argument '{argument}'. Set a field as --config.FIELD=VALUE.")
        field, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{argument} needs a value.")
        overrides.append((field, value))
    return overrides


def load_config(choice: str, overrides: Sequence[tuple[str, str]] = ()) -> ConfigDict:
    """Loads `FILE`, a shipped config's `NAME`, or either with `:VARIANT`, and overrides fields."""
    name, colon, variant = choice.rpartition(":")
    if not colon or Path(choice).is_file():
        name, variant = choice, ""
    path = _find(name)
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        if variant and not inspect.signature(get_config).parameters:
            raise InputError(f"{path.name} has no variants, so ':{variant}' means nothing.")
        config = complete(get_config(variant) if variant else get_config())
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot load the config {path}: {type(error).__name__}: {error}"
        ) from error
    fields = dict(_fields(default_config()))  # A file's whole numbers must not decide the types.
    given: dict[str, Any] = {}
    for field, text in overrides:
        _check_field(field, fields)
        if field == "cells":
            raise InputError("Cells are set in a config file, not on the command line.")
        value = _parse(field, text, fields[field])
        given[field] = given.get(field, ()) + value if isinstance(value, tuple) else value
    config.update_from_flattened_dict(given)
    # What is typed holds for every cell.
    config.cells = tuple({k: v for k, v in cell.items() if k not in given} for cell in config.cells)
    return config


def complete(partial: ConfigDict) -> ConfigDict:
    """Fills in the fields that a config lacks, and refuses those that mean nothing."""
    config = _updated(default_config(), partial)
    config.cells = tuple(dict(_fields(cell)) for cell in config.cells)
    return config


def parse(config: ConfigDict) -> list[Options]:
    """One `Options` for each entry of `cells`. Nothing after this sees a `ConfigDict`."""
    whole = complete(config)
    cells = [_typed(Options, _updated(complete(whole), cell)) for cell in whole.cells or [{}]]
    if any(cell.study != whole.study for cell in cells):
        raise InputError("A study is set for a whole config, not for one of its cells.")
    if whole.cells and any(cell.bank.compare for cell in cells):
        raise InputError("A config with a bank takes no cells.")
    return cells


def _typed[T](kind: type[T], config: Any) -> T:
    values = {}
    for name, own in get_type_hints(kind).items():
        value = config[name]
        if dataclasses.is_dataclass(own):
            value = _typed(own, value)  # type: ignore[arg-type]
        # A config file may give paths or numbers where text is meant.
        values[name] = tuple(map(str, value)) if own == tuple[str, ...] else value
    return kind(**values)


def _updated(config: ConfigDict, changes: Any) -> ConfigDict:
    fields = dict(_fields(config))
    for field, value in _fields(changes):
        _check_field(field, fields)
        if isinstance(fields[field], tuple):
            value = tuple(value) if isinstance(value, list | tuple) else (value,)
        try:
            config.update_from_flattened_dict({field: value})
        except TypeError:
            kind = type(fields[field]).__name__
            raise InputError(f"The config field {field} takes {kind}, not {value!r}.") from None
    return config


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = {file.stem: file for folder in _SHIPPED[::-1] for file in sorted(folder.glob("*.py"))}
    if path.parent in (Path(), Path("configs")) and path.stem in shipped:
        return shipped[path.stem]
    raise unknown("config", name, shipped, " Or give the path of a config file.")


def _fields(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, ConfigDict | dict):
            yield from _fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _check_field(field: str, fields: dict[str, Any]) -> None:
    if field not in fields:
        nested = [name for name in fields if name.endswith(f".{field}")]
        hint = f" '{field}' is written '{nested[0]}'." if nested else ""
        raise unknown("config field", field, fields, hint)


def _parse(field: str, text: str, current: Any) -> Any:
    """Reads a value as the field's type. Unlike ml-collections' own flags, it takes `a,b`."""
    if isinstance(current, tuple):
        item = current[0] if current and isinstance(current[0], int | float) else ""
        if item == "" and os.path.exists(text):  # noqa: PTH110 (Path.exists raises on long text)
            return (text,)  # A path may hold commas and brackets.
        inner = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
        parts = [part.strip().strip("'\"") for part in inner.split(",") if part.strip()]
        return tuple(_parse(field, part, item) for part in parts)
    if isinstance(current, bool):
        if text.lower() not in ("true", "false", "1", "0"):
            raise InputError(f"--config.{field} takes true or false, not '{text}'.")
        return text.lower() in ("true", "1")
    if not isinstance(current, int | float):
        return text
    try:
        return type(current)(text)
    except ValueError:
        kind = "a whole number" if isinstance(current, int) else "a number"
        raise InputError(f"--config.{field} takes {kind}, not '{text}'.") from None
