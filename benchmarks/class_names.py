"""The methods that read class names, on siglip2_base and the same episodes.

    python benchmarks/class_names.py DATA --workdir runs/names [--datasets cifar100,tiles]

six_datasets.py says what DATA holds. Ten views of each image take about 3 s on two cores.
"""

import functools
import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import six_datasets

import jfsl
from jfsl import config, experiment
from jfsl.experiment import sweeps
from jfsl.report.terminal import print_table

METHODS, SHOTS = ("zero_shot", "tip_adapter", "gda", "ridge", "ridge_text"), (1, 4, 16)


def main():
    parser = six_datasets.parser(__doc__)
    parser.add_argument("--workdir", type=Path, required=True)
    flags, accuracy = parser.parse_args(), {}
    jfsl.tune_process()
    names = flags.datasets.split(",")
    for name in names:
        dataset = six_datasets.open_cut(flags.data, name, flags.classes)
        own = config.default_config()
        own.update(datasets=(name,), extractors=("siglip2_base",), methods=METHODS)
        own.episodes.update(ways=(len(dataset.classes),), shots=SHOTS, queries=4, count=100)
        with mock.patch.object(sweeps, "open_dataset", functools.partial(lambda d, *_: d, dataset)):
            for result in experiment.run(own, flags.workdir / name):
                accuracy[name, result.method, result.shots] = result.accuracy
    rows = []
    for shots, method in itertools.product(SHOTS, METHODS):
        own = [accuracy[name, method, shots] for name in names]
        rows.append((shots, method, *(f"{each:.1f}" for each in (*own, np.mean(own)))))
    print_table(("shots", "method", *names, "mean"), rows, 2)


if __name__ == "__main__":
    main()
