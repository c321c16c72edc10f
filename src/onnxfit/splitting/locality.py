"""Which ops are local along an axis, and how far along it each one reads."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.ops import reshapes
from onnxfit.ops.index_map import AxisMap
from onnxfit.ops.reach import POINTWISE, Reach
from onnxfit.shapes import axes

# These can make an axis that none of their inputs has.
FILLS = frozenset({"Expand", "ConstantOfShape"})


@dataclass(frozen=True)
class Local:
    """`inputs` gives the axis of each input that is cut; the others are needed whole."""

    inputs: dict[int, int]
    reach: Reach = POINTWISE
    # Whether that holds only while the output has several rows.
    needs_several_rows: bool = False


def local_axes(node: ir.Node) -> dict[int, Local]:
    """By axis of the outputs: those along which a row depends on only a few rows of the inputs."""
    if (index_map := axes.described(node)) is None:
        return {}
    every = range(len(index_map.outputs[0]))
    found = {axis: _local(node, index_map.along(node, axis)) or _through_broadcast(node, axis) for axis in every}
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


def _local(node: ir.Node, along: AxisMap | None) -> Local | None:
    if along is None or any(value.name and own != along.outputs[0] for value, own in zip(node.outputs, along.outputs)):
        return None
    if nodes.op(node) not in FILLS:
        return Local(along.cut, along.reach) if along.cut else None
    # A length that may turn out to be 1 would have to be repeated in some runs and cut in others.
    filled = values.known_dims(node.outputs[0])[along.outputs[0]]
    is_sure = all(values.known_dims(node.inputs[index])[own] == filled for index, own in along.cut.items())
    return Local(along.cut) if is_sure else None
