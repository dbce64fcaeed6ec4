"""Compiles jfsl's programs for an H100, on any Linux machine with the extra `cuda`.

    python benchmarks/gpu_compile.py [NAME ...] [--all-extractors] [--kernels N] [--text FOLDER]

Nothing is run. The bound is the time that the chip's limits allow, with each kernel held back by
its bytes or by its products. It leaves out launches and the solvers' own arithmetic. The script
fails if a program does not compile or fit, or has lost its tensor cores or its fused attention.
"""

import argparse
import collections
import contextlib
import os
import re
import sys
from pathlib import Path
from unittest import mock

os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")

import gpu_programs
import hlo
import jax
from jax.experimental import topologies

from jfsl.runtime import devices, host, programs

# Per second. Those of 16 bits and of memory were measured on an H100; TF32 has half of the first.
OPERATIONS = {"f16": 798e12, "bf16": 798e12, "tf32": 399e12, "f32": 67e12}
BANDWIDTH = 3e12
MEMORY = int(0.75 * 84_942_979_072)  # JAX takes three quarters.
COLUMNS = (
    *("Program", "Size", "Batch", "Memory, GB", "Kernels", "Library calls", "Products"),
    *("Moved, GB", "Only copied", "Bound, ms"),
)


class H100:
    def __init__(self):
        chip = Path(__file__).with_name("h100.txtpb").read_text()
        found = topologies.get_topology_desc("h100", "cuda", target_config=chip, topology="1x1x1")
        (self.device,) = found.devices

    def __call__(self, function, *arguments, donated=None):
        sharding = jax.sharding.SingleDeviceSharding(self.device)
        shapes = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding),
            jax.eval_shape(lambda given: given, arguments),
        )
        # Tuning would time kernels on the device.
        options = programs.COMPILER_OPTIONS["gpu"] | {"xla_gpu_autotune_level": 0}
        return programs.lower(function, *shapes, donated=donated).compile(options)


def seconds(kernel):
    arithmetic = sum(count / OPERATIONS[kind] for kind, count in kernel.products.items())
    return kernel.launches * max(kernel.bytes / BANDWIDTH, arithmetic)


def examine(work, built, flags):
    """Returns the lines to print, and what is wrong."""
    texts = [program.as_text() for program in built.programs]
    kernels = [kernel for text in texts for kernel in hlo.kernels(text)]
    if flags.text:
        name = re.sub(r"\W+", "_", f"{work.name} {work.size}")
        (flags.text / f"{name}.txt").write_text("\n".join(texts))
    products, calls = collections.Counter(), collections.Counter()
    for kernel in kernels:
        products.update({kind: kernel.launches * n for kind, n in kernel.products.items()})
        calls[re.sub(r"^__|_ffi$|(?<=conv)\w+", "", kernel.library)] += kernel.launches
    memory = max(
        programs.memory_needed(program) + program.memory_analysis().argument_size_in_bytes
        for program in built.programs
    )
    moved = sum(kernel.launches * kernel.bytes for kernel in kernels)
    copied = sum(kernel.launches * kernel.bytes for kernel in kernels if kernel.only_moves)
    each = sum(map(seconds, kernels)) / built.batch
    total = f" ({each * gpu_programs.EPISODES:.3g} s for {gpu_programs.EPISODES})"
    cells = (
        *(work.name, work.size, built.batch, f"{memory / 1e9:.2f}", f"{calls.total():,}"),
        ", ".join(f"{count} {name}" for name, count in calls.items() if name) or "none",
        ", ".join(f"{kind} {n / products.total():.0%}" for kind, n in products.most_common()),
        *(f"{moved / 1e9:.3g}", f"{copied / moved:.0%}"),
        f"{1e3 * each:.3g} per {work.unit}" + total * (work.unit == "episode"),
    )
    slowest = sorted(kernels, key=seconds, reverse=True)[: flags.kernels]
    lines = [
        _row(cells),
        *(
            f"    {1e3 * seconds(k):.3f} ms: {k.launches} × {k.name}, {k.bytes:,} bytes"
            for k in slowest
        ),
    ]
    on_cores = 1 - products["f32"] / products.total()
    faults = {
        f"needs {memory / 1e9:.0f} GB": memory > MEMORY,
        f"has {on_cores:.0%} of its products on tensor cores": on_cores < work.tensor_cores,
        "has lost its fused attention": work.fused_attention and "fmha" not in "".join(calls),
    }
    return lines, [fault for fault, holds in faults.items() if holds]


def _row(cells):
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, every program")
    parser.add_argument("--all-extractors", action="store_true", help="not one of each family")
    parser.add_argument("--kernels", type=int, default=0, help="list so many of the slowest")
    parser.add_argument("--text", type=Path, help="a folder for the compiled programs' text")
    flags, h100 = parser.parse_args(), H100()
    works = list(gpu_programs.everything(flags.all_extractors or flags.names))
    if strangers := set(flags.names) - {work.name for work in works}:
        parser.error(f"there is no program {min(strangers)}")
    works = [work for work in works if work.name in (flags.names or [work.name])]

    def attempt(work):
        with devices.targeting(devices.target_of("gpu", h100.device.device_kind)):
            try:
                return examine(work, work.build(h100), flags)
            except Exception as error:
                return [], [f"does not compile: {error!r:.2000}"]

    print(_row(COLUMNS), _row(["---"] * len(COLUMNS)), sep="\n")
    failed = False
    outcomes = contextlib.closing(host.in_threads(attempt, works, min(host.cores(), 4)))
    with mock.patch.object(devices, "free_memory", return_value=MEMORY), outcomes as each:
        for work, (lines, faults) in zip(works, each, strict=True):
            lines += [f"FAILED: {work.name} ({work.size}) {fault}" for fault in faults]
            print(*lines, sep="\n", flush=True)
            failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
