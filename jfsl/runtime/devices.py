"""The device that programs are built for, its precision and memory, and work on several."""

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from jfsl.errors import unknown
from jfsl.runtime import host

PRECISIONS = ("float32", "mixed", "float16", "bfloat16")
# An allocator that keeps no statistics does not tell the limit either. Running out is survived.
_ASSUMED_BYTES = 16 * 2**30


class Target(NamedTuple):
    platform: str  # cpu, gpu or tpu.
    kind: str  # The model of the device.
    precision: str  # float32, or the 16-bit type of mixed precision.


# Unlike a global, this is private to a thread and part of the key of every `jax.jit` cache.
_chosen = jax.make_user_context(None)


def target_of(platform: str, kind: str) -> Target:
    """Accelerators default to mixed precision. float16 keeps three more bits, but TPUs lack it."""
    precision = os.environ.get("JFSL_PRECISION") or ("float32" if platform == "cpu" else "mixed")
    if precision not in PRECISIONS:
        raise unknown("JFSL_PRECISION", precision, PRECISIONS)
    if precision == "mixed":
        precision = "bfloat16" if platform == "tpu" else "float16"
    return Target(platform, kind, precision)


def target() -> Target:
    return _chosen.value or target_of(jax.default_backend(), jax.local_devices()[0].device_kind)


def targeting(chosen: Target | None = None, **changes: str) -> contextlib.AbstractContextManager:
    """Inside the block, this thread builds programs for another device or precision."""
    return _chosen((chosen or target())._replace(**changes))


def on_cpu() -> bool:
    return target().platform == "cpu"


def on_hopper() -> bool:
    return target().platform == "gpu" and bool(re.search(r"\bG?H[128]00\b", target().kind))


def mixed_precision() -> bool:
    return target().precision != "float32"


def free_memory() -> int:
    """The bytes that one device can still allocate."""
    if on_cpu():
        return host.free_memory()
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit", _ASSUMED_BYTES) - stats.get("bytes_in_use", 0)


def memory_budget() -> int:
    """The bytes that the feature table may take on a device, and as many for running episodes."""
    if on_cpu():
        return min(free_memory() // 4, 5 * 2**28) // jax.local_device_count()
    return free_memory() // 3


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def _sharding(*axes: str) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), ("batch",)), jax.P(*axes))


def replicate(arrays: PyTree) -> PyTree:
    """Puts a copy on each of this process's devices."""
    return jax.device_put(arrays, _sharding() if jax.local_device_count() > 1 else None)


def scatter(arrays: PyTree) -> PyTree:
    """Splits the first axis between this process's devices."""
    return jax.device_put(arrays, _sharding("batch") if jax.local_device_count() > 1 else None)


def spread(function: Callable[..., Any], shared: int = 0) -> Callable[..., Any]:
    """Gives each local device a part of every argument's first axis, but the first `shared`."""
    if jax.local_device_count() == 1:
        return function

    def on_devices(*arguments: PyTree) -> PyTree:
        mesh, split = _sharding().mesh, jax.P("batch")
        specs = tuple(jax.P() if i < shared else split for i in range(len(arguments)))
        return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)(
            *arguments
        )

    return on_devices
