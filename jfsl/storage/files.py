"""Files that are either complete or absent, and local copies of remote ones."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import psutil

from jfsl.storage.paths import as_url, cache_dir, file_stamp

_HOST = hashlib.sha256(platform.node().encode()).hexdigest()[:8]
_PARTIAL = re.compile(r"\.[0-9a-f]{32}(?:-(\w{8})-(\d+))?\.partial")
_ABANDONED_SECONDS = 86400
_checksums: dict[tuple[Path, str], bytes] = {}


def local_copy(file: Path) -> Path:
    """The file itself or, for a URL, a copy in the cache."""
    if not as_url(file):
        return file
    return cached_copy(f"{file} {file_stamp(file)}", file.name, lambda: file.open("rb"))


def cached_copy(version: str, name: str, source: Callable[[], IO[bytes]]) -> Path:
    """Copies a stream into the cache once or, if that cannot take it, into a scratch folder."""
    folder = hashlib.sha256(ascii(version).encode()).hexdigest()[:32]
    try:
        return _checked_copy(cache_dir() / "copies" / folder / name, source)
    except OSError:
        return _checked_copy(Path(_scratch().name, folder, name), source)


def _checked_copy(copy: Path, source: Callable[[], IO[bytes]]) -> Path:
    record = copy.with_name(f"{copy.name}.sha256")
    if (
        copy.exists()
        and record.exists()
        and record.read_bytes() == _checksum(copy, file_stamp(copy))
    ):
        return copy
    checksum = hashlib.sha256()
    with source() as old, atomic_write(copy) as new:
        while part := old.read(2**20):
            checksum.update(part)
            new.write(part)
    write_bytes(record, checksum.digest())
    return copy


def _checksum(file: Path, stamp: str) -> bytes:
    if not stamp or (file, stamp) not in _checksums:
        with file.open("rb") as stream:
            _checksums[file, stamp] = hashlib.file_digest(stream, "sha256").digest()
    return _checksums[file, stamp]


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as old, atomic_write(target) as new:
        shutil.copyfileobj(old, new, 2**24)


@contextlib.contextmanager
def atomic_write(
    path: Path, mode: str = "wb", durable: bool = True, **options: Any
) -> Iterator[IO[Any]]:
    """Opens a file that appears at `path` only once the block has finished."""
    url = as_url(path)
    # Object stores cannot rename, but they show an upload only when it is complete.
    folder = Path(tempfile.gettempdir()) if url else path.parent
    partial = folder / f".{uuid.uuid4().hex}-{_HOST}-{os.getpid()}.partial"
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder)
    try:
        with partial.open(mode, **options) as file:
            yield file
            if durable and not url:  # Even through a power cut.
                file.flush()
                os.fsync(file.fileno())
        if url:
            url.fs.put_file(str(partial), url.path)
        else:
            partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@functools.lru_cache(1024)
def remove_abandoned(folder: Path) -> None:
    """Removes the partial files of killed writers, once in a process. Another host's wait a day."""
    for name in (path.name for path in folder.glob(".*.partial")):
        if found := _PARTIAL.fullmatch(name):
            with contextlib.suppress(OSError):
                dead = found[1] == _HOST and not psutil.pid_exists(int(found[2]))
                if dead or time.time() - (folder / name).stat().st_mtime > _ABANDONED_SECONDS:
                    (folder / name).unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
