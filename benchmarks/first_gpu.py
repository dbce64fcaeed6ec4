"""Checks, tunes and times jfsl on a GPU, beside PyTorch, within eight minutes and with no network.

    python benchmarks/first_gpu.py --pack      # beforehand, with a network: fills .wheels/
    python benchmarks/first_gpu.py [--output FOLDER] [--minutes 8] [--jobs N] [WORD ...]

The most important rows start first, and the table is saved after each. Another call with the same
output goes on with the rows that are missing. Words choose the rows whose titles hold one of them.
Without a GPU it rehearses at tiny sizes, in the accelerator's precision.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".wheels"
# What a usual GPU image lacks, beside Python 3.12, JAX, Flax, PyTorch and the scientific stack.
TRAVELLING = (
    *("array-record", "grain", "ml-collections", "pathlib-abc", "platformdirs"),
    *("portpicker", "tabulate", "tensorboardx", "universal-pathlib"),
    "pillow-heif==1.1.1",  # The newest also needs the newest Pillow.
)
over = threading.Event()  # From then on, no row starts or is saved.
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
    if sys.version_info[:2] == (3, 12) and (wheels := list(WHEELS.glob("*.whl"))):
        pip("install", "--no-index", "--no-deps", "--target", scratch / "site", *wheels)
    sys.path[:0] = paths = [str(ROOT), str(scratch / "site")]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(paths),
        JFSL_PRECISION="mixed",
        HF_HUB_OFFLINE="1",
        TQDM_DISABLE="1",
        # Many processes share the device and the cores.
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        OMP_NUM_THREADS="1",
        TORCHINDUCTOR_COMPILE_THREADS="3",
    )


class Worker:
    """A process for one side of one row."""

    def __init__(self, folder):
        spawn = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, spawn, _start_in, (folder,))

    def start(self, function, *arguments):
        """Returns a call that waits for the result."""

        def result():
            try:
                return future.result()
            except Exception as error:
                if not over.is_set():
                    print(error.__cause__ or error, file=sys.stderr)
                return {"error": f"{error!r:.200}"}

        try:
            future = self._pool.submit(function, *arguments)
        except BrokenExecutor as error:
            (future := Future()).set_exception(error)
        return result

    def processes(self):
        return [each for pid in self._pool._processes for each in _with_children(pid)]


def _start_in(folder):
    multiprocessing.set_start_method("fork", force=True)  # As a DataLoader does by default.
    os.environ.update(JFSL_CACHE=str(folder / "cache"), JFSL_WEIGHTS=str(folder / "weights"))


def _with_children(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def send(name, processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if "resource_tracker" not in " ".join(process.cmdline()):
                getattr(process, name)()


@contextlib.contextmanager
def alone(worker):
    """Stops all other processes, so that their compiling disturbs no clock."""
    others = set(psutil.Process().children(recursive=True)) - set(worker.processes())
    send("suspend", others)
    time.sleep(0.3)  # What they have queued on the device runs out.
    try:
        yield
    finally:
        send("resume", others)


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

    ours, theirs = Worker(scratch), Worker(scratch)
    started = theirs.start(gpu_rows.machine), ours.start(gpu_rows.jax_device)
    machine, device = (result() for result in started)
    send("kill", ours.processes() + theirs.processes())
    if "error" in machine | device or machine["gpu"] != device["gpu"]:
        raise SystemExit(
            f"PyTorch and JAX must both see the GPU, but found {machine} and {device}."
        )
    table["machine"] = f"{machine['name']}, {device['name']}" + ", as a rehearsal" * (
        not machine["gpu"]
    )
    clock, making = threading.Lock(), threading.Lock()

    def run(title, target, make, setting):
        with making:
            case = make()
        folder = Path(tempfile.mkdtemp(dir=scratch))
        with clock:  # A process that started now would not be stopped.
            if over.is_set():
                return
            ours, theirs = Worker(folder), Worker(folder)
            weights, _ = theirs.start(gpu_rows.write_weights, case), ours.start(gpu_rows.jax_device)
        weights()
        first = ours.start(gpu_rows.check, case, setting)
        peer_ready = theirs.start(gpu_rows.theirs, case) if target else dict
        row = {"count": case.count, "target": target, "own": first()}
        print(f"{title}: compiled and checked", flush=True)
        sides = {"own": (ours, gpu_rows.ours, case, setting)}
        sides |= {"peer": (theirs, gpu_rows.theirs, case)} if target else {}
        for side, (worker, *call) in sides.items():
            if side == "peer":
                peer_ready()
            with clock, alone(worker):
                row[side] = row.get(side, {}) | worker.start(*call)()
                if over.is_set():
                    return
                if side == "own" and flags.profile:
                    row["profile"] = worker.start(gpu_rows.profile, case, setting)()
                table["rows"][title] = row
                save(flags.output, table)
            send("kill", worker.processes())
        send("kill", theirs.processes())
        print(*cells(title, row), sep=" | ", flush=True)

    def wanted(title, target, *_):
        row = table["rows"].get(title, {})
        done = ("peer" if target else "own") in row and "error" not in json.dumps(row)
        return not done and any(word in title for word in flags.words or [""])

    # Compiling takes far longer than the timed work, so several rows compile at once.
    pool = ThreadPool(flags.jobs)
    rows = [row for row in gpu_rows.rows(scratch, machine["gpu"]) if wanted(*row)]
    pool.starmap_async(run, rows, chunksize=1).get(deadline - time.time())


def main():
    started, parser = time.time(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--pack", action="store_true")
    parser.add_argument("--profile", action="store_true", help="list kernels in table.json")
    parser.add_argument("--output", type=Path, default=Path("runs/first_gpu"))
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--jobs", type=int, default=os.cpu_count() // 3 + 1, help="rows at a time")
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
        except multiprocessing.TimeoutError:
            print("Time is up. Run it again for the other rows.")
        finally:
            over.set()
            send("kill", psutil.Process().children(recursive=True))
    print(f"The table is in {flags.output / 'table.md'}.")
    return any(word in json.dumps(table) for word in ('"error"', "FAILS"))


if __name__ == "__main__":
    sys.exit(main())
