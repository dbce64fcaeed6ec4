"""Runs a config's stages: check everything, train, embed, evaluate, report."""

import collections
import functools
import gc
import platform
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jfsl.config import Options, complete, parse
from jfsl.errors import InputError, some
from jfsl.evaluation import adapted
from jfsl.evaluation.cells import Cell, cells_of, compute, results_of
from jfsl.evaluation.results import Result, Tables, told_apart
from jfsl.evaluation.sweep import Sweep
from jfsl.evaluation.table import extracted_table, pixel_table, stored_table
from jfsl.evaluation.trained import check_seen_images
from jfsl.experiment import tuning
from jfsl.experiment.sweeps import STUDIES, plan_sweeps, print_plan
from jfsl.features.extraction import embed_all, identify_all
from jfsl.features.identity import describe_copies
from jfsl.features.network import Network, networks_of
from jfsl.models.specs import RawPixels
from jfsl.report.files import write_results
from jfsl.report.terminal import print_results, print_study
from jfsl.runtime import cluster, host, programs
from jfsl.runtime.hashing import digest
from jfsl.storage import memo
from jfsl.storage.files import write_bytes
from jfsl.storage.paths import as_path, as_url, listed


def run(config: ConfigDict, workdir: str | Path) -> list[Result]:
    """Runs a sweep and writes its files. In a cluster, only the first process gets the results.

    Raises:
        InputError: Before any heavy work if the input is bad, or after all other cells have been
            reported if one has failed.
    """
    with cluster.together():
        planned, folder, started = parse(config), as_path(workdir), time.perf_counter()
        if not (tests := _train(planned, str(workdir))):
            return []
        cells, embedding = _prepare(_plan(tests), folder)
        gc.collect()  # The extractors' weights make room for the episodes.
        compute(tried := [c for c in cells if c.sweep.trial], compiler := programs.Compiler())
        cells, trials = tuning.choose([c for c in cells if not c.sweep.trial], tried)
        compute(cells, compiler)
        if cluster.index():
            return []
        seconds = {"total": time.perf_counter() - started, "compiling_learners": compiler.seconds}
        record = {**_environment(config), "embedding": embedding, "seconds": seconds}
        return _report(tests, results_of(cells), trials, record, folder)


def dry_run(config: ConfigDict) -> None:
    """Checks a config and prints its cells."""
    if tests := _train(parse(config), "WORKDIR", dry=True):
        print_plan(_plan(tests))


def _train(planned: list[Options], workdir: str, dry: bool = False) -> list[Options]:
    """Trains what the config asks for, if anything. Returns what can be tested now."""
    if not any(options.trains for options in planned):
        return planned
    # Orbax and Grain take seconds to import.
    from jfsl.experiment.banks import plan_bank
    from jfsl.experiment.trainings import plan_trainings
    from jfsl.training.loop import is_finished, train

    trainings, own, tests, rivals = (
        plan_bank(planned[0], workdir)
        if planned[0].bank.compare
        else plan_trainings(planned, workdir)
    )
    _say(*(training.describe() for training in own))
    if dry:
        return [] if trainings else tests
    _check_workdir(as_path(workdir))
    accuracies = {training.folder: train(training) for training in own}
    if waiting := [t.folder for t in trainings if t not in own and not is_finished(t)]:
        _say(f"Other jobs still train {some(waiting)}. The last to finish runs the test.")
        return []
    for folders in rivals:
        tests += folders[max(folders, key=accuracies.__getitem__)]
    return tests


def _plan(tests: list[Options]) -> list[Sweep]:
    sweeps = plan_sweeps(tests)
    _say(*dict.fromkeys(sweep.dataset.describe() for sweep in sweeps))
    _say(
        *(
            f"{name} is not among the methods, so its settings are not used."
            for name in tuning.unused(tests)
        )
    )
    remarks = (each.remark(sweep.dataset) for sweep in sweeps for each in sweep.settings)
    _say(*filter(None, dict.fromkeys(remarks)))
    return sweeps


def _prepare(sweeps: list[Sweep], workdir: Path) -> tuple[list[Cell], dict[str, Any]]:
    """Checks the inputs, cheapest first, and only then embeds the images."""
    sweeps = adapted.with_backbones(sweeps)
    tables = {sweep: stored_table(sweep) for sweep in sweeps if sweep.dataset.blocks}
    keys = _identify([sweep for sweep in sweeps if sweep not in tables])
    strays = (check_seen_images(sweep, keys[sweep], run) for sweep in keys for run in sweep.runs)
    _say(*filter(None, dict.fromkeys(strays)))
    for sweep in keys:
        if isinstance(first := sweep.extractors[0], RawPixels):
            tables[sweep] = pixel_table(sweep, keys[sweep], first.source)
    networks = _networks([sweep for sweep in keys if sweep not in tables])
    _check_workdir(workdir)
    # Other hosts, and this one once it has lost its disk, can only count on the workdir.
    shared = cluster.size() > 1 or as_url(workdir)
    for sweep, own in networks.items():
        for network in own if shared else ():
            network.share_features(workdir / "features").offer(cluster.share(keys[sweep]))
        tables[sweep] = extracted_table(sweep, own, keys[sweep])
    cells = [c for sweep in sweeps for c in cells_of(sweep, tables[sweep], workdir / "records")]
    _check_cells(cells)
    return cells, _embed(networks, keys)


