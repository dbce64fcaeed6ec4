"""Runs a config's stages: check everything, train, embed, evaluate, report."""

import collections
import gc
import platform
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jfsl import memo, storage
from jfsl.config import complete, trains
from jfsl.errors import InputError, some
from jfsl.evaluation.cells import Cells
from jfsl.evaluation.inputs import extracted_inputs, pixel_inputs, stored_inputs
from jfsl.evaluation.plan import Plan
from jfsl.evaluation.results import Result, Tables, told_apart
from jfsl.evaluation.trained import RawPixels, check_seen_images
from jfsl.features.extraction import embed_all, identify_all
from jfsl.features.identity import describe_copies
from jfsl.features.network import Network, networks_of
from jfsl.planning import STUDIES, Job, plan_jobs, print_plan
from jfsl.report.files import write_results
from jfsl.report.terminal import print_results, print_study
from jfsl.runtime import cluster, host, programs
from jfsl.runtime.hashing import digest


def run(config: ConfigDict, workdir: str | Path) -> list[Result]:
    """Runs a sweep and writes its files. In a cluster, only the first process gets the results.

    Raises:
        InputError: Before any heavy work if the input is bad, or after all other cells have been
            reported if one has failed.
    """
    with cluster.together():
        config, folder, started = complete(config), storage.as_path(workdir), time.perf_counter()
        sweep = _train(config, str(workdir)) if trains(config) else config
        if sweep is None:
            return []
        jobs = plan_jobs(sweep)
        _say(*dict.fromkeys(job.plan.dataset.describe() for job in jobs))
        cells, embedding = _prepare(jobs, folder)
        gc.collect()  # The extractors' weights make room for the episodes.
        compiler = programs.Compiler()
        for each in cells:
            each.compute(compiler)
        if cluster.index():
            return []
        seconds = {"total": time.perf_counter() - started, "compiling_learners": compiler.seconds}
        record = {**_environment(config), "embedding": embedding, "seconds": seconds}
        return _report(config, [r for each in cells for r in each.results()], record, folder)


def dry_run(config: ConfigDict) -> None:
    """Checks a config and prints its cells."""
    sweep = _train(complete(config), "WORKDIR", dry=True) if trains(config) else complete(config)
    if sweep is None:
        return
    jobs = plan_jobs(sweep)
    _say(*dict.fromkeys(job.plan.dataset.describe() for job in jobs))
    print_plan(jobs)


def _train(config: ConfigDict, workdir: str, dry: bool = False) -> ConfigDict | None:
    """Returns the sweep that tests what was trained, if the config asks for one."""
    # Orbax and Grain take seconds to import.
    from jfsl.bank import plan_bank
    from jfsl.curriculum import plan_training
    from jfsl.training.loop import is_finished, train

    courses, test, own = (plan_bank if config.bank.compare else plan_training)(config, workdir)
    _say(*(course.describe() for course in own))
    if dry:
        return None if courses else test
    _check_workdir(storage.as_path(workdir))
    for course in own:
        train(course)
    if waiting := [c.folder for c in courses if c not in own and not is_finished(c)]:
        _say(f"Other jobs still train {some(waiting)}. The last to finish runs the test.")
        return None
    return test


def _prepare(jobs: list[Job], workdir: Path) -> tuple[list[Cells], dict[str, Any]]:
    """Checks the inputs, cheapest first, and only then embeds the images."""
    pictures = [job for job in jobs if not job.plan.dataset.blocks]
    inputs = {job.plan: stored_inputs(*job) for job in jobs if job.plan.dataset.blocks}
    keys = {plan: identify_all(plan.examples) for plan, _ in pictures}
    strays = (check_seen_images(plan, keys[plan], run) for plan in keys for run in plan.runs)
    _say(*filter(None, dict.fromkeys(strays)))
    for plan, chosen in pictures:
        if isinstance(chosen[0], RawPixels):
            inputs[plan] = pixel_inputs(plan, keys[plan], chosen[0].name, chosen[0].view)
    pictures = [job for job in pictures if job.plan not in inputs]
    networks = _networks(pictures)
    _check_workdir(workdir)
    # Other hosts, and this one once it has lost its disk, can only count on the workdir.
    shared = cluster.size() > 1 or storage.as_url(workdir)
    for plan, _ in pictures:
        for network in networks[plan] if shared else ():
            network.share_features(workdir / "features").offer(cluster.share(keys[plan]))
        inputs[plan] = extracted_inputs(networks[plan], keys[plan])
    cells = [Cells(job.plan, inputs[job.plan], workdir / "records") for job in jobs]
    _check_cells(cells)
    return cells, _embed(networks, keys)


