"""Paths that may be URLs, and files that are either complete or absent."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import platformdirs
from upath import UPath

from jfsl.errors import InputError

# A file could change again within the same tick of its clock, which on FAT lasts two seconds.
_SETTLED_NANOSECONDS = 2 * 10**9


def cache_dir() -> Path:
    """Where features and compiled programs are kept between runs."""
    return Path(os.environ.get("JFSL_CACHE") or platformdirs.user_cache_dir("jfsl")).expanduser()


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
    version = hashlib.sha256(f"{file} {stamp(file)}".encode()).hexdigest()[:32]
    copy = cache_dir() / "copies" / version / file.name
    if not copy.exists():
        copy_file(file, copy)
    return copy


def open_ranges(file: Path) -> Any:
    """Opens a file for scattered reads. Left alone, a bucket's client reads 50 MiB ahead."""
    url = as_url(file)
    return url.fs.open(url.path, "rb", cache_type="none") if url else file.open("rb")


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as old, atomic_write(target) as new:
        shutil.copyfileobj(old, new, 2**24)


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
    partial = (Path(tempfile.gettempdir()) if url else path.parent) / f".{uuid.uuid4().hex}.partial"
    partial.parent.mkdir(parents=True, exist_ok=True)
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
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
