"""Runs a plan's cells, recording every episode under a key of all that decides it."""

import dataclasses
import functools
import hashlib
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jfsl.data.episodes import Episodes, Setting
from jfsl.errors import InputError
from jfsl.evaluation.inputs import Inputs
from jfsl.evaluation.leaks import Leaks
from jfsl.evaluation.plan import Plan
from jfsl.evaluation.results import Result
from jfsl.learners.base import Learner
from jfsl.learners.ensembles import ENSEMBLES
from jfsl.learners.methods import Method
from jfsl.learners.padded import PaddedRunners
from jfsl.learners.supply import Supply, direct_cost, grams_pay
from jfsl.rows import RowStore
from jfsl.runtime import cluster, devices, host, programs
from jfsl.runtime.hashing import digest

RECORDS_VERSION = 2


@dataclasses.dataclass
class _Fits:
    """One learner at one setting. The methods that share its fits each read their own columns."""

    methods: list[Method]
    setting: Setting
    runner: PaddedRunners | None = None
    on_products: PaddedRunners | None = None
    error: str = ""
    keys: list[bytes] = dataclasses.field(default_factory=list)
    left_out: int = 0

    @property
    def key(self) -> bytes:
        """Either runner may compute a record, so an edit of either changes it."""
        return b"".join(each.key for each in (self.runner, self.on_products) if each)

    @property
    def title(self) -> str:
        return f"{', '.join(method.name for method in self.methods)} at {self.setting}"

    def fail(self, error: Exception) -> None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        self.error = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"


