"""Which ops are local along an axis, and how far along it each one reads."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.ops import maps, reshapes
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
    # Whether that holds only while the output has several rows.
    needs_several_rows: bool = False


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
    axes = range(len(index_map.outputs[0]))
    found = {axis: _along(node, index_map, axis) or _through_broadcast(node, axis) for axis in axes}
    return {axis: local for axis, local in found.items() if local is not None}


def _through_broadcast(node: ir.Node, axis: int) -> Local | None:
    """Masked scores have the length of tokens and mask broadcast together. A Reshape then names only the tokens'."""
    if nodes.op(node) != "Reshape":
        return None
    length = values.known_dims(node.outputs[0])[axis]
    before, after = (
        tuple(length if symbolic.is_broadcast_from(other, length) else other for other in values.known_dims(value))
        for value in (node.inputs[0], node.outputs[0])
    )
    sources = [source for source, target in reshapes.kept_axes(before, after).items() if target == axis]
    return Local({0: sources[0]}, needs_several_rows=True) if sources and not isinstance(length, int) else None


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
