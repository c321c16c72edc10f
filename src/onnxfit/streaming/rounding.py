"""Follows lengths through floats, as in `ceil((length - kernel) / stride)`, which codecs compute their padding with."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.shapes import contents

# A float32 holds the lengths of long signals exactly, and a float16 does not.
_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_LARGEST_DENOMINATOR = 1 << 8
_FOLLOWED = ("Cast", "Floor", "Ceil", "Add", "Sub", "Mul", "Div")


class _Ratio(NamedTuple):
    numerator: Dim
    denominator: int


def follow(node: ir.Node) -> None:
    """Records the length that a Cast from a float gives, if it is one."""
    result = node.outputs[0]
    if nodes.op(node) != "Cast" or values.dtype(result) is ir.DataType.BOOL or not contents.is_tracked(result):
        return
    if values.contents(result) is not None or (ratio := _ratio(nodes.required(node))) is None:
        return
    if ratio.denominator == 1 or symbolic.never_negative(ratio.numerator):  # a Cast rounds towards zero
        held = np.full(values.known_shape(result), ratio.numerator // ratio.denominator, object)
        values.record(result, values.dims(result), held)


def _ratio(value: ir.Value) -> _Ratio | None:
    """The one element of the value, without rounding errors."""
    if (held := values.contents(value)) is not None:
        return _Ratio(held.item(), 1) if held.size == 1 else None
    if values.dtype(value) not in _WIDE_FLOATS:
        return None
    if (number := values.scalar(value)) is not None:
        is_simple = float(number * _LARGEST_DENOMINATOR).is_integer()
        return _Ratio(*float(number).as_integer_ratio()) if is_simple else None
    if (node := value.producer()) is None or nodes.op(node) not in _FOLLOWED:
        return None
    match nodes.op(node), [_ratio(operand) for operand in nodes.present(node)]:
        case "Cast", [a]:
            return a
        case "Floor", [(a, b)]:
            return _Ratio(a // b, 1)
        case "Ceil", [(a, b)]:
            return _Ratio(symbolic.ceiling_quotient(a, b), 1)
        case "Add", [(a, b), (c, d)]:
            return _Ratio(a * d + c * b, b * d)
        case "Sub", [(a, b), (c, d)]:
            return _Ratio(a * d - c * b, b * d)
        # After a division has rounded, a product could land beside the whole number that it should be.
        case "Mul", [(a, 1), (c, d)] if d == 1 or values.is_constant(node.inputs[1]):
            return _Ratio(a * c, d)
        case "Div", [(a, 1), (int(c), 1)] if c > 0:
            return _Ratio(a, c)
    return None
