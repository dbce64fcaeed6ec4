"""How programs are compiled, identified and spread over the hardware."""

import functools
import hashlib
import operator
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jfsl import hardware
from jfsl.storage import cache_dir

PAGE_ROWS = 64


def settings() -> str:
    """All that tracing depends on, besides the function and its arguments."""
    prepare()
    flags = {k: v for k, v in jax.config.values.items() if isinstance(v, int | str)}
    device = jax.default_backend(), hardware.mixed_precision(), hardware.runs_triton()
    return f"{device} {sorted(flags.items())}"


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
    options: Any = {"xla_cpu_prefer_vector_width": 512} if hardware.on_cpu() else None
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

    def in_pages(
        self, function: Callable[..., Any], rows: Any, *shared: Any, size: int = PAGE_ROWS
    ) -> np.ndarray:
        """Maps `function(rows, *shared)` in pages of one size.

        One program then serves any number of rows, and gives each the same result in any company.
        """
        count, pages = len(jax.tree.leaves(rows)[0]), []
        for start in range(0, count, size):
            places = np.arange(start, start + size).clip(max=count - 1)
            page = jax.tree.map(operator.itemgetter(places), rows)
            pages.append(np.asarray(self(function, page, *shared))[: count - start])
        return np.concatenate(pages)


def _check_memory(program: jax.stages.Compiled) -> None:
    """An accelerator raises when its memory runs out, but on a CPU the process would be killed."""
    analysis: Any = program.memory_analysis()
    needed = analysis.temp_size_in_bytes + analysis.output_size_in_bytes if hardware.on_cpu() else 0
    if needed > (free := hardware.host_memory()):
        raise MemoryError(
            f"This needs {needed / 1e9:.1f} GB of memory; {free / 1e9:.1f} GB are free."
        )