def _embed(networks: dict[Plan, list[Network]], keys: dict[Plan, list[bytes]]) -> dict[str, Any]:
    """Plans that use the same images decode them once, for all of their networks."""
    alike = collections.defaultdict(list)
    for plan in networks:
        alike[plan.dataset.name, digest(*keys[plan])].append(plan)
    embedding: dict[str, Any] = collections.Counter()
    said = set()
    for (name, _), plans in alike.items():
        examples, own_keys = plans[0].examples, keys[plans[0]]
        wanted = dict.fromkeys(network for plan in plans for network in networks[plan])
        done = embed_all(list(wanted), examples, own_keys)
        embedding.update(images=done.embedded, seconds=done.seconds)
        if name not in said and (copies := describe_copies(own_keys, examples)):
            _say(f"{name}: {copies}")
        if name not in said or done.embedded:
            _say(
                f"{name}: the episodes use {len(examples):,} images; embedded "
                f"{done.embedded:,} in {done.seconds:.1f} s and found the rest in the cache"
            )
        said.add(name)
    return embedding


def _networks(jobs: list[Job]) -> dict[Plan, list[Network]]:
    """Loads each extractor once, for all jobs."""
    choices: list[Any] = []
    for choice in (choice for job in jobs for choice in job.extractors):
        choices += [choice] * (choice not in choices)
    cropped = networks_of(choices)
    loaded = {False: cropped, True: [network.seeing_whole() for network in cropped]}
    return {
        plan: [loaded[plan.dataset.whole][choices.index(choice)] for choice in chosen]
        for plan, chosen in jobs
    }


def _check_workdir(workdir: Path) -> None:
    probe = workdir / f".{cluster.gather(uuid.uuid4().hex)[0]}.probe"
    if not cluster.index():
        storage.write_bytes(probe, b"")
    cluster.gather()
    seen = cluster.gather(probe.name in storage.listed(workdir))
    if not cluster.index():
        probe.unlink()
    if not all(seen):
        raise InputError(
            f"Process {seen.index(False)} sees another {workdir} than process 0. "
            "Give a workdir on a shared disk or in a bucket."
        )


def _check_cells(cells: list[Cells]) -> None:
    identities = cluster.gather([each.identity for each in cells])
    if differing := [i for i, own in enumerate(identities) if own != identities[0]]:
        raise InputError(
            f"Process {differing[0]} has another config, data, weights, device or library version "
            "than process 0."
        )
    problems = "\n".join(dict.fromkeys(problem for each in cells for problem in each.problems))
    if not any(each.runnable for each in cells):
        raise InputError(problems)
    if problems:
        print(f"{problems}\nThe other cells go on.", file=sys.stderr)


def _report(
    config: ConfigDict, computed: list[Result], record: dict[str, Any], workdir: Path
) -> list[Result]:
    results = told_apart(computed)
    failures = [result.failure for result in results if result.failure]
    tables: Tables = {}
    if config.study:
        results, tables = STUDIES[config.study].summarise(config, results)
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
        "config": config.to_dict(),
        "versions": memo.versions(),
        "hardware": {
            "system": platform.platform(),
            "cores": host.cores(),
            "processes": cluster.size(),
            "devices": [device.device_kind for device in jax.devices()],
        },
    }
