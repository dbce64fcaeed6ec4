"""Times every feature on the hardware at hand, beside tuned PyTorch and the hardware's limit.

    python benchmarks/speed.py [--short] [--output TABLE.md] [PART ...]

It needs the extra `reference` and no network. Run nothing else meanwhile.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import ours
from cases import LIBRARY, OTHER_ARCHITECTURES, PARTS
from common import python

HERE = Path(__file__).parent
FAILED = "failed"
HEADER = (
    *("Work", "Count", "jfsl, ms", "Peer, ms", "Ratio", "Limit, ms", "Accuracy"),
    *("Python, s", "Command, s"),
)
# Without these, PyTorch spends much of its time faulting in memory that it has just freed.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


def results(*arguments, **environment):
    """Lists what a process measured. If it failed, shows why and goes on."""
    try:
        output = python(*arguments, **environment).output
    except SystemExit as failure:
        print(output := str(failure), file=sys.stderr)
    return [json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT ")]


def peer(task, *arguments):
    return results("-m", "peers", task, json.dumps(arguments), **TUNED_MALLOC)


def empty_cache(scratch):
    os.environ["JFSL_CACHE"] = tempfile.mkdtemp(dir=scratch)


def command_seconds(case, scratch):
    """From an empty cache, and then with the compiled programs but no features or records."""
    empty_cache(scratch)
    for _ in range(2):
        ours.forget_features()
        with tempfile.TemporaryDirectory() as workdir:
            yield python("-m", *ours.command(case, workdir)).seconds


def row(case, own, theirs, commands, machine):
    def figure(value):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value else ""

    each = own.get("seconds", 0) / case.count
    narrow = machine["gpu"] and theirs.get("narrow") and not case.flops
    rate = machine["other_flops" if narrow else "flops"]
    limit = max((case.flops or theirs.get("flops", 0)) / rate, case.moved / machine["bandwidth"])
    peer_each = theirs.get("seconds", 0)
    figures = (case.count, 1e3 * each, 1e3 * peer_each, each and peer_each / each, 1e3 * limit)
    accuracies = [result["accuracy"] for result in (own, theirs) if "accuracy" in result]
    pairs = (
        " / ".join(f"{v:.1f}" for v in values) for values in (accuracies, own["walls"], commands)
    )
    return case.title + " (easyfsl)" * (case.peer == "easyfsl"), *map(figure, figures), *pairs


def table(parts, short, scratch):
    weights = scratch / "weights"
    os.environ.update(JFSL_WEIGHTS=str(weights), HF_HUB_OFFLINE="1", TQDM_DISABLE="1")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    names = (
        (*LIBRARY, *OTHER_ARCHITECTURES[short:]) if {"extraction", "commands"} & {*parts} else ()
    )
    (machine,) = peer("prepare", str(weights), names)
    wide, other, copy = (machine[key] / 1e9 for key in ("flops", "other_flops", "bandwidth"))
    other = f"{other:,.0f} in {'bfloat16' if machine['gpu'] else 'PyTorch'}"
    yield f"{machine['name']}: {wide:,.0f} GFLOP/s ({other}), and {copy:,.0f} GB/s in a copy.\n"
    yield f"| {' | '.join(HEADER)} |\n|---{'|--:' * (len(HEADER) - 1)}|"
    for part in parts:
        cases = list(PARTS[part](scratch, machine["gpu"], short))
        empty_cache(scratch)
        own = results(HERE / "ours.py", json.dumps([cases, short]))
        theirs = peer("measure", cases, short) if part != "commands" else [{}] * len(cases)
        for case, *both in itertools.zip_longest(cases, own, theirs):
            if None in both:
                yield f"| {case.title} | {FAILED}: {both} |"
                continue
            commands = [] if short and part != "commands" else list(command_seconds(case, scratch))
            yield f"| {' | '.join(row(case, *both, commands, machine))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--short", action="store_true", help="fewer cases, and no commands")
    parser.add_argument("--output", type=argparse.FileType("w"))
    flags = parser.parse_args()
    if strangers := set(flags.parts) - set(PARTS):
        parser.error(f"there is no part {min(strangers)}")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for line in table(flags.parts or list(PARTS), flags.short, Path(scratch)):
            failed |= FAILED in line
            for file in filter(None, (sys.stdout, flags.output)):
                print(line, file=file, flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
