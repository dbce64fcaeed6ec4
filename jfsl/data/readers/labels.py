"""A dataset from a table of paths, labels and perhaps groups."""

import collections
import functools
import re
from pathlib import Path
from typing import Any

from jfsl.data.dataset import Dataset, canonical
from jfsl.data.readers.folders import walk
from jfsl.data.readers.sheets import read_sheet
from jfsl.errors import InputError, some
from jfsl.storage.paths import as_path

_REQUIRED = {
    "path": (
        *("file", "file name", "file path", "image", "image path", "image name", "image id"),
        *("img", "photo", "id"),
    ),
    "label": ("labels", "class", "class name", "category", "target", "species"),
}
_OPTIONAL = {"group": ("groups", "group id")}


def read_labels(table: Path) -> Dataset:
    """Paths start from the table's folder. One that is not there is looked for below it."""
    folder, problems = table.parent, collections.defaultdict(list)
    below = functools.cache(functools.partial(_by_name, folder))
    classes: dict[str, dict[str, Path]] = {}
    labelled: dict[Path, str] = {}
    groups: dict[Any, str] = {}
    for line, row in read_sheet(table, _REQUIRED, _OPTIONAL):
        name, label = (_as_typed(row[column]) for column in _REQUIRED)
        label = canonical(" ".join(label.split()))
        file = as_path(name) if "://" in name or name[:1] == "~" else folder / name
        if name and not file.is_file():
            name = name.replace("\\", "/")
            matches = below().get(canonical(name.rpartition("/")[2]).casefold(), [])
            ending = "/" + canonical(name).casefold()
            matches = [m for m in matches if "/" not in name or _ends_with(m, ending)]
            if len(matches) != 1:
                cause = "Several files match" if matches else "No file matches"
                problems[f"{cause} the path in line"].append(f"{line} ({name})")
                continue
            (file,) = matches
        if not (name and label):
            problems[f"The {'label' if name else 'path'} is missing in line"].append(str(line))
        elif labelled.setdefault(file, label) != label:
            problems["A file gets a second label in line"].append(f"{line} ({name})")
        else:
            classes.setdefault(label, {})[canonical(name)] = file
            groups |= {file: row["group"]} if row["group"] else {}
    spellings = collections.defaultdict(list)
    for label in (label for label in classes if len(label) > 1):
        spellings[" ".join(label.casefold().split())].append(label)
    for alike in (alike for alike in spellings.values() if len(alike) > 1):
        problems["Labels differ only in case or spaces:"].append(" and ".join(map(repr, alike)))
    if problems or not classes:
        causes = " ".join(f"{cause} {some(lines)}." for cause, lines in problems.items())
        raise InputError(f"Cannot use {table}. {causes or 'It lists no images.'}")
    ordered = {label: dict(sorted(classes[label].items())) for label in sorted(classes)}
    return Dataset(table.stem, ordered, groups=groups)


def _as_typed(cell: str) -> str:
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
