"""Extraction and evaluation from Python."""

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from jfsl.data.features import Features
from jfsl.data.prompts import Prompts
from jfsl.data.readers.stored import from_arrays
from jfsl.data.samplers import check_sampling, choose_settings
from jfsl.data.sources import image_sources
from jfsl.errors import InputError
from jfsl.evaluation.cells import cells_of, compute, results_of
from jfsl.evaluation.results import told_apart
from jfsl.evaluation.sweep import Sweep
from jfsl.evaluation.table import stored_table
from jfsl.features.extraction import features_of
from jfsl.features.network import Network, networks_of
from jfsl.learners.registry import find_method
from jfsl.models import specs
from jfsl.runtime import programs
from jfsl.storage.paths import as_path


def extract(images: Any, extractors: Any = ("resnet18",)) -> Features:
    """Embeds images with the papers' preprocessing, through the cache.

    Built-in networks stay loaded until a call asks for others.

    Args:
        images: Paths, Pillow images or arrays, or one of them. A folder stands for all of its
            images, in sorted order.
        extractors: Names, `NAME=WEIGHTS`, `package.module:name`, Flax modules or `Extractor`s.

    Returns:
        One float32 array per extractor, with a row per image, in a dictionary that has `save`.
    """
    sources = image_sources(images)
    chosen = specs.parse(extractors)
    specs.check_available(chosen)
    stamps = tuple(spec.stamp for spec in chosen)
    if not all(stamps):
        return features_of(networks_of(chosen), sources)
    networks = _last_networks(chosen, stamps, programs.settings())
    # Each copy opens the cache anew.
    return features_of([dataclasses.replace(network) for network in networks], sources)


@functools.lru_cache(1)
def _last_networks(chosen: tuple[specs.ExtractorSpec, ...], *causes: object) -> list[Network]:
    return networks_of(chosen)


def evaluate(
    features: Mapping[str, ArrayLike] | ArrayLike,
    labels: ArrayLike,
    method: Any = "sur",
    ways: int = 5,
    shots: int = 1,
    *,
    queries: int = 15,
    episodes: int = 600,
    seed: int = 0,
    sampler: str = "fixed",
    imbalance: float = 0,
    unknown: int = 0,
    splits: ArrayLike | None = None,
    settings: Mapping[str, Any] | None = None,
    prompts: Prompts = None,
    workdir: str | Path | None = None,
) -> Any:
    """Scores a method on the episodes that a sweep with this seed would draw.

    Args:
        features: One array per extractor, as `extract` returns them, or a single array.
        labels: Each row's class.
        method: A name, `package.module:name`, a `Learner` or a classifier of scikit-learn.
        sampler: "meta_dataset" draws ways, shots and queries anew for each episode. "split" takes
            all classes, the shots from the training rows, and all test rows as queries.
        imbalance: If not 0, the classes' shares of the queries follow a Dirichlet with this
            parameter.
        unknown: So many further classes appear only among the queries, and the result has `auroc`.
        splits: For the sampler "split", each row's "train", "valid" or "test".
        settings: The method's own, such as `{"steps": 100}`.
        prompts: For methods that read class names: templates with `{}`, a dictionary of each
            class's descriptions, or a CSV file of those.
        workdir: Where to record episodes, so that another call computes only what is new.

    Returns:
        A `Result`. The methods that fit each extractor alone (`single`, `single_span` and
        `ncc_single`) return a dictionary with one per extractor.
    """
    chosen = choose_settings(sampler, [ways], [shots], queries, [imbalance], unknown)
    check_sampling(episodes, seed)
    methods = (find_method(method).with_values(settings or {}),)
    dataset = from_arrays("features", features, labels, splits)
    sweep = Sweep(dataset, methods, chosen, episodes, seed, prompts=prompts)
    with tempfile.TemporaryDirectory() as scratch:
        table = stored_table(sweep)
        cells = cells_of(sweep, table, as_path(workdir or scratch) / "records")
        compute(cells, programs.Compiler())
        results = told_apart(results_of(cells))
    if failures := [result.failure for result in results if result.failure]:
        raise InputError("\n".join(failures))
    if sweep.methods[0].one_per_block:
        return {result.extractors[0]: result for result in results}
    return results[0]
