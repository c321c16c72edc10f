"""Which ops are local along an axis, and how far along it each one reads."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import maps
from onnxfit.ops.index_map import IndexMap
from onnxfit.ops.reach import POINTWISE, Reach
from onnxfit.shapes import infer

# These can make an axis that none of their inputs has.
FILLS = frozenset({"Expand", "ConstantOfShape"})


@dataclass(frozen=True)
class Local:
    """`inputs` gives the axis of each input that is cut; the others are needed whole."""

    inputs: dict[int, int]
    reach: Reach = POINTWISE


def described(node: ir.Node) -> IndexMap | None:
    """The node's index map, if it covers all of the node's tensors and their dims are known."""
    tensors = (*nodes.present(node), *nodes.results(node))
    if not infer.is_sound(node) or any(values.dims(value) is None for value in tensors):
        return None
    found = maps.index_map(node)
    return found if found is not None and len(found.outputs) == len(node.outputs) else None


def local_axes(node: ir.Node) -> dict[int, Local]:
    """By axis of the outputs: those along which a row depends on only a few rows of the inputs."""
    if (index_map := described(node)) is None:
        return {}
    found = {axis: _along(node, index_map, axis) for axis in range(len(index_map.outputs[0]))}
    return {axis: local for axis, local in found.items() if local is not None}


def _along(node: ir.Node, index_map: IndexMap, axis: int) -> Local | None:
    label = index_map.outputs[0][axis]
    written = (labels for labels, value in zip(index_map.outputs, node.outputs) if value.name)
    if label in index_map.whole or any(labels[axis : axis + 1] != (label,) for labels in written):
        return None
    reach = index_map.reach.get(label, POINTWISE)
    lengths = {
        port: values.known_dims(nodes.required(node, port.input))[port.axis] for port in index_map.ports(node, label)
    }
    cut = {port.input: port.axis for port, length in lengths.items() if length != 1 or reach != POINTWISE}
    if nodes.op(node) not in FILLS:
        return Local(cut, reach) if cut else None
    # A length that may turn out to be 1 would have to be repeated in some runs and cut in others.
    filled = values.known_dims(node.outputs[0])[axis]
    return Local(cut) if all(length in (1, filled) for length in lengths.values()) else None
