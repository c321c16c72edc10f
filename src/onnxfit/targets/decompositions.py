"""Rewrites ops that a target refuses in terms of ops that it takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import parameters, since, windows
from onnxfit.ops.parameters import Span
from onnxfit.qdq import quantization, weights
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage

_COUNT_PADDING = "count_include_pad"
_GELU_CUBIC = 0.044715
_SELU_ALPHA = 1.6732632
_SELU_GAMMA = 1.050701


class Decompose(NodeOptimizer):
    """Rewrites an op that the target refuses as ops that it takes."""

    name = "decompose"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {
            **dict.fromkeys((*RECIPES, *FOR_ACCELERATORS), _decompose),
            "AveragePool": _recounted_pool,
            "ConvTranspose": _dilated_conv_transpose,
        }

    def repairs(self, node: ir.Node, context: Context) -> bool:
        return self.rewrites(node, context)


class _Writer:
    """Shorthand for formulas: numbers become constants of the node's type."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor = editor
        self.node = node
        self.x = nodes.required(node)

    def __call__(self, op: str, *operands: ir.Value | float | Array | None) -> ir.Value:
        inputs = (o if o is None or isinstance(o, ir.Value) else self.editor.constant_like(self.x, o) for o in operands)
        return self.editor.op(op, *inputs)

    def get(self, name: str, default: float) -> float:
        return float(nodes.attribute(self.node, name, default))

    def reduce(self, op: str, x: ir.Value) -> ir.Value:
        axes = parameters.reduced_axes(self.node)
        assert axes is not None
        return build.reduce(self.editor, op, x, axes, nodes.attribute(self.node, "keepdims", 1))

    def hard_sigmoid(self, alpha: float, beta: float) -> ir.Value:
        """By way of Relu6, the one Clip that every accelerator has."""
        line = self("Add", self("Mul", self.x, 6 * alpha), 6 * beta)
        return self("Mul", build.clip(self.editor, line, 0, 6), 1 / 6)

    def softplus(self) -> ir.Value:
        """In the form that cannot overflow."""
        decay = self("Exp", self("Mul", self("Abs", self.x), -1))
        rounded = self("Add", decay, 1)
        lost = self("Add", self("Sub", 1, rounded), decay)  # in the negative tail, this is the whole result
        return self("Add", self("Relu", self.x), self("Add", self("Log", rounded), lost))

    def exponential_unit(self, alpha: float, divisor: float) -> ir.Value:
        negative = self("Exp", self("Div", self("Min", self.x, 0), divisor))
        return self("Add", self("Relu", self.x), self("Mul", self("Sub", negative, 1), alpha))

    def leaky(self, slope: ir.Value | float | None) -> ir.Value:
        positive = self("Relu", self.x)
        return self("Add", positive, self("Mul", self("Sub", self.x, positive), slope))

    def total(self) -> ir.Value:
        result, *rest = nodes.present(self.node)
        for value in rest:
            result = self("Add", result, value)
        return result


def _gelu(w: _Writer) -> ir.Value:
    if nodes.attribute(w.node, "approximate", "none") == "none":
        curve = w("Erf", w("Div", w.x, math.sqrt(2)))
    else:
        cubic = w("Mul", w("Mul", w("Mul", w.x, w.x), w.x), _GELU_CUBIC)
        curve = w("Tanh", w("Mul", w("Add", w.x, cubic), math.sqrt(2 / math.pi)))
    return w("Mul", w("Mul", w.x, w("Add", curve, 1)), 0.5)


def _layer_norm(w: _Writer) -> ir.Value:
    first = parameters.axis_of(w.node, -1)
    assert first is not None
    axes = range(first, len(values.known_dims(w.x)))
    return build.layer_norm(w.editor, w.node.inputs, list(axes), parameters.epsilon(w.node))


