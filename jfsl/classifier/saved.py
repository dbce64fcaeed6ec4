"""A classifier on disk: one safetensors file, with a JSON header and no code."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath

from jfsl.classifier import embedder
from jfsl.classifier.model import Examples, Model
from jfsl.classifier.review import HeldOut, Review
from jfsl.classifier.similarity import Familiarity
from jfsl.classifier.solver import Solver
from jfsl.data.dataset import BlockSpec
from jfsl.data.features import Block, Features, specs_of
from jfsl.data.prompts import Wording
from jfsl.errors import InputError
from jfsl.learners.registry import LEARNERS, Method, find_method
from jfsl.storage.files import write_bytes
from jfsl.storage.formats import CLASSIFIER

_COLUMNS = ("labels", "groups", "given_groups")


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
        "settings": _plain(model.solver.params) if method.built_in else None,
        "trusted": sorted(model.solver.trusted),
        "with_text": sorted(model.solver.with_text),
        "held_out": model.held_out,
    }
    arrays = {
        "counts": model.counts,
        "shares": model.shares,
        "centroids": model.familiarity.centroids,
        "thresholds": model.familiarity.thresholds,
        **{
            name: np.frombuffer(b"".join(getattr(model, name)), np.uint8).reshape(-1, 16)
            for name in ("example_keys", "example_rows")
        },
        **{_name(place): leaf for place, leaf in jax.tree.leaves_with_path(model.state)},
    }
    if examples := model.examples:
        header["examples"] = {"specs": specs_of(examples.features), "wording": examples.wording}
        arrays |= {f"examples/{name}": getattr(examples, name) for name in _COLUMNS}
        arrays |= {f"examples/{n}": block for n, block in enumerate(examples.features.values())}
    if model.review:
        arrays |= {f"review/{name}": array for name, array in model.review._asdict().items()}
    arrays |= {} if method.built_in else {"probe": _probe(model)}
    write_bytes(path, CLASSIFIER.to_bytes(header, arrays))


def load(path: Path, extractors: object = None, method: object = None) -> Model:
    """Users' own extractors and methods must be passed in: a file never causes an import."""
    with _open(path) as (header, arrays):
        model = _assemble(header, dict(arrays), _method(header, method))
        expected = arrays.get("probe")
    if expected is not None and not np.allclose(
        _probe(model), expected, 0, np.ptp(expected) / 100 + 1e-6
    ):
        raise InputError(
            f"The method does not score as it did when {path} was fitted. Pass the same code, or "
            "fit the classifier again."
        )
    model.load_networks(extractors)
    return model


def _probe(model: Model) -> np.ndarray:
    """Scores of fixed features. They tell whether a user's own method has changed."""
    rng = np.random.RandomState(0)  # NumPy has frozen this one's stream.
    blocks: Any = [rng.rand(4, width).astype(np.float32) for width in model.solver.widths.values()]
    return model.solver.scores(model.state, tuple(blocks))


def class_names(path: Path) -> list[str]:
    with _open(path) as (header, _):
        return list(map(str, header["classes"]))


def _open(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no classifier file at {path}.")
    return CLASSIFIER.open(path)


def _plain(params: Any) -> Any:
    """A named tuple of settings, or one for each block, as JSON."""
    if isinstance(params, dict):
        return {name: _plain(own) for name, own in params.items()}
    return params and params._asdict()


def _with_settings(params: Any, stored: Any) -> Any:
    if stored is None:
        return params
    if isinstance(params, dict):
        return {name: _with_settings(own, stored[name]) for name, own in params.items()}
    return params._replace(**{k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()})


def _method(header: dict[str, Any], given: object) -> Method:
    if header["built_in_method"]:
        return LEARNERS[header["method"]]
    if given is None:
        raise InputError(
            f"This classifier uses the method '{header['method']}', which is not built in. Pass it "
            "with --method, or as method= to load()."
        )
    return find_method(given)


def _assemble(header: dict[str, Any], arrays: dict[str, np.ndarray], method: Method) -> Model:
    kinds = frozenset(header["trusted"]), frozenset(header["with_text"])
    task = method, header["widths"], len(header["classes"]), *kinds
    solver = Solver(*task, _with_settings(Solver(*task).params, header["settings"]))

    def stored(place: KeyPath, expected: jax.ShapeDtypeStruct) -> jax.Array:
        array = arrays[_name(place)]
        # Our heads take their sizes from their arrays, whatever today's settings would give.
        if array.shape != expected.shape and not (method.built_in and array.ndim == expected.ndim):
            raise ValueError(f"{_name(place)} has shape {array.shape}, not {expected.shape}")
        return jax.device_put(array)

    count = int(arrays["counts"].sum())
    # One shot is much quicker to trace, and our states have the same parts at any number.
    shapes = solver.state_shapes(min(count, solver.ways) if method.built_in else count)
    return Model(
        solver,
        jax.tree.map_with_path(stored, shapes),
        np.array(header["classes"], header["class_dtype"]),
        arrays["counts"],
        arrays["shares"],
        Familiarity(arrays["centroids"], arrays["thresholds"]),
        header["held_out"] and HeldOut(*header["held_out"]),
        tuple(key.tobytes() for key in arrays["example_rows"]),
        _examples(header, arrays) if "examples" in header else None,
        Review(*(arrays[f"review/{n}"] for n in Review._fields))
        if "review/rows" in arrays
        else None,
        tuple(embedder.ExtractorRecord(**record) for record in header["extractors"]),
        header["view"],
        tuple(key.tobytes() for key in arrays["example_keys"]),
    )


def _examples(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Examples:
    specs = {name: BlockSpec(*spec) for name, spec in header["examples"]["specs"].items()}
    features = Features(
        {
            name: Block.of(arrays[f"examples/{n}"], specs.get(name))
            for n, name in enumerate(header["widths"])
        }
    )
    labels, groups, given = (arrays[f"examples/{name}"] for name in _COLUMNS)
    return Examples(features, labels, groups, given, Wording(*header["examples"]["wording"]))


def _name(place: KeyPath) -> str:
    return jax.tree_util.keystr(place, simple=True, separator="/")
