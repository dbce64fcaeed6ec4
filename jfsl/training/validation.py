"""Scores a model during training, on held-out classes, through the sweeps' runner."""

import math

import numpy as np
from jaxtyping import Array

from jfsl import cluster, runtime
from jfsl.data.dataset import Dataset
from jfsl.data.episodes import Setting
from jfsl.features.pixels import Pixels
from jfsl.learners.runner import Runner
from jfsl.learners.supply import Supply, Table
from jfsl.learners.trained.base import Model, Trained, frozen
from jfsl.models.extractors import normalise
from jfsl.models.runs import Recipe
from jfsl.models.state import Weights


class Validation:
    """The same episodes every time. Each process takes its share of them."""

    def __init__(
        self, method: Trained, recipe: Recipe, model: Model, dataset: Dataset, count: int, seed: int
    ) -> None:
        self._method, self._model, self._compiler = method, model, runtime.Compiler()
        setting = Setting(recipe.ways, recipe.shots, recipe.queries)
        everything = setting.sample(dataset.sizes, seed, range(max(count, cluster.size())))
        own = everything.take(np.array(cluster.share(range(len(everything.seeds)))))
        used, places = np.unique(np.hstack([own.support, own.queries]), return_inverse=True)
        support, queries = np.hsplit(places.astype(np.int32), [own.support.shape[1]])
        self._episodes = own._replace(support=support, queries=queries)
        listing = dataset.examples
        self._pixels = Pixels([listing[index] for index in used], recipe.view)

        table = Table(len(used), {"run": math.prod(method.input_shape(recipe, model))}, self._read)
        learner = method.learner(recipe, model)
        self._runner = Runner(learner, table.widths, recipe.ways, self._episodes)
        self._supply = Supply(learner, table, 0, self._compiler)

    def accuracy(self, weights: Weights) -> float:
        self._weights = weights
        self._runner.weights = runtime.replicate(self._method.test_weights(weights))
        self._supply.unload()
        rows = self._runner.outcomes(
            self._episodes, self._supply, self._compiler, len(self._episodes.seeds)
        )
        return 100 * float(np.mean(cluster.gather_shares(np.vstack(list(rows))[:, 0].tolist())))

    def _read(self, name: str, rows: np.ndarray) -> np.ndarray:
        if self._method.input == "pixels":
            return self._pixels[rows].reshape(len(rows), -1).astype(np.float32)
        pages = np.array_split(rows, -(-len(rows) // 1024))
        weights = runtime.replicate(self._weights)
        return np.vstack(
            [self._compiler.in_pages(self._embed, self._pixels[p], weights) for p in pages]
        )

    def _embed(self, pixels: Array, weights: Weights) -> Array:
        embedded = self._method.embed(frozen(self._model, weights), normalise(pixels))
        return embedded.reshape(len(pixels), -1)
