"""Readers of datasets as their publishers lay them out. Each lists (class, name, example)."""

import csv
import functools
import gzip
import json
import pickle
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jfsl.data.examples import Container, Crop, ImageSource, Member
from jfsl.data.readers.folders import read_folder
from jfsl.storage.files import local_copy
from jfsl.storage.memo import remembered
from jfsl.storage.paths import open_ranges
from jfsl.storage.rows import ArrayFile

Listing = Iterator[tuple[str, str, ImageSource]]

AIRCRAFT_BANNER = 20  # The pixels at the foot of each photo that hold its copyright notice.
QUICKDRAW_PER_CLASS = 1000
COCO_ENLARGEMENT = 1.2


def class_folders(folder: Path) -> Listing:
    for label, members in read_folder(folder).classes.items():
        yield from ((label, name, file) for name, file in members.items())


def aircraft(index: Path) -> Listing:
    for part in ("trainval", "test"):
        for line in (index.parent / f"images_variant_{part}.txt").read_text().splitlines():
            image, variant = line.strip().split(" ", 1)
            file = index.parent / "images" / f"{image}.jpg"
            yield variant, image, Crop(file, (0, 0, None, -AIRCRAFT_BANNER))


def flowers(labels: Path) -> Listing:
    import scipy.io  # It is slow to import, and only this dataset needs it.

    numbers = scipy.io.loadmat(local_copy(labels))["labels"].ravel().tolist()
    for image, label in enumerate(numbers, 1):
        yield f"{label:03}", str(image), labels.parent / "jpg" / f"image_{image:05}.jpg"


def fungi(train: Path) -> Listing:
    for file in (train, train.with_name("val.json")):
        for annotation, image, category in _annotations(file):
            label = f"{annotation['category_id']:04}.{category}"  # Names repeat.
            yield label, image["file_name"], train.parent / image["file_name"]


def mscoco(instances: Path) -> Listing:
    """One crop per object, with Meta-Dataset's margin."""

    def bounds(start: float, length: float, limit: int) -> tuple[int, int]:
        start, length = start - length * (COCO_ENLARGEMENT - 1) / 2, length * COCO_ENLARGEMENT
        return max(round(start - 0.5), 0), min(round(start + length - 0.5) + 1, limit)

    folder = instances.parent.parent / "train2017"
    for annotation, image, category in _annotations(instances):
        x, y, width, height = annotation["bbox"]
        left, right = bounds(x, width, image["width"])
        top, bottom = bounds(y, height, image["height"])
        if left < right and top < bottom:
            crop = Crop(folder / image["file_name"], (left, top, right, bottom))
            yield category, str(annotation["id"]), crop


def _annotations(file: Path) -> Iterator[tuple[dict[str, Any], dict[str, Any], str]]:
    content = json.loads(file.read_bytes())
    images = {image["id"]: image for image in content["images"]}
    names = {category["id"]: category["name"] for category in content["categories"]}
    for annotation in content["annotations"]:
        yield annotation, images[annotation["image_id"]], names[annotation["category_id"]]


def quickdraw(one_class: Path) -> Listing:
    """Evenly spaced drawings of each class, as many as the library paper uses."""
    for file in sorted(one_class.parent.glob("[!.]*.npy")):
        array = ArrayFile.open(file)
        container = Container.of(file, functools.partial(_drawing, array))
        count = min(array.shape[0], QUICKDRAW_PER_CLASS)
        for row in (np.arange(count) * array.shape[0] // count).tolist():
            yield file.stem, str(row), Member(container, row)


def _drawing(array: ArrayFile, row: int) -> np.ndarray:
    return array.take([row]).reshape(28, 28)


def mnist(first: Path) -> Listing:
    def read(file: Path, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header)

    for part in ("train", "t10k"):
        file = first.with_name(f"{part}-images-idx3-ubyte.gz")
        labels = read(first.with_name(f"{part}-labels-idx1-ubyte.gz"), 8).tolist()
        yield from _rows(file, read(file, 16).reshape(len(labels), 28, 28), labels)


def cifar10(meta: Path) -> Listing:
    batches = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    return _cifar(meta, batches, "label")


def cifar100(meta: Path) -> Listing:
    return _cifar(meta, ("train", "test"), "fine_label")


def _cifar(meta: Path, batches: Iterable[str], kind: str) -> Listing:
    names = read_cifar(meta)[f"{kind}_names"]
    for file in map(meta.with_name, batches):
        batch = read_cifar(file)
        pixels = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        yield from _rows(file, pixels, [names[label] for label in batch[f"{kind}s"]])


def read_cifar(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return dict(_ArrayUnpickler(stream, encoding="latin1").load())


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR comes as pickles. This builds their arrays, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        match module.replace("._core", ".core"), name:
            case ("numpy", "ndarray" | "dtype") | ("_codecs", "encode"):
                return super().find_class(module, name)
            case ("numpy.core.multiarray", "_reconstruct") | ("numpy.core.numeric", "_frombuffer"):
                return super().find_class(module.replace(".core", "._core"), name)
        raise ValueError(f"it would run {module}.{name}")


def _rows(file: Path, pixels: np.ndarray, labels: list[Any]) -> Listing:
    container = Container.of(file, pixels.__getitem__)
    for row, label in enumerate(labels):
        yield str(label), f"{file.name}/{row}", Member(container, row)


def ilsvrc(first: Path) -> Listing:
    """Reads inside the one archive of archives, or inside one archive per class."""
    nested = first.name.startswith("ILSVRC")
    for file in [first] if nested else sorted(first.parent.glob("n*.tar")):
        yield from _archive(file)


def _archive(file: Path) -> Listing:
    def index() -> list[tuple[str, int, int]]:
        with file.open("rb") as stream:
            return list(_members(stream, 0))

    def read(place: tuple[str, int, int]) -> bytes:
        with open_ranges(file) as stream:
            stream.seek(place[1])
            return stream.read(place[2])

    container = Container.of(file, read)
    for name, start, size in remembered(index, container.name, container.stamp):
        yield name.partition("_")[0], name, Member(container, (name, start, size))


def _members(stream: Any, start: int, nested: bool = False) -> Iterator[tuple[str, int, int]]:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if member.isfile() and name.endswith(".tar") and not nested:
                yield from _members(archive.extractfile(member), member.offset_data, nested=True)
            elif member.isfile() and not name.startswith("."):
                yield name, start + member.offset_data, member.size


def mini_imagenet_rows(index: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(index.read_text("utf-8-sig").splitlines()))


def mini_imagenet(train: Path) -> Listing:
    for part in ("train", "val", "test"):
        for row in mini_imagenet_rows(train.with_name(f"{part}.csv")):
            yield row["label"], row["filename"], train.parent / "images" / row["filename"]


def mini_imagenet_within(classes: Any, indices: Iterable[Path]) -> Listing:
    """The name n0153282900000005.jpg means the fifth of that class's ILSVRC files, by number."""
    ordered: dict[str, list[str]] = {}
    for row in (row for index in indices for row in mini_imagenet_rows(index)):
        label, name = row["label"], row["filename"]
        if label not in ordered:
            ordered[label] = sorted(classes[label], key=lambda n: int(re.findall(r"\d+", n)[-1]))
        rank = int(name.removeprefix(label).partition(".")[0])
        yield label, name, classes[label][ordered[label][rank - 1]]
