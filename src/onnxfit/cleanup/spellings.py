"""Constants that the standard allows in several forms, of which a runtime's own fusions understand only one."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.rewrite import biases, patterns
from onnxfit.rewrite.optimizer import Context, Decision, NodeOptimizer, Rule, Selection


class PlainConstants(NodeOptimizer):
    """Writes a MatMul's bias as a vector, and the number of attention heads in place of a -1.

    Once the clutter around them is gone, OpenCV fuses these layers, and then fails on any other form.
    """

    name = "plain-constants"

    def rules(self) -> Mapping[str, Rule]:
        return {"Add": _padded_bias, "Reshape": _unstated_heads}


def _padded_bias(node: ir.Node, _: Context) -> Decision:
    pair = patterns.with_constant(node)
    if pair is None or nodes.source(pair.variable, "MatMul") is None:
        return None
    product, bias = pair
    if values.rank(bias) == 1 or not biases.is_bias(bias, product):
        return None
    return Selection.replacing(node, lambda e: e.copy(node, [product, biases.as_vector(e, bias)]).outputs)


def _unstated_heads(node: ir.Node, _: Context) -> Decision:
    """[batch, tokens, features] is split into [batch, tokens, heads, features of one head]."""
    before = values.dims(node.inputs[0])
    after = values.dims(node.outputs[0])
    if before is None or after is None or len(before) != 3 or len(after) != 4 or before[:2] != after[:2]:
        return None
    asked = values.integers(nodes.operand(node, 1))
    heads = after[2:]
    if asked is None or -1 not in asked[2:] or not all(isinstance(length, int) and length > 0 for length in heads):
        return None
    stated = [*asked[:2], *(length for length in heads if isinstance(length, int))]
    return Selection.replacing(node, lambda e: e.copy(node, [node.inputs[0], e.integers(stated)]).outputs)
