"""Small matchers that rules share. Constants are always compared exactly."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families


def with_constant(node: ir.Node | None) -> tuple[ir.Value, ir.Value] | None:
    """(variable, constant) of a binary node. The constant may be on the left only if order is free."""
    if node is None or len(node.inputs) != 2:
        return None
    left, right = nodes.required(node, 0), nodes.required(node, 1)
    if values.is_constant(right):
        return left, right
    commutes = nodes.op(node) in families.COMMUTATIVE or nodes.op(node) in ("Min", "Max")
    return (right, left) if commutes and values.is_constant(left) else None


def with_scalar(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """(variable, number), where the number does not broadcast the variable to a higher rank."""
    if node is None or (pair := with_constant(node)) is None or (number := values.scalar(pair[1])) is None:
        return None
    return (pair[0], number) if keeps_shape(pair[0], pair[1]) else None


def keeps_shape(x: ir.Value, other: ir.Value) -> bool:
    """Whether broadcasting `x` with `other` provably leaves its shape as it is."""
    mine, theirs = values.dims(x), values.dims(other)
    if theirs is None or len(theirs) > len(mine or ()):
        return False
    return all(b == 1 or a == b for a, b in zip(reversed(mine or ()), reversed(theirs)))


def is_number(number: float | None, wanted: float, like: ir.Value) -> bool:
    """Whether `number` is `wanted` as the value's type rounds it."""
    kind = values.dtype(like)
    return number is not None and kind is not None and number == np.asarray(wanted, kind.numpy()).item()


def is_filled_with(value: ir.Value | None, number: float) -> bool:
    if value is None or not values.is_constant(value) or values.nominal_bytes(value) > 1 << 24:
        return False
    held = values.array(value)
    return held is not None and held.size > 0 and held.flat[0] == number and bool((held == number).all())


def either_order(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    if len(node.inputs) != 2:
        return []
    left, right = nodes.required(node, 0), nodes.required(node, 1)
    return [(left, right), (right, left)]
