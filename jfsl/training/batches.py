"""Training input. A batch is a function of the seed and its step alone, so runs resume exactly."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import grain
import jax
import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

from jfsl.data import examples
from jfsl.data.images import random_box
from jfsl.features.pixels import Pixels, named_failure
from jfsl.runtime import cluster, devices, host
from jfsl.training.plan import Training

_STEPS_PER_CALL, _BYTES_PER_CALL = 25, 32 * 2**20


class HostBatch(NamedTuple):
    """This process's part of each episode's images, and every label."""

    pixels: UInt8[np.ndarray, "episode image size size 3"]
    labels: Int[np.ndarray, "episode all"]


class Batches:
    """A training's episodes, or else plain batches from shuffled epochs of one domain at a time."""

    def __init__(self, training: Training) -> None:
        train, domains = training.options, training.parts["train"]
        self._training, self._view, self._seed = training, training.recipe.view, training.seed
        self._sources = [example for domain in domains for example in domain.examples]
        # Each quarter turn of a class counts as a class of its own.
        self._sizes = np.tile(np.concatenate([domain.sizes for domain in domains]), training.turns)
        self._labels = np.repeat(np.arange(len(self._sizes), dtype=np.int32), self._sizes)
        self._counts = [int(domain.sizes.sum()) for domain in domains]
        orders = (grain.MapDataset.range(training.turns * count) for count in self._counts)
        self._epochs = [
            o.shuffle(self._seed % 2**32).repeat().batch(train.batch_size) for o in orders
        ]
        crops = train.augment and not training.method.in_bank
        self._pixels = None if crops else Pixels(self._sources, self._view)
        self._kept: dict[int, Image.Image] = {}
        # Beside a CPU's own steps, decoding costs next to nothing.
        self._room = 0 if devices.on_cpu() else host.free_memory() // 4 // jax.process_count()

    def steps_per_call(self, first: int) -> int:
        """How many steps to send at once. An accelerator takes a small one faster than Python."""
        if devices.on_cpu():
            return 1
        training, size = self._training, self[first].pixels.nbytes * cluster.size()
        even = math.gcd(first, training.steps, training.steps_between_checks)
        most = min(max(_BYTES_PER_CALL // size, 1), _STEPS_PER_CALL)
        return max(count for count in range(1, most + 1) if even % count == 0)

    def __getitem__(self, step: int) -> HostBatch:
        return self.take(step, 1)

    def take(self, first: int, count: int) -> HostBatch:
        """The episodes of these steps, one after another."""
        steps = range(first, first + count)
        if self._training.method.episodic:
            rows, labels = self._episodes(steps)
        else:
            rows, labels = map(np.vstack, zip(*map(self._plain, steps), strict=True))
        # Every device gets as many images, with the last one repeated. The step drops the repeats.
        padded = np.arange(-(-rows.shape[1] // jax.device_count()) * jax.device_count())
        places = np.split(padded.clip(max=rows.shape[1] - 1), cluster.size())[cluster.index()]
        turns, own = np.divmod(rows[:, places], len(self._sources))
        if self._pixels:
            pixels = self._pixels[own.ravel()]
        else:
            members = np.tile(places % self._training.recipe.members, len(own))
            numbers = np.repeat(steps, own.size // count)
            pixels = self._cropped(np.column_stack([numbers, own.ravel(), members]).tolist())
        pixels = pixels.reshape(*own.shape, *pixels.shape[1:])
        for turn in range(1, self._training.turns):
            pixels[turns == turn] = np.rot90(pixels[turns == turn], turn, (1, 2))
        return HostBatch(pixels, labels)

    def steps[Sent](
        self, first: int, count: int, send: Callable[[HostBatch], Sent]
    ) -> Iterator[Sent]:
        """Prepares and sends `count` steps at a time, in threads ahead of the device."""
        threads = 1 if self._pixels and self._pixels.in_memory else host.cores()
        starts = range(first, self._training.steps, count)
        batches = host.in_threads(lambda start: self.take(start, count), starts, threads)
        return host.prefetched(map(send, batches))

    def _episodes(self, steps: range) -> tuple[np.ndarray, np.ndarray]:
        count = self._training.method.episodes_per_step
        # The test's episodes take the seed itself.
        drawn = self._training.setting.sample(
            self._sizes, self._seed + 2**32, range(steps.start * count, steps.stop * count)
        )
        rows = np.hstack([drawn.support, drawn.queries])
        return rows, np.hstack([drawn.support_labels, drawn.query_labels])

    def _plain(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        domain = np.random.default_rng([self._seed, step]).integers(len(self._counts))
        turns, own = np.divmod(self._epochs[domain][step], self._counts[domain])
        rows = turns * len(self._sources) + sum(self._counts[:domain]) + own
        rows = rows.repeat(self._training.recipe.members)[None]
        return rows, self._labels[rows]

    def _cropped(self, crops: list[list[int]]) -> np.ndarray:
        """Takes each crop's step, row and member of an ensemble. Those share a decoded image."""
        size, decoded = self._view.size, functools.lru_cache(1)(self._decoded)
        pixels = np.empty((len(crops), size, size, 3), np.uint8)
        for crop, (step, row, member) in zip(pixels, crops, strict=True):
            image = decoded(row)
            box = random_box(np.random.default_rng([self._seed, step, row, member]), *image.size)
            crop[:] = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box))
        return pixels

    def _decoded(self, row: int) -> Image.Image:
        """Keeps images for later epochs while there is room."""
        if (image := self._kept.get(row)) is None:
            with named_failure(source := self._sources[row], row):
                image = examples.decode(source, examples.load(source), None)
            if self._room > 0:
                self._kept[row] = image
                self._room -= 4 * image.width * image.height
        return image
