"""Finds images in a tree of folders, and the classes that the tree means."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jfsl.data import images
from jfsl.data.dataset import Dataset, canonical
from jfsl.data.readers.levels import (
    Parts,
    Tree,
    class_levels,
    class_name,
    levels_of_known,
    refuse_companions,
    split_in_path,
)
from jfsl.data.readers.patterns import Pattern
from jfsl.errors import InputError, some
from jfsl.storage.paths import as_path, as_url

MAX_DEPTH = 32
THUMBNAILS_MARK = ".jfsl-thumbnails"
# The last row cannot be decoded. It is listed so that such pictures are refused, not skipped.
_IMAGE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "jp2"),
    *("ppm", "pgm", "pbm", "pnm", "heic", "heif", "avif"),
    *("jxl", "svg", "psd", "tga", "exr", "dcm", "cr3", "raf", "orf", "rw2"),
}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_DOCUMENT = re.compile(
    r"readme|licen[cs]e|.*\.(txt|md|rst|tex|docx?|xlsx?|[ct]sv|jsonl?|xml|ya?ml|html?|db|ini|log|py"
    r"|ipynb|sh|zip|tar|t?gz|np[yz]|mat|pth?|pkl|cache|safetensors|jfsl)",
    re.IGNORECASE,
)


def is_image(path: str) -> bool:
    suffix = path.rpartition(".")[2].lower()
    return suffix in _IMAGE_SUFFIXES or images.looks_like_image(as_path(path))


def walk(
    root: Path,
    keep: Callable[[str], bool] = is_image,
    unread: dict[Parts, list[str]] | None = None,
    parts: Parts = (),
    above: Parts = (),
) -> Iterator[tuple[Parts, list[str]]]:
    """Yields each folder that holds wanted files, with their names, in sorted order.

    The folders that hold only other files are noted in `unread`.
    """
    folder = root.joinpath(*parts)
    if len(parts) > MAX_DEPTH:
        raise InputError(f"{folder} is nested past the limit of {MAX_DEPTH} folders.")
    target = str(folder) if as_url(folder) else os.path.realpath(folder)
    entries = [] if target in above else _entries(folder)  # A link back to a parent adds no files.
    if any(entry.name == THUMBNAILS_MARK for entry in entries):
        return
    entries = [e for e in entries if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS]
    entries.sort(key=lambda entry: (canonical(entry.name), entry.name))
    # A broken link counts, so that it is reported; a pipe would block its reader for ever.
    files = [e.name for e in entries if (e.is_file() and keep(e.path)) or _is_broken_link(e)]
    if files:
        yield parts, files
    elif unread is not None and entries and not any(entry.is_dir() for entry in entries):
        unread[parts] = [entry.name for entry in entries]
    for entry in entries:
        if entry.is_dir():
            yield from walk(root, keep, unread, (*parts, entry.name), (*above, target))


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
    if url := as_url(folder):
        # Some tools store an object under the folder's own name.
        found = {entry["name"].rstrip("/"): entry["type"] for entry in url.fs.ls(url.path, True)}
        found.pop(url.path.rstrip("/"), None)
        return [_Object(p.rpartition("/")[2], url.fs.unstrip_protocol(p), found[p]) for p in found]
    with os.scandir(folder) as scan:
        return list(scan)


def read_folder(
    source: Path, keep: Callable[[str], bool] = is_image, known: Collection[str] = ()
) -> Dataset:
    """Reads class folders, which may be nested or lie under train/ and test/, or a pattern.

    With `known` classes, it takes the levels of folders that spell those.
    """
    pattern = Pattern.of(source)
    root = pattern.root if pattern else source
    if not root.is_dir():
        raise InputError(f"{root} is not a folder." if root.exists() else f"{root} does not exist.")
    unread: dict[Parts, list[str]] = {}
    if not (tree := chosen_files(root, pattern, keep, unread)):
        raise InputError(f"{source} holds no images. Expected {root}/<class>/<image>.")
    if keep is is_image:
        refuse_companions(root, tree)
    if pattern and pattern.expression.groups:
        matches = {parts: pattern.match(parts, files[0]) for parts, files in tree.items()}
        names = {parts: canonical("/".join(m.groups())) for parts, m in matches.items() if m}
        layout = ""
    else:
        levels = levels_of_known(folder_name(root), tree, known) if known else None
        levels, layout = (levels, "") if levels else class_levels(root, tree)
        names = {parts: class_name((*parts, folder_name(root)), levels) for parts in tree}
    classes: dict[str, dict[str, Path]] = {}
    pooled = len(set(names.values())) < len(tree)
    for parts, files in tree.items():
        members, folder = classes.setdefault(names[parts], {}), root.joinpath(*parts)
        others = [part for part in parts if canonical(part) not in names[parts].split("/")]
        members.update(("/".join([*others * pooled, file]), folder / file) for file in files)
    remarks = [layout, f"only {pattern.text}" if pattern else _without_images(root, tree, unread)]
    layout = "; ".join(filter(None, remarks))
    return Dataset(
        folder_name(root), dict(sorted(classes.items())), layout=layout, split_of=split_in_path
    )


def chosen_files(
    root: Path,
    pattern: Pattern | None,
    keep: Callable[[str], bool] = is_image,
    unread: dict[Parts, list[str]] | None = None,
) -> dict[Parts, list[str]]:
    found = walk(root, keep, unread)
    if pattern:
        found = ((parts, [f for f in files if pattern.match(parts, f)]) for parts, files in found)
    return {parts: files for parts, files in found if files}


def _without_images(root: Path, tree: Tree, unread: Tree) -> str:
    """Names the folders that lie as classes do but hold no image, or refuses if they may be one."""
    depth = len(next(iter(tree)))
    folders = {"/".join(parts): files for parts, files in unread.items() if len(parts) == depth}
    for folder, files in folders.items():
        if unknown := [file for file in files if not _DOCUMENT.fullmatch(file)]:
            raise InputError(
                f"{root / folder} holds files ({some(unknown, 3)}) but no image that can be read. "
                "Convert them to PNG, or move the folder away if it is no class."
            )
    return f"no images in {some(folders)}" if folders else ""


def folder_name(folder: Path) -> str:
    # Unlike with `resolve`, a link keeps its own name.
    return folder.name if as_url(folder) else Path(os.path.abspath(folder)).name  # noqa: PTH100


def _is_broken_link(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not Path(entry.path).exists()
