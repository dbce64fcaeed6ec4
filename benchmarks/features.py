"""Stores the features that the accuracy benchmarks read: 20 images each of up to 150 classes.

python benchmarks/features.py FOLDER... --output features
"""

import argparse
from pathlib import Path

import jfsl
from jfsl.data.sources import open_dataset

EXTRACTORS = ("resnet18", "resnet34", "resnet50", "densenet121", "densenet201", "dinov2_small")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--extractors", default=EXTRACTORS)
    flags = parser.parse_args()
    flags.output.mkdir(parents=True, exist_ok=True)
    for folder in flags.folders:
        dataset = open_dataset(folder).cut(seed=0, max_classes=150, max_per_class=20)
        features = jfsl.extract(dataset.examples, flags.extractors)
        features.save(flags.output / f"{dataset.name}.npz", dataset.labels)


if __name__ == "__main__":
    main()
