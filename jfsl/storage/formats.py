"""What every stored format is: a safetensors file with a versioned JSON header, and no code."""

import collections
import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from jfsl.errors import InputError
from jfsl.storage import migrations
from jfsl.storage.files import local_copy
from jfsl.storage.migrations import Arrays, Header
from jfsl.storage.paths import file_stamp

_sound: set[tuple[Path, str]] = set()


class Format(NamedTuple):
    kind: str
    steps: tuple[Callable[[Header, Arrays], None], ...]  # The first leads from version 1 to 2.
    checked_from: int  # The first version that has a checksum.
    remedy: str = ""  # For a damaged file.

    @property
    def version(self) -> int:
        return len(self.steps) + 1

    def to_bytes(self, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> bytes:
        header = json.loads(json.dumps({"version": self.version, **header}))
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        text = json.dumps(header | {"checksum": _checksum(header, arrays, arrays.__getitem__)})
        return safetensors.numpy.save(dict(arrays), {f"jfsl.{self.kind}": text})

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[tuple[Header, Arrays]]:
        """Yields the content in today's version. What the block cannot find in it is damage."""
        try:
            with safetensors.safe_open(local := local_copy(path), "numpy") as file:
                header = json.loads((file.metadata() or {})[f"jfsl.{self.kind}"])
                if (version := header["version"]) > self.version:
                    raise LaterFormat(f"{path} has format {version}, from a later jfsl. Upgrade.")
                if version >= self.checked_from or "checksum" in header:
                    _verify(local, header, file)
                del header["version"]
                arrays = collections.ChainMap({}, Tensors(file))
                for step in self.steps[version - 1 :]:
                    step(header, arrays)
                yield header, arrays
        except InputError:
            raise
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is not a jfsl {self.kind} file, or is damaged: {error}{self.remedy}"
            ) from error

    def describes(self, path: Path) -> bool:
        """Whether a file is of this kind, even if it is damaged or of a later version."""
        with path.open("rb") as file:
            return f'{{"__metadata__":{{"jfsl.{self.kind}":'.encode() in file.read(100)


CLASSIFIER = Format("classifier", (migrations.classifier_1_to_2,), checked_from=2)
RESULTS = Format("results", (migrations.results_1_to_2,), 2, ". Run its sweep again.")
RUN = Format("run", (migrations.run_1_to_2, migrations.run_2_to_3), checked_from=3)


class Tensors(collections.UserDict[str, np.ndarray]):
    """Reads each array only when it is asked for."""

    def __init__(self, file: Any) -> None:
        self.data, self._file = dict.fromkeys(file.offset_keys(), np.zeros(0)), file

    def __getitem__(self, name: str) -> np.ndarray:
        return self._file.get_tensor(name) if name in self.data else super().__getitem__(name)


def _verify(path: Path, header: dict[str, Any], file: Any) -> None:
    expected, stamp = header.pop("checksum"), file_stamp(path)
    if not stamp or (path, stamp) not in _sound:
        if expected != _checksum(header, file.keys(), file.get_tensor):
            raise ValueError("its checksum does not match")
        _sound.add((path, stamp))


def _checksum(header: Any, names: Iterable[str], read: Callable[[str], np.ndarray]) -> str:
    checksum = hashlib.sha256(json.dumps(header).encode())
    for name in sorted(names):
        array = read(name)
        checksum.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        checksum.update(array.tobytes())
    return checksum.hexdigest()


class LaterFormat(InputError):
    """The file is ours, but only a later release can read it."""
