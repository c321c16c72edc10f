"""Takes out of attention what provably does nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.analysis import intervals
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dims
from onnxfit.ops import families
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection
from onnxfit.shapes import rules as shape_rules
from onnxfit.transformers import recognition
from onnxfit.transformers.recognition import Attention, Mask

# Softmax does not see a shift of all its scores, but a large one would have rounded them.
_HARMLESS_SHIFT = 1.0
_MAX_MASK_DEPTH = 6
_MASK_OPERAND = 3  # of the standard Attention op


class SimplifyAttention(NodeOptimizer):
    """Removes masks that mask nothing and NaN guards that guard nothing, and scales the query alone."""

    name = "simplify-attention"

    def rules(self) -> Mapping[str, Rule]:
        return {"MatMul": _spelled_out, "Attention": _standard}


def _spelled_out(node: ir.Node, _: Context) -> Decision:
    if (attention := recognition.ending_at(node)) is None:
        return None
    for mask in attention.scores.masks:
        if (selection := _idle_mask(mask, attention) or _narrower_mask(mask)) is not None:
            return selection
    return _one_scale(attention.scores.product) or _idle_guard(attention)


def _idle_mask(mask: Mask, attention: Attention) -> Selection | None:
    scores = nodes.required(mask.node, mask.scores)
    if values.dims(scores) != values.dims(mask.node.outputs[0]):
        return None
    if mask.is_added:
        shift = intervals.only(mask.operand)
        is_last = attention.softmax.inputs[0] is mask.node.outputs[0]
        is_idle = shift is not None and abs(shift) <= (_HARMLESS_SHIFT if is_last else 0)
    else:
        is_idle = intervals.only(nodes.required(mask.node)) == (mask.scores == 1)
    return Selection.bypassing(mask.node, scores) if is_idle else None


def _standard(node: ir.Node, _: Context) -> Decision:
    """The op masks the keys that a short mask does not reach, so the mask has to be as long as they are."""
    mask = nodes.operand(node, _MASK_OPERAND)
    known = values.dims(mask)
    keys = values.dims(node.inputs[1])
    if mask is None or not known or keys is None or known[-1] != keys[-2] or len(nodes.present(node)) > 4:
        return None
    if intervals.only(mask) != (values.dtype(mask) is ir.DataType.BOOL):
        return None
    return Selection.replacing(node, lambda editor: editor.copy(node, node.inputs[:_MASK_OPERAND]).outputs)


@dataclass(frozen=True)
class _Narrow:
    """A tensor that broadcasts to a mask: `value` itself, or its op on narrower operands."""

    value: ir.Value
    dims: Dims
    operands: tuple[_Narrow, ...] = ()

    def write(self, editor: Editor) -> ir.Value:
        node = self.value.producer()
        if node is None or not self.operands:
            return self.value
        return editor.copy(node, [operand.write(editor) for operand in self.operands]).outputs[0]


def _narrowed(value: ir.Value, depth: int) -> _Narrow:
    """Leaves out Expands, and operands of And that are true everywhere."""
    whole = _Narrow(value, recognition.known_dims(value))
    node = nodes.source(value, "Expand", "Cast", "Not", *families.BROADCASTING)
    if node is None or depth == 0 or any(values.dims(operand) is None for operand in node.inputs):
        return whole
    inputs = nodes.present(node)
    if nodes.op(node) == "Expand":
        return _narrowed(inputs[0], depth - 1)
    for kept, other in patterns.either_order(node) if nodes.op(node) == "And" else ():
        if intervals.only(other) == 1:
            return _narrowed(kept, depth - 1)
    operands = tuple(_narrowed(operand, depth - 1) for operand in inputs)
    result = shape_rules.broadcast([operand.dims for operand in operands])
    if result is None or None in result or tuple(result) == whole.dims:
        return whole
    return _Narrow(value, tuple(length for length in result if length is not None), operands)


def _narrower_mask(mask: Mask) -> Selection | None:
    """A padding mask needs one row, but exporters write one for each query."""
    position = mask.position
    wide = nodes.required(mask.node, position)
    if values.dims(wide) is None or (narrow := _narrowed(wide, _MAX_MASK_DEPTH)).dims == values.dims(wide):
        return None
    shapes = [narrow.dims if index == position else values.dims(v) for index, v in enumerate(mask.node.inputs)]
    result = shape_rules.broadcast(shapes)
    if result is None or tuple(result) != values.dims(mask.node.outputs[0]):
        return None

    def write(editor: Editor) -> ir.Value:
        inputs = list(mask.node.inputs)
        inputs[position] = narrow.write(editor)
        return editor.copy(mask.node, inputs).outputs[0]

    return Selection.replacing(mask.node, write)


def _one_scale(product: ir.Node) -> Selection | None:
    """PyTorch scales both operands by the root, which keeps float16 in range and costs a pass over the keys."""
    query, keys = map(recognition.scaled, nodes.present(product))
    if query.factor == 1 or keys.factor == 1 or values.dtype(query.tensor) is ir.DataType.FLOAT16:
        return None

    def write(editor: Editor) -> ir.Value:
        factor = editor.constant_like(query.tensor, query.factor * keys.factor)
        return editor.copy(product, [editor.op("Mul", query.tensor, factor), keys.tensor]).outputs[0]

    return Selection.replacing(product, write)


def _idle_guard(attention: Attention) -> Decision:
    """Softmax gives NaN only for a row that has an infinite score, or no finite one."""
    if attention.guard is None:
        return None
    masks = [intervals.of(mask.operand) for mask in attention.scores.masks]
    total = sum(math.inf if mask is None or mask.nan_from else mask.magnitude for mask in masks)
    if total > float(ir.DataType.FLOAT.max):
        return Declined(attention.guard, "its mask may be infinite, and it zeroes a row that is all masked")
    if not recognition.has_finite_scores(attention):
        return Declined(attention.guard, "its scores may be infinite, since they do not come from one normalization")
    return Selection.bypassing(attention.guard, attention.softmax.outputs[0])
