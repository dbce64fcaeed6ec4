"""Turns files, Pillow images and arrays into the pixels that an extractor sees."""

import contextlib
import dataclasses
import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, UnidentifiedImageError
from pillow_heif import HeifImageFile

from jfsl.data import tones, unusual_files
from jfsl.data.unusual_files import JPEG_END, JPEG_START, PNG_START, TIFF_STARTS
from jfsl.errors import InputError
from jfsl.storage.paths import open_ranges

MAX_PIXELS = 250_000_000  # The largest phone sensors have 200 million.
MAX_ASPECT_RATIO = 1000
# Pillow opens more, but some of its plugins start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "AVIF", "JPEG2000")
_PNG_END = b"IEND\xaeB`\x82"
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(InputError):
    """Says why one image cannot be decoded. Callers add which image it is."""


@dataclasses.dataclass(frozen=True)
class View:
    """How an image becomes a square of `size` pixels.

    Its shorter side is scaled to `resize` and the centre is cropped. With `resize=None` the whole
    image is squeezed into the square: by Pillow or, if `aligned`, as Meta-Dataset does it, with
    aligned corners and no antialiasing. With `crop_first`, only the centre is scaled, which takes
    two fifths less time, and moves about one value in 600 by one level.

    Attributes:
        resample: Pillow's filter: 2 is bilinear, and 3 bicubic.
        squeezed: Whether both sides are scaled to `resize`, whatever the aspect.
        rounds_down: Whether an odd margin is split as `transformers` does it, not as torchvision.
        augmentation: If not 0, the number of a random crop of 50% to 100% that may be mirrored.
    """

    size: int = 224
    resize: int | None = 256
    aligned: bool = False
    crop_first: bool = False
    resample: int = 2
    squeezed: bool = False
    rounds_down: bool = False
    augmentation: int = 0

    def at(self, size: int) -> "View":
        """The same view with another number of pixels."""
        resize = self.resize and round(self.resize * size / self.size)
        return dataclasses.replace(self, size=size, resize=resize)

    @property
    def least_side(self) -> int | None:
        """How far decoding may shrink an image. The papers' protocols stay exact."""
        return 2 * self.size if self.resize is None and not self.aligned else None

    def __call__(self, image: Image.Image) -> UInt8[np.ndarray, "size size 3"]:
        square = self.size, self.size
        if self.augmentation:
            # Seeded by the pixels, so that a copy of an image gets the same views.
            rng = np.random.default_rng([self.augmentation, zlib.crc32(image.tobytes())])
            box = random_box(rng, *image.size, least=0.5)
            pixels = np.asarray(image.resize(square, Image.Resampling.BICUBIC, box))
            return pixels[:, ::-1] if rng.random() < 0.5 else pixels
        if self.resize is None and self.aligned:
            return _resize_aligned(np.asarray(image), self.size)
        if self.resize is None:
            return np.asarray(image.resize(square, self.resample))
        sides = square if self.squeezed else image.size
        width, height = (int(self.resize * side / min(sides)) for side in sides)
        rounded = math.floor if self.rounds_down else round
        left, top = (rounded((side - self.size) / 2) for side in (width, height))
        box = (left, top, left + self.size, top + self.size)
        if self.crop_first and self.size <= self.resize:
            edges = zip(box, image.size * 2, (width, height) * 2, strict=True)
            source: Any = tuple(edge * old / new for edge, old, new in edges)
            return np.asarray(image.resize(square, self.resample, source))
        return np.asarray(image.resize((width, height), self.resample).crop(box))


def random_box(
    rng: np.random.Generator, width: int, height: int, least: float = 0.08
) -> tuple[float, float, float, float]:
    """A share of the area from `least` up, at an aspect from 3:4 to 4:3, or else the centre."""
    for _ in range(10):
        area, aspect = width * height * rng.uniform(least, 1), (4 / 3) ** rng.uniform(-1, 1)
        w, h = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if w <= width and h <= height:
            left, top = rng.uniform(0, width - w), rng.uniform(0, height - h)
            return left, top, left + w, top + h
    w, h = min(width, height * 4 / 3), min(height, width * 4 / 3)
    return (width - w) / 2, (height - h) / 2, (width + w) / 2, (height + h) / 2


def _resize_aligned(pixels: np.ndarray, size: int) -> UInt8[np.ndarray, "size size 3"]:
    for _axis in range(2):
        places = np.linspace(0, len(pixels) - 1, size)
        below, above = (pixels[rounded(places).astype(int)] for rounded in (np.floor, np.ceil))
        share = (places % 1).astype(np.float32)[:, None, None]
        pixels = (below * (1 - share) + above * share).swapaxes(0, 1)
    return np.rint(pixels).astype(np.uint8)


