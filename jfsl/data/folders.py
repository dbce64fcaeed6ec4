"""Finds images in a tree of folders, and the classes that the tree means."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jfsl import storage
from jfsl.data import images
from jfsl.data.dataset import Dataset, canonical
from jfsl.errors import InputError, some

MAX_DEPTH = 32
THUMBNAILS_MARK = ".jfsl-thumbnails"
# The last row cannot be decoded. It is listed so that such pictures are refused, not skipped.
_IMAGE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "jp2"),
    *("ppm", "pgm", "pbm", "pnm", "heic", "heif", "avif"),
    *("jxl", "svg", "psd", "tga", "exr", "dcm", "cr3", "raf", "orf", "rw2"),
}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}

Parts = tuple[str, ...]


def is_image(path: str) -> bool:
    suffix = path.rpartition(".")[2].lower()
    return suffix in _IMAGE_SUFFIXES or images.looks_like_image(storage.as_path(path))


def walk(
    root: Path, keep: Callable[[str], bool] = is_image, parts: Parts = (), above: Parts = ()
) -> Iterator[tuple[Parts, list[str]]]:
    """Yields each folder that holds wanted files, with their names, in sorted order."""
    folder = root.joinpath(*parts)
    if len(parts) > MAX_DEPTH:
        raise InputError(f"{folder} is nested past the limit of {MAX_DEPTH} folders.")
    target = str(folder) if storage.as_url(folder) else os.path.realpath(folder)
    entries = [] if target in above else _entries(folder)  # A link back to a parent adds no files.
    if any(entry.name == THUMBNAILS_MARK for entry in entries):
        return
    entries = [e for e in entries if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS]
    entries.sort(key=lambda entry: (canonical(entry.name), entry.name))
    # A broken link counts, so that it is reported; a pipe would block its reader for ever.
    files = [e.name for e in entries if (e.is_file() and keep(e.path)) or _is_broken_link(e)]
    if files:
        yield parts, files
    for entry in entries:
        if entry.is_dir():
            yield from walk(root, keep, (*parts, entry.name), (*above, target))


class _Object(NamedTuple):
    """An entry in a bucket, as `os.scandir` would describe it."""

    name: str
    path: str
    kind: str

    def is_file(self) -> bool:
        return self.kind == "file"

    def is_dir(self) -> bool:
        return self.kind == "directory"

    def is_symlink(self) -> bool:
        return False


def _entries(folder: Path) -> list[Any]:
    if url := storage.as_url(folder):
        # Some tools store an object under the folder's own name.
        found = {entry["name"].rstrip("/"): entry["type"] for entry in url.fs.ls(url.path, True)}
        found.pop(url.path.rstrip("/"), None)
        return [_Object(p.rpartition("/")[2], url.fs.unstrip_protocol(p), found[p]) for p in found]
    with os.scandir(folder) as scan:
        return list(scan)


def read_folder(root: Path, keep: Callable[[str], bool] = is_image) -> Dataset:
    """Reads a folder of class folders, which may be nested or lie under train/ and test/."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder." if root.exists() else f"{root} does not exist.")
    folders = dict(walk(root, keep))
    levels, layout = _class_levels(root, folders)
    classes: dict[str, dict[str, Path]] = {}
    for parts, files in folders.items():
        members = classes.setdefault(canonical("/".join(parts[i] for i in levels)), {})
        folder, pooled = root.joinpath(*parts), [p for p in parts if p.lower() in _SPLITS]
        members.update(("/".join([*pooled, file]), folder / file) for file in files)
    return Dataset(folder_name(root), dict(sorted(classes.items())), layout=layout)


def folder_name(folder: Path) -> str:
    # Unlike with `resolve`, a link keeps its own name.
    return folder.name if storage.as_url(folder) else Path(os.path.abspath(folder)).name  # noqa: PTH100


def _is_broken_link(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not Path(entry.path).exists()


def _class_levels(root: Path, folders: dict[Parts, list[str]]) -> tuple[list[int], str]:
    """Decides which levels of the tree name a class, and says so in words."""
    if not folders:
        raise InputError(f"{root} holds no images. Expected {root}/<class>/<image>.")
    shallow, deep = min(folders, key=len), max(folders, key=len)
    if not deep:
        raise InputError(f"{root} holds images but no class folders: use {root}/<class>/<image>.")
    if len(shallow) < len(deep):
        raise InputError(
            f"The classes in {root} are ambiguous: {root.joinpath(*shallow)} holds images "
            f"({some(folders[shallow], 3)}), but others lie deeper, in {root.joinpath(*deep)}. "
            "Put every image in a class folder, with all of those at the same depth."
        )
    names = [sorted({parts[level] for parts in folders}) for level in range(len(deep))]
    varying = [level for level, seen in enumerate(names) if len(seen) > 1] or [len(deep) - 1]
    splits = [level for level in varying if _SPLITS.issuperset(map(str.lower, names[level]))]
    levels = [level for level in varying if level not in splits]
    if not levels:
        raise InputError(f"{root} holds splits ({some(names[splits[0]])}) but no class folders.")
    remarks = [f"pooled across {some(names[level])}" for level in splits]
    if len(levels) > 1:
        _refuse_unknown_splits(root, [names[level] for level in levels])
        remarks.append(f"each innermost folder is a class, such as {'/'.join(deep)}")
    return levels, "; ".join(remarks)


def _refuse_unknown_splits(root: Path, levels: list[list[str]]) -> None:
    """With train/cat beside holdout/cat, one class would silently become two."""
    for names in levels[:-1]:
        words = [set(name.lower().replace("-", "_").split("_")) for name in names]
        if sum(bool(_SPLITS & each) for each in words) * 2 >= len(names):
            raise InputError(
                f"The classes in {root} are ambiguous: {some(names)} may be splits or groups of "
                "classes. Give one of those folders, or name them train, val and test."
            )
