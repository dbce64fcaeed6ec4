"""What every stored format is: a safetensors file with a versioned JSON header, and no code."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from jfsl import storage
from jfsl.errors import InputError


class Format(NamedTuple):
    kind: str
    version: int
    remedy: str = ""  # For a damaged file.

    def to_bytes(self, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> bytes:
        text = json.dumps({"version": self.version, **header})
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        return safetensors.numpy.save(dict(arrays), {f"jfsl.{self.kind}": text})

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[tuple[dict[str, Any], Any]]:
        """Yields the header and the open file. What the block cannot find in them is damage."""
        try:
            with safetensors.safe_open(storage.local_copy(path), "numpy") as file:
                header = json.loads((file.metadata() or {})[f"jfsl.{self.kind}"])
                if (version := header.pop("version")) > self.version:
                    raise LaterFormat(f"{path} has format {version}, from a later jfsl. Upgrade.")
                yield header, file
        except InputError:
            raise
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is not a jfsl {self.kind} file, or is damaged: {error}{self.remedy}"
            ) from error


class LaterFormat(InputError):
    """The file is ours, but only a later release can read it."""
