"""Keeps a stock session from the fusions that lose time on the CPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import residuals, since
from onnxfit.qdq import quantization
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.transformers import recognition

_SMALLEST_SCALE = 1e-30  # its half is still a normal float
_SHORTEST_ROW = 32
_FEWEST_ELEMENTS = 4096


@dataclass(frozen=True)
class ResidualSum(Tunable, NodeOptimizer):
    """Writes the Add before a LayerNormalization as a Sum, which a stock session does not fuse into a slower op.

    A session makes SkipLayerNormalization only where it knows the shapes, which other passes make plainer.
    Without `always`, the pass only keeps the fusion from being new.
    """

    name = "residual-sum"
    stage = Stage.FUSION
    default = False
    variants = ({"always": True},)

    always: bool = False

    def rules(self) -> Mapping[str, Rule]:
        return {"Add": self._residual}

    def _residual(self, node: ir.Node, context: Context) -> Decision:
        if not residuals.is_normalized_sum(node) or context.opset < since.BROADCASTING_VARIADICS:
            return None
        if not self.always and ((before := context.stock_ops()) is None or "SkipLayerNormalization" in before):
            return Declined(node, "a stock session may fuse it in the original too")
        return Selection.replacing(node, lambda editor: editor.op("Sum", *node.inputs))


class FloatSoftmax(Tunable, NodeOptimizer):
    """Keeps a quantized Softmax over long rows in float, as written, which is faster than a stock session's integer op.

    It holds the scores in float, so it takes more memory.
    """

    name = "float-softmax"
    stage = Stage.LOWERING  # so that a memory budget counts the float scores
    default = False
    on_trial = True

    def rules(self) -> Mapping[str, Rule]:
        return {"Softmax": _quantized_softmax}


def _quantized_softmax(node: ir.Node, _: Context) -> Decision:
    x = nodes.required(node)
    dq = quantization.dq_of(x)
    if dq is None or values.dtype(x) is not ir.DataType.FLOAT or not recognition.is_softmax_of_rows(node):
        return None
    scale = values.scalar(dq.inputs[1])
    if scale is None or scale < _SMALLEST_SCALE or not quantization.is_q(values.sole_reader(node.outputs[0])):
        return None
    shape = values.nominal_shape(x)
    if shape[-1] < _SHORTEST_ROW or math.prod(shape) < _FEWEST_ELEMENTS:
        return Declined(node, "the integer op is faster for short rows")

    def write(editor: Editor) -> ir.Value:
        # Halving and doubling change no bit, and the Mul parts the Softmax from its DQ.
        halved = editor.copy(dq, [dq.inputs[0], editor.constant_like(x, scale / 2), *dq.inputs[2:]]).outputs[0]
        return editor.copy(node, [editor.op("Mul", halved, editor.constant_like(x, 2))]).outputs[0]

    return Selection.replacing(node, write)
