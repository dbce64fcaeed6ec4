"""Datasets of features that were computed elsewhere."""

import dataclasses
import functools
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Float
from numpy.typing import ArrayLike

from jfsl.data.dataset import BlockSpec, Dataset
from jfsl.data.features import SPECS, Block, Features, parse_specs, specs_of
from jfsl.data.readers.folders import folder_name, is_image, read_folder, walk
from jfsl.data.readers.levels import split_named
from jfsl.data.readers.npz import DAMAGED, open_npz
from jfsl.errors import InputError, some, unknown
from jfsl.storage.rows import ArrayFile

AUTHORS_FOLDER = "transferred_features_all"


def is_features(X: Any) -> bool:
    """Named blocks, or one row of numbers per example."""
    if isinstance(X, Mapping) or scipy.sparse.issparse(X):
        return True
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], list | tuple | np.ndarray) and np.ndim(X[0]) == 1
    if not hasattr(X, "__array__") or (table := np.asarray(X)).ndim != 2:
        return False
    return table.dtype.kind in "fiubc" or isinstance(table.flat[-1], numbers.Number)


def as_blocks(features: Mapping[str, ArrayLike] | ArrayLike) -> dict[str, np.ndarray]:
    """Checks named blocks of features, or one unnamed block, and returns them in float32."""
    return {
        name: _finite(
            name, _take(table, np.arange(table.shape[0])) if isinstance(table, ArrayFile) else table
        )
        for name, table in _tables(features).items()
    }


def _tables(features: Any) -> dict[str, Any]:
    """Checks all that can be checked without reading the values."""
    named = features if isinstance(features, Mapping) else {"features": features}
    tables = {str(k): v if isinstance(v, ArrayFile) else np.asarray(v) for k, v in named.items()}
    if not tables:
        raise InputError("There are no features: expected one 2-D array per extractor.")
    for name, table in tables.items():
        if len(table.shape) != 2 or 0 in table.shape or table.dtype.kind not in "fiub":
            raise InputError(
                f"Block '{name}' must be a 2-D array of numbers, one row per image, "
                f"not {table.dtype} of shape {table.shape}."
            )
    if len({table.shape[0] for table in tables.values()}) > 1:
        lengths = ", ".join(f"'{name}' has {table.shape[0]:,}" for name, table in tables.items())
        raise InputError(f"The blocks have unequal numbers of rows: {lengths}.")
    return tables


def _take(table: np.ndarray | ArrayFile, rows: Any) -> np.ndarray:
    return table.take(rows) if isinstance(table, ArrayFile) else table[rows]


def _read_rows(name: str, table: np.ndarray | ArrayFile, rows: Sequence[int]) -> np.ndarray:
    taken = _take(table, np.asarray(rows))
    return _finite(name, taken, rows) if isinstance(table, ArrayFile) else taken


def as_labels(labels: ArrayLike, count: int) -> np.ndarray:
    """Checks that there is one label, not missing, for each of `count` examples."""
    # As plain arrays, text and NaN together would all become text.
    objects = np.asarray(labels if isinstance(labels, list | tuple) else np.asarray(labels), object)
    if objects.shape not in ((count,), (count, 1)):
        raise InputError(
            f"There are {count:,} examples, but the labels have the shape {objects.shape}."
        )
    if missing := [row for row, label in enumerate(objects.ravel()) if is_missing(label)]:
        raise InputError(f"The label is missing in row {some(missing)}.")
    labels = np.asarray(labels).ravel()
    return labels.astype(str) if labels.dtype.kind == "S" else labels


def is_missing(value: object) -> bool:
    try:
        return bool(
            value is None or value != value or (isinstance(value, str) and not value.strip())
        )
    except TypeError:  # pandas' NA is neither true nor false.
        return True


def from_arrays(
    name: str,
    features: Mapping[str, ArrayLike] | ArrayLike,
    labels: ArrayLike,
    splits: ArrayLike | None = None,
) -> Dataset:
    """Tables on disk are checked as they are read, and those in memory at once."""
    tables = {
        k: v if isinstance(v, ArrayFile) else _finite(k, v) for k, v in _tables(features).items()
    }
    labels = as_labels(labels, next(iter(tables.values())).shape[0])
    classes: dict[str, dict[str, int]] = {}
    for row in np.argsort(labels, kind="stable").tolist():
        members = classes.setdefault(str(labels[row]), {})
        members[str(len(members))] = row
    readers = {key: functools.partial(_read_rows, key, table) for key, table in tables.items()}
    dataset = Dataset(name, classes, readers, specs=specs_of(features))
    if splits is None:
        return dataset
    given = np.asarray(splits).astype(str).ravel()

    def split_of(label: str, member: str) -> str:
        if len(given) != len(labels):
            raise InputError(f"There are {len(labels):,} examples, but {len(given):,} splits.")
        return split_named(text := given[classes[label][member]]) or text

    return dataclasses.replace(dataset, split_of=split_of)


