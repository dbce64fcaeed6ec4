"""Runs episodes of many sizes in a few programs, each at the smallest padding that holds it."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int, PyTree

from jfsl.data.samplers.episodes import Episodes, Padding, Setting
from jfsl.evaluation.loader import Loader
from jfsl.evaluation.runner import Runner
from jfsl.evaluation.table import FeatureTable
from jfsl.learners.base import Learner
from jfsl.runtime import devices, programs

Outcomes = tuple[Int[np.ndarray, " episode"], Float[np.ndarray, "episode column"]]


class PaddedRunners:
    """One runner per padding and per value of `params`, which sees an episode's real ways."""

    def __init__(
        self,
        learner: Learner,
        table: FeatureTable,
        setting: Setting,
        example: Episodes,
        name: str = "",
    ) -> None:
        # Padding would sway such a learner's answers, so it gets a program per number of queries.
        self._unpadded = learner.transductive and not learner.takes_query_mask
        self._runners: list[tuple[Padding, list[int], Runner]] = []
        for padding in setting.paddings:
            alike: dict[str, list[int]] = {}
            for ways in padding.ways:
                params = learner.params(table.task(ways))
                alike.setdefault(repr(params), []).append(ways)
            for served in alike.values():
                runner = Runner(learner, table, served[0], example.trim(padding), name)
                self._runners.append((padding, served, runner))
        self.key = b"".join(runner.key for *_, runner in self._runners)

    def set_weights(self, weights: PyTree) -> None:
        for *_, runner in self._runners:
            runner.weights = devices.replicate(weights)

    def outcomes(
        self, episodes: Episodes, loader: Loader, compiler: programs.Compiler, most: int
    ) -> Iterator[Outcomes]:
        """Yields the places of some episodes, with their rows."""
        ways, support = episodes.class_mask.sum(1), episodes.support_mask.sum(1)
        queries, waiting = episodes.query_mask.sum(1), np.ones(len(ways), bool)
        for padding, served, runner in self._runners:
            fitting = waiting & np.isin(ways, served) & (support <= padding.support)
            waiting &= ~fitting
            sizes = queries if self._unpadded else np.full(len(ways), padding.queries)
            distinct = np.unique(sizes[fitting]).tolist() or [padding.queries]
            # Room for many more episodes than a shape gets would be filled with repeats.
            share = most // (len(self._runners) * len(distinct))
            for size in distinct:
                places = np.flatnonzero(fitting & (sizes == size))
                chosen = episodes.take(places).trim(padding._replace(queries=size))
                for rows in runner.outcomes(chosen, loader, compiler, share):
                    done, places = places[: len(rows)], places[len(rows) :]
                    yield done, rows
