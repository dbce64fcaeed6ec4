"""The extractors that a classifier sees photos through."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jfsl.errors import InputError
from jfsl.features.network import Network, load_networks
from jfsl.models.choices import as_choices, built_in, extractor_name
from jfsl.storage import as_path

VIEWS = ("whole", "crop")


class ExtractorRecord(NamedTuple):
    """What a saved classifier knows of an extractor."""

    name: str
    weights_id: str
    weights_path: str  # Where the user kept the weights, if not in the usual places.
    built_in: bool


Loaded = tuple[list[Network], tuple[ExtractorRecord, ...]]


def load(choices: Any, view: str) -> Loaded:
    if view not in VIEWS:
        raise InputError(f"The view is one of {', '.join(VIEWS)}, not {view!r}.")
    networks, records = load_networks(choices), []
    if view == "whole":
        networks = [network.seeing_whole() for network in networks]
    for choice, network in zip(as_choices(choices), networks, strict=True):
        source = built_in(choice)
        path = str(as_path(source[2]).absolute()) if source and source[2] else ""
        records.append(ExtractorRecord(network.name, network.weights_id, path, bool(source)))
    return networks, tuple(records)


def recorded_choices(records: Sequence[ExtractorRecord], given: Any = None) -> list[Any]:
    """How to load a classifier's extractors again. `given` supplies some or all of them."""
    own = {extractor_name(choice): choice for choice in as_choices(() if given is None else given)}
    if strangers := own.keys() - {record.name for record in records}:
        used = ", ".join(record.name for record in records) or "stored features"
        raise InputError(f"This classifier uses {used}, not {', '.join(sorted(strangers))}.")
    return [own[record.name] if record.name in own else _choice(record) for record in records]


def reload(records: Sequence[ExtractorRecord], view: str, given: Any = None) -> Loaded:
    networks, found = load(recorded_choices(records, given), view)
    for record, actual in zip(records, found, strict=True):
        if record.weights_id != actual.weights_id:
            raise InputError(
                f"The weights of {record.name} are not those that this classifier was fitted with. "
                f"Supply the same ones (--extractors {record.name}=FILE), or fit it again."
            )
    return networks, found


def _choice(record: ExtractorRecord) -> str:
    # Importing a module that a file names would let the file run code.
    if not (record.built_in and built_in(record.name)):
        raise InputError(
            f"This classifier uses the extractor '{record.name}', which is not built in. Pass it "
            "with --extractors, or as extractors= to load()."
        )
    at_hand = record.weights_path and Path(record.weights_path).exists()
    return f"{record.name}={record.weights_path}" if at_hand else record.name
