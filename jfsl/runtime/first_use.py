"""Compares a fast program with its float32 twin, the first time that it meets a kind of device."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jfsl.errors import InputError
from jfsl.runtime import devices, programs
from jfsl.storage.memo import remembered
from jfsl.storage.paths import cache_dir

Run = Callable[[], PyTree]

# Why each program that this process has met cannot be used, or nothing if it can.
faults: dict[tuple[object, ...], str] = {}


def passes(
    name: str, fast: Run, twin: Run, tolerance: float | Sequence[float], *causes: object
) -> bool:
    """Whether the fast program may be used. The outcome is remembered, and a failure said once.

    Args:
        fast, twin: Each runs its program on the same small batch, and returns arrays.
        tolerance: How far each of the fast program's arrays may be off, as a share of its norm.
        causes: What decides the program, besides its name and our own code.
    """
    target = devices.target()
    if target.platform != jax.default_backend():  # Such a program is only compiled, never run.
        return True
    key = (cache_dir(), name, target, ascii(causes))
    if key not in faults:
        # A new thread is outside of whatever trace the caller is in.
        with ThreadPoolExecutor(1) as pool:
            fault = remembered(
                lambda: pool.submit(_compare, target, fast, twin, tolerance).result(), *key[1:]
            )
        if fault and key not in faults:
            print(f"On {target.kind}, {name} {fault}. Using float32 instead.", file=sys.stderr)
        faults[key] = fault
    return not faults[key]


def run(function: Callable[..., Any], *arguments: PyTree) -> Run:
    """A `fast` or `twin` that compiles a function as all of our programs are compiled."""
    return lambda: programs.Compiler()(function, *arguments)


def _compare(
    target: devices.Target, fast: Run, twin: Run, tolerance: float | Sequence[float]
) -> str:
    with devices.targeting(target, precision="float32"):
        expected = jax.device_get(jax.tree.leaves(twin()))
    try:
        with devices.targeting(target):
            actual = jax.device_get(jax.tree.leaves(fast()))
    except (InputError, OSError):
        raise
    except Exception as error:  # Compilers and their libraries raise many types.
        if devices.is_out_of_memory(error):  # That says nothing of the next run.
            raise
        return f"does not run ({type(error).__name__}: {str(error).partition(chr(10))[0]:.200})"
    limits = np.broadcast_to(tolerance, len(expected))
    for ours, exact, limit in zip(actual, expected, limits, strict=True):
        exact = exact.astype(np.float64)
        distance, norm = np.linalg.norm(ours.astype(np.float64) - exact), np.linalg.norm(exact)
        if not distance <= limit * norm:
            return f"is off by {distance / (norm + 1e-30):.1%}"
    return ""
