"""Scores a model during training, on held-out classes, through the sweeps' runner."""

import dataclasses
import functools
import math

import numpy as np
from jaxtyping import Array

from jfsl.data.dataset import Dataset
from jfsl.data.samplers.episodes import Episodes
from jfsl.evaluation.loader import Loader
from jfsl.evaluation.padded import PaddedRunners
from jfsl.evaluation.table import FeatureTable
from jfsl.features.pixels import Pixels
from jfsl.learners.trained.base import Model, frozen
from jfsl.models.extractors import normalise
from jfsl.models.state import Weights
from jfsl.runtime import cluster, devices, host, programs
from jfsl.training.plan import Training


class Validation:
    """The same episodes every time, from each domain. Each process takes its share of them."""

    def __init__(self, training: Training, model: Model, precision: str) -> None:
        self._precision = precision
        self._training, self._model, self._compiler = training, model, programs.Compiler()
        method, recipe = training.method, training.recipe
        learner = method.learner(recipe, model)
        widths = {"run": math.prod(method.input_shape(recipe, model))}
        self._domains = []
        for dataset in training.parts["valid"]:
            episodes, pixels = self._sample(dataset)
            table = FeatureTable(len(pixels), widths, functools.partial(self._read, pixels))
            self._domains.append((episodes, Loader(learner, table, 0, self._compiler)))
        self._runners = PaddedRunners(learner, table, training.setting, episodes)

    def accuracy(self, weights: Weights) -> float:
        self._weights = devices.replicate(weights)
        self._runners.set_weights(self._training.method.test_weights(weights))
        accuracies = []
        for episodes, loader in self._domains:
            outcomes = self._runners.outcomes(episodes, loader, self._compiler, len(episodes.seeds))
            own = [accuracy for _, rows in outcomes for accuracy in rows[:, 0].tolist()]
            accuracies.append(np.mean(cluster.gather_shares(own)))
            loader.unload()
        return 100 * float(np.mean(accuracies))

    def _sample(self, dataset: Dataset) -> tuple[Episodes, Pixels]:
        training, setting = self._training, self._training.setting
        numbers = range(max(training.options.valid_episodes, cluster.size()))
        # A dataset's limit on queries is for tests, and would change the episodes' shape.
        setting = setting.within(dataclasses.replace(dataset, most_per_class=0))
        own = setting.sample(dataset.sizes, training.seed, numbers).take(
            np.array(cluster.share(numbers))
        )
        used, places = np.unique(np.hstack([own.support, own.queries]), return_inverse=True)
        support, queries = np.hsplit(places.astype(np.int32), [own.support.shape[1]])
        listing = dataset.examples
        pixels = Pixels([listing[index] for index in used], self._training.recipe.view)
        return own._replace(support=support, queries=queries), pixels

    def _read(self, pixels: Pixels, name: str, rows: np.ndarray) -> np.ndarray:
        if self._training.method.input == "pixels":
            return pixels[rows].reshape(len(rows), -1)
        # An ensemble holds each image's maps once per member.
        size = max(programs.PAGE_ROWS // self._training.recipe.members, 1)
        embed = functools.partial(self._compiler.in_pages, self._embed, size=size)
        parts = np.array_split(rows, -(-len(rows) // 1024))
        decoded = host.prefetched(pixels[part] for part in parts)
        return np.vstack([embed(part, self._weights) for part in decoded])

    def _embed(self, pixels: Array, weights: Weights) -> Array:
        images = normalise(pixels, *self._training.recipe.normalisation).astype(self._precision)
        embedded = self._training.method.embed(frozen(self._model, weights), images)
        return embedded.reshape(len(pixels), -1)
