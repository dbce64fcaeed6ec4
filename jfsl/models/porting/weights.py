"""Finds an extractor's weights: where the user put them, or on the Hugging Face hub."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import huggingface_hub.constants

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
    return cached(repository, HUB_FILE)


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


def bytes_to_download(name: str, repository: Repository, location: str = "") -> int:
    return 0 if locate(name, repository, location) else size(name, repository, HUB_FILE)


def size(name: str, repository: Repository, file: str) -> int:
    """Asks the hub once. A download would retry for minutes before it gave up."""
    with _from_hub(name, repository, file):
        url = huggingface_hub.hf_hub_url(repository.name, file, revision=repository.commit or None)
        return huggingface_hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS).size or 1


def download(name: str, repository: Repository, file: str) -> Path:
    size(name, repository, file)
    with _from_hub(name, repository, file):
        revision = repository.revision(ask=True)
        return Path(huggingface_hub.hf_hub_download(repository.name, file, revision=revision))


def find_checkpoint(name: str, repository: Repository, location: str = "") -> Checkpoint:
    path = locate(name, repository, location) or download(name, repository, HUB_FILE)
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


def cached(repository: Repository, file: str) -> Path | None:
    if not (revision := repository.revision(ask=False)):
        return None
    found = huggingface_hub.try_to_load_from_cache(repository.name, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


@contextlib.contextmanager
def _from_hub(name: str, repository: Repository, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        remedy = _remedy(name, repository, file)
        raise InputError(f"Cannot download {name} ({cause}). {remedy}") from error


def _remedy(name: str, repository: Repository, file: str = HUB_FILE) -> str:
    page = f"https://huggingface.co/{repository.name}"
    if file != HUB_FILE or ":" in name:
        return f"Fetch its files from {page}, then give the extractor as {name}=FOLDER."
    return (
        f"Fetch {HUB_FILE} from {page}, then give the extractor as {name}=FILE, or save it as "
        f"{name}.safetensors in a folder named by JFSL_WEIGHTS."
    )
