"""How programs are compiled, identified and spread over the hardware."""

import collections
import contextlib
import ctypes
import functools
import hashlib
import operator
import os
import platform
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
import threadpoolctl

from jfsl.errors import unknown
from jfsl.storage import cache_dir

Item = TypeVar("Item")
Result = TypeVar("Result")
_PAGE_ROWS = 64
_PRECISIONS = ("float32", "mixed")


def keep_freed_memory(any_size: bool = False) -> None:
    """Has glibc keep freed blocks of up to 512 MB, or of any size.

    XLA's CPU runtime allocates its scratch space on every call, and faulting it in each time takes
    as long as the arithmetic.
    """
    trim_threshold, mmap_threshold, mmap_max, arena_max = -1, -3, -4, -8
    options = {trim_threshold: 2**30, mmap_threshold: 2**29, arena_max: 1}
    if any_size:
        options |= {trim_threshold: -1, mmap_max: 0}
    for option in options.items() if platform.libc_ver()[0] == "glibc" else ():
        ctypes.CDLL(None).mallopt(*option)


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


def settings() -> str:
    """All that tracing depends on, besides the function and its arguments."""
    prepare()
    flags = {k: v for k, v in jax.config.values.items() if isinstance(v, int | str)}
    return f"{jax.default_backend()} {mixed_precision()} {runs_triton()} {sorted(flags.items())}"


def _sharding(*axes: str) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), ("batch",)), jax.P(*axes))


def replicate(arrays: Any) -> Any:
    """Puts a copy on each of this process's devices."""
    return jax.device_put(arrays, _sharding() if jax.local_device_count() > 1 else None)


def scatter(arrays: Any) -> Any:
    """Splits the first axis between this process's devices."""
    return jax.device_put(arrays, _sharding("batch") if jax.local_device_count() > 1 else None)


def spread(function: Callable[..., Any], shared: int = 0) -> Callable[..., Any]:
    """Gives each local device a part of every argument's first axis, but the first `shared`."""
    if jax.local_device_count() == 1:
        return function

    def on_devices(*arguments: Any) -> Any:
        mesh, split = _sharding().mesh, jax.P("batch")
        specs = tuple(jax.P() if i < shared else split for i in range(len(arguments)))
        return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)(
            *arguments
        )

    return on_devices


@functools.cache
def prepare() -> None:
    """Keeps compiled programs between runs."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def lower(function: Callable[..., Any], *examples: Any, donated: Any = None) -> jax.stages.Lowered:
    # By default GPUs multiply in TF32 and TPUs in bfloat16, and results would depend on the device.
    with jax.default_matmul_precision("float32"):
        return jax.jit(function, donate_argnums=donated).lower(*examples)


def compile_program(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    prepare()
    # XLA leaves half of an AVX-512 register unused unless asked. Other processors ignore this.
    options: Any = {"xla_cpu_prefer_vector_width": 512} if on_cpu() else None
    return lowered.compile(options)


def digest(*parts: Any) -> bytes:
    """Identifies arrays by their content, programs by their operations, and the rest by repr."""
    result = hashlib.sha256()
    for part in parts:
        if isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
            part = jax.random.key_data(part)
        if isinstance(part, jax.stages.Lowered):
            result.update(part.as_text().encode())
        elif isinstance(part, bytes):
            result.update(part)
        elif isinstance(part, np.ndarray | jax.Array):
            result.update(f"{part.dtype}{part.shape}".encode())
            result.update(np.ravel(np.asarray(part)).view(np.uint8).data)
        else:
            result.update(repr(part).encode())
    return result.digest()[:16]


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


class Compiler:
    """Calls functions as `jax.jit` does, and keeps count of the time spent compiling them."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._programs: dict[Any, jax.stages.Compiled] = {}
        self._lock = threading.Lock()

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        arrays, structure = jax.tree.flatten(arguments)
        signature = (function, structure, *((a.shape, a.dtype) for a in arrays))
        with self._lock:
            if signature not in self._programs:
                started = time.perf_counter()
                program = compile_program(lower(function, *arguments))
                self.seconds += time.perf_counter() - started
                _check_memory(program)
                self._programs[signature] = program
        return self._programs[signature](*arguments)

    def in_pages(self, function: Callable[..., Any], rows: Any, *shared: Any) -> np.ndarray:
        """Maps `function(rows, *shared)` in pages of one size.

        One program then serves any number of rows, and gives each the same result in any company.
        """
        count, pages = len(jax.tree.leaves(rows)[0]), []
        for start in range(0, count, _PAGE_ROWS):
            places = np.arange(start, start + _PAGE_ROWS).clip(max=count - 1)
            page = jax.tree.map(operator.itemgetter(places), rows)
            pages.append(np.asarray(self(function, page, *shared))[: count - start])
        return np.concatenate(pages)


def _check_memory(program: jax.stages.Compiled) -> None:
    """An accelerator raises when its memory runs out, but on a CPU the process would be killed."""
    analysis: Any = program.memory_analysis()
    needed = analysis.temp_size_in_bytes + analysis.output_size_in_bytes if on_cpu() else 0
    if needed > (free := host_memory()):
        raise MemoryError(
            f"This needs {needed / 1e9:.1f} GB of memory; {free / 1e9:.1f} GB are free."
        )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
