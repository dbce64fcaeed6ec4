"""Finds an extractor's weights: where the user put them, or on the Hugging Face hub."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub

from jfsl import storage
from jfsl.errors import InputError, some
from jfsl.models.checkpoint import Checkpoint, read_tensors

HUB_FILE = "model.safetensors"
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar")
_PROBE_SECONDS = 5


def locate(name: str, repository: str, location: str = "") -> Path | None:
    """Looks at `location`, else in $JFSL_WEIGHTS, else in the hub's cache, with no request."""
    if location:
        path = storage.as_path(location)
        found = path if path.is_file() else search(path, name) or search(path, "model")
        if found is None:
            raise InputError(
                f"There are no weights for {name} at {path}. {_remedy(name, repository)}"
            )
        return found
    if folder := os.environ.get("JFSL_WEIGHTS"):
        if not storage.as_path(folder).is_dir():
            raise InputError(f"JFSL_WEIGHTS names {folder}, which is not a folder.")
        if found := search(storage.as_path(folder), name):
            return found
    return _in_hub_cache(repository)


def search(folder: Path, name: str) -> Path | None:
    # The second pattern is torchvision's: resnet18-f37072fd.pth.
    patterns = (f"{name}.*", f"{name}-*", f"{name}/{HUB_FILE}", f"{name}.*/{HUB_FILE}")
    for pattern in patterns:
        found = sorted(p for p in folder.glob(pattern) if p.suffix in _SUFFIXES and p.is_file())
        if len(found) > 1:
            raise InputError(f"Several files could be {name}: {some(found)}. Use {name}=FILE.")
        if found:
            return found[0]
    return None


def check_available(name: str, repository: str, location: str = "") -> None:
    """Asks the hub once if need be. A download would retry for minutes before it gave up."""
    if not locate(name, repository, location):
        with _from_hub(name, repository):
            url = huggingface_hub.hf_hub_url(repository, HUB_FILE)
            huggingface_hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)


def find_checkpoint(name: str, repository: str, location: str = "") -> Checkpoint:
    path = locate(name, repository, location)
    if path is None:
        with _from_hub(name, repository):
            path = Path(huggingface_hub.hf_hub_download(repository, HUB_FILE))
    try:
        return Checkpoint(read_tensors(path), str(path))
    except InputError as error:
        if path != _in_hub_cache(repository):
            raise
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise InputError(f"{error}. The download was damaged and is removed; run again.") from error


def _in_hub_cache(repository: str) -> Path | None:
    cached = huggingface_hub.try_to_load_from_cache(repository, HUB_FILE)
    return Path(cached) if isinstance(cached, str) else None


@contextlib.contextmanager
def _from_hub(name: str, repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot download {name} ({cause}). {_remedy(name, repository)}"
        ) from error


def _remedy(name: str, repository: str) -> str:
    return (
        f"Fetch {HUB_FILE} from https://huggingface.co/{repository}, then give the extractor as "
        f"{name}=FILE, or save it as {name}.safetensors in a folder named by JFSL_WEIGHTS."
    )