def decode(source: bytes | Image.Image | np.ndarray, least_side: int | None = None) -> Image.Image:
    """Decodes an image to upright sRGB. A JPEG may shrink to `least_side`, which is much faster."""
    with _explained():
        if isinstance(source, np.ndarray):
            image = _from_array(source)
        else:
            image = _from_file(source, least_side) if isinstance(source, bytes) else _loaded(source)
        _check_size(*image.size)
        return tones.to_rgb(_upright(image))


def decoded_size(data: bytes, least_side: int | None) -> tuple[int, int] | None:
    """The size that a file would shrink to as it is decoded. It reads only the header."""
    with contextlib.suppress(Exception):  # Another decoder takes it whole, or says what is wrong.
        image = _open(io.BytesIO(data))
        if least_side:
            image.draft(None, (least_side, least_side))
        return image.size
    return None


def check(data: bytes) -> None:
    """Finds empty, truncated and foreign files, mostly without decoding them."""
    # Pillow parses a JPEG's header in Python, so no number of threads would make that faster.
    if data.startswith(JPEG_START) and data.endswith(JPEG_END):
        return
    with _explained():
        if data.startswith(PNG_START) and data.endswith(_PNG_END):
            _check_limits(*struct.unpack(">II", data[16:24]))
        elif data[8:12] in _HEIF_BRANDS:  # It is slow to decode, so damage waits for its turn.
            _open(io.BytesIO(data))
        else:
            _from_file(data, 1)


def looks_like_image(path: Path) -> bool:
    """Whether a file's header is an image's, whatever its name says."""
    try:
        with _explained(), open_ranges(path) as file:
            return file.read(4) in TIFF_STARTS or bool(_open(file, limited=False))
    except UnreadableImage as error:
        return isinstance(error.__cause__, Image.DecompressionBombError)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableImage("not an image in a supported format") from None
    except Image.DecompressionBombError as error:
        raise UnreadableImage(_past_pillows_limit()) from error
    except Exception as error:  # Decoders raise many types on damaged data.
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise UnreadableImage(cause) from error


def _from_file(data: bytes, least_side: int | None) -> Image.Image:
    def load(data: bytes) -> Image.Image:
        image = _open(io.BytesIO(data))
        if least_side:
            image.draft(None, (least_side, least_side))
        image.load()
        return image

    if not data:
        raise ValueError("the file is empty")
    if data.startswith(TIFF_STARTS):
        return unusual_files.tiff(data, _check_limits) or load(data)
    if unusual_files.is_deep_colour_png(data):
        return unusual_files.png(data, _check_limits)
    try:
        return load(data)
    except (OSError, ValueError) as error:
        if data.startswith(JPEG_START) and isinstance(error, OSError):
            return unusual_files.unterminated_jpeg(data, load)
        if data.startswith(PNG_START) and "MAX_TEXT" in str(error):
            return unusual_files.png(data, _check_limits)
        raise


def _open(file: IO[bytes], limited: bool = True) -> Image.Image:
    file.seek(0)
    brand = file.read(12)[8:]
    file.seek(0)
    try:
        image: Image.Image = Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        if brand not in _HEIF_BRANDS:
            raise
        file.seek(0)
        image = HeifImageFile(file)  # Registering it with Pillow would change the whole process.
    if limited:
        _check_limits(*image.size)
    return image


def _loaded(image: Image.Image) -> Image.Image:
    if getattr(image, "tile", None) and not getattr(image, "fp", True):
        raise ValueError("its file was closed before its pixels were loaded; call load() first")
    image.load()
    return image


def _upright(image: Image.Image) -> Image.Image:
    try:
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # Such EXIF names no orientation.
        return image
    return image if turn is None else image.transpose(turn)


def _check_limits(width: int, height: int) -> None:
    """For files, the process's own limit holds too. Pillow refuses at twice its setting."""
    _check_size(width, height)
    if width * height > 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):
        raise Image.DecompressionBombError


def _past_pillows_limit() -> str:
    if (limit := 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)) >= MAX_PIXELS:
        return f"it is past the limit of {MAX_PIXELS:,} pixels"
    return f"it is past the limit of {limit:,} pixels; raise PIL.Image.MAX_IMAGE_PIXELS to read it"


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} × {height} is past the limit of {MAX_PIXELS:,} pixels")
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"{width} × {height} is past the aspect limit of {MAX_ASPECT_RATIO}:1")


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)):
        raise ValueError(f"expected (height, width) or (height, width, 1–4), got {pixels.shape}")
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return Image.fromarray(tones.eight_bits(pixels))
    white = 255 if pixels.dtype.kind in "iu" else 1
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise ValueError(
            f"{pixels.dtype} pixels must lie in [0, {white}], not [{pixels.min()}, {pixels.max()}]"
        )
    return Image.fromarray(np.rint(pixels * np.float32(255 / white)).astype(np.uint8))
