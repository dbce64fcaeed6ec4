"""PyTorch's named tensors, with an account of which have been used."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors

from jfsl.errors import InputError, some
from jfsl.models.porting.torch_files import read_state_dict
from jfsl.runtime.hashing import digest
from jfsl.storage.files import local_copy
from jfsl.storage.formats import Tensors

# Classification heads, what only training reads, and the text tower, which is loaded apart.
_NOT_NEEDED = re.compile(
    r"(fc|head\.fc|\w*classifier|cls_fn|pooler\.dense)\.(weight|bias|scale)"
    r"|.*(_batches_tracked|mask_token|position_ids)|(text_|logit_).*"
)
# What DataParallel, or a model with a head or two towers, puts before its backbone's names.
_PREFIX = re.compile(r"^(module|model|vision_model|vit|deit|dinov[23]\w*)\.")


def read_tensors(path: Path) -> Mapping[str, np.ndarray]:
    """A safetensors file is read only as far as it is used."""
    try:
        if path.suffix == ".safetensors":
            return Tensors(safetensors.safe_open(local_copy(path), "numpy"))
        return read_state_dict(local_copy(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"Cannot read the weights in {path}: {error}") from error


class Checkpoint:
    def __init__(self, tensors: Mapping[str, np.ndarray], origin: str, prefix: str = "") -> None:
        self._tensors, self._origin = tensors, origin
        self._names = {_current_name(name): name for name in tensors}
        self._names |= {
            n.removeprefix(prefix): n for n in tensors if prefix and n.startswith(prefix)
        }
        self._taken: dict[str, bytes] = {}

    def under(self, prefix: str) -> "Checkpoint":
        """The same tensors, of which those with this prefix take the others' names."""
        return Checkpoint(self._tensors, self._origin, prefix)

    def take(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._names:
            raise InputError(f"{self._origin} lacks the tensor '{name}'.")
        tensor = self._tensors[self._names[name]].astype(np.float32, copy=False)
        if tensor.shape != shape:
            raise InputError(f"'{name}' in {self._origin} has shape {tensor.shape}, not {shape}.")
        self._taken[name] = digest(tensor)
        return tensor

    def close(self) -> str:
        """Refuses tensors that were left over, and returns an identity of those that were used."""
        left = [n for n in self._names if n not in self._taken and not _NOT_NEEDED.fullmatch(n)]
        if left:
            raise InputError(f"{self._origin} is for another network: it also holds {some(left)}.")
        return digest(sorted(self._taken.items())).hex()


def _current_name(name: str) -> str:
    """Drops a prefix, and the dot in torchvision's early DenseNet keys."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.", r"\1", _PREFIX.sub("", name))
