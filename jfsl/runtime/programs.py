"""How functions become compiled programs that fit their device."""

import collections
import math
import operator
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jfsl.runtime import devices, tf32

PAGE_ROWS, _PAGES_AHEAD = 64, 16
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # XLA leaves half of an AVX-512 register unused unless asked. Other processors ignore this.
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    "gpu": {
        # Processes would share the tuning of kernels, and wait for ever for one that compiles
        # another program or finds this one in its cache.
        "xla_gpu_shard_autotuning": False,
        # With convolutions in its CUDA graphs, a training step takes an eighth less time.
        "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION",
        # Tuning Triton's products takes minutes, and mostly ends by choosing cuBLAS anyway.
        "xla_gpu_enable_triton_gemm": False,
        # Products that are merged lose the biases that cuBLAS would add for nothing.
        "xla_gpu_dot_merger_threshold_mb": 0,
    },
}

# Loading a program again takes longer than a GPU runs it, so the latest outlive their compiler.
_MOST_KEPT = 64
_kept: dict[object, jax.stages.Compiled] = {}
_needs: weakref.WeakKeyDictionary[jax.stages.Compiled, int] = weakref.WeakKeyDictionary()


class TooLarge(MemoryError):
    def __init__(self, needed: int, free: int) -> None:
        super().__init__(
            f"This needs {needed / 1e9:.1f} GB of memory; {free / 1e9:.1f} GB are free."
        )
        self.excess = needed / max(free, 1)


def smaller_batch(size: int, error: BaseException) -> int:
    """Halves a batch that ran out of memory, as often as the compiler's analysis asks for."""
    halvings = math.ceil(math.log2(error.excess)) if isinstance(error, TooLarge) else 1
    return max(size >> halvings, 1)


def settings() -> str:
    """All that tracing depends on, besides the function and its arguments."""
    flags = {
        k: v for k, v in jax.config.values.items() if isinstance(v, int | str) and "cache" not in k
    }
    return f"{devices.target()} {sorted(flags.items())}"


def lower(
    function: Callable[..., Any], *examples: PyTree, donated: int | None = None
) -> jax.stages.Lowered:
    # Left alone, a GPU would round every product to TF32 and a TPU to bfloat16, Gram matrices too.
    with devices.targeting(), jax.default_matmul_precision("float32"):
        traced = jax.jit(function, donate_argnums=donated).trace(*examples)
        elsewhere = devices.target().platform == "gpu" != jax.default_backend()
        lowered = traced.lower(lowering_platforms=("cuda",) if elsewhere else None)
    if devices.on_cpu() and devices.mixed_precision():
        tf32.emulate(lowered)
    return lowered


def compile_program(lowered: jax.stages.Lowered, frugal: bool = False) -> jax.stages.Compiled:
    """Refuses a program that cannot fit. On a CPU, running it would get the process killed.

    Unless it is `frugal`, a CPU's program keeps many results alive, to work on several at once.
    """
    options = COMPILER_OPTIONS.get(devices.target().platform, {})
    if devices.on_cpu() and devices.mixed_precision():
        # A CPU computes in float32 all the same, and would skip rounding to 16 bits in between.
        options = options | {"xla_allow_excess_precision": False}
    if devices.on_cpu() and frugal:
        options = options | {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    program = lowered.compile(options)
    check_fits(program, devices.free_memory())
    return program


def check_fits(program: jax.stages.Compiled, room: int) -> None:
    if (needed := memory_needed(program)) > room:
        raise TooLarge(needed, room)


def memory_needed(program: jax.stages.Compiled) -> int:
    """On each device, besides the arguments. Not every back end can tell."""
    # Asking takes longer than an accelerator runs most programs.
    if program not in _needs and (sizes := program.memory_analysis()):
        written = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
        _needs[program] = written - sizes.alias_size_in_bytes
    return _needs.get(program, 0)


class Compiler:
    """Calls functions as `jax.jit` does, and keeps count of the time spent compiling them.

    Functions with the same `key` must compute the same. Other compilers get their programs too.
    """

    def __init__(self, frugal: bool = False) -> None:
        self.seconds, self._frugal = 0.0, frugal
        self._programs: dict[object, jax.stages.Compiled] = {}
        self._lock = threading.Lock()

    def __call__(self, function: Callable[..., Any], *arguments: PyTree, key: str = "") -> PyTree:
        return self.compiled(function, *arguments, key=key)(*arguments)

    def compiled(
        self, function: Callable[..., Any], *arguments: PyTree, key: str = ""
    ) -> jax.stages.Compiled:
        arrays, structure = jax.tree.flatten(arguments)
        shapes = ((array.shape, array.dtype) for array in arrays)
        signature = (key or function, self._frugal, devices.target(), structure, *shapes)
        with self._lock:
            if signature not in self._programs:
                started = time.perf_counter()
                try:
                    self._programs[signature] = _kept.get(signature) or compile_program(
                        lower(function, *arguments), self._frugal
                    )
                finally:
                    self.seconds += time.perf_counter() - started
                if key:
                    _kept[signature] = self._programs[signature]
                    for old in list(_kept)[:-_MOST_KEPT]:
                        _kept.pop(old, None)
            return self._programs[signature]

    def in_pages(
        self,
        function: Callable[..., Any],
        rows: PyTree,
        *shared: PyTree,
        size: int = PAGE_ROWS,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Maps `function(rows, *shared)` in pages of one size.

        One program then serves any number of rows, and gives each the same result in any company.
        """
        count, pending = len(jax.tree.leaves(rows)[0]), collections.deque[tuple[int, jax.Array]]()
        for start in range(0, count, size):
            places = np.arange(start, start + size).clip(max=count - 1)
            page = self(function, jax.tree.map(operator.itemgetter(places), rows), *shared)
            out = np.empty((count, *page.shape[1:]), page.dtype) if out is None else out
            pending.append((start, page))
            # The device stays a few pages ahead of their reading.
            while len(pending) > _PAGES_AHEAD * (start + size < count):
                first, page = pending.popleft()
                out[first : first + size] = np.asarray(page)[: count - first]
        assert out is not None
        return out
