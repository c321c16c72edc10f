"""Cheaper spellings for the Wheres of attention, which take several times as long as an Add."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.analysis import intervals
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, tensors, values
from onnxfit.ops import families
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.transformers import recognition, repeats
from onnxfit.transformers.recognition import Attention, Mask, known_dims

# A guard on the result reads the result and the values. Measured, it breaks even when the scores are as large as both.
_LEAST_SAVING = 1.5
_TOO_SHORT = "it may zero a row, and moving it behind the product pays only for long sequences"


class MoveGuards(Tunable, NodeOptimizer):
    """Guards the result of attention against NaN, in place of its weights, which are far larger for a long prompt."""

    name = "move-guards"
    stage = Stage.FUSION
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"MatMul": _guarded_product}


def _guarded_product(product: ir.Node, _: Context) -> Decision:
    """Whatever made the scores, and however their rows are grouped."""
    weights, held = nodes.present(product)
    if (values.rank(weights) or 0) < 2 or (values.rank(held) or 0) < 2:
        return None
    while (regrouping := nodes.private_source(weights, *families.RESHAPING)) is not None:
        if (values.dims(regrouping.inputs[0]) or ())[-1:] != known_dims(weights)[-1:]:
            return None
        weights = nodes.required(regrouping)
    guard = nodes.private_source(weights, "Where")
    if guard is None or guard.graph is not product.graph or (found := recognition.GUARD.match(guard)) is None:
        return None
    softmax = nodes.source(found["weights"], "Softmax")
    if softmax is None or not recognition.is_softmax_of_rows(softmax):
        return None
    if (attention := recognition.ending_at(product)) is not None and _mask_decides_alone(attention):
        return None  # `fuse-attention` needs no guard at all
    may_be_long = not any(isinstance(length, int) for length in known_dims(weights)[-2:])
    if not may_be_long and not _pays(product):
        return Declined(guard, _TOO_SHORT)
    return Selection((guard,), lambda editor: _by_result(editor, guard, product))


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
    if _mask_decides_alone(attention):
        return Selection((guard,), lambda editor: _by_mask(editor, attention, attention.scores.masks[0]))
    if repeats.of(attention.values) is not None:
        return None  # `move-guards` waits for `share-key-heads`, since the new guard reads the values too
    if not _pays(attention.output) and not assume_long:
        return Declined(guard, _TOO_SHORT)
    return Selection((guard,), lambda editor: _by_result(editor, guard, attention.output))


def _pays(product: ir.Node) -> bool:
    queries, keys = map(symbolic.nominal, known_dims(nodes.required(product))[-2:])
    width = symbolic.nominal(known_dims(nodes.required(product, 1))[-1])
    return queries * keys >= _LEAST_SAVING * (queries + keys) * width


def _mask_decides_alone(attention: Attention) -> bool:
    """Whether a row is NaN only if its mask is minus infinity throughout."""
    if len(attention.scores.masks) != 1 or nodes.required(attention.output).producer() is not attention.guard:
        return False
    (mask,) = attention.scores.masks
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


def _by_result(editor: Editor, guard: ir.Node, product: ir.Node) -> None:
    """A NaN becomes what weights of zero give: 0, or NaN in a column of the values that is not finite."""
    editor.replace_node(guard, nodes.required(guard, 2))
    editor.before(product)
    held = nodes.required(product, 1)
    result = editor.copy(product, product.inputs).outputs[0]
    row = Lengths(editor, Sources([held], editor.opset)).vector([1, known_dims(held)[-2]])
    zero = tensors.as_tensor(values.known_array(nodes.required(guard, 1)).reshape(1))
    zeroed = editor.op("MatMul", editor.op("ConstantOfShape", row, value=zero), held)
    editor.replace_node(product, editor.op("Where", editor.op("IsNaN", result), zeroed, result))
