"""Puts back together the activations that exporters spell out."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import parameters
from onnxfit.rewrite import patterns
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection

_KERNEL_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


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


def _factors(node: ir.Node) -> tuple[list[ir.Value], list[float]]:
    """A short product, flattened to its tensors and its numbers. A divisor counts as its reciprocal."""
    found: list[ir.Value] = []
    numbers: list[float] = []
    pending = [node]
    for current in pending:
        operands = nodes.present(current)
        if (pair := patterns.with_scalar(current)) is not None and pair[1]:
            operands = [pair[0]]
            numbers.append(pair[1] if nodes.op(current) == "Mul" else 1 / pair[1])
        elif nodes.op(current) == "Div":
            found.append(current.outputs[0])
            continue
        for value in operands:
            inner = nodes.private_source(value, "Mul", "Div") if len(pending) < 4 else None
            if inner is None:
                found.append(value)
            else:
                pending.append(inner)
    return found, numbers


def _is_only(numbers: list[float], wanted: float, like: ir.Value) -> bool:
    """Whether the one factor is `wanted`, written as a product or as a division by its reciprocal."""
    if len(numbers) != 1:
        return False
    reciprocal = np.asarray(1 / wanted, (values.dtype(like) or ir.DataType.FLOAT).numpy()).item()
    return patterns.is_number(numbers[0], wanted, like) or numbers[0] == 1 / reciprocal


def _scaled(value: ir.Value, wanted: float) -> list[ir.Value]:
    """The tensors of a private product whose one number is `wanted`."""
    if (product := nodes.private_source(value, "Mul", "Div")) is None:
        return []
    found, numbers = _factors(product)
    return found if _is_only(numbers, wanted, value) else []


def _plus(value: ir.Value, number: float) -> ir.Value | None:
    pair = patterns.with_scalar(nodes.private_source(value, "Add"))
    return pair[0] if pair is not None and pair[1] == number else None


def _product(node: ir.Node, context: Context) -> Decision:
    found, numbers = _factors(node)
    if len(found) == 1 and _is_only(numbers, 1 / 6, found[0]) and (x := _relu6_of_shifted(found[0])) is not None:
        return _write(node, context, "HardSigmoid", x, alpha=1 / 6, beta=0.5)
    for x, gate in (found, found[::-1]) if len(found) == 2 else ():
        if _is_only(numbers, 0.5, x) and (form := _gelu_form(x, gate)):
            return _write(node, context, "Gelu", x, approximate=None if form == "erf" else "tanh")
        sigmoid = nodes.private_source(gate, "HardSigmoid")
        fused_gate = sigmoid is not None and not numbers and sigmoid.inputs[0] is x and _is_swish_gate(sigmoid)
        if fused_gate or (_is_only(numbers, 1 / 6, x) and _relu6_of_shifted(gate) is x):
            return _write(node, context, "HardSwish", x)
    return None


def ends_gelu(node: ir.Node) -> bool:
    found, numbers = _factors(node) if nodes.op(node) in ("Mul", "Div") else ([], [])
    pairs = (found, found[::-1]) if len(found) == 2 else ()
    return any(_is_only(numbers, 0.5, x) and _gelu_form(x, gate) for x, gate in pairs)


def _relu6_of_shifted(value: ir.Value) -> ir.Value | None:
    clip = nodes.private_source(value, "Clip")
    return _plus(nodes.required(clip), 3) if clip is not None and parameters.clip_bounds(clip) == (0, 6) else None


def _is_swish_gate(sigmoid: ir.Node) -> bool:
    alpha, beta = nodes.attribute(sigmoid, "alpha", 0.2), nodes.attribute(sigmoid, "beta", 0.5)
    return bool(np.float32(alpha) == np.float32(1 / 6) and beta == 0.5)


def _gelu_form(x: ir.Value, gate: ir.Value) -> str | None:
    curve = nodes.private_source(_plus(gate, 1), "Erf", "Tanh")
    if curve is None:
        return None
    if nodes.op(curve) == "Erf":
        return "erf" if _scaled(nodes.required(curve), math.sqrt(0.5)) == [x] else None
    inner = _scaled(nodes.required(curve), math.sqrt(2 / math.pi))
    total = nodes.private_source(inner[0], "Add") if len(inner) == 1 else None
    for linear, cubic in patterns.either_order(total) if total is not None else ():
        cube = _scaled(cubic, 0.044715)
        power = patterns.with_scalar(nodes.private_source(cube[0], "Pow")) if len(cube) == 1 else None
        if linear is x and (cube == [x] * 3 or power == (x, 3)):
            return "tanh"
    return None


def _hard_sigmoid(node: ir.Node, context: Context) -> Decision:
    shifted = patterns.with_scalar(nodes.private_source(node.inputs[0], "Add"))
    if shifted is None or parameters.clip_bounds(node) != (0, 1):
        return None
    x, alpha = patterns.with_scalar(nodes.private_source(shifted[0], "Mul")) or (shifted[0], 1.0)
    return _write(node, context, "HardSigmoid", x, alpha=float(alpha), beta=float(shifted[1]))


def _prelu(node: ir.Node, context: Context) -> Decision:
    """The positive part of x, plus or minus constants times its negative part."""
    subtracts = nodes.op(node) == "Sub"
    for positive, negative in patterns.either_order(node)[: 1 if subtracts else 2]:
        if (x := _clamped(positive, "Max")) is None:
            continue
        slope: Array = np.array(-1.0 if subtracts else 1.0)
        while (pair := patterns.with_constant(nodes.private_source(negative, "Mul"))) is not None:
            if not patterns.keeps_shape(x, pair[1]):
                return Declined(node, "the slope enlarges the input")
            negative, slope = pair[0], slope * np.asarray(values.array(pair[1]), np.float64)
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
    return pair[0] if pair is not None and pair[1] == 0 else None


def _negative_part(value: ir.Value, x: ir.Value) -> float | None:
    """k, if the value is k * min(x, 0)."""
    if _clamped(value, "Min") is x:
        return 1.0
    if (negation := nodes.private_source(_clamped(value, "Max"), "Neg")) is not None:
        return -1.0 if negation.inputs[0] is x else None
    difference = nodes.private_source(value, "Sub")
    magnitude = difference and nodes.private_source(difference.inputs[1], "Abs")
    return 2.0 if difference and magnitude and difference.inputs[0] is x and magnitude.inputs[0] is x else None
