"""Follows the elements of shape tensors through the arithmetic that exporters do on them."""

from __future__ import annotations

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

_MAX_ELEMENTS = 64
_LIMIT = {ir.DataType.INT64: 2**63, ir.DataType.INT32: 2**31}


def is_tracked(value: ir.Value) -> bool:
    if values.dtype(value) not in _LIMIT or (shape := values.static_shape(value)) is None:
        return False
    return math.prod(shape) <= _MAX_ELEMENTS


def of_constant(value: ir.Value) -> Array | None:
    held = values.array(value) if is_tracked(value) else None
    return None if held is None else held.astype(object)


def of_result(node: ir.Node) -> Array | None:
    """The first output's elements. Its type and dims must be recorded already."""
    result, op = node.outputs[0], nodes.op(node)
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
        if op in families.RESHAPING or op in ("Cast", "Identity"):
            elements = operands[0]
        elif any(operand is None for operand in operands):
            return None
        elif op in _ARITHMETIC:
            elements = np.frompyfunc(_ARITHMETIC[op], len(operands), 1)(*operands)
        elif op == "Concat" or all(map(values.is_constant, nodes.present(node)[1:])):
            kernel = kernels.kernel(node)
            elements = kernel and kernel(*operands)
        else:
            return None
    held = np.asarray(elements).astype(object)
    limit = _LIMIT[values.dtype(result) or ir.DataType.INT64]
    if any(item is None or (isinstance(item, int) and not -limit <= item < limit) for item in held.flat):
        return None
    return held.reshape(values.static_shape(result) or ())


def _divide(a: Dim, b: Dim) -> Dim | None:
    """Div truncates, which is floor division only where nothing is negative."""
    if isinstance(b, int) and b > 0 and symbolic.never_negative(a):
        return a // b
    return symbolic.quotient(a, b)


_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _divide,
}
_OPS = {"Shape", "Size", "Cast", "Identity", "Concat", "Gather", "Slice", "Transpose", "ConstantOfShape"}
_OPS |= families.RESHAPING | _ARITHMETIC.keys()
