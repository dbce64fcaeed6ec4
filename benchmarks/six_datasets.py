"""The six datasets that presets and priors are judged on.

`data` is a folder with the class folders of flowers102, cifar100 and omniglot, the magnetic tiles
as published, and fashion-mnist in MNIST's format. scikit-learn brings the digits.
"""

import argparse
import dataclasses
from pathlib import Path

import sklearn.datasets

from jfsl.data.benchmarks import named
from jfsl.data.dataset import Dataset
from jfsl.data.sources import open_dataset

NAMES = ("cifar100", "omniglot", "tiles", "flowers102", "fashion-mnist", "digits")
_CLOTHES = [
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
]


def parser(description, classes=20):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("data", type=Path)
    made.add_argument("--datasets", default=",".join(NAMES))
    made.add_argument("--classes", type=int, default=classes)
    return made


def open_cut(data, name, classes=20, per_class=20):
    if name == "digits":
        digits = sklearn.datasets.load_digits()
        rows = enumerate(zip(digits.target, digits.images / 16, strict=True))
        dataset = Dataset.of(name, ((str(label), str(row), image) for row, (label, image) in rows))
    elif name == "fashion-mnist":
        dataset = named.read("mnist", data / name)
        renamed = {_CLOTHES[int(label)]: own for label, own in dataset.classes.items()}
        dataset = dataclasses.replace(dataset, classes=dict(sorted(renamed.items())))
    else:
        dataset = open_dataset(str(data / name) + "/{class}/Imgs/*.jpg" * (name == "tiles"))
    return dataclasses.replace(dataset, name=name).cut(0, classes, per_class)
