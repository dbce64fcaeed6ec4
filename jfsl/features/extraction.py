"""Embeds the images that the cache lacks, decoding each once for all extractors."""

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array
from tqdm.auto import tqdm

from jfsl import cluster, hardware, runtime
from jfsl.data import examples
from jfsl.data.examples import ImageSource
from jfsl.data.images import UnreadableImage, View
from jfsl.errors import InputError
from jfsl.features.identity import identify
from jfsl.features.network import Network, Program


class Extraction(NamedTuple):
    embedded: int  # Images that were not yet cached.
    seconds: float  # Without compilation.
    failures: dict[bytes, UnreadableImage]


class _Job(NamedTuple):
    key: bytes
    source: ImageSource
    networks: tuple[int, ...]  # Those that lack this image.


def features_of(
    networks: Sequence[Network], sources: Sequence[ImageSource]
) -> dict[str, np.ndarray]:
    keys = identify_all(sources)
    embed_all(networks, sources, keys)
    return {network.name: network.store.read(keys) for network in networks}


def identify_all(sources: Sequence[ImageSource]) -> list[bytes]:
    """Returns the images' keys, or refuses with every image that cannot be read.

    Here and in `embed_all`, each process of a cluster takes its share.
    """
    outcomes = identify(cluster.share(sources))
    _refuse_unreadable(sources, outcomes)
    own = [key.hex() for key in outcomes if isinstance(key, bytes)]
    return [bytes.fromhex(key) for key in cluster.gather_shares(own)]


def embed_all(
    networks: Sequence[Network], sources: Sequence[ImageSource], keys: Sequence[bytes]
) -> Extraction:
    """Like `embed`, but refuses once it has finished if any image could not be decoded."""
    done = embed(networks, cluster.share(sources), cluster.share(keys))
    _refuse_unreadable(sources, [done.failures.get(key) for key in cluster.share(keys)])
    counts, seconds = zip(*cluster.gather(done[:2]), strict=True)
    for network in networks:
        network.store.refresh()
    return Extraction(sum(counts), max(seconds), {})


def _refuse_unreadable(sources: Sequence[ImageSource], own: Sequence[object]) -> None:
    causes = cluster.gather_shares(
        [str(o) if isinstance(o, UnreadableImage) else None for o in own]
    )
    lines = [
        f"\n  {examples.describe(sources[index], index)}: {cause}"
        for index, cause in enumerate(causes)
        if cause is not None
    ]
    if lines:
        raise InputError(f"Cannot read {len(lines):,} image(s). Replace or remove:{''.join(lines)}")


def embed(
    networks: Sequence[Network], sources: Sequence[ImageSource], keys: Sequence[bytes]
) -> Extraction:
    """Fills each network's store with the features of these images, under their keys."""
    distinct = dict(zip(keys, sources, strict=True))
    lacking = np.stack([network.store.lacks(list(distinct)) for network in networks], axis=1)
    jobs = [
        _Job(key, source, tuple(np.flatnonzero(lacks).tolist()))
        for (key, source), lacks in zip(distinct.items(), lacking, strict=True)
        if lacks.any()
    ]
    jobs.sort(key=lambda job: job.networks)
    needed = [networks[i] for i in np.flatnonzero(lacking.any(axis=0)).tolist()]
    runtime.prepare()
    programs = {network.program for network in needed}
    list(hardware.in_threads(lambda program: program.compiled, programs, hardware.cores()))

    started, failures = time.perf_counter(), {}
    size = max(network.program.batch_size for network in networks)
    batches = (jobs[i : i + size] for i in range(0, len(jobs), size))
    with contextlib.ExitStack() as stack:
        for network in needed:
            stack.enter_context(network.store)
        bar = tqdm(desc="Embedding", total=len(jobs), unit="image", delay=1, leave=False)
        stack.enter_context(bar)
        # Each thread decodes a batch and waits on it, so decoding overlaps the others' compute.
        run = functools.partial(_embed_batch, networks, size)
        for batch, failed, outputs in hardware.in_threads(run, batches, hardware.cores()):
            failures.update(failed)
            for index, features in outputs.items():
                rows = [row for row, job in enumerate(batch) if index in job.networks]
                if not np.isfinite(features[rows]).all():
                    raise InputError(f"Extractor {networks[index].name} gave NaN or infinity.")
                networks[index].store.add([batch[row].key for row in rows], features[rows])
            bar.update(len(batch) + len(failed))
    return Extraction(len(jobs) - len(failures), time.perf_counter() - started, failures)


def _embed_batch(
    networks: Sequence[Network], size: int, jobs: Sequence[_Job]
) -> tuple[list[_Job], dict[bytes, UnreadableImage], dict[int, np.ndarray]]:
    indices = sorted({index for job in jobs for index in job.networks})
    views = {networks[index].view for index in indices}
    pixels = {view: np.zeros((size, view.size, view.size, 3), np.uint8) for view in views}
    decoded: list[_Job] = []
    failed = {}
    for job in jobs:
        try:
            for view, picture in _pictures(job, views).items():
                pixels[view][len(decoded)] = picture
            decoded.append(job)
        except (UnreadableImage, OSError) as error:
            failed[job.key] = UnreadableImage(str(error))

    @functools.cache
    def on_device(view: View, start: int, count: int) -> Array:
        return runtime.scatter(pixels[view][start : start + count])

    @functools.cache
    def run(program: Program, view: View) -> list[list[Array]]:
        starts = range(0, len(jobs), program.batch_size)
        return [program(on_device(view, start, program.batch_size)) for start in starts]

    own = {index: networks[index] for index in indices}
    parts = {i: [part[n.output] for part in run(n.program, n.view)] for i, n in own.items()}
    return decoded, failed, {i: np.vstack(each) for i, each in jax.device_get(parts).items()}


def _pictures(job: _Job, views: set[View]) -> dict[View, np.ndarray]:
    content = examples.load(job.source)
    if not examples.in_memory(job.source) and examples.content_key(job.source, content) != job.key:
        raise UnreadableImage("the file changed during the run")
    decode = functools.cache(functools.partial(examples.decode, job.source, content))
    return {view: view(decode(view.least_side)) for view in views}
