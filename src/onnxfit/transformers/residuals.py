"""Keeps a stock session from one fusion that loses time."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.rewrite.optimizer import Context, Decision, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable

_BROADCASTING_SUM_OPSET = 8


class ResidualSum(Tunable, NodeOptimizer):
    """Writes the Add before a LayerNormalization as a Sum, which a stock session does not fuse into a slower op.

    On the CPU, SkipLayerNormalization takes several times as long as the two ops that it replaces.
    """

    name = "residual-sum"
    stage = Stage.FUSION
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"Add": _residual}


def _residual(node: ir.Node, context: Context) -> Decision:
    result = node.outputs[0]
    if values.dtype(result) is not ir.DataType.FLOAT or any(values.rank(x) != 3 for x in node.inputs):
        return None
    readers = sorted(nodes.op(reader) for reader in result.consumers() if nodes.op(reader) != "Shape")
    is_normalized = readers in (["LayerNormalization"], ["ReduceMean", "Sub"])
    if not is_normalized or result.is_graph_output() or context.opset < _BROADCASTING_SUM_OPSET:
        return None
    return Selection.replacing(node, lambda editor: editor.op("Sum", *node.inputs))
