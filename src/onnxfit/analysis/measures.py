"""The axes and sizes of the tensors that the cost models price."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfit.graph import nodes, values

CHANNEL_AXIS = 1
HEIGHT_AXIS = 2
WIDTH_AXIS = 3


def is_float(value: ir.Value) -> bool:
    return values.dtype(value) is ir.DataType.FLOAT


def is_tied_weight(value: ir.Value) -> bool:
    """Whether it is the Transpose of a weight that has other readers. A session computes that once, while loading."""
    flip = nodes.source(value, "Transpose")
    return flip is not None and values.is_constant(flip.inputs[0]) and values.use_count(nodes.required(flip)) > 1


def length(value: ir.Value | None, axis: int = CHANNEL_AXIS) -> int | None:
    """A fixed length; by default the number of channels."""
    known = values.dims(value)
    found = None if known is None or axis >= len(known) else known[axis]
    return found if isinstance(found, int) and found > 0 else None


def elements(value: ir.Value) -> int:
    """With a stand-in for each dynamic length."""
    return math.prod(values.nominal_shape(value))


def positions(value: ir.Value, axis: int = CHANNEL_AXIS) -> int:
    """The elements in each channel."""
    return elements(value) // max(1, values.nominal_shape(value)[axis])


def spatial_lengths(value: ir.Value) -> list[int]:
    """With a stand-in for each dynamic one."""
    return list(values.nominal_shape(value)[CHANNEL_AXIS + 1 :])
