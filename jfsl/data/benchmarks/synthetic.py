"""A built-in synthetic dataset: invented characters, each written by many unsteady hands."""

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

from jfsl.data.dataset import Dataset

CLASSES, IMAGES_PER_CLASS, SIDE = 50, 30, 128


def glyphs() -> Dataset:
    classes = {}
    for number in range(CLASSES):
        rng = np.random.default_rng(number)
        strokes = rng.uniform(-1, 1, (rng.integers(2, 5), 4, 2))
        classes[f"glyph{number:02}"] = {
            str(i): _write(strokes, rng) for i in range(IMAGES_PER_CLASS)
        }
    return Dataset("synthetic", classes, layout="invented characters, drawn on the spot")


def _write(strokes: Float[np.ndarray, "stroke 4 2"], rng: np.random.Generator) -> Image.Image:
    """Draws cubic Bézier strokes with a tremor, a slant, and a pen and paper of their own."""
    slant = np.eye(2) + rng.normal(0, 0.1, (2, 2))
    controls = (strokes + rng.normal(0, 0.08, strokes.shape)) @ slant + rng.normal(0, 0.06, 2)
    t = np.linspace(0, 1, 24)[:, None]
    bernstein = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    paper, ink = (tuple(rng.integers(low, low + 50, 3).tolist()) for low in (205, 0))
    image = Image.new("RGB", (2 * SIDE, 2 * SIDE), paper)
    width = int(rng.integers(5, 11))
    for curve in SIDE * (1 + 0.75 * bernstein @ controls):
        ImageDraw.Draw(image).line(curve.ravel().tolist(), ink, width, joint="curve")
    return image.reduce(2)
