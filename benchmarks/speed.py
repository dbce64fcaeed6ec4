"""Times jfsl through its command line, beside tuned PyTorch, on synthetic inputs.

    python benchmarks/speed.py [head] [sur] [extract] [train]

Seconds per episode include sampling, Gram matrices and queries. Start-up, compilation and writing
the report are shown apart, from an empty cache. Run nothing else meanwhile.
"""

import csv
import json
import os
import sys
import tempfile
import uuid
from pathlib import Path

from common import LIBRARY_WIDTHS, features_file, photo_folder, python, sweep
from tensorboardX.proto.event_pb2 import Event

from jfsl.report.terminal import print_table

# Without these, PyTorch spends much of its time faulting in memory that it has just freed.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


def peer(*arguments):
    run = python(Path(__file__).with_name("torch_peers.py"), *arguments, **TUNED_MALLOC)
    return json.loads(run.output.splitlines()[-1])["seconds"]


def cold_sweep(scratch, dataset, **fields):
    workdir = scratch / uuid.uuid4().hex
    os.environ["JFSL_CACHE"] = str(workdir / "cache")
    return sweep(dataset, workdir, **fields), workdir


def row(work, ours, count, theirs, run):
    times = (f"{1e3 * seconds:,.2f}" for seconds in (ours / count, theirs))
    rest = f"{run.seconds - ours:.1f}", f"{run.gigabytes:.1f}"
    return work, count, *times, f"{theirs * count / ours:,.2f}×", *rest


def episodes(scratch, file, method, ways, shots, count, theirs):
    fields = {"episodes__ways": ways, "episodes__shots": shots, "episodes__count": count}
    run, workdir = cold_sweep(scratch, file, methods=method, **fields)
    (result,) = csv.DictReader((workdir / "results.csv").read_text().splitlines())
    return row(f"{method}, {ways}-way {shots}-shot", float(result["seconds"]), count, theirs, run)


def head(scratch):
    file = features_file(scratch / "library.npz", LIBRARY_WIDTHS)
    for shots in (1, 5):
        theirs = peer("head", file, 40, shots, 2)
        yield episodes(scratch, file, "library", 40, shots, 6, theirs)
        yield episodes(scratch, file, "library_span", 40, shots, 600, theirs)


def sur(scratch):
    file = features_file(scratch / "bank.npz", [512] * 8)
    for ways in (5, 40):
        yield episodes(scratch, file, "sur", ways, 5, 600, peer("sur", file, ways, 5, 30))


def extract(scratch):
    folder = photo_folder(scratch / "photos", 10, 20)
    for names in ("resnet18", "resnet50", "resnet18,resnet34,densenet121"):
        fields = {"extractors": names, "methods": "ncc", "episodes__ways": 5}
        run, workdir = cold_sweep(scratch, folder, **fields)
        done = json.loads((workdir / "config.json").read_text())["embedding"]
        yield row(names, done["seconds"], done["images"], peer("extract", folder, names), run)


def train(scratch):
    """Times the second of two equal stretches of steps, as the run's own log gives it."""
    for config, size, steps in (
        ("omniglot:protonet", (105, 105), 200),
        ("ilsvrc:baseline", (500, 375), 20),
    ):
        folder = photo_folder(scratch / config, 20, 20, size)
        fields = {"train__steps": 2 * steps, "train__check_every": 2 * steps}
        run, workdir = cold_sweep(
            scratch, folder, config=f"train_{config}", train__valid_episodes=1, **fields
        )
        (log,) = (workdir / "tensorboard").iterdir()
        times = logged_times(log.read_bytes())
        theirs = peer("train", config.partition(":")[2], folder, steps)
        yield row(f"a step of {config}", times[2 * steps] - times[steps], steps, theirs, run)


def logged_times(records):
    """TensorBoard frames each event with its length and two checksums."""
    times = {}
    while records:
        end = 12 + int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12:end]), records[end + 4 :]
        times.setdefault(event.step, event.wall_time)
    return times


def main():
    parts = {part.__name__: part for part in (head, sur, extract, train)}
    with tempfile.TemporaryDirectory() as scratch:
        rows = [each for name in sys.argv[1:] or parts for each in parts[name](Path(scratch))]
    print_table(("work", "count", "jfsl ms", "PyTorch ms", "ratio", "other s", "GB"), rows)


if __name__ == "__main__":
    main()
