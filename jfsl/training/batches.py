"""Training input. A batch is a function of the seed and its step alone, so runs resume exactly."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import grain
import jax
import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

from jfsl.data import examples
from jfsl.features.pixels import Pixels, named_failure
from jfsl.runtime import cluster, host
from jfsl.training.augmentation import random_box
from jfsl.training.course import Course

Sent = TypeVar("Sent")


class HostBatch(NamedTuple):
    """This process's part of each episode's images, and every label."""

    pixels: UInt8[np.ndarray, "episode image size size 3"]
    labels: Int[np.ndarray, "episode all"]


class Batches:
    """A course's episodes, or else plain batches from shuffled epochs of one domain at a time."""

    def __init__(self, course: Course) -> None:
        train, domains = course.config.train, course.parts["train"]
        self._course, self._view, self._seed = course, course.recipe.view, course.config.seed
        self._sources = [example for domain in domains for example in domain.examples]
        # Each quarter turn of a class counts as a class of its own.
        self._sizes = np.tile(np.concatenate([domain.sizes for domain in domains]), course.turns)
        self._labels = np.repeat(np.arange(len(self._sizes), dtype=np.int32), self._sizes)
        self._counts = [int(domain.sizes.sum()) for domain in domains]
        orders = (grain.MapDataset.range(course.turns * count) for count in self._counts)
        self._epochs = [
            o.shuffle(self._seed % 2**32).repeat().batch(train.batch_size) for o in orders
        ]
        crops = train.augment and not course.method.in_bank
        self._pixels = None if crops else Pixels(self._sources, self._view)

    def __getitem__(self, step: int) -> HostBatch:
        rows, labels = self._episodes(step) if self._course.method.episodic else self._plain(step)
        # Every device gets as many images, with the last one repeated. The step drops the repeats.
        padded = np.arange(-(-rows.shape[1] // jax.device_count()) * jax.device_count())
        places = np.split(padded.clip(max=rows.shape[1] - 1), cluster.size())[cluster.index()]
        turns, own = np.divmod(rows[:, places], len(self._sources))
        if self._pixels:
            pixels = self._pixels[own.ravel()]
        else:
            members = np.tile(places % self._course.recipe.members, len(own))
            pixels = self._cropped(own.ravel().tolist(), members.tolist(), step)
        pixels = pixels.reshape(*own.shape, *pixels.shape[1:])
        for turn in range(1, self._course.turns):
            pixels[turns == turn] = np.rot90(pixels[turns == turn], turn, (1, 2))
        return HostBatch(pixels, labels)

    def steps(self, first: int, send: Callable[[HostBatch], Sent]) -> Iterator[Sent]:
        """Prepares and sends the batches from this step on, in threads ahead of the device."""
        threads = 1 if self._pixels and self._pixels.in_memory else host.cores()
        steps = grain.MapDataset.range(first, self._course.steps).map(self.__getitem__)
        batches = steps.to_iter_dataset(grain.ReadOptions(threads, 2 * threads))
        return host.prefetched(map(send, batches))

    def _episodes(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        count = self._course.method.episodes_per_step
        # The test's episodes take the seed itself.
        drawn = self._course.setting.sample(
            self._sizes, self._seed + 2**32, range(step * count, (step + 1) * count)
        )
        rows = np.hstack([drawn.support, drawn.queries])
        return rows, np.hstack([drawn.support_labels, drawn.query_labels])

    def _plain(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        domain = np.random.default_rng([self._seed, step]).integers(len(self._counts))
        turns, own = np.divmod(self._epochs[domain][step], self._counts[domain])
        rows = turns * len(self._sources) + sum(self._counts[:domain]) + own
        rows = rows.repeat(self._course.recipe.members)[None]
        return rows, self._labels[rows]

    def _cropped(self, rows: list[int], members: list[int], step: int) -> np.ndarray:
        """The members of an ensemble each get their own crop of an image that is decoded once."""
        size, decoded = self._view.size, None
        pixels = np.empty((len(rows), size, size, 3), np.uint8)
        for crop, row, member in zip(pixels, rows, members, strict=True):
            if row != decoded:
                source, decoded = self._sources[row], row
                with named_failure(source, row):
                    image = examples.decode(source, examples.load(source), None)
            box = random_box(np.random.default_rng([self._seed, step, row, member]), *image.size)
            crop[:] = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box))
        return pixels
