"""Times and peak memory of whole commands, start-up included, on synthetic inputs.

python benchmarks/limits.py [photos] [many_photos] [wide_fit] [tall_fit] [big_table] [listing] ...
"""

import os
import sys
import tempfile
from pathlib import Path

from common import LIBRARY_WIDTHS, features_file, photo_folder, python, sweep

from jfsl.report.terminal import print_table

JFSL = ("-m", "jfsl.cli")


def photos(scratch):
    yield "jfsl --help", python(*JFSL, "--help")
    for seed, cache in enumerate(("empty cache", "programs cached")):
        folder = photo_folder(scratch / f"phone{seed}", 5, 5, (4032, 3024), seed)
        yield (
            f"fit, 5 × 5 photos of 12 MP, {cache}",
            python(*JFSL, "fit", folder, "-o", scratch / "m"),
        )
    new = photo_folder(scratch / "new", 1, 1, (4032, 3024), seed=9)
    yield "predict, one new photo", python(*JFSL, "predict", scratch / "m", new)


def many_photos(scratch):
    support, model = photo_folder(scratch / "support", 5, 5, (64, 48)), scratch / "small"
    python(*JFSL, "fit", support, "-o", model, "--extractors", "resnet18")
    for count in (1000, 10_000):
        folder = photo_folder(scratch / str(count), 10, count // 10, (64, 48), seed=count)
        run = python(*JFSL, "predict", model, folder, "-o", scratch / "out.csv")
        yield f"predict, {count:,} files, resnet18", run


def wide_fit(scratch):
    for widths in ((384, 512), (512, 512, 2048, 1024), LIBRARY_WIDTHS):
        file = features_file(scratch / "wide.npz", widths, 1000, 20)
        run = python(*JFSL, "fit", file, "-o", scratch / "wide")
        yield f"fit, 1,000 × 20 rows of {sum(widths):,} features", run


def tall_fit(scratch):
    for rows in (2000, 20_000):
        file = features_file(scratch / "tall.npz", (384, 512), 2, rows)
        yield (
            f"fit, 2 × {rows:,} rows of 896 features",
            python(*JFSL, "fit", file, "-o", scratch / "tall"),
        )


def big_table(scratch):
    file = features_file(scratch / "big.npz", LIBRARY_WIDTHS, 345, 300)
    run = sweep(file, scratch / "big", methods="library_span", episodes__shots=1)
    yield f"library_span, 600 episodes of a {file.stat().st_size / 1e9:.1f} GB table", run
    file.unlink()


def listing(scratch):
    for label in range(1000):
        (folder := scratch / "million" / str(label)).mkdir(parents=True)
        for number in range(1000):
            os.mknod(f"{folder}/{number}.jpg")
    flags = ("--config=library_40way", f"--config.datasets={scratch / 'million'}", "--dry_run")
    yield "list a million files, and sample 1,200 episodes", python("-m", "jfsl.main", *flags)


def episodes(scratch):
    file = features_file(scratch / "library.npz", LIBRARY_WIDTHS)
    for number, count in enumerate((600, 600, 6000)):
        run = sweep(file, scratch / f"run{number}", methods="library_span", episodes__count=count)
        if number:  # The first run compiles.
            yield f"library_span, {count:,} episodes at 1 and 5 shots", run


def main():
    parts = {
        f.__name__: f
        for f in (photos, many_photos, wide_fit, tall_fit, big_table, listing, episodes)
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JFSL_CACHE"] = f"{scratch}/cache"
        runs = [run for name in sys.argv[1:] or parts for run in parts[name](Path(scratch))]
    rows = ((work, f"{run.seconds:.2f}", f"{run.gigabytes:.2f}") for work, run in runs)
    print_table(("work", "seconds", "GB"), rows)


if __name__ == "__main__":
    main()
