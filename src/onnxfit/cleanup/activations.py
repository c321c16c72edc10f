"""Puts back together the activations that exporters spell out."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import parameters
from onnxfit.rewrite import formulas, patterns
from onnxfit.rewrite.matching import OneOf, Op, Pattern, Product, Scalar
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection
from onnxfit.rewrite.terms import Term

_KERNEL_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def _clip(inner: Pattern, low: float, high: float) -> Pattern:
    return Op("Clip", inner, ..., where=lambda node: parameters.clip_bounds(node) == (low, high))


_RELU6_OF_SHIFTED = _clip(Op("Add", "x", 3), 0, 6)
_SIXTH_OF_RELU6 = Product(_RELU6_OF_SHIFTED, times=1 / 6)
_CLIPPED_LINE = _clip(Op("Add", OneOf(Op("Mul", "x", Scalar().named("alpha")), "x"), Scalar().named("beta")), 0, 1)
_HARD_SWISH = OneOf(
    Op("Mul", "x", Op("HardSigmoid", "x", alpha=1 / 6, beta=0.5)),
    Product("x", _RELU6_OF_SHIFTED, times=1 / 6),
)

_ERF_CURVE = Op("Erf", Product("x", times=math.sqrt(0.5)).named("erf_argument"))
_CUBIC = OneOf(Product(Op("Pow", "x", 3), times=formulas.GELU_CUBIC), Product("x", "x", "x", times=formulas.GELU_CUBIC))
_TANH_CURVE = Op("Tanh", Product(Op("Add", "x", _CUBIC), times=math.sqrt(2 / math.pi))).named("tanh")
_GELU = Product("x", Op("Add", OneOf(_ERF_CURVE, _TANH_CURVE), 1), times=0.5)


class FuseActivations(NodeOptimizer):
    """Puts decomposed PRelu, HardSigmoid, HardSwish and Gelu back together, where the opset has them."""

    name = "fuse-activations"

    def rules(self) -> Mapping[str, Rule]:
        return {"Add": _prelu, "Sub": _prelu, "Clip": _hard_sigmoid, "Mul": _product, "Div": _product}


def _write(node: ir.Node, context: Context, op: str, x: ir.Value, **attributes: object) -> Decision:
    if values.dtype(x) not in _KERNEL_TYPES:
        return None
    if not context.can_write(op):
        return Declined(node, f"the opset or the target lacks {op}")
    return Selection.replacing(node, lambda editor: editor.op(op, x, **attributes))


def _product(node: ir.Node, context: Context) -> Decision:
    if (found := _SIXTH_OF_RELU6.match(node)) is not None:
        return _write(node, context, "HardSigmoid", found["x"], alpha=1 / 6, beta=0.5)
    if (found := _GELU.match(node)) is not None:
        if not context.can_write("Gelu") and nodes.source(found.get("erf_argument"), "Mul") is not None:
            x = found["x"]  # runtimes do not fuse TensorFlow's product with a reciprocal
            return Selection.replacing(node, lambda editor: formulas.gelu(Term(editor, x)).value)
        return _write(node, context, "Gelu", found["x"], approximate=None if found.get("tanh") is None else "tanh")
    if (found := _HARD_SWISH.match(node)) is not None:
        return _hard_swish(node, context, found["x"])
    return None


def _hard_swish(node: ir.Node, context: Context, x: ir.Value) -> Decision:
    """Where there is no HardSwish, a product with HardSigmoid is what runtimes fuse."""
    is_gated = any(nodes.source(value, "HardSigmoid") for value in node.inputs)
    if is_gated or context.can_write("HardSwish") or not context.can_write("HardSigmoid"):
        return _write(node, context, "HardSwish", x)
    if values.dtype(x) not in _KERNEL_TYPES:
        return None
    return Selection.replacing(
        node, lambda editor: editor.op("Mul", x, editor.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
    )


def ends_gelu(node: ir.Node) -> bool:
    return _GELU.match(node) is not None


def _hard_sigmoid(node: ir.Node, context: Context) -> Decision:
    if (found := _CLIPPED_LINE.match(node)) is None:
        return None
    alpha = 1.0 if found.get("alpha") is None else found.number("alpha")
    return _write(node, context, "HardSigmoid", found["x"], alpha=float(alpha), beta=float(found.number("beta")))


def _prelu(node: ir.Node, context: Context) -> Decision:
    """The positive part of x, plus or minus constants times its negative part."""
    subtracts = nodes.op(node) == "Sub"
    for positive, negative in patterns.either_order(node)[: 1 if subtracts else 2]:
        if (x := _clamped(positive, "Max")) is None:
            continue
        slope: Array = np.array(-1.0 if subtracts else 1.0)
        while (pair := patterns.with_constant(nodes.private_source(negative, "Mul"))) is not None:
            if not patterns.keeps_shape(x, pair.constant):
                return Declined(node, "the slope enlarges the input")
            negative = pair.variable
            slope = slope * np.asarray(values.array(pair.constant), np.float64)
        if (multiple := _negative_part(negative, x)) and values.dtype(x) in _KERNEL_TYPES:
            return _as_prelu(node, context, x, slope * multiple)
    return None


def _as_prelu(node: ir.Node, context: Context, x: ir.Value, slope: Array) -> Decision:
    if not context.can_write("PRelu"):
        return Declined(node, "the target lacks PRelu")
    return Selection.replacing(node, lambda editor: editor.op("PRelu", x, editor.constant_like(x, slope)))


def _clamped(value: ir.Value, op: str) -> ir.Value | None:
    """x, if the value is Max(x, 0) or Min(x, 0) as `op` says."""
    if op == "Max" and (relu := nodes.private_source(value, "Relu")) is not None:
        return relu.inputs[0]
    pair = patterns.with_scalar(nodes.private_source(value, op))
    return pair.variable if pair is not None and pair.number == 0 else None


def _negative_part(value: ir.Value, x: ir.Value) -> float | None:
    """k, if the value is k * min(x, 0)."""
    if _clamped(value, "Min") is x:
        return 1.0
    if (negation := nodes.private_source(_clamped(value, "Max"), "Neg")) is not None:
        return -1.0 if negation.inputs[0] is x else None
    difference = nodes.private_source(value, "Sub")
    magnitude = difference and nodes.private_source(difference.inputs[1], "Abs")
    return 2.0 if difference and magnitude and difference.inputs[0] is x and magnitude.inputs[0] is x else None
