"""Downloads a dataset's files, and shows them only once they are verified and unpacked."""

import gzip
import hashlib
import shutil
import tarfile
import urllib.parse
import zipfile
import zlib
from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path

from tqdm.auto import tqdm

from jfsl.data.benchmarks.catalogue import Download
from jfsl.errors import InputError
from jfsl.storage.files import write_bytes
from jfsl.storage.paths import as_url, default_data_dir, listed

MAX_UNPACKED_BYTES = 200 * 10**9
MAX_MEMBERS = 5_000_000
UNFINISHED_MARK = ".jfsl-unfinished"
_TIMEOUT_SECONDS = 30
_DAMAGED = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


def fetch(download: Download, folder: Path, mirror: str = "", patience: int = 0) -> Path:
    """Downloads into a local folder, from the publisher or from under the URL `mirror`."""
    url = f"{mirror.rstrip('/')}/{urllib.parse.quote(download.name)}" if mirror else download.url
    file, part = folder / download.name, folder / f"{download.name}.part"
    if file.exists() and _matches(file, download.checksum):
        return file
    try:
        _continue(url, part, patience or _TIMEOUT_SECONDS, quiet=bool(patience))
    except OSError as error:
        raise InputError(f"Cannot download {url}: {error}") from error
    _version_file(part).unlink(missing_ok=True)
    if not _matches(part, download.checksum):
        part.unlink()
        raise InputError(
            f"Cannot download {url}: it does not match the checksum {download.checksum}"
        )
    return part.replace(file)


def _continue(url: str, part: Path, timeout: int, quiet: bool) -> None:
    """Asks only for the rest of an interrupted download. A server may send all of it anyway."""
    import requests  # It takes a while to import.

    version, headers = _version_file(part), {"Accept-Encoding": "identity"}
    # The last byte is fetched again, since a range past the end is an error.
    start = max(part.stat().st_size - 1, 0) if part.exists() else 0
    if start:
        headers["Range"] = f"bytes={start}-"
        headers |= {"If-Range": version.read_text()} if version.exists() else {}
    with requests.get(url, headers=headers, stream=True, timeout=timeout) as reply:
        if start and reply.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            part.unlink()
            return _continue(url, part, timeout, quiet)
        reply.raise_for_status()
        start *= reply.status_code == HTTPStatus.PARTIAL_CONTENT
        part.parent.mkdir(parents=True, exist_ok=True)
        if validator := reply.headers.get("Last-Modified") or reply.headers.get("ETag"):
            write_bytes(version, validator.encode())
        total = start + int(reply.headers.get("Content-Length", 0))
        bar = tqdm(total=total, initial=start, unit="B", unit_scale=True, disable=quiet or None)
        with bar, part.open("ab") as file:
            file.truncate(start)
            for chunk in reply.iter_content(2**16):
                bar.update(file.write(chunk))


def _version_file(part: Path) -> Path:
    return part.with_suffix(".version")


def _matches(file: Path, checksum: str | None) -> bool:
    if not checksum:
        return True
    algorithm, _, expected = checksum.partition(":")
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest() == expected


def install(
    downloads: Sequence[Download], folder: Path, check: Callable[[Path], object], mirror: str = ""
) -> None:
    """Fills an empty `folder`, once `check` has accepted a local copy of what it will hold."""
    nearby = default_data_dir() if as_url(folder) else folder.parent
    kept = nearby / f".{folder.name}.downloads"  # It outlasts an interruption.
    files = [fetch(download, kept, mirror) for download in downloads]
    staged = kept / "unpacked" / folder.name
    shutil.rmtree(staged, ignore_errors=True)  # A kill may have left it.
    staged.mkdir(parents=True)
    try:
        for file in files:
            _unpack(file, staged)
        check(staged)
        _publish(staged, folder)
    finally:
        shutil.rmtree(staged.parent)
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
    if url := as_url(folder):
        write_bytes(folder / UNFINISHED_MARK, b"")
        url.fs.put(f"{staged}/", url.path, recursive=True)
        (folder / UNFINISHED_MARK).unlink()
    else:
        for name in listed(folder):  # Such as .DS_Store, in a folder made by hand.
            (folder / name).replace(staged / name)
        staged.replace(folder)
