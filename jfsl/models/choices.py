"""Extractors as users type them: names, weights, layers and training runs."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jfsl import plugins, storage
from jfsl.errors import InputError, all_of, some, unknown
from jfsl.models import runs, weights
from jfsl.models.extractors import ILSVRC, PRETRAINED, Extractor, adopt

_LAYERS = re.compile(r"([^=]+)@(\d{1,3})(?:-(\d{1,3}))?(=.*)?")


def as_choices(given: Any) -> list[Any]:
    """Lists one extractor, several, or several in one string with commas, one entry per block."""
    if isinstance(given, str):
        given = [choice.strip() for choice in given.split(",") if choice.strip()]
    given = given if isinstance(given, list | tuple) else [given]
    return [block for choice in given for block in _blocks(choice)]


def split_layer(choice: Any) -> tuple[Any, int | None]:
    """Parts one block's choice into its extractor's, and the number of its layer."""
    found = _match_layers(choice)
    return (found[1] + (found[4] or ""), int(found[2])) if found else (choice, None)


def extractor_name(choice: Any) -> str:
    """The name under which a block is reported. Refuses an unknown one."""
    if isinstance(choice, Extractor):
        return choice.name
    if not isinstance(choice, str):
        return getattr(choice, "__name__", type(choice).__name__)
    whole, layer = split_layer(choice)
    if layer is not None:
        return f"{extractor_name(whole)}@{layer}"
    name = choice.partition("=")[0]
    if name in PRETRAINED or plugins.is_reference(choice):
        return name
    if runs.is_run(choice):
        return runs.load(choice).title
    hint = " Or give the workdir of a training run, or your own as package.module:name."
    raise unknown("extractor", name, PRETRAINED, hint)


def extractor_names(choices: Sequence[Any]) -> list[str]:
    names = [extractor_name(choice) for choice in choices]
    if not names or len(set(names)) < len(names):
        raise InputError(f"Give one or more extractors with distinct names, not {names}.")
    return names


def layer_range(names: Sequence[str]) -> str:
    """Writes consecutive layers of one extractor as they are typed, and others as nothing."""
    whole, _, first = names[0].rpartition("@")
    layers = range(int(first), int(first) + len(names)) if first.isdecimal() else range(0)
    if list(names) != [f"{whole}@{layer}" for layer in layers]:
        return ""
    return names[0] + f"-{layers[-1]}" * (len(names) > 1)


def built_in(choice: Any) -> tuple[str, weights.Repository, str] | None:
    """A built-in extractor's name, its repository, and where the user keeps its weights."""
    name, _, location = (split_layer(choice)[0] if isinstance(choice, str) else "").partition("=")
    return (name, PRETRAINED[name].repository, location) if name in PRETRAINED else None


def runs_among(choices: Sequence[Any]) -> list[runs.Run]:
    wholes = dict.fromkeys(split_layer(choice)[0] for choice in choices if isinstance(choice, str))
    return [runs.load(whole) for whole in wholes if not built_in(whole) and runs.is_run(whole)]


def pretraining(choice: Any) -> str:
    """What an extractor was trained on, if it is built in or says so itself."""
    found = built_in(choice)
    return PRETRAINED[found[0]].trained_on if found else getattr(choice, "trained_on", "")


def beyond_ilsvrc(names: Sequence[str]) -> str:
    """Names the extractors that were trained on more than ILSVRC-2012, with their data."""
    data = {split_layer(name)[0]: pretraining(name) for name in names}
    return ", ".join(f"{name} ({seen})" for name, seen in data.items() if seen not in ("", ILSVRC))


def check_available(choices: Sequence[Any]) -> None:
    """Refuses within seconds, naming all weights that are neither here nor on the hub."""
    extractor_names(choices)
    sources = dict.fromkeys(source for choice in choices if (source := built_in(choice)))
    with ThreadPoolExecutor(len(PRETRAINED)) as pool:
        all_of([pool.submit(weights.check_available, *source).result for source in sources])


def with_weights_from(folder: Path, choices: Sequence[Any]) -> list[Any]:
    """Points built-in extractors to their weights in the folder, where it has them."""

    def pointed(choice: Any) -> Any:
        source = built_in(choice)
        file = source and not source[2] and weights.search(folder, source[0])
        return f"{choice}={file}" if file else choice

    return [pointed(choice) for choice in choices]


def weights_file(choice: Any) -> Path | None:
    """A built-in extractor's weights, if they need no download."""
    source = built_in(choice)
    return weights.locate(*source) if source else None


def weights_stamp(choice: Any) -> str:
    """Changes with a built-in extractor's weights. It is empty where that cannot be promised."""
    file = weights_file(choice)
    return f"{file} {stamp}" if file and (stamp := storage.stamp(file)) else ""


def load_extractor(choice: Any) -> Extractor:
    """Loads `NAME`, `NAME=WEIGHTS`, `package.module:name`, a training run, or an object."""
    name = extractor_name(choice)
    if source := built_in(choice):
        return PRETRAINED[name].load(name, weights.find_checkpoint(*source))
    if runs.is_run(choice):
        return adopt(name, runs.load(choice).extractor())
    return adopt(name, plugins.resolve(choice) if isinstance(choice, str) else choice)


def _match_layers(choice: Any) -> re.Match[str] | None:
    found = _LAYERS.fullmatch(choice) if isinstance(choice, str) else None
    return None if not found or runs.is_run(choice) else found


def _blocks(choice: Any) -> list[Any]:
    """Spells out a range of layers, or a folder of runs."""
    if found := _match_layers(choice):
        first, last = int(found[2]), int(found[3] or found[2])
        if not 1 <= first <= last:
            raise InputError(f"{choice} names no layers. They count upwards from 1.")
        return [f"{found[1]}@{layer}{found[4] or ''}" for layer in range(first, last + 1)]
    if not isinstance(choice, str) or built_in(choice) or runs.is_run(choice):
        return [choice]
    folder, names = choice.rstrip("/"), storage.listed(storage.as_path(choice))
    members = [f"{folder}/{n}" for n in names if storage.as_path(f"{folder}/{n}").is_dir()]
    untrained = [member for member in members if not runs.is_run(member)]
    if 0 < len(untrained) < len(members):
        raise InputError(f"{choice} holds runs, but {some(untrained)} is not one, or not yet.")
    return [choice] if len(untrained) == len(members) else members
