"""Runs a config's stages: check everything, embed, evaluate, report."""

import collections
import dataclasses
import gc
import importlib.metadata
import platform
import time
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jfsl import runtime
from jfsl.config import complete, sweeps_of
from jfsl.data.sources import open_dataset
from jfsl.errors import InputError
from jfsl.evaluation.cells import Cells
from jfsl.evaluation.inputs import extracted_inputs, stored_inputs
from jfsl.evaluation.plan import Plan, Sweep
from jfsl.evaluation.results import Result
from jfsl.features.extraction import embed_all, identify_all
from jfsl.features.identity import describe_copies
from jfsl.features.network import load_networks
from jfsl.models.extractors import extractor_names
from jfsl.report.files import write_results
from jfsl.report.terminal import print_results

_PACKAGES = ("jfsl", "jax", "jaxlib", "flax", "optax", "numpy", "pillow")


def run(config: ConfigDict, workdir: str | Path) -> list[Result]:
    """Runs a sweep and writes its files.

    Raises:
        InputError: Before any heavy work if the input is bad, or after all other cells have been
            reported if one has failed.
    """
    config, workdir, started = complete(config), Path(workdir).expanduser(), time.perf_counter()
    jobs = _plan(sweeps_of(config))
    cells, embedding = _prepare(jobs, workdir)
    gc.collect()  # The extractors' weights make room for the episodes.

    compiler = runtime.Compiler()
    computed = (result for each in cells for result in each.run(workdir / "records", compiler))
    results = list({(result.cell, result.queries): result for result in computed}.values())

    print_results(results)
    seconds = {"total": time.perf_counter() - started, "compiling_learners": compiler.seconds}
    record = {**_environment(config), "embedding": embedding, "seconds": seconds}
    kept = write_results(workdir, [result for result in results if not result.failure], record)
    print(f"Finished in {seconds['total']:.1f} s. The results are in {workdir}")
    if kept:
        print(f"The results that were there before are kept in {kept}")
    if failures := [result.failure for result in results if result.failure]:
        raise InputError("\n".join(failures))
    return results


def _plan(configs: list[ConfigDict]) -> dict[Plan, tuple[Any, ...]]:
    """Returns a plan per sweep and dataset, with its extractors."""
    sweeps = []
    for config in configs:
        e = config.episodes
        sweeps.append(Sweep.of(config.methods, e.ways, e.shots, e.queries, e.count, config.seed))
        if not config.datasets:
            raise InputError("Give at least one dataset.")
        if min(config.max_classes, config.max_per_class) < 0:
            raise InputError("max_classes and max_per_class must be positive, or 0 for no limit.")
    places = [(str(source), config.data_dir) for config in configs for source in config.datasets]
    opened = {place: open_dataset(*place) for place in dict.fromkeys(places)}
    names = collections.Counter(dataset.name for dataset in opened.values())
    jobs = {}
    for config, sweep in zip(configs, sweeps, strict=True):
        for source in dict.fromkeys(map(str, config.datasets)):
            dataset = opened[source, config.data_dir]
            if names[dataset.name] > 1:
                dataset = dataclasses.replace(dataset, name=source)
            dataset = dataset.cut(config.seed, config.max_classes, config.max_per_class)
            fallback = () if dataset.blocks else config.default_extractors
            jobs[Plan(sweep, dataset)] = config.extractors or fallback
    print(*dict.fromkeys(plan.dataset.describe() for plan in jobs), sep="\n", flush=True)
    return jobs


def _prepare(
    jobs: dict[Plan, tuple[Any, ...]], workdir: Path
) -> tuple[list[Cells], dict[str, Any]]:
    """Checks the inputs, cheapest first, and only then embeds the images."""
    pictures = [plan for plan in jobs if not plan.dataset.blocks]
    names = {plan: extractor_names(jobs[plan]) for plan in pictures}
    inputs = {plan: stored_inputs(plan, jobs[plan]) for plan in jobs if plan not in pictures}
    keys = {plan: identify_all(plan.examples) for plan in pictures}
    choices = [choice for plan in pictures for choice in jobs[plan]]
    choices = [choice for index, choice in enumerate(choices) if choice not in choices[:index]]
    loaded = {network.name: network for network in load_networks(choices)} if choices else {}
    networks = {plan: [loaded[name] for name in names[plan]] for plan in pictures}
    inputs |= {plan: extracted_inputs(networks[plan], keys[plan]) for plan in pictures}
    cells = [Cells(plan, inputs[plan]) for plan in jobs]
    (workdir / "records").mkdir(parents=True, exist_ok=True)

    embedding: dict[str, Any] = collections.Counter()
    for plan in pictures:
        if copies := describe_copies(keys[plan], plan.examples):
            print(f"{plan.dataset.name}: {copies}")
        done = embed_all(networks[plan], plan.examples, keys[plan])
        embedding.update(images=done.embedded, seconds=done.seconds)
        print(
            f"{plan.dataset.name}: the episodes use {len(plan.examples):,} images; embedded "
            f"{done.embedded:,} in {done.seconds:.1f} s and found the rest in the cache",
            flush=True,
        )
    return cells, embedding


def _environment(config: ConfigDict) -> dict[str, Any]:
    versions = {package: importlib.metadata.version(package) for package in _PACKAGES}
    return {
        "config": config.to_dict(),
        "versions": {"python": platform.python_version(), **versions},
        "hardware": {
            "system": platform.platform(),
            "cores": runtime.cores(),
            "devices": [device.device_kind for device in jax.devices()],
        },
    }