def _gemm(w: _Writer) -> ir.Value:
    def factor(index: int, flag: str) -> ir.Value:
        matrix = nodes.required(w.node, index)
        return build.transpose(w.editor, matrix, (1, 0)) if w.get(flag, 0) else matrix

    product = w("Mul", w("MatMul", factor(0, "transA"), factor(1, "transB")), w.get("alpha", 1))
    bias = nodes.operand(w.node, 2)
    return product if bias is None else w("Add", product, w("Mul", bias, w.get("beta", 1)))


def _as_reshape(w: _Writer) -> ir.Value:
    return build.reshape(w.editor, w.x, values.known_shape(w.node.outputs[0]))


def _has_axes(node: ir.Node) -> bool:
    return bool(parameters.reduced_axes(node))


@dataclass(frozen=True)
class Recipe:
    """`refused_as_listed`: it also helps where the target lists the op and a condition fails."""

    needs: str
    write: Callable[[_Writer], ir.Value]
    applies: Callable[[ir.Node], bool] = lambda _: True
    refused_as_listed: bool = False


def _is_static(node: ir.Node) -> bool:
    """With at least one axis, and none empty."""
    shape = values.static_shape(node.outputs[0])
    return shape is not None and shape != () and 0 not in shape


def _is_plain_norm(node: ir.Node) -> bool:
    """In float32, over known axes, and without its statistics as outputs."""
    is_single = values.dtype(node.inputs[0]) is ir.DataType.FLOAT
    return is_single and len(nodes.results(node)) == 1 and parameters.axis_of(node, -1) is not None


_SOFTPLUS = "Abs Mul Exp Add Sub Log Relu"
_EXPONENTIAL = "Min Div Exp Sub Mul Relu Add"

RECIPES = {
    "ReduceL1": Recipe("Abs ReduceSum", lambda w: w.reduce("ReduceSum", w("Abs", w.x)), _has_axes),
    "ReduceSumSquare": Recipe("Mul ReduceSum", lambda w: w.reduce("ReduceSum", w("Mul", w.x, w.x)), _has_axes),
    "ReduceL2": Recipe("Mul ReduceSum Sqrt", lambda w: w("Sqrt", w.reduce("ReduceSum", w("Mul", w.x, w.x))), _has_axes),
    "ReduceLogSum": Recipe("ReduceSum Log", lambda w: w("Log", w.reduce("ReduceSum", w.x)), _has_axes),
    "GlobalAveragePool": Recipe("ReduceMean", lambda w: w.reduce("ReduceMean", w.x), _has_axes),
    "GlobalMaxPool": Recipe("ReduceMax", lambda w: w.reduce("ReduceMax", w.x), _has_axes),
    "Softsign": Recipe("Abs Add Div", lambda w: w("Div", w.x, w("Add", w("Abs", w.x), 1))),
    "Softplus": Recipe(_SOFTPLUS, _Writer.softplus),
    "Mish": Recipe(f"{_SOFTPLUS} Tanh", lambda w: w("Mul", w.x, w("Tanh", w.softplus()))),
    "Swish": Recipe("Mul Sigmoid", lambda w: w("Mul", w.x, w("Sigmoid", w("Mul", w.x, w.get("alpha", 1))))),
    "HardSigmoid": Recipe("Mul Add Clip", lambda w: w.hard_sigmoid(w.get("alpha", 0.2), w.get("beta", 0.5))),
    "HardSwish": Recipe("Mul Add Clip", lambda w: w("Mul", w.x, w.hard_sigmoid(1 / 6, 0.5))),
    "Elu": Recipe(_EXPONENTIAL, lambda w: w.exponential_unit(w.get("alpha", 1), 1)),
    "Celu": Recipe(
        _EXPONENTIAL,
        lambda w: w.exponential_unit(w.get("alpha", 1), w.get("alpha", 1)),
        lambda node: nodes.attribute(node, "alpha", 1) > 0,
    ),
    "Selu": Recipe(
        _EXPONENTIAL,
        lambda w: w("Mul", w.exponential_unit(w.get("alpha", _SELU_ALPHA), 1), w.get("gamma", _SELU_GAMMA)),
    ),
    "LeakyRelu": Recipe("Relu Sub Mul Add", lambda w: w.leaky(w.get("alpha", 0.01))),
    "PRelu": Recipe("Relu Sub Mul Add", lambda w: w.leaky(w.node.inputs[1])),
    "Gelu": Recipe("Div Erf Tanh Add Mul", _gelu),
    "Reciprocal": Recipe("Div", lambda w: w("Div", 1, w.x)),
    "Neg": Recipe("Mul", lambda w: w("Mul", w.x, -1)),
    "Sum": Recipe("Add", _Writer.total, refused_as_listed=True),
    "Mean": Recipe("Add Div", lambda w: w("Div", w.total(), len(w.node.inputs)), refused_as_listed=True),
    "Gemm": Recipe("MatMul Mul Add Transpose", _gemm, lambda node: not quantization.dq_of(node.inputs[0])),
    "LayerNormalization": Recipe("ReduceMean Sub Mul Add Sqrt Div", _layer_norm, _is_plain_norm),
    **dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze"), Recipe("Reshape", _as_reshape, _is_static)),
}


