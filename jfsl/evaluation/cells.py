"""Runs a sweep's cells, recording every episode under a key of all that decides it."""

import hashlib
import itertools
import operator
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from jfsl.data.samplers.episodes import Episodes, Setting
from jfsl.errors import InputError, located
from jfsl.evaluation.leaks import Leaks
from jfsl.evaluation.loader import Loader, direct_cost, grams_pay
from jfsl.evaluation.padded import PaddedRunners
from jfsl.evaluation.results import Result
from jfsl.evaluation.sweep import Sweep
from jfsl.evaluation.table import FeatureTable, with_texts
from jfsl.learners.base import Learner
from jfsl.learners.ensembles import ENSEMBLES
from jfsl.learners.registry import Method
from jfsl.runtime import cluster, devices, host, programs
from jfsl.runtime.hashing import digest
from jfsl.storage.rows import RowStore

RECORDS_VERSION = 2


class Cell:
    """One learner at one setting. Creating it traces the learner, and runs nothing.

    Methods that share a learner, as `single` and its ensembles do, each read their own columns.
    """

    def __init__(
        self, sweep: Sweep, table: FeatureTable, learner: Learner, setting: Setting, records: Path
    ) -> None:
        self.sweep, self.learner, self.setting = sweep, learner, setting
        self.table = table = table.for_learner(learner)
        self._content = table.content_keys()
        self.methods = [method for method in sweep.methods if method.learner == learner]
        self.title = f"{', '.join(method.title for method in self.methods)} at {setting}"
        self.error, self._left_out = "", 0
        self._episode_keys: list[bytes] = []
        self._runners: dict[Learner, PaddedRunners] = {}
        try:
            for form in filter(None, (learner, learner.on_products)):
                self._runners[form] = self._trace(form)
        except OSError:
            raise
        except Exception as error:
            self.error = located(error)
        # Either form of the learner may compute a record, so an edit of either changes the key.
        self.key = b"".join(runners.key for runners in self._runners.values())
        if len(table.validation):
            self.key += digest(self._content[table.validation], table.classes[table.validation])
        self._folder = records / f"v{RECORDS_VERSION}" / digest(self.key, table.block_keys).hex()

    def compute(self, loader: Loader, leaks: Leaks, compiler: programs.Compiler) -> None:
        """Computes this process's share of the episodes that have no record."""
        try:
            self._record(loader, leaks, compiler)
        except (InputError, OSError):  # The other cells would meet these too.
            raise
        except Exception as error:
            self.error = located(error)

    def results(self) -> dict[Method, list[Result]]:
        """Reads what `compute` recorded. Some results may be failures."""
        rows = None
        if not self.error:
            rows = RowStore(self._folder).read(self._episode_keys).astype(np.float64)
        return {method: list(self._results(method, rows)) for method in self.methods}

    def _trace(self, form: Learner) -> PaddedRunners:
        first, example = self.methods[0], self.setting.sample(self.sweep.dataset.sizes, 0, range(1))
        name = first.identity and f"{first.identity} of {form.input}"
        return PaddedRunners(form, self.table, self.setting, example, name)

    def _record(self, loader: Loader, leaks: Leaks, compiler: programs.Compiler) -> None:
        """Stores the runner's outcomes, with each episode's seconds as a last column."""
        runners, count = self._runners[loader.learner], len(cluster.share(range(self.sweep.count)))
        before = time.perf_counter() - compiler.seconds
        with (
            RowStore(self._folder) as store,
            tqdm(desc=self.title, total=count, unit="episode", delay=1, leave=False) as bar,
        ):
            meanwhile = loader.load if count and store.is_empty() else None
            for page, left_out, keys in host.prefetched(self._pages(leaks), meanwhile):
                self._left_out += left_out
                numbers = len(self._episode_keys) + np.arange(len(keys))
                self._episode_keys += keys
                own = numbers % cluster.size() == cluster.index()
                todo = np.flatnonzero(own & store.lacks(keys))
                bar.update(own.sum() - len(todo))
                for done, rows in runners.outcomes(page.take(todo), loader, compiler, count):
                    now = time.perf_counter() - compiler.seconds
                    seconds = np.full(len(rows), max(now - before, 0) / len(rows), np.float32)
                    store.add([keys[i] for i in todo[done]], np.column_stack([rows, seconds]))
                    before = max(now, before)
                    bar.update(len(rows))
        if not self._episode_keys:
            raise InputError(
                f"{self.sweep.dataset.name} leaves nothing to score at {self.setting}: every query "
                "is a copy of a support image, or in its group."
            )

    def _pages(self, leaks: Leaks) -> Iterator[tuple[Episodes, int, list[bytes]]]:
        """Episodes, with the number of their queries that leak, and their keys."""

        def prepare(part: Episodes) -> tuple[Episodes, int, list[bytes]]:
            part, left_out = leaks.without(self.setting, part)
            return part, left_out, self._keys_of(part)

        for page in self.sweep.episodes(self.setting, prepare):
            parts, left_out, keys = zip(*page, strict=True)
            joined = Episodes._make(map(np.concatenate, zip(*parts, strict=True)))
            yield joined, sum(left_out), list(itertools.chain(*keys))

    def _keys_of(self, page: Episodes) -> list[bytes]:
        content = self._content
        page = page._replace(support=content[page.support], queries=content[page.queries])
        packed = np.hstack([np.ascontiguousarray(field).view(np.uint8) for field in page])
        return [hashlib.sha256(row).digest()[:16] for row in packed]

    def _results(self, method: Method, rows: np.ndarray | None) -> Iterator[Result]:
        sweep, learner = self.sweep, self.learner
        blocks = tuple(name for name in self.table.widths if name not in self.table.views)
        if method.ensemble:
            columns = {(method.name, blocks): len(blocks) + list(ENSEMBLES).index(method.ensemble)}
        elif learner.per_block:
            columns = {(method.name, (name,)): column for column, name in enumerate(blocks)}
        else:
            names = learner.variants or [method.name]
            columns = {(name, blocks): column for column, name in enumerate(names)}
        fits = len(blocks) + len(ENSEMBLES) if learner.per_block else len(columns)
        selection, open_set = {}, bool(self.setting.unknown) and rows is not None
        if learner.selection and rows is not None:
            selection = self._by_block(rows[:, fits * (1 + open_set) : -1])
        episodes, block_keys = digest(b"".join(self._episode_keys)), self.table.block_keys
        for (name, extractors), column in columns.items():
            computation: tuple[object, ...] = self.key, block_keys
            if method.one_per_block and method.built_in and block_keys:
                computation = (block_keys[column],)  # The other blocks have no part in it.
            yield Result(
                sweep.dataset.name,
                name,
                extractors,
                self.setting.ways,
                self.setting.shots,
                self.setting.queries,
                np.full(sweep.count, np.nan) if rows is None else 100 * rows[:, column],
                selection,
                seconds=0 if rows is None else float(rows[:, -1].sum()),
                transductive=learner.transductive,
                class_names=learner.reads_names,
                adapts=learner.adapts,
                sampler=self.setting.sampler,
                imbalance=self.setting.imbalance,
                unknown=self.setting.unknown,
                aurocs=100 * rows[:, fits + column] if rows is not None and open_set else None,
                remark=self.setting.remark(sweep.dataset),
                settings=method.settings,
                searched_on=method.searched_on,
                subset=f"{sweep.dataset.subset} {self.setting.subset}".strip(),
                classes=len(sweep.dataset.classes),
                images=int(sweep.dataset.sizes.sum()),
                sampling_key=sweep.sampling_key,
                head_settings=method.head_settings,
                training="; ".join(run.describe() for run in sweep.runs_behind(extractors)),
                precision=devices.target().precision,
                error=self.error,
                left_out=self._left_out,
                seen_classes=bool(set(extractors) & set(sweep.seen)),
                key=digest(*computation, episodes).hex(),
                origin=sweep.origin | {"learner": learner},
            )

    def _by_block(self, selection: np.ndarray) -> dict[str, np.ndarray]:
        widths = self.table.widths
        per_feature = selection.shape[1] != len(widths)
        ends = np.cumsum(list(widths.values()))[:-1]
        parts = np.hsplit(selection, ends) if per_feature else selection.T
        return dict(zip(widths, parts, strict=True))


