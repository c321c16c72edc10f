"""Finds the tensors that may hold an infinity which the model goes on to handle, such as a Log of 0 before a Clip.

A rewrite that multiplies by a weight of zero, or subtracts two terms, would turn that infinity into NaN.
"""

from __future__ import annotations

import enum

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, maps, parameters
from onnxfit.rewrite import patterns

REASON = "it may read an infinity, which would become NaN"

# How many dense layers an infinity outlasts. One layer gives it both signs, and the next adds those up to NaN,
# in the original too. A model's inputs count as finite once a layer has read them.
_LAYERS_FROM_AN_OP = 2
_LAYERS_FROM_AN_INPUT = 1

_DENSE = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_BOUNDED = frozenset({"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh"})
_UNBOUNDED = frozenset({"Atanh", "Cosh", "Exp", "LogSoftmax", "ReduceLogSum", "Sinh", "If", "Loop", "Scan"})
# The operand that makes the result infinite where it is 0.
_POLES = {"Div": 1, "Log": 0, "Reciprocal": 0}
_NEVER_NEGATIVE = frozenset({"Abs", "HardSigmoid", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Relu", "Sigmoid"})
_KEEP_SIGN = families.RESHAPING | {"Expand", "GlobalAveragePool", "ReduceMax", "ReduceMean", "Slice", "Transpose"}
_DEEPEST_PROOF = 6


class _Sign(enum.IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


def tensors(model: ir.Model) -> set[ir.Value]:
    """Those that may hold an infinity. Sums and products are taken not to overflow."""
    layers_left = dict.fromkeys(model.graph.inputs, _LAYERS_FROM_AN_INPUT)
    for node in nodes.walk(model.graph):
        for body in nodes.bodies(node):
            layers_left.update(dict.fromkeys(body.inputs, _LAYERS_FROM_AN_OP))
        left = max((layers_left.get(x, 0) for x in nodes.present(node) if _is_real(x)), default=0)
        if _is_bounded(node):
            left = 0
        elif nodes.op(node) in _DENSE:
            left -= nodes.attribute(node, "group", 1) == 1 or left == _LAYERS_FROM_AN_INPUT
        elif _makes_infinity(node):
            left = _LAYERS_FROM_AN_OP
        layers_left.update(dict.fromkeys(node.outputs, left))
    return {value for value, left in layers_left.items() if left > 0}


def _is_real(value: ir.Value) -> bool:
    kind = values.dtype(value)
    return kind is None or kind.is_floating_point()


def _is_bounded(node: ir.Node) -> bool:
    if nodes.op(node) == "Clip":
        return (bounds := parameters.clip_bounds(node)) is not None and bool(np.isfinite(bounds).all())
    return nodes.op(node) in _BOUNDED


def _makes_infinity(node: ir.Node) -> bool:
    op = nodes.op(node)
    if op in _UNBOUNDED or not (node.version or maps.index_map(node)):
        return True
    if op in _POLES and _may_reach_zero(node, nodes.required(node, _POLES[op])):
        return True
    if op == "Pow" and _Sign.POSITIVE not in map(_sign, nodes.present(node)):
        return True
    if op == "Cast" and values.dtype(node.outputs[0]) is ir.DataType.FLOAT16:
        return True
    stored = [values.array(value) for value in nodes.present(node) if _is_real(value)]
    if op in ("ConstantOfShape", "Pad") and (fill := nodes.attribute(node, "value")) is not None:
        stored.append(np.asarray(fill))
    return op != "Clip" and any(held is not None and np.isinf(held).any() for held in stored)


def _may_reach_zero(node: ir.Node, operand: ir.Value) -> bool:
    if (held := values.array(operand)) is not None:
        return not held.all()
    reader = values.sole_reader(node.outputs[0])
    if reader is not None and nodes.op(reader) == "Where" and reader.inputs[2] is node.outputs[0]:
        test = patterns.with_scalar(nodes.source(reader.inputs[0], "Equal"))
        if test is not None and test.variable is operand and test.number == 0:  # as in TensorFlow's divide_no_nan
            return False
    return _sign(operand) is not _Sign.POSITIVE


def _sign(value: ir.Value, depth: int = _DEEPEST_PROOF) -> _Sign:
    """Enough to see that a variance plus an epsilon is positive, and its root too."""
    if (held := values.array(value)) is not None:
        return _Sign(int((held >= 0).all()) + int((held > 0).all()))
    if (node := value.producer()) is None or not depth:
        return _Sign.ANY
    op = nodes.op(node)
    is_square = op == "Mul" and node.inputs[0] is node.inputs[1]
    if op in _NEVER_NEGATIVE or is_square or (op == "Pow" and values.scalar(node.inputs[1]) == 2):
        return _Sign.NOT_NEGATIVE
    if op == "Clip":
        low = nodes.operand(node, 1)
        return _Sign.ANY if low is None else _sign(low, depth - 1)
    signs = [_sign(operand, depth - 1) for operand in nodes.present(node)[:2]]
    if op == "Max" or (op == "Add" and min(signs) > _Sign.ANY):
        return max(signs)
    if op == "Sqrt":
        return max(signs[0], _Sign.NOT_NEGATIVE)
    if op == "ReduceSum":  # it may be over nothing
        return min(signs[0], _Sign.NOT_NEGATIVE)
    return signs[0] if op in _KEEP_SIGN else _Sign.ANY
