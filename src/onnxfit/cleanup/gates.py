"""Moves the residual Add of a squeeze-and-excite block from the image to its gate."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.matching import Op, Scalar
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection
from onnxfit.rewrite.terms import Term

_RESIDUAL = Op("Add", "x", Op("Mul", "x", "gate"))
_SHIFTED = Op("Add", Op("HardSigmoid", Op("Conv", "pooled", ...).named("layer")).named("gate"), Scalar().named("shift"))


class FactorGates(NodeOptimizer):
    """Writes `x + x * gate` as `x * (gate + 1)` where the gate is smaller than x, which saves a pass over x."""

    name = "factor-gates"

    def rules(self) -> Mapping[str, Rule]:
        return {"Add": lambda node, context: _residual(node) or _shifted_hard_sigmoid(node, context)}


def _residual(node: ir.Node) -> Decision:
    if (found := _RESIDUAL.match(node)) is None or values.dtype(found["x"]) is not ir.DataType.FLOAT:
        return None
    x, gate = found["x"], found["gate"]
    if not patterns.keeps_shape(x, gate) or values.nominal_bytes(gate) >= values.nominal_bytes(x):
        return Declined(node, "its gate is not known to be smaller than the tensor that it scales")
    return Selection.replacing(node, lambda editor: (Term(editor, x) * (Term(editor, gate) + 1)).value)


def _shifted_hard_sigmoid(node: ir.Node, context: Context) -> Decision:
    """It is a Clip of a line, and the Conv before it can take over the line."""
    if (found := _SHIFTED.match(node)) is None or values.dtype(found["gate"]) is not ir.DataType.FLOAT:
        return None
    layer = found.node("layer")
    if not all(map(values.is_constant, nodes.present(layer)[1:])) or values.use_count(nodes.required(layer, 1)) > 1:
        return Declined(node, "the weights of the Conv before it are shared or not constant")
    if not context.can_write("Clip"):
        return Declined(node, "the target lacks Clip")
    alpha, beta = (float(patterns.attribute_or_default(found.node("gate"), name)) for name in ("alpha", "beta"))
    shift = found.number("shift")

    def write(editor: Editor) -> ir.Value:
        return (Term(editor, found["layer"]) * alpha + (beta + shift)).clip(shift, shift + 1).value

    return Selection.replacing(node, write)
