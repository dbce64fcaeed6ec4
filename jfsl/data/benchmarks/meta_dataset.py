"""What Meta-Dataset (Triantafillou et al. 2020) does to a named dataset before resizing it."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jfsl.data.dataset import Dataset
from jfsl.data.examples import Crop, Edited
from jfsl.errors import InputError

PREFIX = "md:"
# Requeima et al. 2019 added these three, with only their test images.
_TEST_FILES = {"mnist": "t10k-", "cifar10": "test_batch/", "cifar100": "test/"}
DOMAINS = ("ilsvrc", "omniglot", "aircraft", "cub", "texture", "quickdraw", "fungi", "flowers")
NAMES = (*DOMAINS, "traffic", "mscoco", *_TEST_FILES)


def prepare(
    dataset: Dataset, name: str, split: str, marker: Path | None, lists: Callable[[], list[Path]]
) -> Dataset:
    """`marker` is what the publisher's layout was found by, and `lists` gets the split files."""
    if name == "omniglot":
        return _changed(dataset, lambda _, example: Edited(example, "invert"))
    if name == "ilsvrc":
        specification, *duplicates = lists()
        dropped = _listed_images(duplicates)
        dataset = _changed(dataset, lambda file, example: None if file in dropped else example)
        return dataclasses.replace(dataset, nodes=nodes(specification, split) if split else ())
    if name != "aircraft" and name not in _TEST_FILES:
        return dataset
    if marker is None:
        raise InputError(f"{PREFIX}{name} needs the publisher's own files, not class folders.")
    if name == "aircraft":
        lines = map(str.split, marker.with_name("images_box.txt").read_text().splitlines())
        boxes = {image: tuple(map(int, box)) for image, *box in lines}
        return _changed(dataset, lambda image, example: Crop(example.file, boxes[image]))
    test = _TEST_FILES[name]
    return _changed(dataset, lambda row, e: Edited(e, "enlarge") if row.startswith(test) else None)


def nodes(specification: Path, split: str) -> tuple[frozenset[str], ...]:
    """The classes under each inner node of the split's WordNet graph."""
    graph = json.loads(specification.read_bytes())["split_subgraphs"][split.upper()]
    children = {node["wn_id"]: node["children_ids"] for node in graph}

    @functools.cache
    def leaves(node: str) -> frozenset[str]:
        return frozenset().union(*map(leaves, children[node])) or frozenset([node])

    return tuple(leaves(node) for node in children if children[node])


def _listed_images(files: Sequence[Path]) -> set[str]:
    lines = (line for file in files for line in file.read_text().splitlines())
    return {line.partition("#")[0].strip().rpartition("/")[2] for line in lines}


def _changed(dataset: Dataset, change: Callable[[str, Any], Any]) -> Dataset:
    """Replaces each example by `change(name, example)`, and leaves it out if that is None."""
    classes = {
        label: {
            name: new for name, old in members.items() if (new := change(name, old)) is not None
        }
        for label, members in dataset.classes.items()
    }
    return dataclasses.replace(dataset, classes=classes)
