"""A classifier as one ONNX file: the resizing, the networks and the head."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx_ir.passes.common
from jaxtyping import Array
from PIL import Image

from jfsl.classifier import onnx_views
from jfsl.classifier.model import Model
from jfsl.data import examples
from jfsl.data.examples import ImageSource
from jfsl.data.images import View
from jfsl.errors import InputError, located
from jfsl.features.extraction import features_of, identify_all
from jfsl.learners.ridge import compress
from jfsl.runtime import devices
from jfsl.storage.files import write_bytes

# ONNX Runtime would otherwise report its use to its makers, from its import on.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

OPSET = 21
_PRODUCER = "jfsl"
# No device's own kernels, such as Winograd's, and no 16 bits.
_PORTABLE = devices.Target("onnx", "", "float32")
_MAX_BYTES = 2**31 - 2**24  # Protocol Buffers end at 2 GiB.
_TOLERANCE = 0.02  # Of a probability. Rounding moves a few pixels by one level.
_CHECKED_SIZES = ((224, 224), (32, 32), (61, 300), (640, 427), (1201, 1600), (500, 140))


class Checked(NamedTuple):
    images: int
    agreeing: int
    difference: float  # The largest between two probabilities.


def export(model: Model, path: Path, photos: Sequence[ImageSource] = ()) -> Checked:
    """Writes nothing unless ONNX Runtime agrees with jfsl, on synthetic images and these photos."""
    if not model.networks:
        raise InputError(
            "This classifier was fitted on stored features, so it has no network to export."
        )
    for network in model.networks:
        onnx_views.check(network.view, network.name)
        if network.name.startswith("timm:"):
            raise InputError(
                f"{network.name} runs in PyTorch, and cannot be exported. Fit with a preset."
            )
    identify_all(photos)
    content = _graph(model).SerializeToString()
    checked = _check(model, content, photos)
    write_bytes(path, content)
    return checked


def is_exported(path: Path) -> bool:
    with path.open("rb") as file:  # The producer's name follows the version of the format.
        return file.read(8)[2:] == onnx.ModelProto(producer_name=_PRODUCER).SerializeToString()


def _graph(model: Model) -> onnx.ModelProto:
    views = list(dict.fromkeys(network.view for network in model.networks))
    graph = (converted := _converted(model, views)).graph
    resizing = onnx_views.Resizing("image")
    for view, pixels in zip(views, graph.input, strict=True):
        resizing.add(view, pixels.name)
    nodes = [*resizing.nodes, *graph.node]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    graph.input.append(
        onnx.helper.make_tensor_value_info(
            "image", onnx.TensorProto.UINT8, [1, "height", "width", 3]
        )
    )
    converted.producer_name, converted.producer_version = _PRODUCER, ""
    classes = [c.item() if isinstance(c, np.generic) else c for c in model.classes.tolist()]
    onnx.helper.set_model_props(converted, {"classes": json.dumps(classes, default=str)})
    return converted


def _converted(model: Model, views: Sequence[View]) -> onnx.ModelProto:
    """From each view's pixels on. The converter patches JAX as it traces, so it gets a jaxpr."""
    shapes = [jax.ShapeDtypeStruct((1, view.size, view.size, 3), np.float32) for view in views]
    with devices.targeting(_PORTABLE), jax.default_matmul_precision("float32"):
        programs = dict.fromkeys(network.program for network in model.networks)
        loaded = {program: program.bundle.load() for program in programs}

        def classify(*pixels: Array) -> tuple[Array, Array]:
            seen = {n.program: pixels[views.index(n.view)].astype(np.uint8) for n in model.networks}
            outputs = {program: loaded[program].embed(own) for program, own in seen.items()}
            return _head(model, tuple(outputs[n.program][n.output] for n in model.networks))

        traced = jax.make_jaxpr(classify)(*shapes)
    if (size := sum(constant.nbytes for constant in traced.consts)) > _MAX_BYTES:
        raise InputError(
            f"The weights take {size / 1e9:.1f} GB, and one ONNX file holds 2.1. Fit with "
            "smaller extractors."
        )
    import jax2onnx  # It takes seconds, which a refusal should not wait for.

    try:
        converted = jax2onnx.to_onnx(
            lambda *pixels: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *pixels),
            shapes,
            model_name="classifier",
            opset=OPSET,
            output_names=["probabilities", "unfamiliar"],
        )
    except Exception as error:
        raise InputError(
            f"{_parts(model)} cannot be converted to ONNX. {located(error)}"
        ) from error
    # ONNX Runtime warns of each constant that the converter has left unused.
    pruned = onnx_ir.passes.common.RemoveUnusedNodesPass()(onnx_ir.from_proto(converted))
    return onnx_ir.to_proto(pruned.model)


def _head(model: Model, blocks: Any) -> tuple[Array, Array]:
    chances = jax.nn.softmax(model.solver.score(blocks, model.state))
    points = jnp.hstack(
        [
            compress(block) * float(share) ** 0.5
            for block, share in zip(blocks, model.shares, strict=True)
        ]
    )
    unlike = jnp.asarray(model.familiarity.unfamiliar(points))  # type: ignore[arg-type]
    return chances, unlike & jnp.asarray(model.counts > 0)[chances.argmax(1)]


def _check(model: Model, content: bytes, photos: Sequence[ImageSource]) -> Checked:
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no other base.
        raise InputError(f"ONNX Runtime cannot run {_parts(model)}: {error}") from error

    def both(source: ImageSource) -> tuple[np.ndarray, np.ndarray]:
        # A file is decoded in full here, as the program that runs the export would.
        pixels = np.asarray(examples.decode(source, examples.load(source), None))
        blocks = model.blocks_of(features_of(model.networks, [source], cache_arrays=False))
        return session.run(None, {"image": pixels[None]})[0][0], model.probabilities(blocks)[0]

    theirs, ours = np.stack([both(source) for source in (*_synthetic(), *photos)], axis=1)
    differences, agree = np.abs(theirs - ours).max(1), theirs.argmax(1) == ours.argmax(1)
    own = len(_CHECKED_SIZES)
    tolerance = _TOLERANCE * (5 if devices.mixed_precision() else 1)
    # A near tie may fall either way.
    wrong = ~agree[own:] & (differences[own:] > tolerance)
    if not differences[:own].max() <= tolerance or wrong.sum() > 0.01 * len(photos):
        raise InputError(
            f"The export of {_parts(model)} does not agree with predict: probabilities differ by "
            f"up to {differences.max():.2f}, and {np.sum(~agree):,} label(s) differ. Nothing was "
            "written."
        )
    return Checked(len(agree), int(agree.sum()), float(differences.max()))


def _synthetic() -> Iterator[np.ndarray]:
    """Smooth shapes under grain, in sizes that are both enlarged and shrunk."""
    rng = np.random.default_rng(0)
    for size in _CHECKED_SIZES:
        shapes = Image.fromarray(rng.integers(0, 230, (5, 6, 3), np.uint8)).resize(size)
        yield np.asarray(shapes) + rng.integers(0, 24, (*size[::-1], 3), np.uint8)


def _parts(model: Model) -> str:
    return f"{model.solver.method.name} on {', '.join(model.solver.widths)}"
