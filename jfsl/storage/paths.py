"""Paths that may be URLs, and the places where jfsl keeps things."""

import datetime
import os
import tempfile
import time
from pathlib import Path
from typing import Any, cast

import platformdirs
from upath import UPath

from jfsl.errors import InputError

# A file could change again within the same tick of its clock, which on FAT lasts two seconds.
_SETTLED_NANOSECONDS = 2 * 10**9


def cache_dir() -> Path:
    """Where features and compiled programs are kept between runs."""
    return Path(os.environ.get("JFSL_CACHE") or platformdirs.user_cache_dir("jfsl")).expanduser()


def default_data_dir() -> Path:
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


def file_stamp(file: Path) -> str:
    """Changes whenever the file does. It is empty for a file too fresh to promise that."""
    if url := as_url(file):
        return str(url.fs.ukey(url.path))
    status = file.stat()
    if time.time_ns() - status.st_ctime_ns <= _SETTLED_NANOSECONDS:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def open_ranges(file: Path) -> Any:
    """Opens a file for scattered reads. Left alone, a bucket's client reads 50 MiB ahead."""
    url = as_url(file)
    return url.fs.open(url.path, "rb", cache_type="none") if url else file.open("rb")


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
