"""How far mixed precision moves accuracy, on the same episodes.

    python benchmarks/precision.py DATASET [--config.FIELD=VALUE ...]

Images test the networks' precision, and stored features with `library` the head's on a GPU.
"""

import sys
import tempfile
from pathlib import Path

from common import python

from jfsl.evaluation.results import half_interval
from jfsl.report import stored


def results(precision, dataset, *flags):
    with tempfile.TemporaryDirectory() as workdir:
        fixed = ("--config=library_40way", f"--config.datasets={dataset}", f"--workdir={workdir}")
        python("-m", "jfsl.main", *fixed, *flags, JFSL_PRECISION=precision)
        return stored.load(Path(workdir))[0]


if __name__ == "__main__":
    both = (results(precision, *sys.argv[1:]) for precision in ("float32", "mixed"))
    for exact, mixed in zip(*both, strict=True):
        moved = mixed.accuracies - exact.accuracies
        print(f"{exact!r} {moved.mean():+.3f} ± {half_interval(moved):.3f}")
