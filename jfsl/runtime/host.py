"""This machine's cores, memory and threads."""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import itertools
import os
import platform
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import threadpoolctl

# Further threads only queue for the interpreter's lock: on 16 cores, 16 decode a sixth slower.
_MOST_READERS = 8
allocator_is_ours = False  # See `tune_process`.


def keep_freed_memory(any_size: bool = False) -> None:
    """Has glibc keep freed blocks of up to 512 MB, or of any size.

    XLA's CPU runtime allocates its scratch space on every call, and faulting it in each time takes
    as long as the arithmetic. This needs a single arena, which the many decoding threads beside an
    accelerator would queue for. There only blocks of up to 32 MB are kept, in each thread's arena.
    """
    trim_threshold, mmap_threshold, mmap_max, arena_max = -1, -3, -4, -8
    options = {trim_threshold: 2**30, mmap_threshold: 2**29, mmap_max: 2**16, arena_max: 1}
    if any_size:
        options |= {trim_threshold: -1, mmap_max: 0}
    if _expects_accelerator():
        options = {trim_threshold: 2**28, mmap_threshold: 2**25}
    if allocator_is_ours and platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        for option in options.items():
            library.mallopt(*option)
        library.malloc_trim(0)  # What an earlier stage kept is of no use to the next.


def _expects_accelerator() -> bool:
    """Asking JAX would start its threads, and each of those would take an arena."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return not platforms.startswith("cpu")
    return any(importlib.util.find_spec(plugin) for plugin in ("jax_plugins", "libtpu"))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def readers(remote: bool) -> int:
    """How many files to read at once. Requests to a bucket mostly wait."""
    return max(cores(), 32) if remote else min(cores(), _MOST_READERS)


def free_memory() -> int:
    return min([psutil.virtual_memory().available, *control_group_limits()])


@functools.cache
def control_group_limits(root: Path = Path("/")) -> list[int]:
    """What a container or a Slurm job may use, which psutil does not see."""
    membership, files = root / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:  # Version 2 has one hierarchy for all controllers.
                files.append(root / "sys/fs/cgroup" / group / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(root / "sys/fs/cgroup/memory" / group / "memory.limit_in_bytes")
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit != "max"]


def in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Maps in order, starting only a few items ahead, so that memory stays level."""
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetched[Item](
    items: Iterable[Item], meanwhile: Callable[[], Any] | None = None
) -> Iterator[Item]:
    """Has another thread produce the next few items, while the caller works on this one.

    `meanwhile` is the caller's work until the first is ready.
    """
    iterator, pool = iter(items), ThreadPoolExecutor(1)

    def take() -> Future[list[Item]]:
        return pool.submit(lambda: [*itertools.islice(iterator, 1)])

    try:
        pending = collections.deque(take() for _ in range(3))
        if meanwhile:
            meanwhile()
        while taken := pending.popleft().result():
            yield taken[0]
            pending.append(take())
    finally:
        pool.shutdown(cancel_futures=True)


def single_threaded_blas() -> contextlib.AbstractContextManager[Any]:
    """For when every core has its own work, which LAPACK's spinning idle threads would slow."""
    return threadpoolctl.threadpool_limits(1, "blas")