def _space_to_depth(w: _Writer) -> ir.Value:
    size = int(w.get("blocksize", 1))
    end = parameters.TO_THE_END
    corners = itertools.product(range(size), repeat=2)
    parts = [build.slice_(w.editor, w.x, {2: Span(row, end, size), 3: Span(col, end, size)}) for row, col in corners]
    return build.concat(w.editor, parts, 1)


def _is_image_maximum(node: ir.Node) -> bool:
    shape = values.static_shape(node.inputs[0])
    is_image = shape is not None and len(shape) == 4 and 0 not in shape
    return is_image and parameters.reduced_axes(node) == [2, 3] and bool(nodes.attribute(node, "keepdims", 1))


def _minimum(w: _Writer) -> ir.Value:
    return w("Neg", w("Max", *(w("Neg", value) for value in nodes.present(w.node))))


# These are tried first. They need ops that are no more basic, but that an accelerator is more likely to have.
FOR_ACCELERATORS = {
    "Min": Recipe("Neg Max", _minimum),
    "Mish": Recipe("Softplus Tanh Mul", lambda w: w("Mul", w.x, w("Tanh", w("Softplus", w.x)))),
    "ReduceMax": Recipe("GlobalMaxPool", lambda w: w("GlobalMaxPool", w.x), _is_image_maximum),
    "SpaceToDepth": Recipe(
        "Slice Concat", _space_to_depth, lambda node: nodes.opset(node) >= since.SLICE_INPUTS and _is_static(node)
    ),
}


def is_decomposable(node: ir.Node, context: Context) -> bool:
    """Whether `decompose` would rewrite the node, once the target refuses it."""
    return Decompose().rewrites(node, context)


def write(editor: Editor, node: ir.Node) -> ir.Value:
    """The node by its recipe, at the cursor."""
    return RECIPES[nodes.op(node)].write(_Writer(editor, node))


def _decompose(node: ir.Node, context: Context) -> Decision:
    recipes = [table[nodes.op(node)] for table in (FOR_ACCELERATORS, RECIPES) if nodes.op(node) in table]
    decisions = [_by_recipe(recipe, node, context) for recipe in recipes]
    return next((decision for decision in decisions if isinstance(decision, Selection)), decisions[-1])


def _by_recipe(recipe: Recipe, node: ir.Node, context: Context) -> Decision:
    x = nodes.required(node)
    target = context.target
    if (target.lists(nodes.op(node)) and not recipe.refused_as_listed) or target.refusal(node) is None:
        return None
    is_real = values.dtype(x) in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    if not recipe.applies(node) or not (is_real or recipe.needs == "Reshape"):
        return Declined(node, "its type, shape or attributes have no exact decomposition")
    if missing := [op for op in recipe.needs.split() if not context.can_write(op) or not target.takes(op, x)]:
        return Declined(node, f"the target would not take its {missing[0]} either")
    return Selection.replacing(node, lambda editor: recipe.write(_Writer(editor, node)))


