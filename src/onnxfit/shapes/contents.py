"""Follows the elements of shape tensors through the arithmetic that exporters do on them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, kernels

MAX_ELEMENTS = 64
_LIMIT = {ir.DataType.INT64: 2**63, ir.DataType.INT32: 2**31, ir.DataType.BOOL: 2}


def is_tracked(value: ir.Value) -> bool:
    if values.dtype(value) not in _LIMIT or (shape := values.static_shape(value)) is None:
        return False
    return math.prod(shape) <= MAX_ELEMENTS


def of_constant(value: ir.Value) -> Array | None:
    held = values.array(value) if is_tracked(value) else None
    return None if held is None else held.astype(object)


def of_result(node: ir.Node) -> Array | None:
    """The first output's elements. Its type and dims must be recorded already."""
    result = node.outputs[0]
    op = nodes.op(node)
    if op not in _OPS or not is_tracked(result):
        return None
    if op in ("Shape", "Size"):
        if (x := values.dims(node.inputs[0])) is None:
            return None
        part = x[nodes.attribute(node, "start") : nodes.attribute(node, "end")]
        elements: Any = part if op == "Shape" else symbolic.product(x)
    else:
        operands = [values.contents(value) for value in nodes.present(node)]
        if operands[0] is None:
            return None
        if op == "Cast" and values.dtype(result) is ir.DataType.BOOL:
            elements = np.frompyfunc(lambda number: _negated(_equal(number, 0)), 1, 1)(operands[0])
        elif op in families.RESHAPING or op in ("Cast", "Identity"):
            elements = operands[0]
        elif any(operand is None for operand in operands):
            return None
        elif op in _ARITHMETIC:
            elements = np.frompyfunc(_ARITHMETIC[op], len(operands), 1)(*operands)
        elif op == "ReduceProd" and values.static_shape(result) in ((), (1,)):
            elements = symbolic.product(operands[0].flat)
        elif op == "Concat" or all(map(values.is_constant, nodes.present(node)[1:])):
            kernel = kernels.kernel(node)
            elements = kernel and kernel(*operands)
        else:
            return None
    held = np.asarray(elements).astype(object)
    kind = values.dtype(result)
    assert kind is not None
    limit = _LIMIT[kind]
    if any(item is None or (isinstance(item, int) and not -limit <= item < limit) for item in held.flat):
        return None
    return held.reshape(values.known_shape(result))


def _divide(a: Dim, b: Dim) -> Dim | None:
    """Div truncates, which is floor division only where nothing is negative."""
    if b != 0 and symbolic.never_negative(a) and symbolic.never_negative(b):
        return a // b
    return symbolic.quotient(a, b)


def _remainder(a: Dim, b: Dim) -> Dim | None:
    """Mod's two conventions agree where nothing is negative."""
    is_plain = b != 0 and symbolic.never_negative(a) and symbolic.never_negative(b)
    return a - a // b * b if is_plain else None


def _equal(a: Dim, b: Dim) -> bool | None:
    """PyTorch's `expand` compares each length with -1, which none can be."""
    if a == b:
        return True
    return False if symbolic.never_negative(a - b - 1) or symbolic.never_negative(b - a - 1) else None


def _negated(truth: bool | None) -> bool | None:
    return None if truth is None else not truth


_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda number: symbolic.maximum(number, -number),
    "Div": _divide,
    "Mod": _remainder,
    "Min": lambda *numbers: functools.reduce(symbolic.minimum, numbers),
    "Max": lambda *numbers: functools.reduce(symbolic.maximum, numbers),
    "Equal": _equal,
    "Not": _negated,
    "Where": lambda truth, a, b: a if truth else b,
}
_OPS = {"Shape", "Size", "Cast", "Identity", "Concat", "Gather", "Slice", "Transpose", "ConstantOfShape", "ReduceProd"}
_OPS |= families.RESHAPING | _ARITHMETIC.keys()
