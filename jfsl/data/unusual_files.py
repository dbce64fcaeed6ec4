"""Decodes the files that Pillow refuses or misreads: deep, multi-band or without an end."""

import io
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from jfsl.data.tones import eight_bits

CheckSize = Callable[[int, int], None]
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_START, JPEG_START, JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # In a JPEG's compressed data.
_PROGRESSIVE, _SCAN, _BETWEEN_SCANS = 0xC2, 0xDA, (0xC4, 0xDA, 0xDB, 0xDD)
_WHITE_IS_ZERO, _GREY, _RGB, _ALPHAS = 0, 1, 2, (1, 2)


def tiff(data: bytes, check_size: CheckSize) -> Image.Image | None:
    """Leaves one plain 8-bit page to Pillow. Up to three grey pages are channels."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        first: Any = file.pages.first
        check_size(first.imagewidth, first.imagelength)
        # Smaller pages are previews, or the levels of a pyramid.
        pages: list[Any] = [page for page in file.pages if page.size >= first.size]
        bands, colours = first.samplesperpixel, 3 if first.photometric == _RGB else 1
        has_alpha = bool(first.extrasamples) and first.extrasamples[-1] in _ALPHAS
        if len(pages) > 1 and (len(pages) > 3 or bands > 1 or pages[-1].shape != first.shape):
            raise ValueError(f"it holds {len(pages)} pages; save the one that you mean on its own")
        plain = first.bitspersample <= 8 and bands == colours + has_alpha and len(pages) == 1
        if plain or first.photometric not in (_WHITE_IS_ZERO, _GREY, _RGB):
            return None
        if bands > 4:
            raise ValueError(f"it has {bands} bands of {first.dtype}; save three of them as RGB")
        planes = (np.moveaxis(p.asarray(squeeze=False)[:, 0], 0, 2) for p in pages)
        pixels = np.dstack([plane.reshape(*plane.shape[:2], -1) for plane in planes])
        image = _picture(pixels, has_alpha, first.bitspersample)
        if first.photometric == _WHITE_IS_ZERO:
            image = image.point(lambda value: 255 - value)
        image.info["icc_profile"] = first.iccprofile
        image.getexif()[ExifTags.Base.Orientation] = int(first.tags.valueof("Orientation", 1))
        return image


def is_deep_colour_png(data: bytes) -> bool:
    """Pillow keeps only the upper 8 of their 16 bits, where a 12-bit camera has next to nothing."""
    return data.startswith(PNG_START) and data[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")


def png(data: bytes, check_size: CheckSize) -> Image.Image:
    """Reads only the pixels, however large the metadata."""
    import imagecodecs

    check_size(*struct.unpack(">II", data[16:24]))
    pixels = np.atleast_3d(imagecodecs.png_decode(data))
    return _picture(pixels, has_alpha=pixels.shape[2] in (2, 4))


def _picture(pixels: np.ndarray, has_alpha: bool, bits: int = 0) -> Image.Image:
    colours = eight_bits(pixels[..., : min(pixels.shape[2] - has_alpha, 3)], bits)
    if colours.shape[2] == 2:
        colours = np.pad(colours, ((0, 0), (0, 0), (0, 1)))
    image = Image.fromarray(colours[..., 0] if colours.shape[2] == 1 else colours)
    if has_alpha:
        image.putalpha(Image.fromarray(eight_bits(pixels[..., -1], bits)))
    return image


def unterminated_jpeg(data: bytes, load: Callable[[bytes], Image.Image]) -> Image.Image:
    """Some phones leave the end marker out. If no row is missing, what follows changes nothing."""
    data = data[: _end_of_scans(data)]
    first, second = (load(data + filler * 64 + JPEG_END) for filler in (b"\x55", b"\xc9"))
    if first.tobytes() != second.tobytes():
        raise ValueError("the file is cut short")
    return first


def _end_of_scans(data: bytes) -> int:
    place, progressive, components = 2, False, 0
    while place + 10 < len(data):
        marker, length = struct.unpack_from(">xBH", data, place)
        if marker in (0xC0, 0xC1, _PROGRESSIVE):
            progressive, components = marker == _PROGRESSIVE, data[place + 9]
        more_scans = progressive or data[place + 4] < components
        place += 2 + length
        if marker == _SCAN:
            found = _MARKER.search(data, place)
            place = found.start() if found else len(data)
            if not (found and more_scans and found[0][1] in _BETWEEN_SCANS):
                return place
    return len(data)
