"""Opens the catalogue's datasets, as `NAME` or `NAME:SPLIT`, perhaps after `md:`."""

import contextlib
import dataclasses
import functools
import json
import pickle
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jfsl.data.benchmarks import layouts, meta_dataset, splits
from jfsl.data.benchmarks.catalogue import DATASETS
from jfsl.data.benchmarks.downloads import UNFINISHED_MARK
from jfsl.data.dataset import SPLITS, Dataset
from jfsl.data.readers import stored
from jfsl.data.readers.folders import read_folder
from jfsl.errors import InputError, unknown
from jfsl.storage.paths import as_path, default_data_dir, listed

_DAMAGED = (OSError, ValueError, LookupError, TypeError, EOFError)
_UNPACKING = (pickle.UnpicklingError, tarfile.TarError, zlib.error)


class Source(NamedTuple):
    name: str
    split: str
    meta_dataset: bool


def parse(source: str) -> Source:
    name, _, split = source.removeprefix(meta_dataset.PREFIX).partition(":")
    split = {"val": "valid", "validation": "valid"}.get(split, split)
    return Source(name, split, source.startswith(meta_dataset.PREFIX))


def data_folder(data_dir: str) -> Path:
    return as_path(data_dir) if data_dir else default_data_dir()


def weights_folder(data_dir: str) -> Path:
    return data_folder(data_dir) / "weights"


def is_present(name: str, data_dir: Path) -> bool:
    """mini-ImageNet also counts as present when ILSVRC is."""
    return is_filled(data_dir / name) or (
        name == "mini_imagenet" and is_filled(data_dir / "ilsvrc")
    )


def is_filled(folder: Path) -> bool:
    names = listed(folder)
    return any(not name.startswith(".") for name in names) and UNFINISHED_MARK not in names


def remedy(name: str, data_dir: Path) -> str:
    manual = DATASETS[name].manual.format(folder=data_dir / name)
    return manual or f"Download it with: jfsl data {name} --data_dir={data_dir}"


def open_named(source: str, data_dir: Path) -> Dataset:
    name, split, prepared = parse(source)
    if prepared and name not in meta_dataset.NAMES:
        raise unknown("part of Meta-Dataset", name, meta_dataset.NAMES)
    if split and split not in SPLITS:
        raise unknown("split", split, SPLITS)
    if not is_present(name, data_dir):
        raise InputError(f"Dataset '{name}' is not in {data_dir / name}. {remedy(name, data_dir)}")
    with _explained(name, data_dir / name):
        dataset = (
            _within_ilsvrc(data_dir) if _is_cut(name, data_dir) else read(name, data_dir / name)
        )
        entry, size = DATASETS[name], (len(dataset.classes), dataset.sizes.sum())
        if split:
            dataset = _split(dataset, name, split, data_dir)
        if prepared:
            lists = functools.partial(splits.split_files, name, data_dir, duplicates=True)
            marker = _marker(name, data_dir / name)
            dataset = meta_dataset.prepare(dataset, name, split, marker, lists)
    remarks = [dataset.layout] if dataset.layout else []
    if not split and size != (entry.classes, entry.images):
        remarks.append(f"a whole copy has {entry.classes:,} classes and {entry.images:,} images")
    protocol: Any = {"whole": entry.whole, "most_per_class": entry.most_per_class}
    names = json.loads(Path(__file__).with_name("names.json").read_bytes()).get(name, {})
    return dataclasses.replace(
        dataset, name=source, names=names, layout="; ".join(remarks), **protocol
    )


def read(name: str, folder: Path) -> Dataset:
    if marker := _marker(name, folder):
        with _explained(name, folder):
            dataset = _grouped(name, DATASETS[name].read(marker))
        if not (reader := DATASETS[name].splits):
            return dataset
        published = functools.cache(functools.partial(reader, marker))  # Few protocols need them.

        def split_of(label: str, member: str) -> str:
            with _explained(name, folder):
                return published()(label, member)

        return dataclasses.replace(dataset, split_of=split_of)
    features = stored.authors_root(folder)
    return stored.read_authors_layout(features) if features else read_folder(folder)


def _marker(name: str, folder: Path) -> Path | None:
    found = (path for pattern in DATASETS[name].markers for path in sorted(folder.glob(pattern)))
    return next(found, None)


def _is_cut(name: str, data_dir: Path) -> bool:
    """Whether mini-ImageNet has no images of its own."""
    own = [n for n in listed(data_dir / name) if n[0] != "." and not n.endswith(".csv")]
    return name == "mini_imagenet" and not own


def _within_ilsvrc(data_dir: Path) -> Dataset:
    whole = open_named("ilsvrc", data_dir).classes
    indices = _split_files("mini_imagenet", data_dir)
    return _grouped("mini_imagenet", layouts.mini_imagenet_within(whole, indices))


def _split_files(name: str, data_dir: Path) -> list[Path]:
    own = [data_dir / name / file.name for file in splits.FILES[name]]
    return own if all(file.exists() for file in own) else splits.split_files(name, data_dir)


def _split(dataset: Dataset, name: str, split: str, data_dir: Path) -> Dataset:
    classes, marker = dict(dataset.classes), _marker(name, data_dir / name)
    if (
        name == "omniglot"
        and marker
        and (held_out := marker.with_name("images_evaluation")).exists()
    ):
        classes |= read_folder(held_out).classes
    if name == "fc100" and marker:
        published = splits.fc100_splits(marker)
    elif name in splits.FILES:
        published = splits.read_splits(name, _split_files(name, data_dir))
    else:
        reason = "needs CIFAR's own files" if name == "fc100" else "has never been published"
        raise InputError(f"A split of the classes of {name} {reason}.")
    kept = splits.classes_in(published, split, classes, name)
    return dataclasses.replace(dataset, classes={label: classes[label] for label in kept})


def _grouped(name: str, listing: layouts.Listing) -> Dataset:
    return Dataset.of(name, sorted(listing, key=lambda entry: entry[1]))


@contextlib.contextmanager
def _explained(name: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGED, *_UNPACKING) as error:
        raise InputError(
            f"{folder} is not a whole copy of {name}: {type(error).__name__}: {error}"
        ) from error
