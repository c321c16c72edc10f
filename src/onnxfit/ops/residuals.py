"""The residual Add that ONNX Runtime fuses with the LayerNormalization after it, where it knows the Add's shapes.

On the CPU, that SkipLayerNormalization takes several times as long as the two ops that it replaces.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import parameters

_RANK = 3


def is_normalized_sum(node: ir.Node) -> bool:
    """By a LayerNormalization, or by the mean and the difference that a spelled-out one starts with."""
    if nodes.op(node) != "Add" or any(values.rank(x) != _RANK for x in node.inputs):
        return False
    result = node.outputs[0]
    if values.dtype(result) is not ir.DataType.FLOAT or result.is_graph_output():
        return False
    readers = {nodes.op(reader): reader for reader in result.consumers() if nodes.op(reader) != "Shape"}
    if readers.keys() == {"ReduceMean", "Sub"}:
        return parameters.reduced_axes(readers["ReduceMean"]) == [_RANK - 1]
    return readers.keys() == {"LayerNormalization"}
