"""Images as people really save them."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from conftest import picture
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jfsl
from jfsl.data import images

pillow_heif.register_heif_opener()  # For saving. jfsl reads without it.
RGB = picture(0, 0, (96, 64))
GREY = RGB.convert("L")
DEEP = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
PALETTE = RGB.quantize(16)


def half_clear():
    pixels = np.array(RGB.convert("RGBA"))
    pixels[:, :48] = 0
    on_white = np.where(pixels[..., 3:] == 0, np.uint8(255), pixels[..., :3])
    return Image.fromarray(pixels), Image.fromarray(on_white)


def clear_palette():
    return Image.fromarray(
        np.where(np.asarray(PALETTE)[..., None] == 3, np.uint8(255), PALETTE.convert("RGB"))
    )


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return {"exif": exif.tobytes()}


SIDEWAYS = RGB.transpose(Image.Transpose.ROTATE_90)
# File name: what is saved, how, the picture that it shows, and the error allowed for lossy formats.
CASES = {
    "grey.png": (GREY, {}, GREY, 0),
    "bits.png": (GREY.convert("1"), {}, GREY.convert("1"), 0),
    "palette.gif": (PALETTE, {}, PALETTE, 0),
    "clear_palette.png": (PALETTE, {"transparency": 3}, clear_palette(), 0),
    "clear.png": (half_clear()[0], {}, half_clear()[1], 0),
    "clear_grey.png": (half_clear()[0].convert("LA"), {}, half_clear()[1].convert("L"), 0),
    "clear.webp": (half_clear()[0], {"lossless": True}, half_clear()[1], 0),
    "cmyk.tiff": (RGB.convert("CMYK"), {}, RGB, 0),
    "cmyk.jpg": (RGB.convert("CMYK"), {"quality": 98}, RGB, 2),
    "deep.png": (DEEP, {}, GREY, 0),
    "deep.tif": (DEEP, {}, GREY, 0),
    "deep.pgm": (DEEP, {}, GREY, 0),
    "float.tif": (Image.fromarray(np.asarray(GREY, np.float32) / 255), {}, GREY, 0),
    "plain.bmp": (RGB, {}, RGB, 0),
    "plain.ppm": (RGB, {}, RGB, 0),
    "plain.heic": (RGB, {"quality": 95}, RGB, 2),
    "plain.avif": (RGB, {"quality": 95}, RGB, 2),
    "UPPER.PNG": (RGB, {}, RGB, 0),
    "wrong.jpg": (RGB, {"format": "PNG"}, RGB, 0),
    "no_extension": (RGB, {"format": "PNG"}, RGB, 0),
    "phone.jpg": (SIDEWAYS, {"quality": 98, **turned(6)}, RGB, 2),
    "phone.heic": (SIDEWAYS, {"quality": 95, **turned(6)}, RGB, 2),
    "phone.tiff": (SIDEWAYS, turned(6), RGB, 0),
    "mirrored.png": (RGB.transpose(Image.Transpose.FLIP_LEFT_RIGHT), turned(2), RGB, 0),
}


def pixels_of(sources, resize=18):
    flat = jfsl.Extractor(
        "pixels", lambda x: 255 * x.reshape(len(x), -1), jfsl.View(16, resize), (0,) * 3, (1,) * 3
    )
    return jfsl.extract(sources, flat)["pixels"]


@pytest.mark.parametrize("resize", [18, None], ids=["sweeps", "classifier"])
@pytest.mark.parametrize("name", CASES)
def test_a_file_gives_the_features_of_its_plain_rgb_picture(tmp_path, name, resize):
    image, options, shown, tolerance = CASES[name]
    image.save(tmp_path / name, **options)
    expected = np.asarray(shown.convert("RGB"))
    with Image.open(tmp_path / name) as opened:
        from_folder, from_pillow, plain = pixels_of([tmp_path, opened, expected], resize)
    assert np.abs(from_folder - plain).mean() <= tolerance
    assert np.abs(from_pillow - plain).mean() <= tolerance


def test_arrays_of_any_usual_type_and_stacking_agree():
    array = np.asarray(RGB)
    same = [array / 255, array.astype(int), array.astype(np.uint16) * 257, RGB]
    np.testing.assert_array_equal(pixels_of(same), pixels_of(np.stack([array] * 4)))
    np.testing.assert_array_equal(pixels_of(np.stack([GREY] * 2)), pixels_of([GREY] * 2))
    with pytest.raises(jfsl.InputError, match=r"image 1: float64 pixels must lie in \[0, 1\]"):
        pixels_of([array, array * 1.0])


@given(st.integers(20, 700), st.integers(20, 700))
def test_the_crop_is_torchvisions(width, height):
    transforms = pytest.importorskip("torchvision.transforms")
    image = picture(0, 0, (width, height))
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(image))
    np.testing.assert_array_equal(jfsl.View()(image), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF"])
def test_a_truncated_file_is_named(tmp_path, kind):
    data = io.BytesIO()
    picture(0, 0, (300, 300)).save(data, kind)
    (tmp_path / "cut.jpg").write_bytes(data.getvalue()[: data.tell() * 2 // 3])
    with pytest.raises(jfsl.InputError, match=r"cut\.jpg: \w"):
        pixels_of(tmp_path)


@pytest.mark.parametrize(("size", "limit"), [((20_000, 20_000), "pixels"), ((90_000, 2), "aspect")])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_past_a_limit_is_refused_from_its_header(tmp_path, size, limit):
    data = io.BytesIO()
    RGB.save(data, "PNG")
    png = data.getvalue()
    header = b"IHDR" + struct.pack(">II", *size) + png[24:29]
    png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    with pytest.raises(images.UnreadableImage, match=f"past the.*{limit}"):
        images.check(png)


@pytest.mark.parametrize("size", [(667, 500), (300, 411), (256, 256), (32, 32), (257, 3000)])
def test_cropping_first_moves_few_values_and_by_one_level(size):
    image = picture(0, 0, size)
    moved = np.abs(jfsl.View(crop_first=True)(image).astype(int) - jfsl.View()(image))
    assert moved.max() <= 1 and moved.mean() < 0.01
