"""A dataset from a table of paths, labels and perhaps groups."""

import collections
import functools
import os
import re
from pathlib import Path
from typing import Any

from jfsl.data.dataset import Dataset, canonical
from jfsl.data.readers.folders import walk
from jfsl.data.readers.levels import split_in_path, split_named
from jfsl.data.readers.sheets import read_sheet
from jfsl.errors import InputError, some
from jfsl.storage.paths import as_path, as_url

REQUIRED = {
    "path": (
        *("file", "file name", "file path", "image", "image path", "image name", "image id"),
        *("img", "photo", "id"),
    ),
    "label": ("labels", "class", "class name", "category", "target", "species"),
}
OPTIONAL = {"group": ("groups", "group id"), "split": ("splits", "set", "subset", "partition")}


class Finder:
    """Paths start from the table's folder. One that is not there is looked for below it."""

    def __init__(self, table: Path) -> None:
        self._folder = table.parent
        self._below = functools.cache(functools.partial(_by_name, table.parent))

    def matches(self, name: str) -> list[Path]:
        file = as_path(name) if "://" in name or name[:1] == "~" else self._folder / name
        if file.is_file():
            return [file]
        name = name.replace("\\", "/")
        matches = self._below().get(canonical(name.rpartition("/")[2]).casefold(), [])
        ending = "/" + canonical(name).casefold()
        return [match for match in matches if "/" not in name or _ends_with(match, ending)]


def path_cell(file: Path, table: Path) -> str:
    """A relative path, so that the table can move together with the photos."""
    if as_url(file):
        return str(file)
    name = Path(
        os.path.relpath(file.parent.resolve() / file.name, table.parent.resolve())
    ).as_posix()
    if name != name.rstrip() or re.search("[\ud800-\udfff]", name):
        raise InputError(f"A table cannot hold the name {name!a}. Rename that file.")
    return name if re.match(r"[\w.]", name) else f"./{name}"


def clean_label(label: str) -> str:
    return canonical(" ".join(label.split()))


def read_labels(table: Path) -> Dataset:
    finder, problems = Finder(table), collections.defaultdict(list)
    classes: dict[str, dict[str, Path]] = {}
    labelled: dict[Path, str] = {}
    groups: dict[Any, str] = {}
    splits: dict[Path, str] = {}
    for line, row in read_sheet(table, REQUIRED, OPTIONAL):
        name, label = as_typed(row["path"]), clean_label(as_typed(row["label"]))
        if name:
            if len(matches := finder.matches(name)) != 1:
                cause = "Several files match" if matches else "No file matches"
                problems[f"{cause} the path in line"].append(f"{line} ({name})")
                continue
            (file,), name = matches, name.replace("\\", "/")
        if not (name and label):
            problems[f"The {'label' if name else 'path'} is missing in line"].append(str(line))
        elif labelled.setdefault(file, label) != label:
            problems["A file gets a second label in line"].append(f"{line} ({name})")
        else:
            classes.setdefault(label, {})[canonical(name)] = file
            groups |= {file: row["group"]} if row["group"] else {}
            splits |= {file: split_named(row["split"]) or row["split"]} if row["split"] else {}
    spellings = collections.defaultdict(list)
    for label in (label for label in classes if len(label) > 1):
        spellings[" ".join(label.casefold().split())].append(label)
    for alike in (alike for alike in spellings.values() if len(alike) > 1):
        problems["Labels differ only in case or spaces:"].append(" and ".join(map(repr, alike)))
    if problems or not classes:
        causes = " ".join(f"{cause} {some(lines)}." for cause, lines in problems.items())
        advice = " Fill those rows in, or delete them." * any("missing" in c for c in problems)
        raise InputError(f"Cannot use {table}. {causes or 'It lists no images.'}{advice}")
    ordered = {label: dict(sorted(classes[label].items())) for label in sorted(classes)}

    def split_of(label: str, name: str) -> str:
        return splits.get(ordered[label][name], "") if splits else split_in_path(label, name)

    return Dataset(table.stem, ordered, groups=groups, split_of=split_of)


def as_typed(cell: str) -> str:
    """jfsl's own tables put an apostrophe before what a spreadsheet would run."""
    return re.sub(r"^'(?=\s*[=+\-@])", "", cell)


def _ends_with(file: Path, ending: str) -> bool:
    return f"/{canonical(file.as_posix()).casefold()}".endswith(ending)


def _by_name(folder: Path) -> dict[str, list[Path]]:
    """Tables often leave out the images' folder, or their suffix."""
    found = collections.defaultdict(list)
    for parts, files in walk(folder):
        for file in files:
            for name in {file, file.rpartition(".")[0]}:
                found[canonical(name).casefold()].append(folder.joinpath(*parts, file))
    return found