def _identify(sweeps: list[Sweep]) -> dict[Sweep, list[bytes]]:
    """Sweeps on one dataset share its examples, and often use the very same ones."""
    used = {sweep: tuple(map(id, sweep.examples)) for sweep in sweeps}
    distinct = {own: sweep.examples for sweep, own in used.items()}
    keys = {own: identify_all(examples) for own, examples in distinct.items()}
    return {sweep: keys[own] for sweep, own in used.items()}


def _embed(networks: dict[Sweep, list[Network]], keys: dict[Sweep, list[bytes]]) -> dict[str, Any]:
    """Sweeps that use the same images decode them once, for all of their networks."""
    alike = collections.defaultdict(list)
    for sweep in networks:
        alike[sweep.dataset.name, digest(*keys[sweep])].append(sweep)
    embedding: dict[str, Any] = collections.Counter()
    said = set()
    for (name, _), sweeps in alike.items():
        examples, own_keys = sweeps[0].examples, keys[sweeps[0]]
        wanted = dict.fromkeys(network for sweep in sweeps for network in networks[sweep])
        done = embed_all([n for n in wanted if not n.view.augmentation], examples, own_keys)
        embedding.update(images=done.embedded, seconds=done.seconds)
        for sweep in sweeps:
            if views := [network for network in networks[sweep] if network.view.augmentation]:
                rows = sweep.support_rows
                more = embed_all(views, [examples[i] for i in rows], [own_keys[i] for i in rows])
                embedding.update(seconds=more.seconds)
        if name not in said and (copies := describe_copies(own_keys, examples)):
            _say(f"{name}: {copies}")
        if name not in said or done.embedded:
            _say(
                f"{name}: the episodes use {len(examples):,} images; embedded "
                f"{done.embedded:,} in {done.seconds:.1f} s and found the rest in the cache"
            )
        said.add(name)
    return embedding


def _networks(sweeps: list[Sweep]) -> dict[Sweep, list[Network]]:
    """Loads each extractor once, for all sweeps."""
    specs = list(dict.fromkeys(spec for sweep in sweeps for spec in sweep.extractors))
    cropped = dict(zip(specs, networks_of(specs), strict=True))
    whole = {spec: network.seeing_whole() for spec, network in cropped.items()}
    augmented = functools.cache(Network.augmented)

    def needed(sweep: Sweep) -> list[Network]:
        own = [(whole if sweep.dataset.whole else cropped)[spec] for spec in sweep.extractors]
        views = max((method.learner.views or 0 for method in sweep.methods), default=0)
        first = [cropped[spec] for spec in sweep.extractors if spec.text_tower][:1]
        return own + [view for network in first for view in augmented(network, views)]

    return {sweep: needed(sweep) for sweep in sweeps}


def _check_workdir(workdir: Path) -> None:
    probe = workdir / f".{cluster.gather(uuid.uuid4().hex)[0]}.probe"
    if not cluster.index():
        write_bytes(probe, b"")
    cluster.gather()
    seen = cluster.gather(probe.name in listed(workdir))
    if not cluster.index():
        probe.unlink()
    if not all(seen):
        raise InputError(
            f"Process {seen.index(False)} sees another {workdir} than process 0. "
            "Give a workdir on a shared disk or in a bucket."
        )


def _check_cells(cells: list[Cell]) -> None:
    causes = [
        (c.key, c.table.block_keys, sorted(c.table.texts), c.sweep.count, c.sweep.seed)
        for c in cells
    ]
    identities = cluster.gather(digest(causes, *(cell.table.row_keys for cell in cells)).hex())
    if differing := [i for i, own in enumerate(identities) if own != identities[0]]:
        raise InputError(
            f"Process {differing[0]} has another config, data, weights, device or library version "
            "than process 0."
        )
    problems = "\n".join(
        dict.fromkeys(f"{c.title} cannot run: {c.error}" for c in cells if c.error)
    )
    if all(cell.error for cell in cells):
        raise InputError(problems)
    if problems:
        print(f"{problems}\nThe other cells go on.", file=sys.stderr)


def _report(
    tests: list[Options],
    computed: list[Result],
    tables: Tables,
    record: dict[str, Any],
    workdir: Path,
) -> list[Result]:
    results = told_apart(computed)
    failures = [result.failure for result in results if result.failure]
    if study := tests[0].study:
        results, tables = STUDIES[study].summarise(tests, results)
        print_study(tables)
    else:
        print_results(results)
    kept = write_results(workdir, results, tables, record)
    print(f"Finished in {record['seconds']['total']:.1f} s. See {workdir / 'report.html'}")
    if kept:
        print(f"The results that were there before are kept in {kept}")
    if failures:
        raise InputError("\n".join(failures))
    return results


def _say(*lines: str) -> None:
    if lines and not cluster.index():
        print(*lines, sep="\n", flush=True)


def _environment(config: ConfigDict) -> dict[str, Any]:
    return {
        "config": complete(config).to_dict(),
        "versions": memo.versions(),
        "hardware": {
            "system": platform.platform(),
            "cores": host.cores(),
            "processes": cluster.size(),
            "devices": [device.device_kind for device in jax.devices()],
        },
    }
