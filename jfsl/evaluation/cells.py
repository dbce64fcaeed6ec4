"""Runs a plan's cells, recording every episode under a key of all that decides it."""

import hashlib
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float
from tqdm.auto import tqdm

from jfsl import runtime
from jfsl.data.episodes import Episodes, Setting
from jfsl.errors import InputError
from jfsl.evaluation.inputs import Inputs
from jfsl.evaluation.plan import Plan
from jfsl.evaluation.results import Result
from jfsl.learners.base import Learner
from jfsl.learners.ensembles import ENSEMBLES
from jfsl.learners.methods import Method
from jfsl.learners.runner import Runner
from jfsl.learners.supply import Supply, direct_cost
from jfsl.storage import RowStore

RECORDS_VERSION = 1


class Cells:
    """Every method and setting of a plan. Creating them traces the learners and runs nothing."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self._plan, self._inputs = plan, inputs
        self._runners: dict[Learner, dict[Setting, Runner]] = {}
        for method in plan.sweep.methods:
            if method.learner not in self._runners:
                runners = {setting: self._trace(method, setting) for setting in plan.sweep.settings}
                self._runners[method.learner] = runners

    def run(self, records: Path, compiler: runtime.Compiler) -> list[Result]:
        """Computes the episodes that `records` lacks. A result may be a failure."""
        order = [method.name for method in self._plan.sweep.methods]
        return sorted(self._run(records, compiler), key=lambda result: order.index(result.method))

    def _run(self, records: Path, compiler: runtime.Compiler) -> Iterator[Result]:
        sweep = self._plan.sweep
        cost = sum(
            direct_cost(sweep.count, s.ways * s.shots, s.ways * s.queries) for s in sweep.settings
        )
        for learner, runners in self._runners.items():
            methods = [method for method in sweep.methods if method.learner == learner]
            supply = Supply(learner, self._inputs.table, cost, compiler)
            for setting, runner in runners.items():
                key = runtime.digest(runner.key, self._inputs.block_keys)
                title = f"{', '.join(method.name for method in methods)} at {setting}"
                with (
                    RowStore(records / f"v{RECORDS_VERSION}" / key.hex()) as store,
                    tqdm(
                        desc=title, total=sweep.count, unit="episode", delay=1, leave=False
                    ) as bar,
                ):
                    rows = self._record(setting, runner, supply, compiler, store, bar)
                for method in methods:
                    yield from self._results(method, setting, rows.astype(np.float64))

    def _trace(self, method: Method, setting: Setting) -> Runner:
        example = setting.sample(self._plan.dataset.sizes, 0, range(1))
        try:
            return Runner(method.learner, self._inputs.table.widths, setting.ways, example)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"Method {method.name} cannot run at {setting}: {type(error).__name__}: {error} "
                f"({place.filename}, line {place.lineno})"
            ) from error

    def _record(
        self,
        setting: Setting,
        runner: Runner,
        supply: Supply,
        compiler: runtime.Compiler,
        store: RowStore,
        bar: tqdm,
    ) -> Float[np.ndarray, "episode column"]:
        """Returns the runner's outcomes, with each episode's seconds as a last column."""
        all_keys: list[bytes] = []
        before = time.perf_counter() - compiler.seconds
        for page in self._plan.episodes(setting):
            keys = self._episode_keys(page)
            all_keys += keys
            todo = np.flatnonzero(store.lacks(keys))
            bar.update(len(keys) - len(todo))
            for rows in runner.outcomes(page.take(todo), supply, compiler, self._plan.sweep.count):
                now = time.perf_counter() - compiler.seconds
                seconds = np.full(len(rows), (now - before) / len(rows), np.float32)
                store.add([keys[i] for i in todo[: len(rows)]], np.column_stack([rows, seconds]))
                before, todo = now, todo[len(rows) :]
                bar.update(len(rows))
        return store.read(all_keys)

    def _episode_keys(self, page: Episodes) -> list[bytes]:
        content = self._inputs.row_keys
        page = page._replace(support=content[page.support], queries=content[page.queries])
        packed = np.hstack([np.ascontiguousarray(field).view(np.uint8) for field in page])
        return [hashlib.sha256(row).digest()[:16] for row in packed]

    def _results(self, method: Method, setting: Setting, rows: np.ndarray) -> Iterator[Result]:
        blocks, learner = tuple(self._inputs.table.widths), method.learner
        if method.ensemble:
            columns = {blocks: len(blocks) + list(ENSEMBLES).index(method.ensemble)}
        elif learner.per_block:
            columns = {(name,): column for column, name in enumerate(blocks)}
        else:
            columns = {blocks: 0}
        selection = dict(zip(blocks, rows[:, 1:-1].T, strict=True)) if learner.selection else {}
        for extractors, column in columns.items():
            yield Result(
                self._plan.dataset.name,
                method.name,
                extractors,
                setting.ways,
                setting.shots,
                setting.queries,
                accuracies=100 * rows[:, column],
                selection=selection,
                seconds=float(rows[:, -1].sum()),
                transductive=learner.transductive,
                subset=self._plan.dataset.subset,
            )
