"""A classifier on disk: one safetensors file, with a JSON header and no code."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from jfsl.errors import InputError
from jfsl.formats import Format, LaterFormat
from jfsl.learners.methods import METHODS, Method, find_method
from jfsl.prediction import embedder
from jfsl.prediction.likeness import Familiarity
from jfsl.prediction.model import Model
from jfsl.prediction.solver import Solver
from jfsl.storage import write_bytes

FORMAT = Format("classifier", 1)


def save(model: Model, path: Path) -> None:
    method = model.solver.method
    classes = [c.item() if isinstance(c, np.generic) else c for c in model.classes.tolist()]
    if not all(isinstance(label, str | int | float) for label in classes):
        raise InputError(f"Only text and numbers can be saved as labels, not {classes[0]!r}.")
    header = {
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
    write_bytes(path, FORMAT.to_bytes(header, arrays))


def load(path: Path, extractors: Any = None, method: Any = None) -> Model:
    """Users' own extractors and methods must be passed in: a file never causes an import."""
    if not path.is_file():
        raise InputError(f"There is no classifier file at {path}.")
    with FORMAT.open(path) as (header, file):
        arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        model = _assemble(header, arrays, _method(header, method))
    if model.extractors:
        model.networks = embedder.reload(model.extractors, model.view, extractors)
    return model


def is_classifier(path: Path) -> bool:
    try:
        with FORMAT.open(path):
            return True
    except (InputError, OSError) as error:
        return isinstance(error, LaterFormat)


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
