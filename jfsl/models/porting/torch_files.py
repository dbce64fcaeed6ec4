"""Reads what `torch.save` writes, without PyTorch and without running code from the file."""

import collections
import dataclasses
import io
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

_DTYPES: dict[str, Any] = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
_NOTES = ("numpy.core.multiarray.scalar", "numpy.dtype", "_codecs.encode", "argparse.Namespace")
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C


@dataclasses.dataclass
class _Tensor:
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, values: np.ndarray) -> np.ndarray:
        # Unlike as_strided, this constructor checks that the view stays inside its buffer.
        strides = [stride * values.itemsize for stride in self.strides]
        return np.ndarray(self.shape, values.dtype, values, self.offset * values.itemsize, strides)


class _Parameter:
    """Early releases pass a parameter's tensor to its constructor, or first in its state."""

    def __init__(self, data: Any = None, *rest: Any) -> None:
        self.data = data

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple) and isinstance(state[0], _Tensor):
            self.data = state[0]


class _Note:
    """Stands for what training scripts save beside the tensors, and keeps none of it."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    """Builds dictionaries and tensor descriptions, and refuses everything else."""

    def __init__(self, file: IO[bytes], tensors: dict[str, _Tensor] | None = None) -> None:
        super().__init__(file, encoding="latin1")
        self.dtypes: dict[str, np.dtype] = {}
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _Tensor(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch.nn.parameter", "Parameter":
                return _Parameter
            case "torch" | "torch.cuda", _ if name.replace("Tensor", "Storage") in _DTYPES:
                return name
            case _ if f"{module}.{name}".replace("._core", ".core") in _NOTES:
                return _Note
        raise ValueError(f"it would run {module}.{name}; save only the model's state_dict()")

    def persistent_load(self, reference: Any) -> Any:
        if self._tensors is not None:
            return self._tensors[str(reference)]
        _, storage_type, key, *_ = reference
        self.dtypes[key] = np.dtype(_DTYPES[storage_type])
        return str(key)


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        start = file.read(262)
    read = (
        _read_zip if start[:2] == b"PK" else _read_tar if start[257:] == b"ustar" else _read_stream
    )
    content, storages = read(path)
    content = content.get("state_dict", content.get("model", content))
    tensors = {k: v.data if isinstance(v, _Parameter) else v for k, v in content.items()}
    return {k: v.view(storages[v.storage]) for k, v in tensors.items() if isinstance(v, _Tensor)}


def _read_zip(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        unpickler = _Unpickler(archive.open(f"{root}/data.pkl"))
        return unpickler.load(), {
            key: np.frombuffer(archive.read(f"{root}/data/{key}"), dtype)
            for key, dtype in unpickler.dtypes.items()
        }


def _read_stream(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """The format before PyTorch 1.6: five pickles, then each storage behind its length."""
    with path.open("rb") as file:
        if _Unpickler(file).load() != _STREAM_MAGIC:
            raise ValueError("it is not a PyTorch checkpoint")
        for _header in ("protocol version", "system information"):
            _Unpickler(file).load()
        unpickler = _Unpickler(file)
        content, storages = unpickler.load(), {}
        for key in _Unpickler(file).load():
            storages[key] = _read_storage(file, unpickler.dtypes[key])
        return content, storages


def _read_tar(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """The first format: storages, tensors and the object are three members of an archive."""
    with tarfile.open(path, "r:") as archive:
        members: Any = (archive.extractfile(name) for name in ("storages", "tensors", "pickle"))
        values, layouts, content = (io.BytesIO(member.read()) for member in members)
    storages, tensors = {}, {}
    for _ in range(_Unpickler(values).load()):
        key, _, kind = _Unpickler(values).load()
        storages[str(key)] = _read_storage(values, np.dtype(_DTYPES[kind]))
    for key, whole, offset, count in _Unpickler(values).load():
        storages[str(key)] = storages[str(whole)][offset : offset + count]
    for _ in range(_Unpickler(layouts).load()):
        key, storage, _ = _Unpickler(layouts).load()
        (axes,) = struct.unpack("<i4x", layouts.read(8))
        *sizes, offset = struct.unpack(f"<{2 * axes + 1}q", layouts.read(16 * axes + 8))
        tensors[str(key)] = _Tensor(str(storage), offset, tuple(sizes[:axes]), tuple(sizes[axes:]))
    return _Unpickler(content, tensors).load(), storages


def _read_storage(file: IO[bytes], dtype: np.dtype) -> np.ndarray:
    count = int.from_bytes(file.read(8), "little")
    return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
