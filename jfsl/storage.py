"""Paths that may be URLs, and files that are either complete or absent."""

import contextlib
import datetime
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
from typing import IO, Any, cast

import platformdirs
import psutil
from upath import UPath

from jfsl.errors import InputError

# A file could change again within the same tick of its clock, which on FAT lasts two seconds.
_SETTLED_NANOSECONDS = 2 * 10**9
_HOST = hashlib.sha256(platform.node().encode()).hexdigest()[:8]
_PARTIAL = re.compile(r"\.[0-9a-f]{32}(?:-(\w{8})-(\d+))?\.partial")
_ABANDONED_SECONDS = 86400
_checksums: dict[tuple[Path, str], bytes] = {}


def cache_dir() -> Path:
    """Where features and compiled programs are kept between runs."""
    return Path(os.environ.get("JFSL_CACHE") or platformdirs.user_cache_dir("jfsl")).expanduser()


def data_dir() -> Path:
    """Where downloaded datasets are kept, unless a config says otherwise."""
    return Path(os.environ.get("JFSL_DATA") or platformdirs.user_data_dir("jfsl")).expanduser()


def is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def as_path(location: Any) -> Path:
    """A local path, or for a URL a `UPath`, which has the same methods."""
    if "://" not in str(location):
        return Path(location).expanduser()
    try:
        url = UPath(location)
        url.fs  # noqa: B018 (this imports the protocol's package)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {location}: {error}") from error
    return Path(url.path) if url.protocol in ("file", "local") else cast(Path, url)


def as_url(path: object) -> UPath | None:
    return path if isinstance(path, UPath) and not isinstance(path, Path) else None


def is_path(value: object) -> bool:
    return isinstance(value, Path | UPath)


def stamp(file: Path) -> str:
    """Changes whenever the file does. It is empty for a file too fresh to promise that."""
    if url := as_url(file):
        return str(url.fs.ukey(url.path))
    status = file.stat()
    if time.time_ns() - status.st_ctime_ns <= _SETTLED_NANOSECONDS:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def local_copy(file: Path) -> Path:
    """The file itself or, for a URL, a copy in the cache."""
    if not as_url(file):
        return file
    return cached_copy(f"{file} {stamp(file)}", file.name, lambda: file.open("rb"))


def cached_copy(version: str, name: str, source: Callable[[], IO[bytes]]) -> Path:
    """Copies a stream into the cache once or, if that cannot take it, into a scratch folder."""
    folder = hashlib.sha256(ascii(version).encode()).hexdigest()[:32]
    try:
        return _checked_copy(cache_dir() / "copies" / folder / name, source)
    except OSError:
        return _checked_copy(Path(_scratch().name, folder, name), source)


def _checked_copy(copy: Path, source: Callable[[], IO[bytes]]) -> Path:
    record = copy.with_name(f"{copy.name}.sha256")
    if copy.exists() and record.exists() and record.read_bytes() == _checksum(copy, stamp(copy)):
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


def open_ranges(file: Path) -> Any:
    """Opens a file for scattered reads. Left alone, a bucket's client reads 50 MiB ahead."""
    url = as_url(file)
    return url.fs.open(url.path, "rb", cache_type="none") if url else file.open("rb")


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as old, atomic_write(target) as new:
        shutil.copyfileobj(old, new, 2**24)


def move_folder(source: Path, target: Path) -> None:
    if (old := as_url(source)) and (new := as_url(target)):
        old.fs.mv(old.path, new.path, recursive=True)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)


def earlier_folder(workdir: Path) -> Path:
    """A new folder, for what a run is about to replace."""
    return workdir / "earlier" / datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")


def listed(folder: Path) -> list[str]:
    """The names in a folder, if it exists, as they are now and not as a bucket's client recalls."""
    if url := as_url(folder):
        url.fs.invalidate_cache(url.path)
    try:
        return sorted(path.name for path in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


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
