"""Follows an axis of a node's result back to its inputs."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import maps
from onnxfit.ops.index_map import AxisMap, IndexMap
from onnxfit.shapes import infer


def described(node: ir.Node) -> IndexMap | None:
    """The node's index map, if it covers all of the node's tensors and their dims are known."""
    tensors = (*nodes.present(node), *nodes.results(node))
    if not infer.is_sound(node) or any(values.dims(value) is None for value in tensors):
        return None
    found = maps.index_map(node)
    return found if found is not None and len(found.outputs) == len(node.outputs) else None


def axis_maps(node: ir.Node) -> dict[int, AxisMap]:
    """By axis of the first output: those along which a part of the result needs only a part of the inputs."""
    if (index_map := described(node)) is None:
        return {}
    return {axis: found for axis in range(len(index_map.outputs[0])) if (found := index_map.along(node, axis))}