def choose_blocks(dataset: Dataset, chosen: Sequence[str]) -> list[str]:
    """The named blocks, or else all of them, in an order that does not depend on the file's."""
    for name in chosen:
        if name not in dataset.blocks:
            raise unknown(f"block of {dataset.name}", name, dataset.blocks)
    # Shorter names first puts the library's nine in the paper's order.
    return list(dict.fromkeys(chosen)) or sorted(dataset.blocks, key=lambda n: (len(n), n))


def read_blocks(dataset: Dataset, chosen: Sequence[str] = ()) -> Features:
    examples, names = dataset.examples, choose_blocks(dataset, chosen)
    return Features({n: Block.of(dataset.blocks[n](examples), dataset.specs.get(n)) for n in names})


def load_npz(path: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, BlockSpec]]:
    """Returns a file's blocks, its labels and splits, and its specs. Others are left alone."""
    arrays = open_npz(path)
    columns: Any = {name: arrays.pop(name) for name in ("labels", "splits") if name in arrays}
    specs = parse_specs(arrays[SPECS], path) if SPECS in arrays else {}
    return {name: array for name, array in arrays.items() if len(array.shape) > 1}, columns, specs


def authors_root(folder: Path) -> Path | None:
    """Finds `<extractor>/<class>/<image>.npy`, the layout of the library paper's scripts."""
    if (folder / AUTHORS_FOLDER).is_dir():
        return folder / AUTHORS_FOLDER
    parts, files = next(walk(folder, lambda path: _is_npy(path) or is_image(path)), ((), []))
    return folder if files and all(map(_is_npy, files)) and len(parts) >= 2 else None


def read_authors_layout(root: Path) -> Dataset:
    names = sorted(p.name for p in root.iterdir() if p.is_dir() and any(walk(p, _is_npy)))
    if not names:
        raise InputError(f"{root} holds no <extractor>/<class>/<image>.npy files.")
    listings = {name: read_folder(root / name, _is_npy) for name in names}
    files = {n: {str(p.relative_to(root / n)) for p in listings[n].examples} for n in names}
    everything = set().union(*files.values())
    for name in names:
        if missing := sorted(everything - files[name]):
            raise InputError(f"Block '{name}' in {root} lacks {some(missing)}, which others have.")
    first = listings[names[0]]
    classes = {
        label: {key: str(path.relative_to(root / names[0])) for key, path in members.items()}
        for label, members in first.classes.items()
    }
    readers = {name: functools.partial(_read_files, root / name) for name in names}
    name = folder_name(root.absolute().parent if root.name == AUTHORS_FOLDER else root)
    return dataclasses.replace(first, name=name, classes=classes, blocks=readers)


def _is_npy(path: str) -> bool:
    return path.endswith(".npy")


def _read_files(folder: Path, files: Sequence[str]) -> Float[np.ndarray, "file dim"]:
    rows: list[np.ndarray] = []
    for file in files:
        try:
            with (folder / file).open("rb") as stream:
                rows.append(np.lib.format.read_array(stream).ravel())
        except DAMAGED as error:
            raise InputError(f"Cannot read {folder / file}: {error}") from error
        if len(rows[-1]) != len(rows[0]):
            raise InputError(
                f"Block '{folder.name}' has {len(rows[-1])} features in {file}, "
                f"but {len(rows[0])} in {files[0]}."
            )
    return _finite(folder.name, _tables({folder.name: np.stack(rows)})[folder.name], files)


def _finite(name: str, block: np.ndarray, row_names: Sequence[object] = ()) -> np.ndarray:
    with np.errstate(over="ignore"):
        block = block.astype(np.float32, copy=False)
    if len(bad := np.flatnonzero(~np.isfinite(block).all(axis=1))):
        rows = some(row_names[row] if len(row_names) else row for row in bad.tolist())
        raise InputError(f"Block '{name}' holds NaN or infinity in row {rows}.")
    return block
