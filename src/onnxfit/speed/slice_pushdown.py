"""Pushes a slice into the nodes that work only for the sliced tensor, so that they compute only that part."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import measures
from onnxfit.analysis.measures import CHANNEL_AXIS
from onnxfit.graph import nodes, tags, values
from onnxfit.ops import families
from onnxfit.ops.parameters import Span
from onnxfit.qdq import weights
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import axes

_ROW_WISE = (
    families.ELEMENTWISE | families.REDUCE | {"LayerNormalization", "RMSNormalization", "Transpose", *linear.OPS}
)
_ROW_WISE |= {":SimplifiedLayerNormalization", "com.microsoft:MatMulNBits"}


@dataclass
class Pushdown:
    """`members` has, for each node, the input axes that run in step with the axis of `sliced`; readers come first."""

    sliced: ir.Value
    members: dict[ir.Node, dict[int, int]] = field(default_factory=dict)

    @staticmethod
    def above(reader: ir.Node, axis: int, *, is_last: bool = False) -> Pushdown:
        """For the first input of the reader, which takes parts of it along the axis.

        With `is_last` it takes the last position, which is the last of each operand whether or not that is broadcast.
        """
        pushdown = Pushdown(nodes.required(reader))
        # For each value, the axis that each of its readers among the members would cut.
        wanted = {pushdown.sliced: [axis]}
        pending = [pushdown.sliced]
        for value in pending:
            node = value.producer()
            asked = wanted[value]
            if node is None or node in pushdown.members or len(asked) != values.use_count(value) or len({*asked}) > 1:
                continue
            if node.graph is not reader.graph or tags.part(node) != tags.part(reader):
                continue
            if (cut := _cut_inputs(node, asked[0], is_last)) is None:
                continue
            pushdown.members[node] = cut
            for index, own in cut.items():
                operand = nodes.required(node, index)
                wanted.setdefault(operand, []).append(own)
                pending.append(operand)
        return pushdown

    def entries(self) -> set[ir.Value]:
        """The computed tensors from outside that would have to be cut."""
        read = {nodes.required(node, index) for node, cut in self.members.items() for index in cut}
        return {value for value in read if value.producer() not in self.members and not values.is_constant(value)}

    def write(self, editor: Editor, span: Span) -> ir.Value:
        """The part of the sliced tensor. There have to be members."""
        made: dict[ir.Node | None, ir.Value] = {}
        parts: dict[tuple[ir.Value, int], ir.Value] = {}
        for node, cut in reversed(self.members.items()):
            operands = list(node.inputs)
            for index, axis in cut.items():
                value = nodes.required(node, index)
                if value.producer() not in made and (value, axis) not in parts:
                    parts[value, axis] = _part(editor, value, axis, span)
                operands[index] = made.get(value.producer()) or parts[value, axis]
            made[node] = editor.copy(node, operands).outputs[0]
        return made[self.sliced.producer()]


def _cut_inputs(node: ir.Node, axis: int, is_last: bool) -> dict[int, int] | None:
    op = nodes.op(node)
    if op not in _ROW_WISE or len(nodes.results(node)) != 1 or (op == "Conv" and axis != CHANNEL_AXIS):
        return None
    if not measures.is_float(node.outputs[0]) or (along := axes.axis_maps(node).get(axis)) is None:
        return None
    keeps_weights = op == "MatMul" and set(along.cut) == {0} and not nodes.source(node.inputs[0], *families.DEQUANTIZE)
    if op in linear.OPS and not keeps_weights and linear.dense(node) is None:
        return None
    for index, own in along.cut.items():
        operand = nodes.required(node, index)
        if not is_last and values.known_dims(operand)[own] != values.known_dims(node.outputs[0])[axis]:
            return None  # it may or may not be broadcast
        if values.is_constant(operand) and (weights.is_shared(operand) or not weights.is_rearrangeable(operand)):
            return None
    return along.cut or None


def _part(editor: Editor, value: ir.Value, axis: int, span: Span) -> ir.Value:
    if values.is_constant(value):
        return weights.sliced(editor, value, axis, span.indices(values.known_shape(value)[axis]))
    return build.slice_(editor, value, {axis: span})
