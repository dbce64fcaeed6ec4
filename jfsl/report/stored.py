"""A run's results in full, down to each episode: one safetensors file with a JSON header."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jfsl.errors import InputError
from jfsl.evaluation.results import Result, Tables
from jfsl.storage.formats import RESULTS

FILE = "results.safetensors"


def to_bytes(results: Sequence[Result], tables: Tables) -> bytes:
    cells, arrays = [], {}
    for number, result in enumerate(results):
        fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        del fields["origin"], fields["key"]
        arrays[f"{number}/accuracies"] = fields.pop("accuracies")
        if (aurocs := fields.pop("aurocs")) is not None:
            arrays[f"{number}/aurocs"] = aurocs
        for block, values in enumerate(result.selection.values()):
            arrays[f"{number}/selection/{block}"] = values
        cells.append(fields | {"selection": list(result.selection)})
    return RESULTS.to_bytes({"results": cells, "tables": tables}, arrays)


def load(workdir: Path) -> tuple[list[Result], Tables]:
    if not (workdir / FILE).is_file():
        raise InputError(f"{workdir} holds no finished run: there is no {FILE} in it.")
    with RESULTS.open(workdir / FILE) as (header, arrays):
        results = []
        for number, fields in enumerate(header["results"]):
            blocks = enumerate(fields["selection"])
            fields["selection"] = {n: arrays[f"{number}/selection/{b}"] for b, n in blocks}
            fields["extractors"] = tuple(fields["extractors"])
            fields["aurocs"] = arrays.get(f"{number}/aurocs")
            results.append(Result(accuracies=arrays[f"{number}/accuracies"], **fields))
        return results, header["tables"]
