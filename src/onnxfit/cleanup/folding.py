"""Computes offline what does not depend on the inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit import limits
from onnxfit.cleanup import evaluation
from onnxfit.graph import nodes, saturation, tensors, values
from onnxfit.graph.dims import Dims, Symbol, never_zero
from onnxfit.ops import families, kernels, permutations
from onnxfit.qdq import quantization, weights
from onnxfit.quantities import format_bytes
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import ANY_OP, Context, Decision, Declined, NodeOptimizer, Rule, Selection
from onnxfit.shapes import nonempty

# A fold may always add this much, about what the nodes that it saves would take.
_FREE_BYTES = 512
# An input this small is not counted as freed. It may have thousands of readers to look at.
_NEGLIGIBLE_BYTES = 64
# Beyond that, one fold and all folds together may add these shares of the model's weights.
_SHARE_PER_FOLD = 0.005
_SHARE_IN_ALL = 0.03
# A result that may be smaller than its bound is computed, to learn its size, if the bound is no more than this.
_TRIAL_BYTES = 16 << 20
# Taking a shape apart and putting it together again takes no more nodes than this.
_LONGEST_ROUND_TRIP = 4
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
    if saturation.saturates_as_written(node):
        return Declined(node, "its result depends on the CPU, since some kernels for uint8 by int8 saturate")
    written = nodes.results(node)
    if any(values.dtype(value) in (None, ir.DataType.STRING) for value in (*nodes.present(node), *written)):
        return None
    bound = evaluation.most_bytes(node)
    if math.isinf(bound):
        return Declined(node, "the size of its result is not known beforehand")
    is_exact = all(values.static_shape(value) is not None for value in written)
    if (is_exact or bound > _TRIAL_BYTES) and (reason := _too_large(node, int(bound), context)):
        return Declined(node, reason)
    if is_exact and not evaluation.needs_float32(node) and (selection := _by_numpy(node, context)):
        return selection
    return _by_runtime(node, context)


def _by_numpy(node: ir.Node, context: Context) -> Selection | None:
    if (kernel := kernels.kernel(node)) is None or not _indices_in_range(node):
        return None
    result = node.outputs[0]

    def compute(editor: Editor) -> ir.Value:
        context.folded_growth += _growth(node, values.nominal_bytes(result))
        return editor.derived(nodes.present(node), kernel, values.static_shape(result), values.dtype(result))

    return Selection.replacing(node, compute)


def _by_runtime(node: ir.Node, context: Context) -> Decision:
    if (results := evaluation.results(node, context)) is None:
        return Declined(node, "ONNX Runtime cannot compute it")
    size = sum(result.nbytes for result in results)
    if reason := _too_large(node, size, context):
        return Declined(node, reason)

    def apply(editor: Editor) -> None:
        context.folded_growth += _growth(node, size)
        for value, result in zip(nodes.results(node), results):
            editor.replace(value, editor.before(node).weight(result))

    return Selection((node,), apply)


def _indices_in_range(node: ir.Node) -> bool:
    if nodes.op(node) != "Gather":
        return True
    length = values.known_shape(nodes.required(node))[nodes.attribute(node, "axis", 0)]
    indices = np.asarray(values.array(node.inputs[1]))
    return bool(((-length <= indices) & (indices < length)).all())


def _growth(node: ir.Node, size: int) -> int:
    """The bytes that the fold adds, beyond the free ones.

    An input counts as freed if all its readers fold too and together take no more room than it does.
    """
    if size <= _FREE_BYTES:
        return 0
    freed = 0
    for value in dict.fromkeys(nodes.present(node)):
        held = values.nominal_bytes(value)
        if held <= _NEGLIGIBLE_BYTES or value.is_graph_output() or isinstance(value.const_value, tensors.SparseWeight):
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
    x = nodes.required(node)
    perm = permutations.perm_of(node)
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
    wanted = values.contents(result)
    x = nodes.operand(node, 0)
    for _ in range(_LONGEST_ROUND_TRIP):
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
    if (known := values.dims(x)) is None:
        return x
    origin = x
    for _ in range(_LONGEST_SEARCH):
        earlier = () if (producer := origin.producer()) is None else nodes.present(producer)
        if (same := next((value for value in earlier if values.dims(value) == known), None)) is None:
            return origin
        origin = same
    return x


def _cast_like(node: ir.Node, context: Context) -> Decision:
    if (kind := values.dtype(node.inputs[1])) is None or not context.can_write("Cast"):
        return None
    return Selection.replacing(node, lambda e: e.op("Cast", node.inputs[0], to=int(kind), **node.attributes))


def _reshape(node: ir.Node, context: Context) -> Decision:
    if (known := _known_contents(node, context)) is not None or values.is_constant(node.inputs[1]):
        return known
    x = nodes.required(node)
    if (after := values.dims(node.outputs[0])) is None:
        return None
    if not build.can_reshape(values.dims(x), after):
        return Declined(node, "no constant shape gives its dynamic lengths, if any of them may be 0")
    if _solves_beside_a_stray_copy(node, after):
        return Declined(node, "a length of 0 would copy another axis, which no constant shape does")
    return Selection.replacing(node, lambda editor: build.reshape(editor, x, after))


def _solves_beside_a_stray_copy(node: ir.Node, after: Dims) -> bool:
    """Reshaping [N, T, C] to (N * T, -1) gives [N, 0], and not [0, C], if T is 0."""
    before = values.dims(node.inputs[0])
    operand = values.contents(node.inputs[1])
    if before is None or operand is None or nodes.attribute(node, "allowzero"):
        return False
    asked = operand.reshape(-1).tolist()
    return -1 in asked and any(
        asked[axis] != -1 and not never_zero(length) and not nonempty.zero_is_copied(length, before, axis)
        for axis, length in enumerate(after[: len(before)])
    )
