"""What this machine has: its kind of device, its cores and its memory."""

import collections
import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import psutil
import threadpoolctl

from jfsl.errors import unknown

Item = TypeVar("Item")
Result = TypeVar("Result")
_PRECISIONS = ("float32", "mixed")


def keep_freed_memory(any_size: bool = False) -> None:
    """Has glibc keep freed blocks of up to 512 MB, or of any size.

    XLA's CPU runtime allocates its scratch space on every call, and faulting it in each time takes
    as long as the arithmetic.
    """
    trim_threshold, mmap_threshold, mmap_max, arena_max = -1, -3, -4, -8
    options = {trim_threshold: 2**30, mmap_threshold: 2**29, mmap_max: 2**16, arena_max: 1}
    if any_size:
        options |= {trim_threshold: -1, mmap_max: 0}
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        for option in options.items():
            library.mallopt(*option)
        library.malloc_trim(0)  # What an earlier stage kept is of no use to the next.


# Later, threads would have arenas of their own, which keep nothing past 64 MB.
keep_freed_memory()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def mixed_precision() -> bool:
    """Whether the library's networks and the exact head may use 16 bits."""
    chosen = os.environ.get("JFSL_PRECISION") or "float32"
    if chosen not in _PRECISIONS:
        raise unknown("JFSL_PRECISION", chosen, _PRECISIONS)
    return chosen == "mixed"


def runs_triton() -> bool:
    """Pallas's GPU kernels need NVIDIA's Ampere or later."""
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def readers(remote: bool) -> int:
    """How many files to read at once. Requests to a bucket mostly wait."""
    return max(cores(), 32) if remote else cores()


def memory_budget() -> int:
    """The bytes that the feature table may take on a device, and as many for running episodes."""
    if on_cpu():
        return min(host_memory() // 4, 5 * 2**28) // jax.local_device_count()
    stats = jax.local_devices()[0].memory_stats()
    return (stats["bytes_limit"] - stats["bytes_in_use"]) // 3


def host_memory() -> int:
    return min([psutil.virtual_memory().available, *_control_group_limits()])


@functools.cache
def _control_group_limits() -> list[int]:
    """What a container or a Slurm job may use, which psutil does not see."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return []
    own = Path(membership.read_text().rpartition("0::/")[2].strip())
    files = [Path("/sys/fs/cgroup", group, "memory.max") for group in (own, *own.parents)]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit != "max"]


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Maps in order, starting only a few items ahead, so that memory stays level."""
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def single_threaded_blas() -> contextlib.AbstractContextManager[Any]:
    """For when every core has its own work, which LAPACK's spinning idle threads would slow."""
    return threadpoolctl.threadpool_limits(1, "blas")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
