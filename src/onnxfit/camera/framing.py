"""Fits a camera's frame to the size that a model takes: by stretching it, cropping it, or with bars beside it.

The frame is resized as it arrives, so bytes are resized as bytes, and only the small picture becomes floats.
An accelerator that takes bytes, but resizes only floats, gets the conversion first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit import observing
from onnxfit.graph import values
from onnxfit.graph.tensors import Array
from onnxfit.ops import permutations, ranks, since
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor

STRETCH = "stretch"
CROP = "crop"
LETTERBOX = "letterbox"

Size: TypeAlias = tuple[int, int]  # width and height
Box: TypeAlias = tuple[int, int, int, int]  # left, top, width and height

_RESIZE = """<ir_version: 7, opset_import: ["": 13]>
resize ({kind}[{shape}] x, float[4] scales) => ({kind}[?,?,?,?] y) {{ y = Resize <mode = "linear"> (x, , scales) }}"""


@dataclass(frozen=True)
class Framing:
    """The box `source` of a frame is resized to the box `target` of the model's picture. The rest of that is `fill`.

    With `as_floats`, bytes become floats before they are resized. Only a model that takes bytes has them rounded.
    """

    frame_size: Size
    model_size: Size
    source: Box
    target: Box
    fill: float = 0.0
    as_floats: bool = False

    @staticmethod
    def of(frame_size: Size, model_size: Size, fit: str, fill: float, step: int) -> Framing:
        """Crops and bars are centred. A crop keeps to multiples of `step`, where pixels share their colour."""
        source = _centred(model_size, frame_size, step) if fit == CROP else (0, 0, *frame_size)
        target = _centred(frame_size, model_size, 1) if fit == LETTERBOX else (0, 0, *model_size)
        return Framing(frame_size, model_size, source, target, fill)

    @property
    def scale(self) -> tuple[float, float]:
        """For x and y. A point of the frame lies at `point * scale + offset` in the model's picture."""
        return self.target[2] / self.source[2], self.target[3] / self.source[3]

    @property
    def offset(self) -> tuple[float, float]:
        return self.target[0] - self.source[0] * self.scale[0], self.target[1] - self.source[1] * self.scale[1]

    def resized(self, plane: Array, rows: int, step: int = 1) -> Array:
        """As `write_resize`. Kernels round bytes in their own ways, so the runtime's is asked."""
        if self.as_floats and rows == 1:
            return np.moveaxis(self.resized(np.moveaxis(plane, -1, 1), 2, step), 1, -1)
        part = plane
        for axis, span in self._spans(rows, step).items():
            part = part.take(range(span.start, span.end), axis)
        if self.as_floats and part.dtype == np.uint8:
            part = part.astype(np.float32)
        if not part.size:
            return np.zeros([*part.shape[:rows], *self.target[:1:-1], *part.shape[rows + 2 :]], part.dtype)
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(part.dtype)).lower()
        model = ir.from_onnx_text(_RESIZE.format(kind=kind, shape=",".join(map(str, part.shape))))
        (result,) = observing.outputs(model, [{"x": np.ascontiguousarray(part), "scales": self._scales(rows, step)}])
        return np.asarray(result["y"])

    def write_resize(self, editor: Editor, plane: ir.Value, rows: int, step: int = 1) -> ir.Value:
        """`rows` is the axis of a 4-D plane's rows, before that of its columns. It has one pixel for every `step`."""
        if self.as_floats and rows == 1:  # accelerators resize only the axes after the channels
            first = permutations.to_channels_first(ranks.PICTURE)
            resized = self.write_resize(editor, build.transpose(editor, plane, first), 2, step)
            return build.transpose(editor, resized, permutations.inverse(first))
        lengths = values.nominal_shape(plane)
        spans = {axis: span for axis, span in self._spans(rows, step).items() if span != Span(0, lengths[axis])}
        part = build.slice_(editor, plane, spans)
        if (scales := self._scales(rows, step)).tolist() == [1] * len(scales):
            return part
        region = editor.constant([], np.float32) if editor.opset < since.RESIZE_WITHOUT_REGION else None
        return editor.op("Resize", part, region, editor.constant(scales), mode="linear")

    def bars(self, rows: int) -> list[tuple[int, int]]:
        """The widths of the fill, before and after each axis of the picture."""
        left, top, width, height = self.target
        widths = {rows: (top, self.model_size[1] - top - height), rows + 1: (left, self.model_size[0] - left - width)}
        return [widths.get(axis, (0, 0)) for axis in range(4)]

    def _spans(self, rows: int, step: int) -> dict[int, Span]:
        left, top, width, height = (number // step for number in self.source)
        return {rows: Span(top, top + height), rows + 1: Span(left, left + width)}

    def _scales(self, rows: int, step: int) -> Array:
        scales = np.ones(4, np.float32)
        scales[rows] = _factor(self.source[3] // step, self.target[3])
        scales[rows + 1] = _factor(self.source[2] // step, self.target[2])
        return scales


def _centred(inner: Sequence[int], outer: Sequence[int], step: int) -> Box:
    """The largest box with the proportions of `inner`, in the middle of `outer`."""
    factor = min(outer[0] / inner[0], outer[1] / inner[1])
    width, height = (max(1, round(length * factor / step)) * step for length in inner)
    return (outer[0] - width) // (2 * step) * step, (outer[1] - height) // (2 * step) * step, width, height


def _factor(old: int, new: int) -> np.float32:
    """A Resize rounds its length down, so the factor must not lie below the exact one."""
    factor = np.float32(new / old)
    return factor if float(factor) * old >= new else np.nextafter(factor, np.float32(np.inf))
