"""Takes apart a Resize whose rows do not repeat with a stride: one with `align_corners`, or by any factor.

Each output row is a weighted sum of one, two or four input rows. Which rows, and by which weights, is found
by running the Resize itself on a column of markers, so it is what the runtime would have used. The rows are
then picked by Gather, which is local along its indices, and only the other axes are left to resize.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import residency
from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import parameters, ranks
from onnxfit.qdq import quantization
from onnxfit.rewrite import build, lengths
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.splitting import locality
from onnxfit.splitting.loops import DYNAMIC_OPSET
from onnxfit.splitting.rows import RowMap

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def _resize(editor: Editor, node: ir.Node, row_map: RowMap, costs: CostModel) -> bool:
    x = nodes.required(node)
    rows = row_map.rows.get(node.outputs[0]) or row_map.rows.get(x)
    before = values.dims(x)
    after = values.dims(node.outputs[0])
    if rows is None or before is None or after is None or rows.axis in locality.local_axes(node):
        return False
    if editor.opset < DYNAMIC_OPSET or len(before) not in ranks.IMAGES or before[:2] != after[:2] or rows.axis < 2:
        return False
    if values.dtype(x) is not ir.DataType.FLOAT or quantization.dq_of(x) or not _is_separable(node):
        return False
    stated = nodes.required(node, 3 if parameters.resizes_by_size(node) else 2)
    if values.static_shape(stated) != (len(before),) or not (
        parameters.resizes_by_size(node) or values.is_constant(stated)
    ):
        return False
    sources = Sources([*editor.model.graph.inputs, x], editor.opset)
    separated = _Separated(editor, node, rows.axis, Lengths(editor, sources))
    band = separated.resized_rows()
    if _runs_in_blocks(node, costs):  # a Conv takes the band back into them, where a Resize is five times as fast
        band = linear.scaled(editor, band)
    editor.replace_node(node, separated.resized_across(band))
    return True


def _runs_in_blocks(node: ir.Node, costs: CostModel) -> bool:
    x = nodes.required(node)
    if not costs.blocked_machines or not residency.can_scale(x):
        return False
    return all(
        residency.keeps_blocks(each, machine) for each in (x.producer(), node) for machine in costs.blocked_machines
    )


def _is_separable(node: ir.Node) -> bool:
    coordinates = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
    is_stretched = nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    is_plain = not nodes.attribute(node, "antialias") and "axes" not in node.attributes
    return is_plain and is_stretched and not coordinates.startswith("tf_")


class _Separated:
    def __init__(self, editor: Editor, node: ir.Node, axis: int, written: Lengths) -> None:
        self._editor = editor
        self._node = node
        self._axis = axis
        self._lengths = written
        self._x = nodes.required(node)
        self._dims = values.known_dims(self._x)
        self._is_rows = np.arange(len(self._dims)) == axis

    def resized_rows(self) -> ir.Value:
        editor = self._editor
        count: Dim = self._dims[self._axis]
        taps = _TAPS[nodes.attribute(self._node, "mode", "nearest")]
        numbers = editor.op("Range", *map(self._lengths.scalar, (0, count, 1)))
        position = self._resized_column(numbers, "nearest" if taps == 1 else "linear")
        flat = editor.op("Cast", editor.op("Reshape", position, editor.integers([-1])), to=int(ir.DataType.INT64))
        if taps == 1:
            return editor.op("Gather", self._x, flat, axis=self._axis)
        # Of the rows around a position, exactly one leaves each remainder by the number of taps.
        modulus = editor.integers([taps])
        first = editor.op("Sub", flat, editor.integers([taps // 2 - 1]))
        picks = []
        for remainder in (editor.integers([number]) for number in range(taps)):
            row = editor.op("Add", first, editor.op("Mod", editor.op("Sub", remainder, first), modulus))
            row = lengths.minimum(
                editor, lengths.maximum(editor, row, editor.integers([0])), self._lengths.write(count - 1)
            )
            markers = editor.op("Equal", editor.op("Mod", numbers, modulus), remainder)
            picks.append((row, self._resized_column(markers, None)))
        total = None
        for row, weight in picks:
            term = editor.op("Mul", editor.op("Gather", self._x, row, axis=self._axis), weight)
            total = term if total is None else editor.op("Add", total, term)
        assert total is not None
        return total

    def _resized_column(self, numbers: ir.Value, mode: str | None) -> ir.Value:
        editor = self._editor
        real = editor.op("Cast", numbers, to=int(ir.DataType.FLOAT))
        column = build.unsqueeze(editor, real, np.flatnonzero(~self._is_rows).tolist())
        changed = {} if mode is None else {"mode": mode, "exclude_outside": None}
        return self._resized(column, self._is_rows, **changed)

    def resized_across(self, band: ir.Value) -> ir.Value:
        return self._resized(band, ~self._is_rows) if len(self._dims) > ranks.SEQUENCE else band

    def _resized(self, x: ir.Value, along: np.ndarray, **changed: object) -> ir.Value:
        """The node's Resize on just these axes. Sizes are the node's own, but for the axes where a column has 1."""
        editor = self._editor
        node = self._node
        if not parameters.resizes_by_size(node):
            scales = editor.constant(np.where(along, np.asarray(values.array(node.inputs[2])), 1), np.float32)
            return editor.copy(node, [x, node.inputs[1], scales], **changed).outputs[0]
        sizes = nodes.required(node, 3)
        if along[self._axis]:
            sizes = editor.op("Where", editor.constant(along), sizes, editor.integers([1]))
        return editor.copy(node, [x, *node.inputs[1:3], sizes], **changed).outputs[0]


ENABLERS = {"Resize": _resize}
