"""Finds the nodes that work only for one tensor and can compute a part of it, and writes them for that part."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
from onnxfit.ops import families, maps
from onnxfit.ops.index_map import Port
from onnxfit.ops.parameters import Span
from onnxfit.qdq import weights
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import infer
from onnxfit.speed import convolution, layers
from onnxfit.speed.convolution import CHANNEL_AXIS
from onnxfit.speed.layers import Layer

_ROW_WISE = families.ELEMENTWISE | {"LayerNormalization", "RMSNormalization", "Transpose", *layers.OPS}


@dataclass
class Cone:
    """`members` has, for each node, the input axes that run in step with the axis of `tip`; readers come first."""

    tip: ir.Value
    members: dict[ir.Node, list[Port]] = field(default_factory=dict)

    @staticmethod
    def above(reader: ir.Node, axis: int) -> Cone:
        """For the first input of the reader, which takes parts of it along the axis."""
        cone = Cone(nodes.required(reader))
        # For each value, the axis that each of its readers in the cone would cut.
        wanted = {cone.tip: [axis]}
        pending = [cone.tip]
        for value in pending:
            node = value.producer()
            axes = wanted[value]
            if node is None or node in cone.members or len(axes) != values.use_count(value) or len(set(axes)) > 1:
                continue
            if node.graph is not reader.graph or tags.part(node) != tags.part(reader):
                continue
            if (ports := _ports(node, axes[0])) is None:
                continue
            cone.members[node] = ports
            for port in ports:
                operand = nodes.required(node, port.input)
                wanted.setdefault(operand, []).append(port.axis)
                pending.append(operand)
        return cone

    def layers(self) -> list[Layer]:
        return [layer for node in self.members if (layer := Layer.of(node)) is not None]

    def entries(self) -> set[ir.Value]:
        """The computed tensors from outside that would have to be cut."""
        read = {nodes.required(node, port.input) for node, ports in self.members.items() for port in ports}
        return {value for value in read if value.producer() not in self.members and not values.is_constant(value)}

    def write(self, editor: Editor, span: Span) -> ir.Value:
        """The part of the tip. The cone has members."""
        made: dict[ir.Node | None, ir.Value] = {}
        cut: dict[tuple[ir.Value, int], ir.Value] = {}
        for node, ports in reversed(self.members.items()):
            operands = list(node.inputs)
            for port in ports:
                value = nodes.required(node, port.input)
                if value.producer() not in made and (value, port.axis) not in cut:
                    cut[value, port.axis] = _part(editor, value, port.axis, span)
                operands[port.input] = made.get(value.producer()) or cut[value, port.axis]
            made[node] = editor.copy(node, operands).outputs[0]
        return made[self.tip.producer()]


def _ports(node: ir.Node, axis: int) -> list[Port] | None:
    op = nodes.op(node)
    result = values.dims(node.outputs[0])
    if op not in _ROW_WISE or len(nodes.results(node)) != 1 or result is None or not infer.is_sound(node):
        return None
    if not convolution.is_float(node.outputs[0]) or (op in layers.OPS and Layer.of(node) is None):
        return None
    if (op == "Conv" and axis != CHANNEL_AXIS) or (described := maps.index_map(node)) is None:
        return None
    label = described.outputs[0][axis]
    if label in described.whole:
        return None
    ports = []
    for port in described.ports(node, label):
        operand = nodes.required(node, port.input)
        known = values.dims(operand)
        if known is None or known[port.axis] not in (1, result[axis]):
            return None  # it may or may not be broadcast
        if known[port.axis] == result[axis]:
            ports.append(port)
            if values.is_constant(operand) and (weights.is_shared(operand) or not weights.is_rearrangeable(operand)):
                return None
    return ports if ports else None


def _part(editor: Editor, value: ir.Value, axis: int, span: Span) -> ir.Value:
    if values.is_constant(value):
        return weights.sliced(editor, value, axis, span.indices(values.known_shape(value)[axis]))
    return build.slice_(editor, value, {axis: span})
