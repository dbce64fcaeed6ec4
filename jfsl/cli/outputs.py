"""Checks where a command will write, before it starts work."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from jfsl.errors import InputError
from jfsl.storage.paths import as_url


def check_output(path: Path | None, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """An earlier output may be replaced. Anything else at that path is the user's."""
    if path is None:
        return
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_ours(path))):
        raise InputError(f"{path} exists and is not {kind} from jfsl. Choose another name.")
    if not as_url(path):
        _check_writable(path)


def check_folder(folder: Path | None) -> None:
    if folder and folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    if folder:
        _check_writable(folder / "photos")


def _check_writable(path: Path) -> None:
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def starts_with(prefix: str) -> Callable[[Path], bool]:
    def check(path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(len(prefix)) == prefix

    return check
