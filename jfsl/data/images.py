"""Turns files, Pillow images and arrays into the pixels that an extractor sees."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from jaxtyping import UInt8
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from jfsl import storage
from jfsl.errors import InputError

MAX_PIXELS = 250_000_000  # The largest phone sensors have 200 million.
MAX_ASPECT_RATIO = 1000
# Pillow opens more, but some of its plugins start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "AVIF", "HEIF", "JPEG2000")
_JPEG_START, _JPEG_END, _PNG_END = b"\xff\xd8\xff", b"\xff\xd9", b"IEND\xaeB`\x82"

pillow_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class UnreadableImage(InputError):
    """Says why one image cannot be decoded. Callers add which image it is."""


@dataclasses.dataclass(frozen=True)
class View:
    """How an image becomes a square of `size` pixels.

    Its shorter side is scaled to `resize` and the centre is cropped. With `resize=None` the whole
    image is squeezed into the square: by Pillow or, if `aligned`, as Meta-Dataset does it, with
    aligned corners and no antialiasing. With `crop_first`, only the centre is scaled, which takes
    two fifths less time, and moves about one value in 600 by one level.
    """

    size: int = 224
    resize: int | None = 256
    aligned: bool = False
    crop_first: bool = False

    @property
    def least_side(self) -> int | None:
        """How far decoding may shrink an image. The papers' protocols stay exact."""
        return 2 * self.size if self.resize is None and not self.aligned else None

    def __call__(self, image: Image.Image) -> UInt8[np.ndarray, "size size 3"]:
        if self.resize is None and self.aligned:
            return _resize_aligned(np.asarray(image), self.size)
        if self.resize is None:
            return np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR))
        width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        left, top = (round((side - self.size) / 2) for side in (width, height))
        box = (left, top, left + self.size, top + self.size)
        if self.crop_first and self.size <= self.resize:
            edges = zip(box, image.size * 2, (width, height) * 2, strict=True)
            source: Any = tuple(edge * old / new for edge, old, new in edges)
            return np.asarray(image.resize((self.size,) * 2, Image.Resampling.BILINEAR, source))
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR).crop(box))


def _resize_aligned(pixels: np.ndarray, size: int) -> UInt8[np.ndarray, "size size 3"]:
    for _axis in range(2):
        places = np.linspace(0, len(pixels) - 1, size)
        below, above = (pixels[rounded(places).astype(int)] for rounded in (np.floor, np.ceil))
        share = (places % 1).astype(np.float32)[:, None, None]
        pixels = (below * (1 - share) + above * share).swapaxes(0, 1)
    return np.rint(pixels).astype(np.uint8)


def decode(source: bytes | Image.Image | np.ndarray, least_side: int | None = None) -> Image.Image:
    """Decodes an image to upright RGB. A JPEG may shrink to `least_side`, which is much faster."""
    with _explained():
        if isinstance(source, np.ndarray | Image.Image):
            image = _from_array(source) if isinstance(source, np.ndarray) else source
            _check_size(image)
            return _to_rgb(ImageOps.exif_transpose(image))
        image = _open(source)
        if least_side:
            image.draft(None, (least_side, least_side))
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)


def check(data: bytes) -> None:
    """Finds empty, truncated and foreign files, mostly without decoding them."""
    # Pillow parses a JPEG's header in Python, so no number of threads would make that faster.
    if data.startswith(_JPEG_START) and data.endswith(_JPEG_END):
        return
    with _explained():
        image = _open(data)
        # HEIF is slow to decode, so a damaged one is only found when its turn comes.
        if image.format != "HEIF" and not data.endswith(_PNG_END):
            image.draft(None, (1, 1))
            image.load()


def looks_like_image(path: Path) -> bool:
    """Whether a file's header is an image's, whatever its name says."""
    try:
        with _explained(), storage.open_ranges(path) as file, Image.open(file, formats=FORMATS):
            return True
    except UnreadableImage:
        return False


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableImage("not an image in a supported format") from None
    except Exception as error:  # Decoders raise many types on damaged data.
        raise UnreadableImage(getattr(error, "strerror", None) or str(error).strip()) from error


def _open(data: bytes) -> Image.Image:
    if not data:
        raise ValueError("the file is empty")
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    _check_size(image)
    return image


def _check_size(image: Image.Image) -> None:
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} × {height} is past the limit of {MAX_PIXELS:,} pixels")
    if not 0 < max(image.size) <= MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"{width} × {height} is past the aspect limit of {MAX_ASPECT_RATIO}:1")


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)):
        raise ValueError(f"expected (height, width) or (height, width, 1–4), got {pixels.shape}")
    if pixels.dtype == np.uint8:
        return Image.fromarray(pixels)
    sixteen_bit = pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2
    white = 65535 if sixteen_bit else 255 if pixels.dtype.kind in "iu" else 1
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise ValueError(
            f"{pixels.dtype} pixels must lie in [0, {white}], not [{pixels.min()}, {pixels.max()}]"
        )
    return Image.fromarray(np.rint(pixels * np.float32(255 / white)).astype(np.uint8))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip these at 255. It reads 16-bit PGM files into its 32-bit mode.
        pixels = np.asarray(image)
        if pixels.min() < 0 or pixels.max() > 65535:
            raise ValueError("its pixels need more than 16 bits; save it with 8 or 16")
        if "transparency" in image.info:
            pixels = np.where(pixels == image.info["transparency"], 65535, pixels)
        image = _from_array(pixels.astype(np.uint16))
    elif image.mode == "F":
        image = _from_array(np.asarray(image))
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
