"""Training input. A batch is a function of the seed and its step alone, so runs resume exactly."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8
from PIL import Image

from jfsl import cluster, runtime
from jfsl.data import examples
from jfsl.data.dataset import Dataset
from jfsl.data.episodes import Setting
from jfsl.data.images import View
from jfsl.features.pixels import Pixels, named_failure

_JITTER = 0.4
_LUMA = (0.299, 0.587, 0.114)


class HostBatch(NamedTuple):
    """This process's part of each episode's images, and every label."""

    pixels: UInt8[np.ndarray, "episode image size size 3"]
    labels: Int[np.ndarray, "episode all"]


class Batches:
    """Episodes of a setting, or with no setting plain batches from shuffled epochs."""

    def __init__(
        self,
        dataset: Dataset,
        view: View,
        train: Any,
        seed: int,
        setting: Setting | None,
        episodes: int,
    ) -> None:
        self._sources, self._view, self._seed = dataset.examples, view, seed
        self._setting, self._episodes, self._crops = setting, episodes, train.augment
        # Each quarter turn of a class counts as a class of its own.
        self._sizes = np.tile(dataset.sizes, 4 if train.rotations else 1)
        self._labels = np.repeat(np.arange(len(self._sizes), dtype=np.int32), self._sizes)
        shuffled = grain.MapDataset.range(len(self._labels)).shuffle(seed % 2**32).repeat()
        self._plain = shuffled.batch(train.batch_size)
        self._pixels = None if train.augment else Pixels(self._sources, view)

    def __getitem__(self, step: int) -> HostBatch:
        if self._setting:
            numbers = range(step * self._episodes, (step + 1) * self._episodes)
            # The test's episodes take the seed itself.
            drawn = self._setting.sample(self._sizes, self._seed + 2**32, numbers)
            rows = np.hstack([drawn.support, drawn.queries])
            labels = np.hstack([drawn.support_labels, drawn.query_labels])
        else:
            rows = np.asarray(self._plain[step])[None]
            labels = self._labels[rows]
        # Every device gets as many images, with the last one repeated. The step drops the repeats.
        padded = np.arange(-(-rows.shape[1] // jax.device_count()) * jax.device_count())
        places = np.split(padded.clip(max=rows.shape[1] - 1), cluster.size())[cluster.index()]
        turns, own = np.divmod(rows[:, places], len(self._sources))
        if self._pixels:
            pixels = self._pixels[own.ravel()].reshape(*own.shape, self._view.size, -1, 3)
        else:
            pixels = np.array([[self._cropped(row, step) for row in each] for each in own.tolist()])
        for turn in range(1, 4):
            pixels[turns == turn] = np.rot90(pixels[turns == turn], turn, (1, 2))
        return HostBatch(pixels, labels)

    def steps(self, numbers: range) -> Iterator[HostBatch]:
        """Prepares batches in threads, ahead of the device."""
        threads = 1 if self._pixels and self._pixels.in_memory else runtime.cores()
        steps = grain.MapDataset.range(numbers.start, numbers.stop).map(self.__getitem__)
        return iter(steps.to_iter_dataset(grain.ReadOptions(threads, 2 * threads)))

    def _cropped(self, row: int, step: int) -> np.ndarray:
        source, size = self._sources[row], self._view.size
        with named_failure(source, row):
            image = examples.decode(source, examples.load(source), None)
        box = random_box(np.random.default_rng([self._seed, step, row]), *image.size)
        return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box))


def random_box(
    rng: np.random.Generator, width: int, height: int
) -> tuple[float, float, float, float]:
    """From 8% to all of the area, at an aspect from 3:4 to 4:3. Ten misses give the centre."""
    for _ in range(10):
        area, aspect = width * height * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
        w, h = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if w <= width and h <= height:
            left, top = rng.uniform(0, width - w), rng.uniform(0, height - h)
            return left, top, left + w, top + h
    w, h = min(width, height * 4 / 3), min(height, width * 4 / 3)
    return (width - w) / 2, (height - h) / 2, (width + w) / 2, (height + h) / 2


def jitter(key: PRNGKeyArray, pixels: Float[Array, "image size size 3"]) -> Array:
    """Random colours and flips. They run on the device, and leave the host only to decode."""
    first, second = jax.random.split(key)
    factors = 1 + _JITTER * jax.random.uniform(first, (3, len(pixels), 1, 1, 1), minval=-1)
    flipped = jax.random.bernoulli(second, shape=(len(pixels), 1, 1, 1))
    return enhance(jnp.where(flipped, pixels[:, :, ::-1], pixels), *factors)


def enhance(x: Array, brightness: Array, contrast: Array, colour: Array) -> Array:
    """Pillow's three enhancements, on a scale of 255."""

    def blend(start: Array | int, x: Array, factor: Array) -> Array:
        return jnp.clip(start + factor * (x - start), 0, 255)

    def grey(x: Array) -> Array:
        return (x * jnp.array(_LUMA)).sum(-1, keepdims=True)

    x = blend(0, x, brightness)
    x = blend(grey(x).mean((1, 2), keepdims=True), x, contrast)
    return blend(grey(x), x, colour)