def cells_of(sweep: Sweep, table: FeatureTable, records: Path) -> list[Cell]:
    learners = dict.fromkeys(method.learner for method in sweep.methods)
    table = with_texts(table, sweep)
    pairs = itertools.product(learners, sweep.settings)
    return [Cell(sweep, table, learner, setting, records) for learner, setting in pairs]


def compute(cells: Sequence[Cell], compiler: programs.Compiler) -> None:
    """A learner's cells share what its loader holds on the device."""
    for sweep, own in _by_sweep(cells):
        table, largest = own[0].table, [setting.paddings[-1] for setting in sweep.settings]
        cost = sum(direct_cost(sweep.count, size.support, size.queries) for size in largest)
        leaks = Leaks(sweep, table)
        for learner, group in itertools.groupby(own, operator.attrgetter("learner")):
            twin, alike = learner.on_products, list(group)
            table = alike[0].table
            form = twin if twin and grams_pay(twin, table, cost) else learner
            loader = Loader(form, table, cost, compiler, alike[0].methods[0].identity)
            for cell in (cell for cell in alike if not cell.error):
                cell.compute(loader, leaks, compiler)
    for cell, *errors in zip(cells, *cluster.gather([c.error for c in cells]), strict=True):
        cell.error = max(errors)


def results_of(cells: Sequence[Cell]) -> list[Result]:
    """In the order of each sweep's methods."""
    results = []
    for sweep, own in _by_sweep(cells):
        found = [cell.results() for cell in own]
        results += [r for method in sweep.methods for each in found for r in each.get(method, ())]
    return results


def _by_sweep(cells: Sequence[Cell]) -> Iterator[tuple[Sweep, list[Cell]]]:
    return ((sweep, list(own)) for sweep, own in itertools.groupby(cells, lambda c: c.sweep))