class Cells:
    """Every method and setting of a plan. Creating them traces the learners and runs nothing."""

    def __init__(self, plan: Plan, inputs: Inputs, records: Path) -> None:
        self._plan, self._inputs, self._records = plan, inputs, records / f"v{RECORDS_VERSION}"
        self._fits: dict[Learner, list[_Fits]] = {}
        for learner in dict.fromkeys(method.learner for method in plan.sweep.methods):
            methods = [method for method in plan.sweep.methods if method.learner == learner]
            self._fits[learner] = [self._trace(methods, setting) for setting in plan.sweep.settings]
        self._all = [fits for each in self._fits.values() for fits in each]

    @property
    def problems(self) -> list[str]:
        return [f"{fits.title} cannot run: {fits.error}" for fits in self._all if fits.error]

    @property
    def runnable(self) -> bool:
        return any(not fits.error for fits in self._all)

    @property
    def identity(self) -> str:
        """The same in all processes that would compute the same thing."""
        programs = [fits.key for fits in self._all]
        inputs = self._inputs.row_keys, self._inputs.block_keys
        return digest(programs, *inputs, self._plan.sweep.count, self._plan.sweep.seed).hex()

    def compute(self, compiler: programs.Compiler) -> None:
        """Computes this process's share of the episodes that have no record."""
        sweep = self._plan.sweep
        largest = [setting.paddings[-1] for setting in sweep.settings]
        cost = sum(direct_cost(sweep.count, size.support, size.queries) for size in largest)
        self._leaks = Leaks(self._plan, self._inputs)
        for learner, each in self._fits.items():
            table, twin = self._inputs.table, learner.on_products
            twin = twin if twin and grams_pay(twin, table, cost) else None
            supply = Supply(twin or learner, table, cost, compiler)
            for fits in (fits for fits in each if not fits.error):
                try:
                    self._record(fits, fits.on_products if twin else fits.runner, supply, compiler)
                except (InputError, OSError):  # The other cells would meet these too.
                    raise
                except Exception as error:
                    fits.fail(error)
        everywhere = cluster.gather([fits.error for fits in self._all])
        for fits, *errors in zip(self._all, *everywhere, strict=True):
            fits.error = max(errors)

    def results(self) -> list[Result]:
        """Reads what `compute` recorded, in the order of the methods. Some may be failures."""
        found = {}
        for fits in self._all:
            rows = None if fits.error else self._store(fits).read(fits.keys).astype(np.float64)
            for method in fits.methods:
                found[method, fits.setting] = list(self._results(method, fits, rows))
        sweep = self._plan.sweep
        return [r for m in sweep.methods for setting in sweep.settings for r in found[m, setting]]

    def _trace(self, methods: list[Method], setting: Setting) -> _Fits:
        fits, learner = _Fits(methods, setting), methods[0].learner
        try:
            fits.runner = self._runners(fits, learner)
            if learner.on_products:
                fits.on_products = self._runners(fits, learner.on_products)
        except OSError:
            raise
        except Exception as error:
            fits.fail(error)
        return fits

    def _runners(self, fits: _Fits, learner: Learner) -> PaddedRunners:
        first, widths = fits.methods[0], self._inputs.table.widths
        example = fits.setting.sample(self._plan.dataset.sizes, 0, range(1))
        name = f"{first.name} of {learner.input}" if first.built_in else ""
        return PaddedRunners(learner, widths, fits.setting, example, name, self._inputs.trusted)

    def _store(self, fits: _Fits) -> RowStore:
        return RowStore(self._records / digest(fits.key, self._inputs.block_keys).hex())

    def _record(
        self, fits: _Fits, runners: Any, supply: Supply, compiler: programs.Compiler
    ) -> None:
        """Stores the runner's outcomes, with each episode's seconds as a last column."""
        count = len(cluster.share(range(self._plan.sweep.count)))
        before = time.perf_counter() - compiler.seconds
        with (
            self._store(fits) as store,
            tqdm(desc=fits.title, total=count, unit="episode", delay=1, leave=False) as bar,
        ):
            meanwhile = supply.load if count and store.is_empty() else None
            without_leaks = functools.partial(self._leaks.without, fits.setting)
            pages = map(without_leaks, self._plan.episodes(fits.setting))
            keyed = ((page, left_out, self._episode_keys(page)) for page, left_out in pages)
            for page, left_out, keys in host.prefetched(keyed, meanwhile):
                fits.left_out += left_out
                numbers = len(fits.keys) + np.arange(len(keys))
                fits.keys += keys
                own = numbers % cluster.size() == cluster.index()
                todo = np.flatnonzero(own & store.lacks(keys))
                bar.update(own.sum() - len(todo))
                for done, rows in runners.outcomes(page.take(todo), supply, compiler, count):
                    now = time.perf_counter() - compiler.seconds
                    seconds = np.full(len(rows), max(now - before, 0) / len(rows), np.float32)
                    store.add([keys[i] for i in todo[done]], np.column_stack([rows, seconds]))
                    before = max(now, before)
                    bar.update(len(rows))
        if not fits.keys:
            raise InputError(
                f"{self._plan.dataset.name} leaves nothing to score at {fits.setting}: every query "
                "is a copy of a support image, or in its group."
            )

    def _episode_keys(self, page: Episodes) -> list[bytes]:
        content = self._inputs.row_keys
        page = page._replace(support=content[page.support], queries=content[page.queries])
        packed = np.hstack([np.ascontiguousarray(field).view(np.uint8) for field in page])
        return [hashlib.sha256(row).digest()[:16] for row in packed]

    def _results(self, method: Method, fits: _Fits, rows: np.ndarray | None) -> Iterator[Result]:
        blocks, learner = tuple(self._inputs.table.widths), method.learner
        if method.ensemble:
            columns = {(method.name, blocks): len(blocks) + list(ENSEMBLES).index(method.ensemble)}
        elif learner.per_block:
            columns = {(method.name, (name,)): column for column, name in enumerate(blocks)}
        else:
            names = learner.variants or [method.name]
            columns = {(name, blocks): column for column, name in enumerate(names)}
        selection = {}
        if learner.selection and rows is not None:
            selection = self._by_block(rows[:, len(columns) : -1])
        dataset, setting = self._plan.dataset, fits.setting
        episodes, block_keys = digest(b"".join(fits.keys)), self._inputs.block_keys
        for (name, extractors), column in columns.items():
            computation: tuple[Any, ...] = fits.key, block_keys
            if method.one_per_block and method.built_in and block_keys:
                computation = (block_keys[column],)  # The other blocks have no part in it.
            yield Result(
                dataset.name,
                name,
                extractors,
                setting.ways,
                setting.shots,
                setting.queries,
                np.full(self._plan.sweep.count, np.nan) if rows is None else 100 * rows[:, column],
                selection,
                seconds=0 if rows is None else float(rows[:, -1].sum()),
                transductive=learner.transductive,
                subset=dataset.subset,
                classes=len(dataset.classes),
                images=int(dataset.sizes.sum()),
                draw=self._plan.draw,
                head_settings=method.head_settings,
                training="; ".join(run.describe() for run in self._plan.runs_behind(extractors)),
                precision=devices.target().precision,
                error=fits.error,
                left_out=fits.left_out,
                seen_classes=bool(set(extractors) & set(self._plan.seen)),
                key=digest(*computation, episodes).hex(),
                origin=self._plan.origin | {"learner": learner},
            )

    def _by_block(self, selection: np.ndarray) -> dict[str, np.ndarray]:
        widths = self._inputs.table.widths
        per_feature = selection.shape[1] != len(widths)
        parts = (
            np.hsplit(selection, np.cumsum(list(widths.values()))[:-1])
            if per_feature
            else selection.T
        )
        return dict(zip(widths, parts, strict=True))
