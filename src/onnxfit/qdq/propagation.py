"""Brings the ops that only move data into groups."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
from onnxfit.ops import families
from onnxfit.qdq import integers, quantization
from onnxfit.qdq.groups import PROPAGATING
from onnxfit.qdq.quantization import Grid
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage


class PropagateQdq(NodeOptimizer):
    """Copies a Q/DQ pair across MaxPool, Reshape, Transpose, Squeeze, Unsqueeze and Slice."""

    name = "propagate-qdq"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {**dict.fromkeys(families.QUANTIZE, _backward), **dict.fromkeys(PROPAGATING, _forward)}


def _backward(q: ir.Node, _: Context) -> Decision:
    mover = nodes.private_source(q.inputs[0], *PROPAGATING)
    if mover is None or len(nodes.results(mover)) > 1 or quantization.dq_of(mover.inputs[0]):
        return None
    if tags.part(mover):
        return Declined(mover, "it takes one part of a split, and a Q before it would quantize the whole for each part")
    if (on := quantization.sound_grid(q)) is None or on.integer_type in quantization.FOUR_BIT:
        return Declined(mover, "the Q after it is not per-tensor with sound 8- or 16-bit parameters")

    def apply(editor: Editor) -> None:
        editor.set_input(mover, 0, quantization.snapped(editor.before(mover), nodes.required(mover), on, q.domain))

    return Selection((mover,), apply)


def _forward(mover: ir.Node, _: Context) -> Decision:
    dq = quantization.dq_of(mover.inputs[0])
    result = mover.outputs[0]
    if dq is None or len(nodes.results(mover)) > 1 or any(map(quantization.is_q, result.consumers())):
        return None
    if (on := quantization.sound_grid(dq)) is None or on.integer_type in quantization.FOUR_BIT:
        return Declined(mover, "the DQ before it is not per-tensor with sound 8- or 16-bit parameters")
    return Selection.replacing(
        mover,
        lambda editor: quantization.snapped(editor, editor.copy(mover, mover.inputs).outputs[0], on, dq.domain),
    )


class WrapIntegerOps(NodeOptimizer):
    """Wraps shape ops, Resize and Concat on raw quantized integers in DQ and Q, which NPU compilers need."""

    name = "wrap-integer-ops"
    stage = Stage.LOWERING
    default = False
    conflicts = ("drop-qdq",)

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(integers.MOVERS, _wrap)


def _wrap(node: ir.Node, context: Context) -> Decision:
    """Plain bytes lie on no grid. They get the one of whole numbers, if the node would otherwise stop the compiler."""
    kind = values.dtype(node.inputs[0])
    if kind is None or kind not in quantization.EIGHT_BIT | quantization.SIXTEEN_BIT:
        return None
    witness = integers.witness(node.outputs[0])
    if witness is None and not (kind in quantization.EIGHT_BIT and context.target.is_fatal(node)):
        return None
    if reason := integers.why_not_a_move(node):
        return Declined(node, reason)
    if witness is None and not context.can_write("QuantizeLinear", "DequantizeLinear"):
        return Declined(node, "the opset or the target lacks QuantizeLinear")
    on = quantization.sound_grid(witness) or Grid.of_whole_numbers(kind)
    domain = "" if witness is None else witness.domain
    return Selection.replacing(node, lambda editor: wrapped(editor, node, on, domain))


def wrapped(editor: Editor, node: ir.Node, on: Grid, domain: str) -> list[ir.Value]:
    """Exact for any sound grid, since the same one is on both sides."""
    inputs = list(node.inputs)
    for index in integers.data_inputs(node):
        inputs[index] = quantization.dequantize(editor, nodes.required(node, index), on, domain)
    return [quantization.quantize(editor, value, on, domain) for value in editor.copy(node, inputs).outputs]
