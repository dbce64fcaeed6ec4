"""Opens an .npz without reading its tables, which may be larger than the memory."""

import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from jfsl.errors import InputError
from jfsl.storage.files import cached_copy, local_copy
from jfsl.storage.rows import ArrayFile

DAMAGED = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)
MAX_UNPACKED_BYTES = 200 * 10**9
_SMALL_BYTES = 64 * 2**20


def open_npz(path: Path) -> dict[str, np.ndarray | ArrayFile]:
    """Small arrays are read. Large tables stay on disk, unpacked into the cache if need be."""
    file = local_copy(path)
    if not zipfile.is_zipfile(file):
        raise InputError(f"{path} is not a complete .npz file.")
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it is past the limit of {MAX_UNPACKED_BYTES:,} bytes")
            return {e.filename.removesuffix(".npy"): _open(file, archive, e) for e in entries}
    except DAMAGED as error:
        raise InputError(
            f"Cannot read {path}, which must hold only arrays of numbers or text: {error}"
        ) from error


def _open(file: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray | ArrayFile:
    with archive.open(entry) as member:
        shape, by_columns, _ = ArrayFile.header(member)
        member.seek(0)
        if (
            entry.file_size < _SMALL_BYTES
            or len(shape) != 2
            or by_columns
            or "labels" in entry.filename
        ):
            return np.lib.format.read_array(member)
        if entry.compress_type == zipfile.ZIP_STORED:
            return ArrayFile.open(file, _data_offset(file, entry))
    version = f"{file.absolute()} {file.stat().st_mtime_ns} {entry.CRC} {entry.filename}"
    return ArrayFile.open(cached_copy(version, "table.npy", lambda: archive.open(entry)))


def _data_offset(file: Path, entry: zipfile.ZipInfo) -> int:
    """A member's data follows a header of 30 bytes, which ends with two more lengths to skip."""
    with file.open("rb") as stream:
        stream.seek(entry.header_offset + 26)
        return entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
