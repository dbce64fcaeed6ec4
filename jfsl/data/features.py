"""Extracted features, which remember their extractor's spec."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jfsl.data.dataset import BlockSpec
from jfsl.errors import InputError
from jfsl.storage.files import atomic_write
from jfsl.storage.paths import as_path

SPECS, SPECS_VERSION = "jfsl.specs", 1  # An array of one JSON text, in an .npz.


class Block(np.ndarray):
    """One extractor's rows. Its spec survives renaming and a choice of rows, but no arithmetic."""

    spec: BlockSpec | None = None

    @classmethod
    def of(cls, rows: np.ndarray, spec: BlockSpec | None) -> "Block":
        block = rows.view(cls)
        block.spec = spec
        return block

    def __array_finalize__(self, source: Any) -> None:
        self.spec = getattr(source, "spec", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block.of, (np.asarray(self), self.spec)


class Features(dict[str, np.ndarray]):
    """One array per extractor, with a row per image."""

    def save(self, path: str | os.PathLike[str], labels: Any = None, splits: Any = None) -> None:
        """Writes an .npz that keeps the specs. With labels, sweeps and `fit` take it.

        `splits` has train, valid or test for each row, and serves the sampler `split`.
        """
        specs = {name: spec._asdict() for name, spec in specs_of(self).items()}
        arrays: dict[str, Any] = {SPECS: [json.dumps({"version": SPECS_VERSION, "specs": specs})]}
        for name, column in {"labels": labels, "splits": splits}.items():
            if column is not None:
                arrays[name] = np.asarray(np.asarray(column).tolist())  # Objects would be pickled.
        with atomic_write(as_path(path)) as file:
            np.savez(file, allow_pickle=False, **self, **arrays)


def specs_of(features: Any) -> dict[str, BlockSpec]:
    named = features if isinstance(features, Mapping) else {"features": features}
    return {str(k): v.spec for k, v in named.items() if isinstance(v, Block) and v.spec is not None}


def parse_specs(array: Any, origin: object) -> dict[str, BlockSpec]:
    try:
        content = json.loads(str(array[0]))
        if content["version"] > SPECS_VERSION:
            raise InputError(f"{origin} is from a later jfsl. Upgrade.")
        return {name: BlockSpec(**fields) for name, fields in content["specs"].items()}
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise InputError(f"The array {SPECS} in {origin} is damaged: {error}") from error
