"""Remembers values that are slow to work out, until jfsl or a library under it changes."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jfsl.storage.files import atomic_write, write_bytes
from jfsl.storage.paths import cache_dir

_PACKAGES = ("jfsl", "jax", "jaxlib", "flax", "optax", "numpy", "pillow")


@functools.cache
def versions() -> dict[str, str]:
    found = {package: importlib.metadata.version(package) for package in _PACKAGES}
    return {"python": platform.python_version(), **found}


def remembered(compute: Callable[[], Any], *causes: object) -> Any:
    """The JSON value of `compute()`, which only the causes and our own code may decide.

    An empty cause is one that is not known, and then nothing is remembered.
    """
    if "" in causes:
        return compute()
    file = cache_dir() / "metadata" / f"{_name(causes)}.json"
    with contextlib.suppress(OSError):
        checksum, _, content = file.read_bytes().partition(b"\n")
        if checksum == _checksum(content):
            return json.loads(content)
    content = json.dumps(compute()).encode()
    with contextlib.suppress(OSError):
        write_bytes(file, _checksum(content) + b"\n" + content)
    return json.loads(content)


def remembered_arrays(compute: Callable[[], list[np.ndarray]], *causes: object) -> list[np.ndarray]:
    """The same for large arrays."""
    file = cache_dir() / "networks" / f"{_name(causes)}.npz"
    # A zip file has checksums. What reads a damaged one may raise nearly anything.
    with contextlib.suppress(Exception), np.load(file) as stored:
        arrays = [stored[f"arr_{number}"] for number in range(stored["count"])]
        with contextlib.suppress(OSError):
            file.touch()
        return arrays
    arrays = compute()
    with contextlib.suppress(OSError), atomic_write(file, durable=False) as opened:
        np.savez(opened, *arrays, count=len(arrays))
    return arrays


def _name(causes: object) -> str:
    return hashlib.sha256(ascii((causes, _code())).encode()).hexdigest()[:32]


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


@functools.cache
def _code() -> str:
    sources = b"".join(
        file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))
    )
    return f"{hashlib.sha256(sources).hexdigest()} {versions()}"
