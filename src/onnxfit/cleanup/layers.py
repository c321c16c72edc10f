"""Lets a layer take over the Pad before it or the Add after it."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, since, windows
from onnxfit.qdq import quantization
from onnxfit.rewrite import build, patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage


class FoldPads(NodeOptimizer):
    """Moves a Pad into the Conv or pool after it, where that op's own padding has the same effect."""

    name = "fold-pads"

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(("Conv", "AveragePool", "MaxPool"), _padded)


def _padded(node: ir.Node, _: Context) -> Decision:
    if (pad := nodes.source(node.inputs[0], "Pad")) is None:
        return None
    widths = parameters.pad_widths(pad)
    resolved = windows.windows(node)
    op = nodes.op(node)
    if widths is None or resolved is None:
        return Declined(pad, "the padding is not known")
    if widths[:2] != [parameters.UNPADDED] * 2 or min(map(min, widths)) < 0:
        return Declined(pad, "it crops, or pads the batch or the channels")
    fill = parameters.pad_fill(pad)
    x = nodes.required(pad)
    never_wins = fill == -math.inf or (fill == 0 and _is_never_negative(x))
    if not (never_wins if op == "MaxPool" else fill == 0):
        return Declined(pad, f"its fill is not what {op} pads with")
    own = windows.pads_attribute(resolved)
    added = [axis.before for axis in widths[2:]] + [axis.after for axis in widths[2:]]
    pads = [a + b for a, b in zip(own, added)]
    changed: dict[str, object] = {"pads": pads, "auto_pad": None}
    if op != "Conv":
        if nodes.attribute(node, "ceil_mode") or len(nodes.results(node)) > 1:
            return Declined(pad, "the pool rounds up or returns indices, and both depend on its own padding")
        is_dilated = set(nodes.attribute(node, "dilations", [1])) != {1}
        if is_dilated or any(amount >= window.size for amount, window in zip(pads, resolved * 2)):
            return Declined(pad, "a window would lie wholly in the padding")
        if not _is_never_empty_image(x):
            return Declined(pad, "the image may be empty, and a pool takes that only once it is padded")
    if op == "AveragePool":
        if any(own) and not nodes.attribute(node, "count_include_pad"):
            return Declined(pad, "the pool leaves its own padding out of the average")
        if nodes.opset(node) >= since.DILATED_AVERAGE_POOL and len(set(pads)) > 1:
            return Declined(pad, "its widths differ, and ONNX Runtime 1.22 then counts the wrong ones")
        changed["count_include_pad"] = 1
    return Selection.replacing(node, lambda editor: editor.copy(node, [x, *node.inputs[1:]], **changed).outputs)


def _is_never_empty_image(value: ir.Value) -> bool:
    known = values.dims(value)
    return known is not None and all(map(symbolic.never_zero, known[2:]))


def _is_never_negative(value: ir.Value) -> bool:
    clip = nodes.source(value, "Relu", "Clip")
    bounds = None if clip is None else parameters.clip_bounds(clip)
    return bounds is not None and min(bounds) >= 0


class FuseGemm(NodeOptimizer):
    """Writes a MatMul of two matrices and the Add of a bias as one Gemm."""

    name = "fuse-gemm"

    def rules(self) -> Mapping[str, Rule]:
        return {"Add": _biased_matmul}


def _biased_matmul(node: ir.Node, context: Context) -> Decision:
    for product, bias in patterns.either_order(node):
        matmul = nodes.source(product, "MatMul", "Gemm")
        if matmul is None or nodes.operand(matmul, 2) is not None or not quantization.is_weight(bias):
            continue
        if any(values.rank(value) != 2 for value in matmul.inputs[:2]):
            continue
        if values.dtype(product) not in families.FLOATS:
            continue
        if not values.sole_reader(product) or not patterns.keeps_shape(product, bias):
            return Declined(node, "the product has other readers, or the bias enlarges it")
        if not context.can_write("Gemm"):
            return Declined(node, "the target does not take Gemm")
        return _as_gemm(node, matmul, bias)
    return None


def _as_gemm(add: ir.Node, matmul: ir.Node, bias: ir.Value) -> Selection:
    attributes = {**matmul.attributes, "beta": None}
    return Selection.replacing(add, lambda editor: editor.op("Gemm", *matmul.inputs[:2], bias, **attributes))


class FlattenLinear(NodeOptimizer):
    """Writes a MatMul and Add between two Reshapes as a Gemm, by letting the Reshapes flatten its batch axes.

    It is not a default: OpenCV and Rockchip's compiler look for attention in the unflattened form.
    """

    name = "flatten-linear"
    stage = Stage.LOWERING  # the layout cut sees more in the unflattened form
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.RESHAPING, _between_reshapes)


def _between_reshapes(node: ir.Node, context: Context) -> Decision:
    pair = patterns.with_constant(nodes.private_source(node.inputs[0], "Add"))
    matmul = pair and nodes.private_source(pair.variable, "MatMul")
    if not pair or not matmul or nodes.source(x := nodes.required(matmul), *families.RESHAPING) is None:
        return None
    weight = values.static_shape(matmul.inputs[1])
    before = values.dims(x)
    end = values.dims(node.outputs[0])
    if not weight or len(weight) != 2 or not before or end is None or values.static_shape(pair.constant) != weight[1:]:
        return None
    if values.dtype(x) is not ir.DataType.FLOAT or not context.can_write("Gemm", "Reshape"):
        return Declined(matmul, "it is not float32, or the target does not take Gemm")
    rows = symbolic.product(before[:-1])
    if not build.can_reshape(before, (rows, weight[0])) or not build.can_reshape((rows, weight[1]), end):
        return Declined(matmul, "no constant shape restores its batch axes")

    def write(editor: Editor) -> ir.Value:
        flat = build.reshape(editor, x, (rows, weight[0]))
        return build.reshape(editor, editor.op("Gemm", flat, matmul.inputs[1], pair.constant), end)

    return Selection.replacing(node, write)
