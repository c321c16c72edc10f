"""Small matchers that rules share. Constants are always compared exactly."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit.graph import nodes, normalize, tags, values
from onnxfit.ops import families
from onnxfit.shapes import infer

_MAX_SCANNED_BYTES = 1 << 24


def commutes(node: ir.Node) -> bool:
    return nodes.op(node) in families.COMMUTATIVE or nodes.op(node) in ("Min", "Max")


def attribute_or_default(node: ir.Node, name: str) -> Any:
    if (found := nodes.attribute(node, name)) is not None:
        return found
    return default_attribute(node, name)


def default_attribute(node: ir.Node, name: str) -> Any:
    """What the op's schema gives a node that leaves the attribute out."""
    schema = normalize.schema(node.op_type, node.version) if node.version else None
    if schema is None or name not in schema.attributes or not schema.attributes[name].default_value.type:
        return None
    default = onnx.helper.get_attribute_value(schema.attributes[name].default_value)
    return default.decode() if isinstance(default, bytes) else default


class WithConstant(NamedTuple):
    variable: ir.Value
    constant: ir.Value


class WithScalar(NamedTuple):
    variable: ir.Value
    number: float


def with_constant(node: ir.Node | None) -> WithConstant | None:
    """The operands of a binary node. The constant may be on the left only if order is free."""
    if node is None or len(node.inputs) != 2:
        return None
    left = nodes.required(node, 0)
    right = nodes.required(node, 1)
    if values.is_constant(right):
        return WithConstant(left, right)
    return WithConstant(right, left) if commutes(node) and values.is_constant(left) else None


def with_scalar(node: ir.Node | None) -> WithScalar | None:
    """As `with_constant`, for one number that does not broadcast the variable to a higher rank."""
    if (pair := with_constant(node)) is None or (number := values.scalar(pair.constant)) is None:
        return None
    return WithScalar(pair.variable, number) if keeps_shape(pair.variable, pair.constant) else None


def keeps_shape(x: ir.Value, other: ir.Value) -> bool:
    """Whether broadcasting `x` with `other` provably leaves its shape as it is."""
    mine = values.dims(x)
    theirs = values.dims(other)
    if mine is None or theirs is None:
        return theirs == ()
    return len(theirs) <= len(mine) and all(b == 1 or a == b for a, b in zip(reversed(mine), reversed(theirs)))


def is_number(number: float | None, wanted: float, like: ir.Value) -> bool:
    """Whether `number` is `wanted`, as the value's type rounds it if that is a float type."""
    kind = values.dtype(like)
    if number is None or kind is None:
        return False
    return bool(number == (np.asarray(wanted, kind.numpy()).item() if kind.is_floating_point() else wanted))


def is_filled_with(value: ir.Value | None, number: float) -> bool:
    if value is None or not values.is_constant(value) or values.nominal_bytes(value) > _MAX_SCANNED_BYTES:
        return False
    held = values.array(value)
    return held is not None and held.size > 0 and held.flat[0] == number and bool((held == number).all())


def sole_source(value: ir.Value) -> ir.Node | None:
    """The writer of a value that has one reader, if the two are in the same part of a split."""
    reader = values.sole_reader(value)
    writer = value.producer()
    if reader is None or writer is None or not infer.is_sound(writer):
        return None
    return writer if tags.part(reader) == tags.part(writer) else None


def either_order(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    if len(node.inputs) != 2:
        return []
    left = nodes.required(node, 0)
    right = nodes.required(node, 1)
    return [(left, right), (right, left)]
