"""PyTorch's named tensors, with an account of which have been used."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from jfsl.errors import InputError, some
from jfsl.models.porting.torch_files import read_state_dict
from jfsl.runtime.hashing import digest
from jfsl.storage.files import local_copy

# Classification heads, and what only training reads.
_NOT_NEEDED = re.compile(
    r"(fc|head\.fc|classifier|cls_fn)\.(weight|bias|scale)|.*(_batches_tracked|mask_token)"
)


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    read = safetensors.numpy.load_file if path.suffix == ".safetensors" else read_state_dict
    try:
        return read(local_copy(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"Cannot read the weights in {path}: {error}") from error


class Checkpoint:
    def __init__(self, tensors: Mapping[str, np.ndarray], origin: str) -> None:
        self._tensors = {_current_name(name): tensor for name, tensor in tensors.items()}
        self._origin = origin
        self._taken: dict[str, bytes] = {}

    def take(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._tensors:
            raise InputError(f"{self._origin} lacks the tensor '{name}'.")
        tensor = self._tensors[name].astype(np.float32, copy=False)
        if tensor.shape != shape:
            raise InputError(f"'{name}' in {self._origin} has shape {tensor.shape}, not {shape}.")
        self._taken[name] = digest(tensor)
        return tensor

    def close(self) -> str:
        """Refuses tensors that were left over, and returns an identity of those that were used."""
        left = [n for n in self._tensors if n not in self._taken and not _NOT_NEEDED.fullmatch(n)]
        if left:
            raise InputError(f"{self._origin} is for another network: it also holds {some(left)}.")
        return digest(sorted(self._taken.items())).hex()


def _current_name(name: str) -> str:
    """Drops DataParallel's prefix, and the dot in torchvision's early DenseNet keys."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.", r"\1", name.removeprefix("module."))
