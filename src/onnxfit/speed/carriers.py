"""Ops that treat all the channels of a tensor alike and are linear, so that a mix of channels commutes with them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.analysis import measures
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters
from onnxfit.ops.reach import POINTWISE
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import axes

_OPS = families.RESHAPING | families.RESIZE | {"Transpose"}


@dataclass(frozen=True)
class Carrier:
    """A node, and where the channels are in its input and in its output."""

    node: ir.Node
    axis_before: int
    axis_after: int

    @staticmethod
    def of(node: ir.Node, axis: int) -> Carrier | None:
        """`axis` is that of the output."""
        op = nodes.op(node)
        if op not in _OPS or (op == "Squeeze" and not parameters.listed(node, "axes", 1)):
            return None  # such a Squeeze would also take a single channel away
        along = axes.axis_maps(node).get(axis)
        if along is None or along.reach != POINTWISE:
            return None
        if op in families.RESHAPING and values.known_dims(node.outputs[0])[axis] == 1:
            return None
        if op in families.RESIZE and parameters.resizes_by_size(node) and nodes.attribute(node, "axes") is not None:
            return None
        return Carrier(node, along.inputs[0] % len(values.known_dims(node.inputs[0])), axis)

    @property
    def x(self) -> ir.Value:
        return nodes.required(self.node)

    @property
    def copies(self) -> bool:
        return nodes.op(self.node) not in families.RESHAPING

    def write(self, editor: Editor, x: ir.Value) -> ir.Value:
        """The same op on a tensor that may have another number of channels."""
        operands = [x, *self.node.inputs[1:]]
        channels = measures.length(x, self.axis_before)
        assert channels is not None
        after = values.known_dims(self.node.outputs[0])
        index = _lengths_operand(self.node)
        if index is None or channels == after[self.axis_after]:
            return editor.copy(self.node, operands).outputs[0]
        wanted = [channels if axis == self.axis_after else dim for axis, dim in enumerate(after)]
        if nodes.op(self.node) == "Reshape" and build.reshape_operand(values.dims(x), wanted) is not None:
            return build.reshape(editor, x, wanted)
        is_channels = np.arange(len(after)) == self.axis_after
        others = editor.op("Mul", operands[index], editor.constant(~is_channels, np.int64))
        operands[index] = editor.op("Add", others, editor.constant(is_channels * channels, np.int64))
        return editor.copy(self.node, operands).outputs[0]


def _lengths_operand(node: ir.Node) -> int | None:
    """The position of an input that lists the output's lengths."""
    if nodes.op(node) == "Reshape":
        return 1
    return parameters.resize_operands(node).sizes if parameters.resizes_by_size(node) else None
