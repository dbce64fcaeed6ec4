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

from jfsl.storage.files import write_bytes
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
    name = hashlib.sha256(ascii((causes, _code())).encode()).hexdigest()[:32]
    file = cache_dir() / "metadata" / f"{name}.json"
    with contextlib.suppress(OSError):
        checksum, _, content = file.read_bytes().partition(b"\n")
        if checksum == _checksum(content):
            return json.loads(content)
    content = json.dumps(compute()).encode()
    with contextlib.suppress(OSError):
        write_bytes(file, _checksum(content) + b"\n" + content)
    return json.loads(content)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


@functools.cache
def _code() -> str:
    sources = b"".join(
        file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))
    )
    return f"{hashlib.sha256(sources).hexdigest()} {versions()}"
