"""Times jfsl through its command line, beside tuned PyTorch, on synthetic inputs.

    python benchmarks/speed.py [head] [sur] [extract]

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


def main():
    parts = {part.__name__: part for part in (head, sur, extract)}
    with tempfile.TemporaryDirectory() as scratch:
        rows = [each for name in sys.argv[1:] or parts for each in parts[name](Path(scratch))]
    print_table(("work", "count", "jfsl ms", "PyTorch ms", "ratio", "other s", "GB"), rows)


if __name__ == "__main__":
    main()
