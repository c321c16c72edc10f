"""Which ops are local along an axis, and how far along it each one reads."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import maps
from onnxfit.ops.reach import POINTWISE, Reach
from onnxfit.shapes import infer


@dataclass(frozen=True)
class Local:
    """`inputs` gives the axis of each input that is cut; the others are needed whole."""

    inputs: dict[int, int]
    output_axis: int
    reach: Reach = POINTWISE


def locality(node: ir.Node, output_axis: int) -> Local | None:
    """None if a row of the output depends on more than a few rows of the inputs."""
    if not infer.is_sound(node) or any(values.dims(value) is None for value in nodes.present(node)):
        return None
    described = maps.index_map(node)
    if described is None or len(described.outputs) != len(node.outputs) or nodes.op(node) == "Expand":
        return None
    label = described.outputs[0][output_axis]
    written = (labels for labels, value in zip(described.outputs, node.outputs) if value.name)
    if label in described.whole or any(labels[output_axis : output_axis + 1] != (label,) for labels in written):
        return None
    reach = described.reach.get(label, POINTWISE)
    cut = {}
    for port in described.ports(node, label):
        known = values.dims(node.inputs[port.input])
        assert known is not None
        if known[port.axis] != 1 or reach != POINTWISE or len(described.inputs) == 1:
            cut[port.input] = port.axis
    return Local(cut, output_axis, reach) if cut else None
