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
from jfsl.config import complete
from jfsl.data.dataset import Dataset
from jfsl.data.sources import open_dataset
from jfsl.errors import InputError
from jfsl.evaluation.cells import Cells
from jfsl.evaluation.inputs import extracted_inputs, stored_inputs
from jfsl.evaluation.plan import Plan, Sweep
from jfsl.evaluation.results import Result
from jfsl.features.extraction import embed_all, identify_all
from jfsl.features.identity import describe_copies
from jfsl.features.network import load_networks
from jfsl.models.extractors import extractor_name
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
    episodes = config.episodes
    sweep = Sweep.of(
        config.methods, episodes.ways, episodes.shots, episodes.queries, episodes.count, config.seed
    )
    plans = [Plan(sweep, dataset) for dataset in _open_datasets(config)]
    cells, embedding = _prepare(config, plans, workdir)
    gc.collect()  # The extractors' weights make room for the episodes.

    compiler = runtime.Compiler()
    results = [result for each in cells for result in each.run(workdir / "records", compiler)]
    order = [method.name for method in sweep.methods]
    results.sort(
        key=lambda r: ([p.dataset.name for p in plans].index(r.dataset), order.index(r.method))
    )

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


def _open_datasets(config: ConfigDict) -> list[Dataset]:
    if not config.datasets:
        raise InputError("Give at least one dataset.")
    if min(config.max_classes, config.max_per_class) < 0:
        raise InputError("max_classes and max_per_class must be positive, or 0 for no limit.")
    opened = {str(source): open_dataset(str(source), config.data_dir) for source in config.datasets}
    names = collections.Counter(dataset.name for dataset in opened.values())
    datasets = []
    for source, dataset in opened.items():
        dataset = dataclasses.replace(dataset, name=source) if names[dataset.name] > 1 else dataset
        datasets.append(dataset.cut(config.seed, config.max_classes, config.max_per_class))
        print(datasets[-1].describe(), flush=True)
    return datasets


def _prepare(
    config: ConfigDict, plans: list[Plan], workdir: Path
) -> tuple[list[Cells], dict[str, Any]]:
    """Checks the inputs, cheapest first, and only then embeds the images."""
    pictures = [plan for plan in plans if not plan.dataset.blocks]
    choices = (config.extractors or config.default_extractors) if pictures else ()
    blocks = [extractor_name(choice) for choice in choices] if config.extractors else []
    blocks = blocks or config.extractors
    inputs = {plan: stored_inputs(plan, blocks) for plan in plans if plan not in pictures}
    keys = {plan: identify_all(plan.examples) for plan in pictures}
    networks = load_networks(choices) if pictures else []
    inputs |= {plan: extracted_inputs(networks, keys[plan]) for plan in pictures}
    cells = [Cells(plan, inputs[plan]) for plan in plans]
    (workdir / "records").mkdir(parents=True, exist_ok=True)

    embedding = {}
    for plan in pictures:
        if copies := describe_copies(keys[plan], plan.examples):
            print(f"{plan.dataset.name}: {copies}")
        done = embed_all(networks, plan.examples, keys[plan])
        embedding[plan.dataset.name] = {"images": done.embedded, "seconds": done.seconds}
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
