"""Embeds the images that the cache lacks, decoding each once for all extractors."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array
from tqdm.auto import tqdm

from jfsl.data import examples, images
from jfsl.data.examples import ImageSource
from jfsl.data.features import Block, Features
from jfsl.data.images import UnreadableImage, View
from jfsl.errors import InputError
from jfsl.features.identity import Outcome, identify
from jfsl.features.network import Network
from jfsl.features.program import Outputs, Program
from jfsl.runtime import cluster, devices, host
from jfsl.storage import cache
from jfsl.storage.rows import LostRows

_IMAGES_PER_TASK = 8
_AT_ONCE = 4  # Stores that are read or saved at a time.
Pictures = dict[View, np.ndarray]


class Extraction(NamedTuple):
    embedded: int  # Images that were not yet cached.
    seconds: float  # Without compilation.
    failures: dict[bytes, UnreadableImage]


class _Job(NamedTuple):
    key: bytes
    source: ImageSource
    networks: tuple[int, ...]  # Those that lack this image.


def features_of(
    networks: Sequence[Network], sources: Sequence[ImageSource], cache_arrays: bool = True
) -> Features:
    """Without `cache_arrays`, images from memory leave nothing in the cache."""
    if not cache_arrays and any(map(examples.in_memory, sources)):
        networks = [dataclasses.replace(network, cached=False) for network in networks]
    return read_features(networks, sources, identify_all(sources))


def read_features(
    networks: Sequence[Network], sources: Sequence[ImageSource], keys: Sequence[bytes]
) -> Features:
    def attempt() -> Features:
        embed_all(networks, sources, keys)
        blocks = host.in_threads(lambda network: network.store.read(keys), networks, _AT_ONCE)
        return Features(
            {n.name: Block.of(b, n.spec) for n, b in zip(networks, blocks, strict=True)}
        )

    try:
        return attempt()
    except LostRows:  # Another process has just pruned the cache.
        return attempt()


def identify_all(sources: Sequence[ImageSource]) -> list[bytes]:
    """Returns the images' keys, or refuses with every image that cannot be read.

    Here and in `embed_all`, each process of a cluster takes its share.
    """
    return gather_keys(sources, identify(cluster.share(sources)))


def gather_keys(sources: Sequence[ImageSource], outcomes: Sequence[Outcome]) -> list[bytes]:
    """The second half of `identify_all`, given the outcomes of this process's share."""
    _refuse_unreadable(sources, outcomes)
    own = [key.hex() for key in outcomes if isinstance(key, bytes)]
    return [bytes.fromhex(key) for key in cluster.gather_shares(own)]


def embed_all(
    networks: Sequence[Network], sources: Sequence[ImageSource], keys: Sequence[bytes]
) -> Extraction:
    """Like `embed`, but refuses once it has finished if any image could not be decoded."""
    done = embed(networks, cluster.share(sources), cluster.share(keys), alone=len(keys) == 1)
    _refuse_unreadable(sources, [done.failures.get(key) for key in cluster.share(keys)])
    counts, seconds = zip(*cluster.gather(done[:2]), strict=True)
    for network in networks if cluster.size() > 1 else ():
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
    networks: Sequence[Network],
    sources: Sequence[ImageSource],
    keys: Sequence[bytes],
    alone: bool = False,
) -> Extraction:
    """Fills each network's store with the features of these images, under their keys.

    `alone` asks for a program for one image. A service gains by it, but a single command would
    only wait for its compilation.
    """
    distinct = dict(zip(keys, sources, strict=True))
    lacking = np.stack([network.store.lacks(list(distinct)) for network in networks], axis=1)
    jobs = [
        _Job(key, source, tuple(np.flatnonzero(lacks).tolist()))
        for (key, source), lacks in zip(distinct.items(), lacking, strict=True)
        if lacks.any()
    ]
    jobs.sort(key=lambda job: job.networks)
    needed = [networks[i] for i in np.flatnonzero(lacking.any(axis=0)).tolist()]
    used = {network.program for network in needed}
    list(host.in_threads(lambda program: program.prepare(alone), used, host.cores()))

    started = time.perf_counter()
    failures: dict[bytes, UnreadableImage] = {}
    size = max(network.program.batch_size for network in networks)
    with contextlib.ExitStack() as stack:
        for network in needed:
            stack.enter_context(network.store)
        bar = tqdm(desc="Embedding", total=len(jobs), unit="image", delay=1, leave=False)
        stack.enter_context(bar)
        batches = itertools.batched(_decoded(networks, jobs, failures), size)
        # A CPU's small batches each keep a core busy. An accelerator runs one as the next arrives.
        at_once = host.cores() if devices.on_cpu() else 2
        run = functools.partial(_embed_batch, networks, alone)
        for count, outputs in host.in_threads(run, batches, at_once):
            for network, own_keys, features in outputs:
                network.store.add(own_keys, features)
            bar.update(count)
        list(host.in_threads(lambda network: network.store.flush(), needed, _AT_ONCE))
    seconds = time.perf_counter() - started
    if jobs:
        cache.keep_within_limit()
    return Extraction(len(jobs) - len(failures), seconds, failures)


