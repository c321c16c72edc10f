"""Computes offline what does not depend on the inputs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit import limits
from onnxfit.graph import nodes, tensors, values
from onnxfit.graph.dims import Symbol, never_negative
from onnxfit.ops import families, kernels, permutations
from onnxfit.qdq import quantization, weights
from onnxfit.quantities import format_bytes
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import ANY_OP, Context, Decision, Declined, NodeOptimizer, Rule, Selection

# A fold may always add this much, about what the nodes that it saves would take.
_FREE_BYTES = 512
# Beyond that, one fold and all folds together may add these shares of the model's weights.
_SHARE_PER_FOLD, _SHARE_IN_ALL = 0.005, 0.03
_LONGEST_SEARCH = 200


class FoldConstants(NodeOptimizer):
    """Computes nodes whose inputs are all constant, unless that makes the model larger or dequantizes a weight."""

    name = "fold-constants"

    def rules(self) -> Mapping[str, Rule]:
        return {
            ANY_OP: _fold,
            "Transpose": lambda node, context: _fold(node, context) or _quantized_transpose(node),
        }


def _has_constant_inputs(node: ir.Node) -> bool:
    return all(value is None or values.is_constant(value) for value in node.inputs)


def _fold(node: ir.Node, context: Context) -> Decision:
    if not _has_constant_inputs(node) or not node.version or not node.inputs or nodes.op(node) in families.QDQ:
        return None
    if nodes.op(node) == "Identity" or nodes.bodies(node):
        return None
    if families.is_random(node):
        return Declined(node, "it is random")
    written = nodes.results(node)
    if any(values.dtype(value) in (None, ir.DataType.STRING) for value in (*nodes.present(node), *written)):
        return None
    if all(values.static_shape(value) is not None for value in written):
        size = sum(map(values.nominal_bytes, written))
        if reason := _too_large(node, size, context):
            return Declined(node, reason)
        if (kernel := kernels.kernel(node)) is not None and _indices_in_range(node):
            shape, kind = values.static_shape(written[0]), values.dtype(written[0])

            def compute(editor: Editor) -> ir.Value:
                context.folded_growth += _growth(node, size)
                return editor.derived(nodes.present(node), kernel, shape, kind)

            return Selection.replacing(node, compute)
    if _divides_by_zero(node) or (results := context.evaluate(node)) is None:
        return Declined(node, "ONNX Runtime cannot compute it")
    size = sum(result.nbytes for result in results)
    if reason := _too_large(node, size, context):
        return Declined(node, reason)

    def apply(editor: Editor) -> None:
        context.folded_growth += _growth(node, size)
        for value, result in zip(written, results):
            editor.replace(value, editor.before(node).weight(tensors.as_tensor(result)))

    return Selection((node,), apply)


def _indices_in_range(node: ir.Node) -> bool:
    if nodes.op(node) != "Gather":
        return True
    length = (values.static_shape(node.inputs[0]) or ())[nodes.attribute(node, "axis", 0)]
    return all(-length <= index < length for index in values.integers(node.inputs[1]) or ())


def _divides_by_zero(node: ir.Node) -> bool:
    """An integer division by zero can end the whole process."""
    divisor = values.array(node.inputs[1]) if nodes.op(node) in ("Div", "Mod") else None
    return divisor is not None and divisor.dtype.kind in "iu" and not divisor.all()


def _growth(node: ir.Node, size: int) -> int:
    """The bytes that the fold adds, beyond the free ones.

    An input counts as freed if all its readers fold too and together take no more room than it does.
    """
    if size <= _FREE_BYTES:
        return 0
    freed = 0
    for value in dict.fromkeys(nodes.present(node)):
        held = values.nominal_bytes(value)
        if held <= _FREE_BYTES // 8 or value.is_graph_output() or isinstance(value.const_value, tensors.SparseWeight):
            continue
        others = [reader for reader in value.consumers() if reader is not node]
        if all(map(_has_constant_inputs, others)) and not any(map(quantization.is_dq, others)):
            freed += max(0, held - sum(values.nominal_bytes(v) for other in others for v in other.outputs))
    return max(0, size - freed - _FREE_BYTES)


def _too_large(node: ir.Node, size: int, context: Context) -> str | None:
    if size > limits.MAX_FOLDED_BYTES:
        return f"the result is past the limit of {format_bytes(limits.MAX_FOLDED_BYTES)}"
    growth = _growth(node, size)
    room = min(_SHARE_PER_FOLD * context.weight_bytes, _SHARE_IN_ALL * context.weight_bytes - context.folded_growth)
    return f"the model would grow by {format_bytes(growth)}" if growth > max(room, 0) else None


def _quantized_transpose(node: ir.Node) -> Decision:
    x, perm = nodes.required(node), permutations.perm_of(node)
    if perm is None or not quantization.dq_of(x) or not weights.is_rearrangeable(x):
        return None
    if weights.is_shared(x):
        return Declined(node, "the weight is shared, and would be stored twice")
    return Selection.replacing(node, lambda editor: weights.transposed(editor, x, perm))


class FoldShapes(NodeOptimizer):
    """Replaces arithmetic on shapes by its result, also where only some lengths are known."""

    name = "fold-shapes"

    def rules(self) -> Mapping[str, Rule]:
        return {
            ANY_OP: _known_contents,
            "Reshape": _reshape,
            "Shape": _shape,
            "Equal": _equal,
            "CastLike": _cast_like,
        }


def _known_contents(node: ir.Node, _: Context) -> Decision:
    if not node.outputs or (elements := values.contents(result := node.outputs[0])) is None:
        return None
    if _has_constant_inputs(node) and nodes.op(node) == "Identity":
        return None
    if not any(isinstance(item, Symbol) for item in elements.flat):
        return Selection.replacing(node, lambda editor: editor.constant_like(result, elements))
    return _same_as_ancestor(node)


def _same_as_ancestor(node: ir.Node) -> Decision:
    """Exporters take shapes apart, cast them, and put the same ones together again."""
    result = node.outputs[0]
    wanted, x = values.contents(result), nodes.operand(node, 0)
    for _ in range(4):
        if x is None or wanted is None or (held := values.contents(x)) is None:
            return None
        if values.dtype(x) is values.dtype(result) and np.array_equal(held, wanted):
            copies_output = nodes.op(node) == "Identity" and result.is_graph_output()
            return None if copies_output else Selection.bypassing(node, x)
        x = None if (producer := x.producer()) is None else nodes.operand(producer, 0)
    return None


def _shape(node: ir.Node, context: Context) -> Decision:
    """Asks the earliest tensor that has the shape, so that equal questions merge and tensors are freed."""
    if (known := _known_contents(node, context)) is not None:
        return known
    origin = _first_with_same_dims(nodes.required(node))
    return None if origin is node.inputs[0] else Selection.replacing(node, lambda e: e.copy(node, [origin]).outputs)


def _first_with_same_dims(x: ir.Value) -> ir.Value:
    origin = x
    for _ in range(_LONGEST_SEARCH if values.dims(x) is not None else 0):
        earlier = () if (producer := origin.producer()) is None else nodes.present(producer)
        if (same := next((value for value in earlier if values.dims(value) == values.dims(x)), None)) is None:
            return origin
        origin = same
    return x


def _equal(node: ir.Node, _: Context) -> Decision:
    """PyTorch's `expand` compares each length with -1, which none can be."""
    left, right = values.contents(node.inputs[0]), values.contents(node.inputs[1])
    if left is None or right is None or _has_constant_inputs(node):
        return None
    gaps = np.asarray(left - right, object)
    if not all(isinstance(gap, int) or _never_zero(gap) for gap in gaps.flat):
        return None
    return Selection.replacing(node, lambda editor: editor.constant(gaps == 0, np.bool_))


def _never_zero(gap: Symbol) -> bool:
    return never_negative(gap - 1) or never_negative(-gap - 1)


def _cast_like(node: ir.Node, context: Context) -> Decision:
    if (kind := values.dtype(node.inputs[1])) is None or not context.can_write("Cast"):
        return None
    return Selection.replacing(node, lambda e: e.op("Cast", node.inputs[0], to=int(kind), **node.attributes))


def _reshape(node: ir.Node, context: Context) -> Decision:
    if (known := _known_contents(node, context)) is not None or values.is_constant(node.inputs[1]):
        return known
    x, after = nodes.required(node), values.dims(node.outputs[0])
    if after is None:
        return None
    if (operand := build.reshape_operand(values.dims(x), after)) is None:
        return Declined(node, "more than one of its lengths is known only at run time")
    return Selection.replacing(node, lambda editor: editor.op("Reshape", x, editor.integers(operand)))
