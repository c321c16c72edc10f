"""Clean-ups of Q and DQ nodes that sit next to each other or next to an activation."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families
from onnxfit.qdq import quantization
from onnxfit.qdq.quantization import Grid
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import (
    Context,
    Decision,
    Declined,
    Exactness,
    NodeOptimizer,
    Rule,
    Selection,
    Stage,
)


class RemoveDqQPairs(NodeOptimizer):
    """Removes a DQ and then a Q with the same parameters, which also merges equal Q/DQ pairs."""

    name = "dq-q-pairs"

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.QUANTIZE, _dq_then_q)


def _dq_then_q(q: ir.Node, _: Context) -> Decision:
    if (dq := quantization.dq_of(q.inputs[0])) is None:
        return None
    if (on := quantization.grid(q)) is None or on != quantization.grid(dq):
        return None
    if not on.round_trips:
        return Declined(q, quantization.fault(q) or "the round trip is exact only for float32 scales")
    return Selection.bypassing(q, nodes.required(dq))


class RemoveRedundantActivations(NodeOptimizer):
    """Removes a Relu or Clip whose work the saturation of the next Q already does.

    It is not a default: OpenCV then takes its integer Conv, which is slower than its float one.
    """

    name = "redundant-activations"
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.QUANTIZE, _activation_then_q)


def _activation_then_q(q: ir.Node, _: Context) -> Decision:
    if (activation := nodes.private_source(q.inputs[0], "Relu", "Clip")) is None:
        return None
    if not quantization.makes_redundant(q, activation):
        return Declined(activation, quantization.fault(q) or "it clips more than the Q does")
    return Selection.replacing(q, lambda editor: editor.copy(q, [activation.inputs[0], *q.inputs[1:]]).outputs)


class RemoveQDqPairs(NodeOptimizer):
    """Removes a Q and then a DQ with the same parameters, and with them the rounding."""

    name = "q-dq-pairs"
    exactness = Exactness.LOSSY
    default = False
    conflicts = ("propagate-qdq", "uint8-activations", "wrap-integer-ops")

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.DEQUANTIZE, _q_then_dq)


def _q_then_dq(dq: ir.Node, _: Context) -> Decision:
    if (q := quantization.q_of(dq.inputs[0])) is None:
        return None
    if (on := quantization.sound_grid(q)) is None or on != quantization.grid(dq):
        return Declined(dq, "the Q and the DQ do not have the same sound parameters")
    return Selection.bypassing(dq, nodes.required(q))


class MergeUnequalPairs(NodeOptimizer):
    """Merges two Q/DQ pairs on different grids into one that covers the range they share."""

    name = "merge-unequal-pairs"
    exactness = Exactness.LOSSY
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.QUANTIZE, _double_pair)


def _double_pair(second_q: ir.Node, _: Context) -> Decision:
    first_dq = nodes.private_source(second_q.inputs[0], *families.DEQUANTIZE)
    first_q = first_dq and nodes.private_source(first_dq.inputs[0], *families.QUANTIZE)
    readers = second_q.outputs[0].consumers()
    if first_q is None or second_q.outputs[0].is_graph_output() or not all(map(quantization.is_dq, readers)):
        return None
    a = quantization.sound_grid(first_q)
    b = quantization.sound_grid(second_q)
    if a is None or b is None or a != quantization.grid(first_dq) or any(quantization.grid(r) != b for r in readers):
        return Declined(second_q, "each pair needs the same sound parameters on its Q and its DQ")
    if a.integer_type != b.integer_type or a.integer_type in quantization.FOUR_BIT:
        return Declined(second_q, "the pairs need one 8- or 16-bit type")
    lowest, highest = a.limits
    low = max(on.scale * (lowest - on.zero) for on in (a, b))
    high = min(on.scale * (highest - on.zero) for on in (a, b))
    if high <= low:
        return Declined(second_q, "the two ranges do not overlap")
    scale = float(np.float32((high - low) / (highest - lowest)))
    merged = Grid(scale, round(lowest - low / scale), a.integer_type, a.scale_type)

    def apply(editor: Editor) -> None:
        integers = quantization.quantize(editor.before(second_q), nodes.required(first_q), merged, first_q.domain)
        for dq in readers:
            editor.replace_node(dq, quantization.dequantize(editor.before(dq), integers, merged, dq.domain))

    return Selection((second_q, first_q), apply)


class UniqueDq(NodeOptimizer):
    """Gives each use of a DQ its own, as a group needs."""

    name = "unique-dq"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.DEQUANTIZE, _shared_dq)


def _shared_dq(dq: ir.Node, _: Context) -> Decision:
    value = dq.outputs[0]
    if values.use_count(value) < 2:
        return None
    ordinary = [use for use in value.uses() if use.node.graph is dq.graph]
    cloned = ordinary[1:] if len(ordinary) == values.use_count(value) else ordinary
    if not cloned:
        return None

    def apply(editor: Editor) -> None:
        for reader, index in cloned:
            editor.set_input(reader, index, editor.before(reader).copy(dq, dq.inputs).outputs[0])

    return Selection((dq,), apply)


class FillZeroPoints(NodeOptimizer):
    """Writes out each absent zero point, with its real integer type."""

    name = "fill-zero-points"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.QDQ, _absent_zero_point)


def _absent_zero_point(node: ir.Node, _: Context) -> Decision:
    if nodes.operand(node, 2) is not None or quantization.integer_type(node) not in quantization.NARROW:
        return None
    if values.static_shape(node.inputs[1]) is None or quantization.fault(node):
        return Declined(node, quantization.fault(node) or "the shape of its scale is not known")
    return Selection(
        (node,), lambda editor: editor.set_input(node, 2, quantization.zero_point(editor.before(node), node))
    )