def _recounted_pool(node: ir.Node, context: Context) -> Decision:
    """Counting the padding or not changes each average by a factor that depends only on its position."""
    counts_padding = 1 - nodes.attribute(node, _COUNT_PADDING, 0)
    refusal = context.target.refusal(node)
    if refusal is None or not refusal.startswith(_COUNT_PADDING):
        return None
    if not context.target.allows("AveragePool", _COUNT_PADDING, counts_padding):
        return None
    x = nodes.required(node)
    before = values.static_shape(x)
    after = values.static_shape(node.outputs[0])
    resolved = windows.windows(node)
    kernel = windows.kernel_shape(node)
    if before is None or after is None or resolved is None or kernel is None or nodes.attribute(node, "ceil_mode"):
        return Declined(node, "its shape is not static, or it rounds up")
    strides = nodes.attribute(node, "strides", [1] * len(kernel))
    dilations = nodes.attribute(node, "dilations", [1] * len(kernel))
    pads = windows.pads_attribute(resolved)
    inside = np.ones((1, 1))  # the share of each window that lies in the image
    for axis, size in enumerate(kernel):
        taps = np.arange(after[2 + axis])[:, None] * strides[axis] + np.arange(size) * dilations[axis] - pads[axis]
        inside = np.multiply.outer(inside, ((taps >= 0) & (taps < before[2 + axis])).mean(1))
    is_padded = bool((inside != 1).any())
    if is_padded and (quantization.dq_of(x) or not inside.all() or not context.can_write("Mul")):
        return Declined(node, "it is quantized, or a window lies wholly in the padding")

    def write(editor: Editor) -> ir.Value:
        pooled = editor.copy(node, [x], **{_COUNT_PADDING: counts_padding}).outputs[0]
        factors = 1 / inside if counts_padding else inside
        return editor.op("Mul", pooled, editor.constant_like(x, factors)) if is_padded else pooled

    return Selection.replacing(node, write)


def _dilated_conv_transpose(node: ir.Node, context: Context) -> Decision:
    """Dilation is the same as zeros between the taps."""
    dilations = nodes.attribute(node, "dilations", [1])
    weight = nodes.required(node, 1)
    if all(context.target.allows("ConvTranspose", "dilations", step) for step in dilations):
        return None
    shape = values.static_shape(weight)
    dq = quantization.dq_of(weight)
    if shape is None or not context.target.takes("ConvTranspose", nodes.required(node)):
        return None
    channels = weights.channel_axis(weight)  # None for one scale
    if not weights.is_rearrangeable(weight) or channels not in (None, 0, 1):
        return Declined(node, "its weight is not a constant")
    kernel = [(size - 1) * step + 1 for size, step in zip(shape[2:], dilations)]
    zero = None if dq is None else values.array(nodes.operand(dq, 2))
    background = 0 if zero is None else quantization.spread(zero, shape, 0 if channels is None else channels, 0)

    def spread_out(taps: Array) -> Array:
        result = np.broadcast_to(background, (*shape[:2], *kernel)).astype(taps.dtype)
        result[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = taps
        return result

    def build_spread(editor: Editor) -> ir.Value:
        spread = editor.derived([weights.stored(weight)], spread_out, (*shape[:2], *kernel))
        if dq is not None:
            spread = editor.copy(dq, [spread, *dq.inputs[1:]]).outputs[0]
        operands = [node.inputs[0], spread, *node.inputs[2:]]
        return editor.copy(node, operands, dilations=None, kernel_shape=kernel).outputs[0]

    return Selection.replacing(node, build_spread)
