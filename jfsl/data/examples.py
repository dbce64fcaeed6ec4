"""What an example can be: a file, a part of one, or an image in memory."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jfsl.data import images
from jfsl.data.images import UnreadableImage
from jfsl.runtime.hashing import digest
from jfsl.storage.paths import file_stamp

MAX_FILE_BYTES = 2_000_000_000
Content = bytes | Image.Image | np.ndarray


@dataclasses.dataclass(frozen=True)
class Container:
    """A file of many images: an array, an archive or records."""

    name: str
    stamp: str  # See `file_stamp`.
    read: Callable[[Any], Content]

    @classmethod
    def of(cls, file: Path, read: Callable[[Any], Content]) -> "Container":
        return cls(str(file.absolute()), file_stamp(file), read)


@dataclasses.dataclass(slots=True)
class Member:
    container: Container
    place: Any

    def __str__(self) -> str:
        return f"{self.container.name}[{self.place}]"


@dataclasses.dataclass(slots=True)
class Crop:
    file: Path
    box: tuple[int | None, ...]  # Left, top, right and bottom, as the bounds of slices.

    def __str__(self) -> str:
        return f"{self.file.absolute()}{self.box}"


@dataclasses.dataclass(slots=True)
class Edited:
    original: Path | Member
    edit: str  # One of `_EDITS`.

    def __str__(self) -> str:
        return f"{self.original} ({self.edit})"


_EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "invert": ImageOps.invert,
    "enlarge": lambda image: image.resize((84, 84), Image.Resampling.LANCZOS),
}
ImageSource = Path | Member | Crop | Edited | Image.Image | np.ndarray


def in_memory(source: ImageSource) -> bool:
    return isinstance(source, Image.Image | np.ndarray)


def describe(source: ImageSource, index: int) -> str:
    return f"image {index}" if in_memory(source) else str(source)


def version(source: Any) -> tuple[str, str]:
    """Where an image lies, and a stamp that changes with it. Neither needs it to be read."""
    if in_memory(source):
        return "", ""
    if isinstance(source, Edited):
        place, stamp = version(source.original)
        return f"{place} ({source.edit})", stamp
    if isinstance(source, Member):
        return str(source), source.container.stamp
    if isinstance(source, Crop):
        return str(source), file_stamp(source.file)
    return str(source.absolute()), file_stamp(source)


def load(source: Any) -> Content:
    if isinstance(source, Edited):
        return load(source.original)
    if isinstance(source, Member):
        return source.container.read(source.place)
    if in_memory(source):
        return source
    file = source.file if isinstance(source, Crop) else source
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UnreadableImage(f"the file is past the limit of {MAX_FILE_BYTES:,} bytes")
    return file.read_bytes()


def content_key(source: ImageSource, content: Content) -> bytes:
    whole = content if isinstance(content, bytes) else np.asarray(images.decode(content))
    key = digest(whole)
    if isinstance(source, Edited):
        return digest(key, source.edit)
    return digest(key, source.box) if isinstance(source, Crop) else key


def decode(source: ImageSource, content: Content, least_side: int | None) -> Image.Image:
    if isinstance(source, Edited):
        return _EDITS[source.edit](images.decode(content))
    if not isinstance(source, Crop):
        return images.decode(content, least_side)
    left, top, right, bottom = source.box
    return images.decode(np.asarray(images.decode(content))[top:bottom, left:right])
