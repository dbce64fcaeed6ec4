"""The extractors that a classifier sees photos through."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jfsl.errors import InputError
from jfsl.features.network import Network, networks_of
from jfsl.models import specs
from jfsl.storage.paths import as_path

VIEWS = ("whole", "crop")


class ExtractorRecord(NamedTuple):
    """What a saved classifier knows of an extractor."""

    name: str
    weights_id: str
    weights_path: str  # Where the user kept the weights, if not in the usual places.
    built_in: bool


Loaded = tuple[list[Network], tuple[ExtractorRecord, ...]]


def load(chosen: Sequence[specs.ExtractorSpec], view: str) -> Loaded:
    if view not in VIEWS:
        raise InputError(f"The view is one of {', '.join(VIEWS)}, not {view!r}.")
    if sizes := specs.check_available(chosen):
        print(
            f"Downloading {sum(sizes.values()) / 1e6:,.0f} MB for {', '.join(sizes)}.",
            file=sys.stderr,
        )
    networks, records = networks_of(chosen), []
    if view == "whole":
        networks = [network.seeing_whole() for network in networks]
    for spec, network in zip(chosen, networks, strict=True):
        location = spec.location if isinstance(spec, specs.BuiltIn) else None
        path = str(as_path(location).absolute()) if location else ""
        records.append(
            ExtractorRecord(network.name, network.weights_id, path, location is not None)
        )
    return networks, tuple(records)


def recorded_specs(
    records: Sequence[ExtractorRecord], given: object = None
) -> list[specs.ExtractorSpec]:
    """How to load a classifier's extractors again. `given` supplies some or all of them."""
    own = {spec.block: spec for spec in specs.parse(() if given is None else given)}
    for name in own.keys() & {record.name.partition("@")[0] for record in records}:
        if isinstance(spec := own[name], specs.BuiltIn):  # Its weights serve all of its blocks.
            del own[name]
            blocks = (r.name for r in records if r.name.partition("@")[0] == name)
            place = f"={spec.location}" * bool(spec.location)
            own = {block: specs.parse([block + place])[0] for block in blocks} | own
    strangers = [name for name in own if name not in {record.name for record in records}]
    missing = [r.name for r in records if not r.built_in and r.name not in own]
    if len(strangers) == len(missing):  # An object has another name than `package.module:name`.
        own |= {name: own[other] for name, other in zip(missing, strangers, strict=True)}
    elif strangers:
        used = ", ".join(record.name for record in records) or "stored features"
        raise InputError(f"This classifier uses {used}, not {', '.join(sorted(strangers))}.")
    return [own.get(record.name) or _built_in(record) for record in records]


def reload(
    records: Sequence[ExtractorRecord], view: str, chosen: Sequence[specs.ExtractorSpec]
) -> Loaded:
    networks, found = load(chosen, view)
    for record, actual in zip(records, found, strict=True):
        if record.weights_id != actual.weights_id:
            raise InputError(
                f"The weights of {record.name} are not those that this classifier was fitted with. "
                f"Supply the same ones (--extractors {record.name}=FILE), or fit it again."
            )
    names = [record.name for record in records]
    return (
        [dataclasses.replace(own, name=name) for own, name in zip(networks, names, strict=True)],
        tuple(own._replace(name=name) for own, name in zip(found, names, strict=True)),
    )


def _built_in(record: ExtractorRecord) -> specs.ExtractorSpec:
    # Importing a module that a file names would let the file run code.
    if not (record.built_in and specs.is_built_in(record.name)):
        raise InputError(
            f"This classifier uses the extractor '{record.name}', which is not built in. Pass it "
            "with --extractors, or as extractors= to load()."
        )
    at_hand = record.weights_path and Path(record.weights_path).exists()
    return specs.parse([f"{record.name}={record.weights_path}" if at_hand else record.name])[0]
