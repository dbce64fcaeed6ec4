"""Opens datasets and lists images, from what a user typed or passed."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from jfsl import plugins
from jfsl.data import named, stored, synthetic, tfds
from jfsl.data.catalogue import DATASETS
from jfsl.data.dataset import Dataset
from jfsl.data.examples import Crop, Edited, ImageSource, Member
from jfsl.data.folders import read_folder, walk
from jfsl.data.splits import SPLITS
from jfsl.errors import InputError
from jfsl.storage import as_path, as_url, is_path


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
    found = next((place for place in places if place.exists()), None)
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
    listing = plugins.resolve(reference)
    classes: dict[str, dict[str, ImageSource]] = {}
    try:
        for place, (image, label) in enumerate(listing()):
            (classes.setdefault(str(label), {})[str(place)],) = _expand(image)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(
            f"{reference} must list pairs of one image and a label: {cause}"
        ) from error
    return Dataset(reference, dict(sorted(classes.items())))


def open_path(path: Path) -> Dataset:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        root = stored.authors_root(path)
        return stored.read_authors_layout(root) if root else read_folder(path)
    if path.suffix.lower() != ".npz":
        raise InputError(f"{path} is neither a folder nor an .npz of features. Unpack archives.")
    blocks, labels = stored.load_npz(path)
    if labels is None:
        raise InputError(f"{path} has no array named 'labels'.")
    return stored.from_arrays(path.stem, blocks, labels)


def image_sources(given: Any) -> list[ImageSource]:
    """Lists paths, Pillow images and arrays, or one of them. Folders stand for their images."""
    if isinstance(given, jax.Array):
        given = np.asarray(given)
    if isinstance(given, np.ndarray) and given.dtype.kind in "fiub":
        # A stack of grey images is told from one colour image by its last axis.
        is_stack = given.ndim == 4 or (given.ndim == 3 and given.shape[-1] > 4)
        given = given if is_stack else [given]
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
    if not path.is_dir():
        return [path]
    found = [path.joinpath(*parts, file) for parts, files in walk(path) for file in files]
    if not found:
        raise InputError(f"{path} holds no images.")
    return list(found)
