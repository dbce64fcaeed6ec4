"""A run's results in full, down to each episode: one safetensors file with a JSON header."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jfsl import storage
from jfsl.errors import InputError
from jfsl.evaluation.results import Result, Tables

FILE = "results.safetensors"
FORMAT_VERSION = 1
_HEADER = "jfsl.results"


def to_bytes(results: Sequence[Result], tables: Tables) -> bytes:
    cells, arrays = [], {}
    for number, result in enumerate(results):
        fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        arrays[f"{number}/accuracies"] = fields.pop("accuracies")
        for block, values in enumerate(result.selection.values()):
            arrays[f"{number}/selection/{block}"] = values
        cells.append(fields | {"selection": list(result.selection)})
    header = json.dumps({"version": FORMAT_VERSION, "results": cells, "tables": tables})
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return safetensors.numpy.save(arrays, {_HEADER: header})


def load(workdir: Path) -> tuple[list[Result], Tables]:
    if not (workdir / FILE).is_file():
        raise InputError(f"{workdir} holds no finished run: there is no {FILE} in it.")
    try:
        with safetensors.safe_open(storage.local_copy(workdir / FILE), "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            if header["version"] > FORMAT_VERSION:
                raise InputError(f"{workdir} has format {header['version']}, from a later jfsl.")
            results = []
            for number, fields in enumerate(header["results"]):
                blocks = enumerate(fields["selection"])
                fields["selection"] = {
                    n: file.get_tensor(f"{number}/selection/{b}") for b, n in blocks
                }
                fields["extractors"] = tuple(fields["extractors"])
                results.append(Result(accuracies=file.get_tensor(f"{number}/accuracies"), **fields))
            return results, header["tables"]
    except (safetensors.SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{workdir / FILE} is damaged ({error}). Run its sweep again.") from error
