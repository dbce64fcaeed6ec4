"""A classifier on disk: one safetensors file, with a JSON header and no code."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jfsl.errors import InputError
from jfsl.learners.methods import METHODS, Method, find_method
from jfsl.prediction import embedder
from jfsl.prediction.likeness import Familiarity
from jfsl.prediction.model import Model
from jfsl.prediction.solver import Solver
from jfsl.storage import atomic_write

FORMAT_VERSION = 1
_HEADER = "jfsl.classifier"


def save(model: Model, path: Path) -> None:
    method = model.solver.method
    classes = [c.item() if isinstance(c, np.generic) else c for c in model.classes.tolist()]
    if not all(isinstance(label, str | int | float) for label in classes):
        raise InputError(f"Only text and numbers can be saved as labels, not {classes[0]!r}.")
    header = {
        "version": FORMAT_VERSION,
        "method": method.name,
        "built_in_method": method.built_in,
        "widths": model.solver.widths,
        "classes": classes,
        "class_dtype": model.classes.dtype.str,
        "extractors": [record._asdict() for record in model.extractors],
        "view": model.view,
        "threshold": model.familiarity.threshold,
    }
    arrays = {
        "counts": model.counts,
        "shares": model.shares,
        "centroids": model.familiarity.centroids,
        "example_keys": np.frombuffer(b"".join(model.example_keys), np.uint8).reshape(-1, 16),
        **{_name(place): leaf for place, leaf in jax.tree.leaves_with_path(model.state)},
    }
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(arrays, {_HEADER: json.dumps(header)}))


def load(path: Path, extractors: Any = None, method: Any = None) -> Model:
    """Users' own extractors and methods must be passed in: a file never causes an import."""
    if not path.is_file():
        raise InputError(f"There is no classifier file at {path}.")
    try:
        header = _read_header(path)
        if header["version"] > FORMAT_VERSION:
            raise InputError(f"{path} has format {header['version']}, from a later jfsl. Upgrade.")
        model = _assemble(header, safetensors.numpy.load_file(path), _method(header, method))
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a jfsl classifier, or is damaged: {error}") from error
    if model.extractors:
        model.networks = embedder.reload(model.extractors, model.view, extractors)
    return model


def is_classifier(path: Path) -> bool:
    try:
        return bool(_read_header(path))
    except (safetensors.SafetensorError, OSError, KeyError, ValueError):
        return False


def _read_header(path: Path) -> Any:
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads((file.metadata() or {})[_HEADER])


def _method(header: dict[str, Any], given: Any) -> Method:
    if header["built_in_method"]:
        return METHODS[header["method"]]
    if given is None:
        raise InputError(
            f"This classifier uses the method '{header['method']}', which is not built in. Pass it "
            "with --method, or as method= to load()."
        )
    return find_method(given)


def _assemble(header: dict[str, Any], arrays: dict[str, np.ndarray], method: Method) -> Model:
    solver = Solver(method, header["widths"], len(header["classes"]))

    def stored(place: Any, expected: Any) -> jax.Array:
        array = arrays[_name(place)]
        if array.shape != expected.shape:
            raise ValueError(f"{_name(place)} has shape {array.shape}, not {expected.shape}")
        return jax.device_put(array)

    return Model(
        solver,
        jax.tree.map_with_path(stored, solver.state_shapes(int(arrays["counts"].sum()))),
        np.array(header["classes"], header["class_dtype"]),
        arrays["counts"],
        arrays["shares"],
        Familiarity(arrays["centroids"], header["threshold"]),
        tuple(embedder.ExtractorRecord(**record) for record in header["extractors"]),
        header["view"],
        tuple(key.tobytes() for key in arrays["example_keys"]),
    )


def _name(place: Any) -> str:
    return jax.tree_util.keystr(place, simple=True, separator="/")
