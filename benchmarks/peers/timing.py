"""Clocks, counts of arithmetic, and the hardware's ceilings."""

import os
import platform
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high" if GPU else "highest")
# The variable is for rehearsing a GPU's run.
COMPILES = GPU or bool(os.environ.get("PEERS_COMPILE"))


def compiled(function, **options):
    return torch.compile(function, dynamic=False, **options) if COMPILES else function


def name():
    processor = f"{CORES} {platform.machine()} cores ({torch.backends.cpu.get_cpu_capability()})"
    return f"{torch.cuda.get_device_name()} and {processor}" if GPU else processor


def timed(function):
    torch.get_device_module(DEVICE).synchronize()
    started = time.perf_counter()
    result = function()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - started, result


def flops(function):
    """Of products and convolutions, done directly."""
    with FlopCounterMode(display=False) as counter, torch.compiler.set_stance("force_eager"):
        function()
    return counter.get_total_flops()


def mixed_precision():
    return torch.autocast(DEVICE, torch.bfloat16, enabled=GPU)


def machine():
    def best(function):
        return min(timed(function)[0] for _ in range(6))

    def rate(dtype):
        matrix = torch.randn(side, side, device=DEVICE, dtype=dtype)
        return 2 * side**3 / best(lambda: matrix @ matrix)

    def xlas_rate():
        import jax.numpy as jnp

        matrix = jnp.asarray(torch.randn(side, side).numpy())
        return 2 * side**3 / best(lambda: (matrix @ matrix).block_until_ready())

    side = 8192 if GPU else 2048
    source, target = torch.randn(2, 2**28 if GPU else 2**27, device=DEVICE)
    # On some processors, PyTorch's products are far from the limit.
    wide = max(torchs := rate(torch.float32), 0 if GPU else xlas_rate())
    return {
        "gpu": GPU,
        "name": name(),
        "flops": wide,
        "other_flops": rate(torch.bfloat16) if GPU else torchs,
        "bandwidth": 2 * source.nbytes / best(lambda: target.copy_(source)),
    }
