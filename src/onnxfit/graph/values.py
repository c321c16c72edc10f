"""What is known about a value: its type, its dims, its contents and who reads it.

`value.shape` stays as the model declared it. Inferred facts live in `value.meta`, so a wrong or
stale declaration never feeds a rewrite.
"""

from __future__ import annotations

import math
from typing import cast

import onnx_ir as ir

from onnxfit.graph import tensors
from onnxfit.graph.dims import STAND_IN_LENGTH, Dims, nominal
from onnxfit.graph.tensors import Array

_DIMS, _CONTENTS, _ARRAY = "onnxfit.dims", "onnxfit.contents", "onnxfit.array"


def name(value: ir.Value) -> str:
    return value.name or ""


def dtype(value: ir.Value | None) -> ir.DataType | None:
    """The element type of a tensor; None for sequences, optionals and unknown types."""
    return value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None


def dims(value: ir.Value | None) -> Dims | None:
    return None if value is None else value.meta.data.get(_DIMS)


def rank(value: ir.Value | None) -> int | None:
    return None if (known := dims(value)) is None else len(known)


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if (known := dims(value)) is None or not all(type(dim) is int for dim in known):
        return None
    return cast("tuple[int, ...]", known)


def nominal_shape(value: ir.Value) -> tuple[int, ...]:
    """The shape with a stand-in for each dynamic length."""
    if (known := dims(value)) is None:
        return (STAND_IN_LENGTH,) * 2
    return tuple(map(nominal, known))


def nominal_bytes(value: ir.Value) -> int:
    kind = dtype(value)
    bits = 32 if kind in (None, ir.DataType.STRING, ir.DataType.UNDEFINED) else kind.bitwidth
    return (math.prod(nominal_shape(value)) * bits + 7) // 8


def contents(value: ir.Value | None) -> Array | None:
    """The elements of a short integer tensor, as an object array of ints and symbols."""
    return None if value is None else value.meta.data.get(_CONTENTS)


def record(value: ir.Value, known: Dims | None, elements: Array | None = None) -> None:
    facts = value.meta.data
    facts[_DIMS], facts[_CONTENTS] = known, elements


def tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of a constant. An initializer that is also an input can be overridden, so is none."""
    return None if value is None or value.is_graph_input() else value.const_value


def is_constant(value: ir.Value | None) -> bool:
    return tensor(value) is not None


def array(value: ir.Value | None) -> Array | None:
    if value is None or (held := tensor(value)) is None:
        return None
    if (cached := value.meta.data.get(_ARRAY)) is not None:
        return cast("Array", cached)
    result = tensors.read(held)
    if result.nbytes <= tensors.SMALL_BYTES:
        value.meta.data[_ARRAY] = result
    return result


def integers(value: ir.Value | None) -> list[int] | None:
    return None if (held := array(value)) is None else held.reshape(-1).tolist()


def scalar(value: ir.Value | None) -> float | None:
    """The one element of a constant, whatever its rank."""
    if not is_constant(value) or math.prod(static_shape(value) or ()) != 1:
        return None
    return None if (held := array(value)) is None else held.item()


def use_count(value: ir.Value) -> int:
    """Reads by nodes, plus one if it is a graph output."""
    # Value.uses() copies the list, which is quadratic for a constant that thousands of nodes share.
    return len(value._uses) + value.is_graph_output()


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The node of the same graph that holds the value's only use."""
    if use_count(value) != 1 or value.is_graph_output():
        return None
    (reader,) = value.consumers()
    return reader if reader.graph is value.graph else None
