"""Cheaper spellings for the Wheres of attention, which take several times as long as an Add."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfit.analysis import intervals
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Decision, Declined, Selection
from onnxfit.transformers import recognition
from onnxfit.transformers.recognition import Attention, Mask, known_dims

# A guard on the result reads the result and the values. Measured, it breaks even when the scores are as large as both.
_LEAST_SAVING = 1.5


def added_mask(attention: Attention) -> Decision:
    """A Where that puts in the most negative number, or minus infinity, is an Add of it for finite scores."""
    mask = attention.scores.masks[0]
    fill = None if mask.is_added else intervals.only(mask.operand)
    if fill is None or fill > float(ir.DataType.FLOAT.min) or not recognition.has_finite_scores(attention):
        return Declined(attention.softmax, "its mask replaces scores, which an Add would not provably do as well")

    def write(editor: Editor) -> ir.Value:
        scores = nodes.required(mask.node, mask.scores)
        inputs = list(mask.node.inputs)
        inputs[mask.scores] = editor.constant_like(scores, 0)
        return editor.op("Add", scores, editor.op("Where", *inputs))

    return Selection.replacing(mask.node, write)


def behind_product(attention: Attention, *, assume_long: bool) -> Decision:
    """A row of weights is NaN as a whole or not at all, so its row of the result can be zeroed in its place."""
    guard = attention.guard
    assert guard is not None
    masks = attention.scores.masks
    is_direct = attention.output.inputs[0] is guard.outputs[0]
    if is_direct and len(masks) == 1 and _decides_alone(masks[0], attention):
        return Selection((guard,), lambda editor: _by_mask(editor, attention, masks[0]))
    queries, keys = map(symbolic.nominal, known_dims(guard.outputs[0])[-2:])
    width = symbolic.nominal(known_dims(attention.values)[-1])
    if queries * keys < _LEAST_SAVING * (queries + keys) * width and not assume_long:
        return Declined(guard, "it may zero a row, and moving it behind the product pays only for long sequences")
    return Selection((guard,), lambda editor: _by_result(editor, attention))


def _decides_alone(mask: Mask, attention: Attention) -> bool:
    """Whether a row is NaN only if its mask is minus infinity throughout."""
    if attention.softmax.inputs[0] is not mask.node.outputs[0] or not values.rank(mask.operand):
        return False
    found = intervals.of(mask.operand)
    is_plain = found is not None and not found.nan_from and found.high <= 0
    return is_plain and recognition.has_finite_scores(attention)


def _by_mask(editor: Editor, attention: Attention, mask: Mask) -> None:
    """Opens the rows that are all masked, and zeroes them afterwards. Layers that share a mask share that work."""
    assert attention.guard is not None
    added = mask.operand
    editor.before(mask.node)
    highest = build.reduce(editor, "ReduceMax", added, [-1])
    is_open = editor.op("Greater", highest, editor.constant_like(added, -math.inf))
    opened = editor.op("Where", is_open, added, editor.constant_like(added, 0))
    weights = editor.copy(attention.softmax, [editor.op("Add", mask.node.inputs[mask.scores], opened)]).outputs[0]
    editor.before(attention.output)
    result = editor.copy(attention.output, [weights, attention.values]).outputs[0]
    kept = editor.op("Cast", is_open, to=int(ir.DataType.FLOAT))
    editor.replace_node(attention.output, editor.op("Mul", result, kept))


def _by_result(editor: Editor, attention: Attention) -> None:
    """A NaN becomes what weights of zero give: 0, or NaN in a column of the values that is not finite."""
    assert attention.guard is not None
    editor.replace_node(attention.guard, attention.softmax.outputs[0])
    editor.before(attention.output)
    result = editor.copy(attention.output, attention.output.inputs).outputs[0]
    nothing = editor.op("Mul", attention.values, editor.constant_like(result, 0))
    zeroed = build.reduce(editor, "ReduceSum", nothing, [-2])
    editor.replace_node(attention.output, editor.op("Where", editor.op("IsNaN", result), zeroed, result))
