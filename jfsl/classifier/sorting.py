"""Copies or links photos into a folder per class. It never moves, changes or replaces a file."""

import collections
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from jfsl.classifier.labelling import Prediction
from jfsl.data.dataset import canonical
from jfsl.data.readers.folders import walk
from jfsl.errors import InputError
from jfsl.features.identity import identify
from jfsl.storage.files import copy_file
from jfsl.storage.paths import as_path, as_url

REVIEW = "review"
_NAME_BYTES = 200  # File systems allow 255, and a number may follow.
# What some file system takes for a path or refuses, and the dots that hide a folder or lead up.
_UNSAFE = re.compile(
    r'[/\\:*?"<>|\x00-\x1f]|^[. ]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.I
)


class Sorted(NamedTuple):
    added: int
    already: int  # Those that were in the folder before, and stay where they are.
    elsewhere: int  # Those among them that would now go to another class.


class Sorter:
    """Its checks come before any photo is read."""

    def __init__(self, folder: Path, classes: Sequence[str], paths: Iterable[Path]) -> None:
        self.folder, self._real = folder, folder.resolve()
        *names, self.review = _folder_names([*classes, REVIEW])
        self._names = dict(zip(classes, names, strict=True))
        for path in paths:
            if path.resolve().is_relative_to(self._real):
                raise InputError(f"{path} is inside {folder}. Sort into another folder.")
        for own in (folder / name for name in (*names, self.review)):
            if own.is_symlink() or (own.exists() and not own.is_dir()):
                raise InputError(
                    f"{own} is a file or a link. Move it, or sort into another folder."
                )

    def outside(self, files: Sequence[Any]) -> list[Any]:
        """If the folder lies in the pile, an earlier run's copies are not new photos."""
        inside = {
            parent: not as_url(parent) and parent.resolve().is_relative_to(self._real)
            for parent in {file.parent for file in files}
        }
        return [file for file in files if not inside[file.parent]]

    def sort(self, predictions: Sequence[Prediction], link: bool) -> Sorted:
        """A photo that is anywhere in the folder stays there, since the user may have moved it."""
        present, new, elsewhere = self._present(), [], 0
        photos = [photo for photo in predictions if not photo.error]
        for photo in photos:
            name = self.review if photo.review else self._names[photo.best[0][0]]
            if places := present[photo.key]:
                elsewhere += places.pop(places.index(name) if name in places else 0) != name
            else:
                new.append((as_path(photo.path), self.folder / name))
        taken: collections.Counter[Path] = collections.Counter()
        for source, folder in tqdm(new, "Sorting", unit="photo", delay=1, leave=False):
            folder.mkdir(parents=True, exist_ok=True)
            target = _free_name(folder / source.name, taken)
            if link and not as_url(source):
                target.symlink_to(source.resolve())
            else:
                copy_file(source, target)
                if not as_url(source):
                    os.utime(target, (source.stat().st_mtime,) * 2)
        return Sorted(len(new), len(photos) - len(new), elsewhere)

    def _present(self) -> dict[Any, list[str]]:
        tree = walk(self.folder) if self.folder.exists() else ()
        files = [(parts, name) for parts, names in tree for name in names]
        keys = identify([self.folder.joinpath(*parts, name) for parts, name in files])
        present = collections.defaultdict(list)
        for key, (parts, _) in zip(keys, files, strict=True):
            present[key].append("/".join(parts))
        return present


def _folder_names(classes: Sequence[str]) -> list[str]:
    """They also differ where a file system ignores case. A class with a plain name keeps it."""
    safe = [_shortened(_UNSAFE.sub("_", canonical(name)) or "_").rstrip(". ") for name in classes]
    names, used = list(safe), set()
    for place in sorted(range(len(safe)), key=lambda place: safe[place] != classes[place]):
        numbered = (f"{safe[place]}-{number}" for number in itertools.count(2))
        names[place] = next(
            n for n in itertools.chain([safe[place]], numbered) if n.casefold() not in used
        )
        used.add(names[place].casefold())
    return names


def _free_name(wanted: Path, taken: collections.Counter[Path]) -> Path:
    stem = _shortened(wanted.stem.lstrip(".") or "_")
    while True:
        taken[wanted] += 1
        number = f"-{taken[wanted]}" * (taken[wanted] > 1)
        if not os.path.lexists(target := wanted.with_name(f"{stem}{number}{wanted.suffix}")):
            return target


def _shortened(name: str) -> str:
    while len(os.fsencode(name)) > _NAME_BYTES:
        name = name[: min(len(name) - 1, _NAME_BYTES)]
    return name
