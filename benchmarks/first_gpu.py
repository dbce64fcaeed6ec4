"""Checks, tunes and times jfsl on a GPU, beside PyTorch, within eight minutes and with no network.

    python benchmarks/first_gpu.py --pack      # beforehand, with a network: fills .wheels/
    python benchmarks/first_gpu.py [--output FOLDER] [--minutes 8] [WORD ...]

The most important rows come first, and the table is saved after each. Another call with the same
output goes on with the rows that are missing. Words choose the rows whose titles hold one of them.
Without a GPU it rehearses at tiny sizes, in the accelerator's precision.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".wheels"
# What a usual GPU image lacks, beside Python 3.12, JAX, Flax, PyTorch and the scientific stack.
TRAVELLING = (
    *("array-record", "grain", "ml-collections", "pathlib-abc", "platformdirs"),
    *("portpicker", "tensorboardx", "universal-pathlib"),
    "pillow-heif==1.1.1",  # The newest also needs the newest Pillow.
)
HEADER = ("Work", "jfsl, ms", "PyTorch, ms", "Ratio", "Target", "jfsl alone", "Against float32")


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def pack():
    for old in WHEELS.glob("*.whl"):
        old.unlink()
    tags = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(5, 36)]
    tags += ["--platform=manylinux2014_x86_64", "--python-version=3.12", "--only-binary=:all:"]
    pip("download", "--no-deps", *tags, "--dest", WHEELS, *TRAVELLING)
    pip("wheel", "--no-deps", "--wheel-dir", WHEELS, ROOT)  # For its metadata.
    print(f"{WHEELS}: {sum(file.stat().st_size for file in WHEELS.iterdir()) / 2**20:.1f} MiB")


def prepare_environment(scratch):
    """The checkout comes before its wheel, so that an edit needs no new one."""
    if wheels := list(WHEELS.glob("*.whl")):
        pip("install", "--no-index", "--no-deps", "--target", scratch / "site", *wheels)
    sys.path[:0] = paths = [str(ROOT), str(scratch / "site")]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(paths),
        JFSL_CACHE=str(scratch / "cache"),
        JFSL_WEIGHTS=str(scratch / "weights"),
        JFSL_PRECISION="mixed",
        HF_HUB_OFFLINE="1",
        TQDM_DISABLE="1",
        XLA_PYTHON_CLIENT_MEM_FRACTION="0.6",  # PyTorch's process needs the rest.
    )


class Worker:
    """A process that serves one side of every row, so that it starts only once."""

    def __init__(self, deadline):
        self._deadline, self._pool = deadline, None

    def __call__(self, function, *arguments):
        spawn = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(1, spawn, _fork_from_now_on)
        try:
            return self._pool.submit(function, *arguments).result(self._deadline - time.time())
        except TimeoutError:
            raise
        except Exception as error:
            if isinstance(error, BrokenExecutor):
                self._pool = None
            print(error.__cause__ or error, file=sys.stderr)
            return {"error": f"{error!r:.200}"}


def _fork_from_now_on():
    multiprocessing.set_start_method("fork", force=True)  # As a DataLoader does by default.


def cells(title, row):
    own, peer = row["own"], row.get("peer", {})
    if errors := [side["error"] for side in (own, peer) if "error" in side]:
        return title, f"failed: {errors}"
    each, theirs = own["seconds"] / row["count"], peer.get("seconds")
    return (
        title,
        f"{1e3 * each:.3g}",
        *((f"{1e3 * theirs:.3g}", f"{theirs / each:.2f}") if theirs else ("", "")),
        row["target"],
        f"{600 * each:.3g} s for 600" if "accuracy" in own else f"{1 / each:,.0f} a second",
        own["check"],
    )


def save(folder, table):
    rows = (HEADER, ["---"] * len(HEADER), *(cells(*item) for item in table["rows"].items()))
    lines = [table["machine"], "", *(f"| {' | '.join(row)} |" for row in rows)]
    for name, text in (("table.json", json.dumps(table)), ("table.md", "\n".join(lines) + "\n")):
        (folder / "partial").write_text(text)
        (folder / "partial").replace(folder / name)


def measure(table, flags, scratch, deadline):
    import gpu_rows

    ours, theirs = Worker(deadline), Worker(deadline)
    machine, device = theirs(gpu_rows.machine), ours(gpu_rows.jax_device)
    if "error" in machine | device or machine["gpu"] != device["gpu"]:
        raise SystemExit(
            f"PyTorch and JAX must both see the GPU, but found {machine} and {device}."
        )
    table["machine"] = f"{machine['name']}, {device['name']}" + ", as a rehearsal" * (
        not machine["gpu"]
    )
    for title, target, make, setting in gpu_rows.rows(scratch, machine["gpu"]):
        done = title in table["rows"] and "error" not in json.dumps(table["rows"][title])
        if done or not any(word in title for word in flags.words or [""]):
            continue
        case = make()
        if case.kind == "extract":
            theirs(gpu_rows.write_weights, case)
        row = table["rows"][title] = {"count": case.count, "target": target}
        row["own"] = ours(gpu_rows.ours, case, setting)
        save(flags.output, table)
        if target:
            row["peer"] = theirs(gpu_rows.theirs, case, setting)
            save(flags.output, table)
        print(*cells(title, row), sep=" | ", flush=True)


def main():
    started, parser = time.time(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--pack", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("runs/first_gpu"))
    parser.add_argument("--minutes", type=float, default=8)
    flags = parser.parse_args()
    if flags.pack:
        return pack()
    flags.output.mkdir(parents=True, exist_ok=True)
    earlier = flags.output / "table.json"
    table = json.loads(earlier.read_text()) if earlier.exists() else {"rows": {}}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        prepare_environment(Path(scratch))
        try:
            measure(table, flags, Path(scratch), started + 60 * flags.minutes - 10)
        except TimeoutError:
            print("Time is up. Run it again for the other rows.")
        finally:
            for process in psutil.Process().children(recursive=True):
                if "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
    print(f"The table is in {flags.output / 'table.md'}.")
    return any(word in json.dumps(table) for word in ('"error"', "FAILS"))


if __name__ == "__main__":
    sys.exit(main())
