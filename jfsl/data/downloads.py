"""Downloads a dataset's files, and shows them only once they are verified and unpacked."""

import gzip
import shutil
import tarfile
import tempfile
import urllib.parse
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from jfsl import storage
from jfsl.data.catalogue import Download
from jfsl.errors import InputError

MAX_UNPACKED_BYTES = 200 * 10**9
MAX_MEMBERS = 5_000_000
UNFINISHED_MARK = ".jfsl-unfinished"
_TIMEOUT_SECONDS = 30
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


def fetch(download: Download, folder: Path, mirror: str = "", patience: int = 0) -> Path:
    """Downloads into a local folder, from the publisher or from under the URL `mirror`."""
    import pooch  # With requests, it takes a while to import.

    url = f"{mirror.rstrip('/')}/{urllib.parse.quote(download.name)}" if mirror else download.url
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(
        progressbar=not patience, timeout=patience or _TIMEOUT_SECONDS
    )
    try:
        return Path(pooch.retrieve(url, download.checksum, download.name, folder, None, downloader))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot download {url}: {error}") from error


def install(
    downloads: Sequence[Download], folder: Path, check: Callable[[Path], object], mirror: str = ""
) -> None:
    """Fills an empty `folder`, once `check` has accepted a local copy of what it will hold."""
    nearby = storage.cache_dir() if storage.as_url(folder) else folder.parent
    kept = nearby / f".{folder.name}.downloads"  # Finished files outlast an interruption.
    files = [fetch(download, kept, mirror) for download in downloads]
    with tempfile.TemporaryDirectory(dir=kept) as scratch:
        staged = Path(scratch) / folder.name
        staged.mkdir()
        for file in files:
            _unpack(file, staged)
        check(staged)
        _publish(staged, folder)
    shutil.rmtree(kept)


def _unpack(file: Path, folder: Path) -> None:
    try:
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as zipped:
                check = _MemberCheck(folder)
                for entry in zipped.infolist():
                    check(entry.filename, entry.file_size)
                zipped.extractall(folder)
        elif file.name.endswith((".tgz", ".tar.gz")):
            _unpack_tar(file, folder)
        else:
            (folder / file.name).hardlink_to(file)
    except (*_DAMAGED, ValueError) as error:
        file.unlink()
        raise InputError(f"The download {file.name} is refused, and removed: {error}") from error


def _unpack_tar(file: Path, folder: Path) -> None:
    check = _MemberCheck(folder)
    with gzip.open(file) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            check(member.name, member.size)
            archive.extract(member, folder, filter="data")
        while stream.read(2**20):  # gzip's own checksum comes last.
            pass


class _MemberCheck:
    def __init__(self, folder: Path) -> None:
        self._folder, self._members, self._bytes = folder.resolve(), 0, 0

    def __call__(self, name: str, size: int) -> None:
        self._members, self._bytes = self._members + 1, self._bytes + size
        if not (self._folder / name).resolve().is_relative_to(self._folder):
            raise ValueError(f"{name} would lie outside the dataset's folder")
        if self._bytes > MAX_UNPACKED_BYTES or self._members > MAX_MEMBERS:
            raise ValueError(
                f"it is past the limit of {MAX_UNPACKED_BYTES:,} bytes or {MAX_MEMBERS:,} files"
            )


def _publish(staged: Path, folder: Path) -> None:
    if url := storage.as_url(folder):
        storage.write_bytes(folder / UNFINISHED_MARK, b"")
        url.fs.put(f"{staged}/", url.path, recursive=True)
        (folder / UNFINISHED_MARK).unlink()
    else:
        for name in storage.listed(folder):  # Such as .DS_Store, in a folder made by hand.
            (folder / name).replace(staged / name)
        staged.replace(folder)
