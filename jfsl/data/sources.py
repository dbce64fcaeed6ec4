"""Opens datasets and lists images, from what a user typed or passed."""

import collections
import dataclasses
import difflib
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jfsl.data.benchmarks import named, synthetic
from jfsl.data.benchmarks.catalogue import DATASETS
from jfsl.data.dataset import SPLITS, Dataset
from jfsl.data.examples import Crop, Edited, ImageSource, Member
from jfsl.data.prompts import readable
from jfsl.data.readers import sheets, stored, tfds
from jfsl.data.readers.folders import chosen_files, read_folder
from jfsl.data.readers.labels import read_labels
from jfsl.data.readers.patterns import Pattern
from jfsl.errors import InputError, located
from jfsl.runtime import plugins
from jfsl.storage.paths import as_path, as_url, is_path


def open_dataset(source: str, data_dir: str = "") -> Dataset:
    """Opens a name, a path or a URL. What lies in `data_dir` comes before the working folder."""
    if source == "synthetic":
        return synthetic.glyphs()
    if source.startswith(tfds.PREFIX):
        return tfds.open_tfds(source, data_dir)
    folder, name, path = named.data_folder(data_dir), named.parse(source).name, as_path(source)
    if name in DATASETS or named.parse(source).meta_dataset:
        at_hand = not data_dir and named.is_present(name, Path())
        return named.open_named(source, Path() if at_hand else folder)
    inside = data_dir and not (as_url(path) or path.is_absolute())
    places = [folder / source, path] if inside else [path]
    found = next((place for place in places if place.exists() or Pattern.of(place)), None)
    if found is None and plugins.is_reference(source) and named.parse(source).split not in SPLITS:
        return _own_dataset(source)
    if found is None:
        looked = " or ".join(str(place.absolute()) for place in places)
        close = difflib.get_close_matches(name, DATASETS, n=1, cutoff=0.75)
        guess = f" Did you mean '{close[0]}'?" if close else ""
        raise InputError(
            f"Dataset '{source}' does not exist: there is no folder or file {looked}.{guess}"
        )
    return open_path(found)


def _own_dataset(reference: str) -> Dataset:
    """From a user's function that lists pairs of an image and its label."""
    pairs = plugins.resolve(reference)

    def entry(row: int, image: Any, label: object) -> tuple[str, str, ImageSource]:
        if stored.is_missing(label):
            raise ValueError(f"the label is missing in row {row}")
        (source,) = _expand(image)
        return str(label), str(row), source

    try:
        return Dataset.of(reference, [entry(row, *pair) for row, pair in enumerate(pairs())])
    except Exception as error:
        wanted = "pairs of one image and a label"
        raise InputError(f"{reference} must list {wanted}. {located(error)}") from error


def open_path(path: Path, known: Collection[str] = ()) -> Dataset:
    """Opens class folders, a pattern, a table of labels or stored features.

    A class that reads as just one of those `known`, as `sweet_pea` does, takes that spelling.
    """
    dataset, spellings = _open_path(path, known), collections.defaultdict(list)
    if not known:
        return dataset
    for name in known:
        spellings[readable(name)].append(name)
    matches = {name: spellings.get(readable(name), ()) for name in dataset.classes}
    names = [own[0] if len(own) == 1 else name for name, own in matches.items()]
    if len(set(names)) < len(names):
        return dataset
    classes = dict(zip(names, dataset.classes.values(), strict=True))
    return dataclasses.replace(dataset, classes=classes)


def _open_path(path: Path, known: Collection[str]) -> Dataset:
    if not path.is_file():
        root = stored.authors_root(path) if path.is_dir() else None
        return stored.read_authors_layout(root) if root else read_folder(path, known=known)
    if path.suffix.lower() in sheets.SUFFIXES:
        return read_labels(path)
    if path.suffix.lower() != ".npz":
        raise InputError(
            f"{path} is not a folder, a CSV of labels or an .npz of features. Unpack archives, and "
            "put a pattern in quotes."
        )
    blocks, columns, specs = stored.load_npz(path)
    if "labels" not in columns:
        raise InputError(f"{path} has no array named 'labels'.")
    dataset = stored.from_arrays(path.stem, blocks, columns["labels"], columns.get("splits"))
    return dataclasses.replace(dataset, specs=specs)


def open_paths(paths: Sequence[Path], known: Collection[str] = ()) -> Dataset:
    """Pools the classes of several sources of images. A file that two of them list counts once."""
    first, *others = datasets = [open_path(path, known) for path in dict.fromkeys(paths)]
    if not others:
        return first
    if any(dataset.blocks for dataset in datasets):
        raise InputError("Give stored features alone, without other sources.")
    pairs = (pair for each in datasets for pair in zip(each.labels, each.examples, strict=True))
    return Dataset.of(
        " + ".join(dataset.name for dataset in datasets),
        ((str(label), str(file.absolute()), file) for label, file in pairs),
        layout="; ".join(dataset.layout for dataset in datasets if dataset.layout),
        groups={file: group for dataset in datasets for file, group in dataset.groups.items()},
    )


def image_sources(given: Any) -> list[ImageSource]:
    """Lists paths, Pillow images and arrays, or one of them. Folders stand for their images."""
    if hasattr(given, "__array__"):  # Tensors, and columns of tables.
        given = np.asarray(given)
    if isinstance(given, np.ndarray) and given.dtype.kind in "fiub":
        # A stack of grey images is told from one colour image by its last axis.
        is_stack = given.ndim == 4 or (given.ndim == 3 and given.shape[-1] > 4)
        if is_stack and given.ndim == 3 and len(given) in (3, 4):
            raise InputError(
                f"An array of shape {given.shape} may be one image with its channels first, or "
                f"{len(given)} grey ones. Move the channels to the last axis, or give a list."
            )
        given = given if is_stack else [given]
    elif isinstance(given, np.ndarray) and given.ndim == 2:
        if given.shape[1] != 1:
            raise InputError(f"Give one column of paths, not a table of {given.shape[1]}.")
        given = given[:, 0]
    elif isinstance(given, str | os.PathLike | Image.Image) or not isinstance(given, Iterable):
        given = [given]
    sources = [source for item in given for source in _expand(item)]
    if not sources:
        raise InputError("There are no images.")
    return sources


def _expand(item: Any) -> list[ImageSource]:
    if isinstance(item, Image.Image | Crop | Edited | Member):
        return [item]
    if not (isinstance(item, str | os.PathLike) or is_path(item)):
        if not hasattr(item, "__array__"):
            raise InputError(f"An image is a path, a Pillow image or an array, not {item!r:.60}.")
        return [np.asarray(item)]
    path = as_path(item)
    pattern = Pattern.of(path)
    if not (pattern or path.is_dir()):
        return [path]
    root = pattern.root if pattern else path
    tree = chosen_files(root, pattern)
    if not tree:
        raise InputError(f"{path} holds no images.")
    return [root.joinpath(*parts, file) for parts, files in tree.items() for file in files]
