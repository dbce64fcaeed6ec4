"""Finds an extractor's weights: where the user put them, or on the Hugging Face hub."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from jfsl.errors import InputError, some
from jfsl.models.porting.checkpoint import Checkpoint, read_tensors
from jfsl.storage.files import write_bytes
from jfsl.storage.paths import as_path, default_data_dir

HUB_FILE = "model.safetensors"
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar")
_PROBE_SECONDS = 5
_PINNED_ON = datetime.datetime(2027, 1, 1, tzinfo=datetime.UTC)


class Repository(NamedTuple):
    name: str  # On the Hugging Face hub.
    commit: str = ""  # If empty, it is the last one before `_PINNED_ON`.

    def revision(self, ask: bool) -> str:
        """The commit, or nothing if only the hub knows it and it may not be asked."""
        record = default_data_dir() / ".revisions" / self.name
        if self.commit or record.exists():
            return self.commit or record.read_text()
        if not ask:
            return ""
        history = huggingface_hub.list_repo_commits(self.name)
        commit = next(each.commit_id for each in history if each.created_at < _PINNED_ON)
        with contextlib.suppress(OSError):
            write_bytes(record, commit.encode())
        return commit


def locate(name: str, repository: Repository, location: str = "") -> Path | None:
    """Looks at `location`, else in $JFSL_WEIGHTS, else in the hub's cache, with no request."""
    if location:
        path = as_path(location)
        found = path if path.is_file() else search(path, name) or search(path, "model")
        if found is None:
            raise InputError(
                f"There are no weights for {name} at {path}. {_remedy(name, repository)}"
            )
        return found
    if folder := os.environ.get("JFSL_WEIGHTS"):
        if not as_path(folder).is_dir():
            raise InputError(f"JFSL_WEIGHTS names {folder}, which is not a folder.")
        if found := search(as_path(folder), name):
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


def check_available(name: str, repository: Repository, location: str = "") -> None:
    """Asks the hub once if need be. A download would retry for minutes before it gave up."""
    if not locate(name, repository, location):
        with _from_hub(name, repository):
            url = huggingface_hub.hf_hub_url(
                repository.name, HUB_FILE, revision=repository.commit or None
            )
            huggingface_hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)


def find_checkpoint(name: str, repository: Repository, location: str = "") -> Checkpoint:
    path = locate(name, repository, location)
    if path is None:
        with _from_hub(name, repository):
            path = Path(
                huggingface_hub.hf_hub_download(
                    repository.name, HUB_FILE, revision=repository.revision(ask=True)
                )
            )
    try:
        return Checkpoint(read_tensors(path), str(path))
    except InputError as error:
        if not path.is_relative_to(huggingface_hub.constants.HF_HUB_CACHE):
            raise
        # Other programs share that cache, and the fault may well be ours or the machine's.
        raise InputError(
            f"{error}. If the download is damaged, replace it with: hf download {repository.name} "
            f"{HUB_FILE} --revision {path.parent.name} --force-download"
        ) from error


def _in_hub_cache(repository: Repository) -> Path | None:
    if not (revision := repository.revision(ask=False)):
        return None
    cached = huggingface_hub.try_to_load_from_cache(repository.name, HUB_FILE, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


@contextlib.contextmanager
def _from_hub(name: str, repository: Repository) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot download {name} ({cause}). {_remedy(name, repository)}"
        ) from error


def _remedy(name: str, repository: Repository) -> str:
    return (
        f"Fetch {HUB_FILE} from https://huggingface.co/{repository.name}, then give the extractor "
        f"as {name}=FILE, or save it as {name}.safetensors in a folder named by JFSL_WEIGHTS."
    )
