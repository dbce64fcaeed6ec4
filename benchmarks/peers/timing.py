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


def timed(function):
    torch.get_device_module(DEVICE).synchronize()
    started = time.perf_counter()
    result = function()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - started, result


def flops(function):
    """Of products and convolutions, done directly."""
    with FlopCounterMode(display=False) as counter:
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

    side = 8192 if GPU else 2048
    source, target = torch.randn(2, 2**28 if GPU else 2**27, device=DEVICE)
    processor = f"{CORES} {platform.machine()} cores ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "gpu": GPU,
        "name": f"{torch.cuda.get_device_name()} and {processor}" if GPU else processor,
        "flops": rate(torch.float32),
        "narrow_flops": rate(torch.bfloat16 if GPU else torch.float32),
        "bandwidth": 2 * source.nbytes / best(lambda: target.copy_(source)),
    }
