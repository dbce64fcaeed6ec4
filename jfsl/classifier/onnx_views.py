"""A `View` as ONNX operators, for images of any size. JAX cannot trace such a resize."""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from jfsl.data.images import View
from jfsl.errors import InputError

# Pillow's filters. It widens them to shrink, and leaves out what lies past the edge.
_FILTERS: dict[int, dict[str, Any]] = {
    2: {"mode": "linear"},
    3: {"mode": "cubic", "cubic_coeff_a": -0.5},
}
_PILLOW = {"antialias": 1, "exclude_outside": 1}
_ALIGNED = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}


def check(view: View, name: str) -> None:
    if view.resample not in _FILTERS or view.size > (view.resize or view.size):
        raise InputError(
            f"{name} cannot be exported: its view must be bilinear or bicubic, and crop no more "
            "than it has resized."
        )


class Resizing:
    """Collects the nodes that turn one uint8 image into each view's pixels, as float32."""

    def __init__(self, image: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._numbers = itertools.count()
        # ONNX Runtime resizes with the channels first.
        self._planes = self._node(
            "Cast", self._node("Transpose", image, perm=[0, 3, 1, 2]), to=TensorProto.FLOAT
        )
        self._sides = self._node("Shape", image, start=1, end=3)

    def add(self, view: View, output: str) -> None:
        square = self._constant([view.size] * 2)
        if view.resize is None and view.aligned:
            pixels = self._resized(self._planes, square, _ALIGNED)
        elif view.resize is None:
            pixels = self._as_pillow(square, view)
        else:
            sides = square if view.squeezed else self._sides
            longer = self._node("Mul", sides, self._constant(view.resize))
            scaled = self._node("Div", longer, self._node("ReduceMin", sides))
            margins = self._node("Cast", self._node("Sub", scaled, square), to=TensorProto.FLOAT)
            halves = self._node("Mul", margins, self._constant(0.5))
            starts = self._node(
                "Cast",
                self._node("Floor" if view.rounds_down else "Round", halves),
                to=TensorProto.INT64,
            )
            box = starts, self._node("Add", starts, square), self._constant([2, 3])
            pixels = self._node("Slice", self._as_pillow(scaled, view), *box)
        self.nodes.append(helper.make_node("Transpose", [pixels], [output], perm=[0, 2, 3, 1]))

    def _as_pillow(self, sides: str, view: View) -> str:
        """Along the rows and then the columns, with 8 bits in between."""
        only_width = self._node("Where", self._constant([False, True]), sides, self._sides)
        options = _FILTERS[view.resample] | _PILLOW
        return self._resized(self._resized(self._planes, only_width, options), sides, options)

    def _resized(self, planes: str, sides: str, options: dict[str, Any]) -> str:
        sizes = self._node("Concat", self._constant([1, 3]), sides, axis=0)
        resized = self._node("Resize", planes, "", "", sizes, **options)
        rounded = self._node("Floor", self._node("Add", resized, self._constant(0.5)))
        return self._node("Clip", rounded, self._constant(0.0), self._constant(255.0))

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return self._node("Constant", value=onnx.numpy_helper.from_array(array))

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"resizing_{next(self._numbers)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output
