"""Brings pixels of any depth, colour space or transparency to 8-bit sRGB."""

import functools
import io

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageCms

_DEPTHS = (8, 10, 12, 14, 16)  # What cameras and scanners put into 16 bits.
_NARROW = 1 / 3  # Values that span less of their depth's range than this are stretched.
_OUTLIERS = 0.001  # Such as hot pixels.
_NEARLY_WHITE = 240


def eight_bits(pixels: np.ndarray, declared_bits: int = 0) -> UInt8[np.ndarray, "..."]:
    """Scales by the declared depth or, as 16 bits seldom say how many are used, by the values."""
    if pixels.dtype == np.uint8 and declared_bits in (0, 8):
        return pixels
    if declared_bits not in (0, 8 * pixels.itemsize):
        black, white = 0.0, 2.0**declared_bits - 1
    else:
        black, white = _range(pixels)
    scaled = (pixels.astype(np.float32) - black) * np.float32(255 / (white - black))
    return np.rint(np.nan_to_num(scaled, copy=False).clip(0, 255)).astype(np.uint8)


def _range(pixels: np.ndarray) -> tuple[float, float]:
    step = max(int((pixels.size / 10**6) ** 0.5), 1)
    sample = pixels[::step, ::step]
    if not (sample := sample[np.isfinite(sample)]).size:
        raise ValueError("none of its pixels is finite")
    if pixels.dtype.kind == "u" and sample.max() < 2**16 and not (sample % 257).any():
        return 0, 65535  # It was widened from 8 bits.
    low, high = map(float, np.quantile(sample, (_OUTLIERS, 1 - _OUTLIERS)))
    if pixels.dtype.kind == "f" and low > -0.05 and high < 1.05:
        return 0, 1
    white = next((2.0**bits - 1 for bits in _DEPTHS if high < 2**bits), 0)
    if white and low >= 0 and (white == 255 or high == low or high - low >= _NARROW * white):
        return 0, white
    return low, max(high, low + 1e-6)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        pixels, clear = np.asarray(image), image.info.get("transparency")
        grey = eight_bits(pixels)
        image = Image.fromarray(grey if clear is None else np.where(pixels == clear, 255, grey))
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = _flattened(image.convert("RGBA"))
    elif image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _flattened(image: Image.Image) -> Image.Image:
    """Lays it on white, or on black if it is a white drawing, which would vanish."""

    def on(ground: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, ground), image).convert("RGB")

    flat = on("white")
    return on("black") if np.min(flat.getextrema()) >= _NEARLY_WHITE else flat


@functools.lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Nothing for sRGB itself, or for a profile that is damaged or is for other channels."""
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in (own.profile.profile_description or "").lower():
            return None
        # Without its cache of one pixel, threads can share a transform.
        flags = ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(
            own, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except (OSError, ImageCms.PyCMSError):
        return None
