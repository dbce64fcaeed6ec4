"""Stores the features that the accuracy benchmarks read: 20 images each of up to 60 classes.

    python benchmarks/features.py DATA --output features

six_datasets.py says what DATA holds.
"""

from pathlib import Path

import six_datasets

import jfsl

EXTRACTORS = ("resnet18", "resnet34", "resnet50", "densenet121", "densenet201", "dinov2_small")


def main():
    parser = six_datasets.parser(__doc__, classes=60)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--extractors", default=EXTRACTORS)
    parser.add_argument("--per_class", type=int, default=20)
    flags = parser.parse_args()
    jfsl.tune_process()
    flags.output.mkdir(parents=True, exist_ok=True)
    for name in flags.datasets.split(","):
        dataset = six_datasets.open_cut(flags.data, name, flags.classes, flags.per_class)
        features = jfsl.extract(dataset.examples, flags.extractors)
        features.save(flags.output / f"{name}.npz", dataset.labels)


if __name__ == "__main__":
    main()
