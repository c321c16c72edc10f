"""Quantization in float arithmetic, for a device that has no QuantizeLinear."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.ops import families
from onnxfit.qdq import quantization
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, Exactness, NodeOptimizer, Rule, Selection


class RoundInFloat(NodeOptimizer):
    """Writes each Q and the DQ after it as float ops that round and saturate, which keeps a QDQ model on WebGPU.

    Floor stands in for Round, which WebGPU lacks as well. So a value halfway between two steps goes up, where Q
    takes the even one.
    """

    name = "round-in-float"
    exactness = Exactness.ROUNDING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.DEQUANTIZE, _pair)


def _pair(dq: ir.Node, context: Context) -> Decision:
    if (q := quantization.q_of(dq.inputs[0])) is None:
        return None
    written = quantization.sound_grid(q)
    read = quantization.sound_grid(dq)
    if written is None or read is None:
        return Declined(dq, "the Q and the DQ need constant float32 parameters, one for the whole tensor")
    if not context.can_write("Mul", "Add", "Clip", "Floor"):
        return Declined(dq, "the target lacks one of Mul, Add, Clip and Floor")
    x = nodes.required(q)
    lowest, highest = written.limits

    def write(editor: Editor) -> ir.Value:
        # In this order, a layer before can take over all but Floor, and a layer after the rest.
        steps = editor.op("Mul", x, editor.constant_like(x, 1 / written.scale))
        raised = editor.op("Add", steps, editor.constant_like(x, 0.5))
        whole = editor.op("Floor", build.clip(editor, raised, lowest - written.zero, highest - written.zero))
        if written.zero != read.zero:
            whole = editor.op("Add", whole, editor.constant_like(x, written.zero - read.zero))
        return editor.op("Mul", whole, editor.constant_like(x, read.scale))

    return Selection.replacing(dq, write)
