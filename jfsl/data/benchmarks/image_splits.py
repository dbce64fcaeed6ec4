"""The published splits of some datasets' images. Each reader takes the dataset's marker."""

from collections.abc import Callable
from pathlib import Path

from jfsl.data.dataset import SPLITS

SplitOf = Callable[[str, str], str]  # From the names of a class and of an example.
_FILE_NAMES = dict(zip(("train", "val", "test"), SPLITS, strict=True))


def aircraft(index: Path) -> SplitOf:
    splits = {
        line.split()[0]: split
        for part, split in _FILE_NAMES.items()
        for line in _lines(index.with_name(f"images_variant_{part}.txt"))
    }
    return lambda label, name: splits[name]


def texture(images: Path) -> SplitOf:
    """The first of its ten splits."""
    splits = {
        line: split
        for part, split in _FILE_NAMES.items()
        for line in _lines(images.parent / "labels" / f"{part}1.txt")
    }
    return lambda label, name: splits[f"{label}/{name}"]


def cub(images: Path) -> SplitOf:
    files, trains = (
        dict(line.split() for line in _lines(images.with_name(name)))
        for name in ("images.txt", "train_test_split.txt")
    )
    splits = {file: "train" if trains[number] == "1" else "test" for number, file in files.items()}
    return lambda label, name: splits[f"{label}/{name}"]


def by_file(marker: Path) -> SplitOf:
    """MNIST and CIFAR keep their test images in a file of their own."""
    return lambda label, name: "test" if name.startswith(("test", "t10k")) else "train"


def _lines(file: Path) -> list[str]:
    return [line.strip() for line in file.read_text().splitlines() if line.strip()]
