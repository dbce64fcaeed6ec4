"""A sweep's config: its fields, its file, and overrides from the command line."""

import inspect
import os
import runpy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jfsl.errors import InputError, unknown

# A wheel carries the configs inside the package; a checkout has them beside it.
_SHIPPED = (Path(__file__).parent / "configs", Path(__file__).parent.parent / "configs")


def default_config() -> ConfigDict:
    """Every field of a sweep. Config files start from this."""
    config = ConfigDict()
    config.seed = 0
    config.datasets = ("synthetic",)
    config.data_dir = ""
    config.max_classes = 0
    config.max_per_class = 0
    # If empty, images go through `default_extractors` and stored features keep all their blocks.
    config.extractors = ()
    config.default_extractors = ("resnet18", "resnet34", "densenet121")
    config.methods = ("library_span", "ridge", "sur", "ncc")
    config.episodes = {"ways": (40,), "shots": (1, 5), "queries": 15, "count": 600}
    config.episodes.sampler = "fixed"  # Or meta_dataset, which draws ways, shots and queries.
    config.head_settings = ""  # A search's workdir or head_settings.csv; if empty, the paper's.
    config.study = ""  # "search" or "importance", in place of the methods.
    config.search = {
        "steps": (100, 200, 300),
        "hidden": (0, 512, 1024, 2048, 4096),
        "lr": (5e-4, 1e-3),
        "gamma": tuple(tenths / 10 for tenths in range(1, 10)),
    }
    # Whether extractors may be tested on the ImageNet classes that they were trained on.
    config.allow_seen_classes = False
    config.held_out = ""  # A training run: test only on the classes that it has not seen.
    # With a method here, `datasets` is what it trains on, at the ways and shots of `episodes`.
    config.train = {
        "method": "",
        "backbone": "resnet18",  # Or conv4, or package.module:name.
        "loss": "",  # package.module:name, in place of the method's.
        "init": "",  # resnet18 for the ported weights, baseline for a first stage, or a run.
        "pretrain_steps": 0,
        "size": 224,
        "resize": 256,  # Before the centre crop; 0 sees whole images.
        "aligned": False,  # Whether whole images are resized as in Meta-Dataset.
        "augment": True,
        "rotations": False,
        "steps": -1,  # Episodes or batches; -1 goes by epochs.
        "epochs": 50,
        "batch_size": 16,
        "lr": 1e-3,
        "least_lr": 1e-4,  # Meta-transfer's floor.
        "backbone_lr_share": 1.0,  # For Meta-transfer and FEAT.
        "temperature": 64.0,  # FEAT's, like the next two, which are for one shot and for more.
        "auxiliary_temperature": (64.0, 32.0),
        "beta": (0.01, 0.1),
        "members": 20,  # Of the ensemble in robust and robust_dist.
        "precision": "",  # By default float32 on a CPU, and bfloat16 on an accelerator.
        "check_every": 100,
        "valid_episodes": 100,
        "valid_share": 0.1,
        "test_share": 0.0,
        "test_on": (),
        "layers": (),  # Sets of layers, such as 7-12, to test as blocks in place of the output.
    }
    # With something to compare here, each of `datasets` is a domain with a network of its own.
    config.bank = {
        "compare": (),  # Any of networks, film, union, reduced and others.
        "without": (),  # The domains that the reduced bank lacks.
        "trained": "",  # A bank to test, in place of training one.
        "job": 0,  # Which share of the trainings to take.
        "jobs": 1,
    }
    # Dictionaries of fields. Each is a sweep of its own, which takes its other fields from above.
    config.cells = ()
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
    fields = dict(_fields(config))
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


def sweeps_of(config: ConfigDict) -> list[ConfigDict]:
    """One complete config per entry of `cells`."""
    return [_updated(complete(config), cell) for cell in config.cells or [{}]]


def trains(config: ConfigDict) -> bool:
    return any(sweep.train.method or sweep.bank.compare for sweep in sweeps_of(config))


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
    """Reads a value as the type that the field has now. Tuples take `a,b` or `(a, b)`."""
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
