"""The published splits of each dataset's classes into train, valid and test."""

import itertools
import json
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from jfsl.data.benchmarks import layouts
from jfsl.data.benchmarks.catalogue import Download, listed_downloads
from jfsl.data.benchmarks.downloads import fetch
from jfsl.data.dataset import SPLITS
from jfsl.errors import InputError, some
from jfsl.storage.files import copy_file

Splits = Mapping[str, list[str]]

_GITHUB = "https://raw.githubusercontent.com"
_META_DATASET = listed_downloads(
    f"{_GITHUB}/google-research/meta-dataset/167609505780a3dc604f50206253d65839093be9"
    "/meta_dataset/dataset_conversion",
    "meta-dataset",
)
_THEIR_NAMES = {
    **{name: name for name in ("aircraft", "fungi", "ilsvrc", "mscoco", "omniglot", "quickdraw")},
    **{"cub": "cu_birds", "texture": "dtd", "traffic": "traffic_sign", "flowers": "vgg_flower"},
}
FILES: dict[str, tuple[Download, ...]] = {
    name: tuple(file for file in _META_DATASET if file.name.startswith(theirs))
    for name, theirs in _THEIR_NAMES.items()
}
DUPLICATES = tuple(file for file in _META_DATASET if file.name.endswith("_duplicates.txt"))
FILES["mini_imagenet"] = listed_downloads(
    f"{_GITHUB}/Sha-Lab/FEAT/47bdc7c1672e00b027c67469d0291e7502918950/data/miniimagenet/split",
    "mini-imagenet",
)
# Oreshkin et al. 2018 split CIFAR-100 by its coarse labels. The rest are for training.
_FC100 = {**dict.fromkeys((8, 11, 13, 16), "valid"), **dict.fromkeys((0, 7, 12, 14), "test")}
_PATIENCE_SECONDS = 5


def split_files(
    name: str, data_dir: Path, mirror: str = "", duplicates: bool = False
) -> list[Path]:
    """The files in `<data_dir>/splits/`, downloaded first if they are not there."""
    files = FILES.get(name, ()) + DUPLICATES * (duplicates and name == "ilsvrc")
    paths = [data_dir / "splits" / name / file.name for file in files]
    for file, path in zip(files, paths, strict=True):
        if not path.exists():
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    copy_file(fetch(file, Path(scratch), mirror, _PATIENCE_SECONDS), path)
                except InputError as error:
                    raise InputError(f"{error}. Save that file as {path}.") from error
    return paths


def read_splits(name: str, files: list[Path]) -> Splits:
    if name == "mini_imagenet":
        labels = ({row["label"] for row in layouts.mini_imagenet_rows(file)} for file in files)
        return dict(zip(SPLITS, map(sorted, labels), strict=True))
    content = json.loads(files[0].read_bytes())
    if name == "ilsvrc":
        graphs = (content["split_subgraphs"][split.upper()] for split in SPLITS)
        leaves = ([node["wn_id"] for node in graph if not node["children_ids"]] for graph in graphs)
        return dict(zip(SPLITS, leaves, strict=True))
    if name == "omniglot":  # Its alphabets and characters are numbered in the order of the splits.
        sizes = (content["classes_per_superclass"][str(i)] for i in itertools.count())
        names = (content["class_names"][str(i)] for i in itertools.count())
        alphabets = {split: content["superclasses_per_split"][split.upper()] for split in SPLITS}
        counts = {split: sum(itertools.islice(sizes, alphabets[split])) for split in SPLITS}
        return {split: list(itertools.islice(names, counts[split])) for split in SPLITS}
    return {split: content[split] for split in SPLITS}


def fc100_splits(meta: Path) -> Splits:
    names, batch = (
        layouts.read_cifar(meta)["fine_label_names"],
        layouts.read_cifar(meta.with_name("test")),
    )
    splits: dict[str, list[str]] = {split: [] for split in SPLITS}
    for fine, coarse in sorted(set(zip(batch["fine_labels"], batch["coarse_labels"], strict=True))):
        splits[_FC100.get(coarse, "train")].append(names[fine])
    return splits


def classes_in(splits: Splits, split: str, classes: Collection[str], dataset: str) -> list[str]:
    """Finds a split's classes among those of a user's copy, which may spell them differently."""
    for first, second in itertools.combinations(SPLITS, 2):
        if both := sorted(set(splits[first]) & set(splits[second])):
            raise InputError(f"{dataset} has {some(both)} in both its {first} and {second} splits.")
    if not splits[split]:
        raise InputError(f"The published {split} split of {dataset} has no classes.")
    known = {
        spelling for names in splits.values() for name in names for spelling in _spellings(name)
    }
    if strangers := [name for name in classes if known.isdisjoint(_spellings(name))]:
        raise InputError(f"The published splits of {dataset} have no class {some(strangers)}.")
    spelled = {spelling: name for name in classes for spelling in _spellings(name)}
    found = {
        published: next((spelled[s] for s in _spellings(published) if s in spelled), None)
        for published in splits[split]
    }
    if lacking := [published for published, name in found.items() if name is None]:
        raise InputError(f"This copy of {dataset} lacks {some(lacking)}, of its {split} split.")
    return sorted(filter(None, found.values()))


def _spellings(name: str) -> list[str]:
    """'009.Brewer_Blackbird' is known by its number, or else by its letters."""
    number, words = re.fullmatch(r"(?s)(?:(\d+)(?:\.|$))?(.*)", name).groups()  # type: ignore[union-attr]
    return [
        *([f"#{int(number)}"] if number else []),
        *filter(None, [re.sub(r"[\W_]", "", words.lower())]),
    ]
