"""Finds an extractor's weights: where the user put them, or on the Hugging Face hub."""

import os
from pathlib import Path

import huggingface_hub

from jfsl.errors import InputError, some
from jfsl.models.checkpoint import Checkpoint

HUB_FILE = "model.safetensors"
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar")


def find_checkpoint(name: str, repository: str, location: str = "") -> Checkpoint:
    """Looks at `location`, else in $JFSL_WEIGHTS, else in the hub's cache, else on the hub."""
    if location:
        path = Path(location).expanduser()
        found = path if path.is_file() else _search(path, name) or _search(path, "model")
        if found is None:
            raise InputError(
                f"There are no weights for {name} at {path}. {_remedy(name, repository)}"
            )
        return Checkpoint.read(found)
    if folder := os.environ.get("JFSL_WEIGHTS"):
        if not Path(folder).expanduser().is_dir():
            raise InputError(f"JFSL_WEIGHTS names {folder}, which is not a folder.")
        if found := _search(Path(folder).expanduser(), name):
            return Checkpoint.read(found)
    path = _download(name, repository)
    try:
        return Checkpoint.read(path)
    except InputError as error:
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise InputError(f"{error}. The download was damaged and is removed; run again.") from error


def _search(folder: Path, name: str) -> Path | None:
    # The second pattern is torchvision's: resnet18-f37072fd.pth.
    patterns = (f"{name}.*", f"{name}-*", f"{name}/{HUB_FILE}", f"{name}.*/{HUB_FILE}")
    for pattern in patterns:
        found = sorted(p for p in folder.glob(pattern) if p.suffix in _SUFFIXES and p.is_file())
        if len(found) > 1:
            raise InputError(f"Several files could be {name}: {some(found)}. Use {name}=FILE.")
        if found:
            return found[0]
    return None


def _download(name: str, repository: str) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(repository, HUB_FILE)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, HUB_FILE))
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