def _decoded(
    networks: Sequence[Network], jobs: Sequence[_Job], failures: dict[bytes, UnreadableImage]
) -> Iterator[tuple[_Job, Pictures]]:
    """Small tasks keep every core busy from the first batch on. Failures are left out and noted."""

    def decode(task: Sequence[_Job]) -> list[tuple[_Job, Pictures]]:
        done = []
        for job in task:
            try:
                views = {networks[index].view for index in job.networks}
                done.append((job, _pictures(job, views)))
            except (UnreadableImage, OSError) as error:
                failures[job.key] = UnreadableImage(str(error))
        return done

    readers = host.readers(bool(jobs) and "://" in examples.describe(jobs[0].source, 0))
    tasks = itertools.batched(jobs, min(len(jobs) // (4 * readers) + 1, _IMAGES_PER_TASK))
    return itertools.chain.from_iterable(host.in_threads(decode, tasks, readers))


def _embed_batch(
    networks: Sequence[Network], alone: bool, batch: Sequence[tuple[_Job, Pictures]]
) -> tuple[int, list[tuple[Network, list[bytes], np.ndarray]]]:
    """Starts every program before it waits for any, and sends each view's pixels once."""

    @functools.cache
    def on_device(view: View, rows: tuple[int, ...], size: int) -> Array:
        pixels = np.zeros((size, view.size, view.size, 3), np.uint8)
        np.stack([batch[row][1][view] for row in rows], out=pixels[: len(rows)])
        return devices.scatter(pixels)

    @functools.cache
    def start(program: Program, view: View, rows: tuple[int, ...]) -> Callable[[], Outputs]:
        return program.start(rows, functools.partial(on_device, view), alone)

    wanted = collections.defaultdict(list)
    for row, (job, _) in enumerate(batch):
        for index in job.networks:
            wanted[networks[index]].append(row)
    started = [start(each.program, each.view, tuple(rows)) for each, rows in wanted.items()]
    outputs = []
    for (network, rows), finish in zip(wanted.items(), started, strict=True):
        if not np.isfinite(features := finish()[network.output]).all():
            raise InputError(f"Extractor {network.name} gave NaN or infinity.")
        outputs.append((network, [batch[row][0].key for row in rows], features))
    return len(batch), outputs


def _pictures(job: _Job, views: set[View]) -> Pictures:
    content: Any = examples.load(job.source)
    if not examples.in_memory(job.source) and examples.content_key(job.source, content) != job.key:
        raise UnreadableImage("the file changed during the run")
    # Views of different sizes can mostly share one decoding.
    sides, decoded = {view.least_side for view in views}, {}
    may_differ = len(sides) > 1 and isinstance(content, bytes)
    sizes = {side: may_differ and images.decoded_size(content, side) for side in sides}
    for side, size in sizes.items():
        if size not in decoded:
            decoded[size] = examples.decode(job.source, content, side)
    return {view: view(decoded[sizes[view.least_side]]) for view in views}
