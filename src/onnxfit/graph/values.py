"""What is known about a value: its type, its dims, its contents and who reads it.

`value.shape` stays as the model declared it. Inferred facts live in `value.meta`, so a wrong or
stale declaration never feeds a rewrite. They belong to the one value that they were found for: a
clone starts without any.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import cast

import onnx_ir as ir

from onnxfit.graph import internals, tensors
from onnxfit.graph.dims import STAND_IN_LENGTH, Dims, nominal
from onnxfit.graph.tensors import Array

_FACTS = "onnxfit.facts"
_STAND_IN_RANK = 2
_STAND_IN_BITS = 32


@dataclass(slots=True)
class Reading:
    """What has been read from one tensor, so that it is not read again."""

    tensor: ir.TensorProtocol
    array: Array | None = None
    digests: dict[str, bytes] = field(default_factory=dict)


@dataclass(slots=True)
class _Facts:
    owner: ir.Value
    dims: Dims | None = None
    contents: Array | None = None
    reading: Reading | None = None

    def __deepcopy__(self, _: object) -> None:
        """A deep clone gets none, and does not copy the graph through `owner`."""


def _facts(value: ir.Value) -> _Facts:
    facts: _Facts | None = value.meta.data.get(_FACTS)
    if facts is None or facts.owner is not value:  # `clone()` copies `meta`
        facts = value.meta.data[_FACTS] = _Facts(value)
    return facts


def name(value: ir.Value) -> str:
    return value.name or ""


def dtype(value: ir.Value | None) -> ir.DataType | None:
    """The element type of a tensor; None for sequences, optionals and unknown types."""
    return value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None


def dims(value: ir.Value | None) -> Dims | None:
    return None if value is None else _facts(value).dims


def rank(value: ir.Value | None) -> int | None:
    return None if (known := dims(value)) is None else len(known)


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if (known := dims(value)) is None or not all(type(dim) is int for dim in known):
        return None
    return cast("tuple[int, ...]", known)


def known_dims(value: ir.Value | None) -> Dims:
    """For a caller that has already proven the rank to be known."""
    known = dims(value)
    assert known is not None
    return known


def known_shape(value: ir.Value | None) -> tuple[int, ...]:
    """For a caller that has already proven the shape to be static, as a constant's is."""
    shape = static_shape(value)
    assert shape is not None
    return shape


def nominal_shape(value: ir.Value) -> tuple[int, ...]:
    """The shape with a stand-in for each dynamic length."""
    if (known := dims(value)) is None:
        return (STAND_IN_LENGTH,) * _STAND_IN_RANK
    return tuple(map(nominal, known))


def nominal_bytes(value: ir.Value) -> int:
    kind = dtype(value)
    bits = _STAND_IN_BITS if kind in (None, ir.DataType.STRING, ir.DataType.UNDEFINED) else kind.bitwidth
    return (math.prod(nominal_shape(value)) * bits + 7) // 8


def contents(value: ir.Value | None) -> Array | None:
    """The elements of a short integer tensor, as an object array of ints and symbols."""
    return None if value is None else _facts(value).contents


def record(value: ir.Value, known: Dims | None, elements: Array | None = None) -> None:
    facts = _facts(value)
    facts.dims = known
    facts.contents = elements


def tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of a constant. An initializer that is also an input can be overridden, so is none."""
    return None if value is None or value.is_graph_input() else value.const_value


def is_constant(value: ir.Value | None) -> bool:
    return tensor(value) is not None


def reading(constant: ir.Value) -> Reading:
    """It starts afresh when the constant is given another tensor."""
    facts = _facts(constant)
    held = constant.const_value
    assert held is not None
    if facts.reading is None or facts.reading.tensor is not held:
        facts.reading = Reading(held)
    return facts.reading


def array(value: ir.Value | None) -> Array | None:
    if value is None or not is_constant(value):
        return None
    read = reading(value)
    if read.array is not None:
        return read.array
    result = tensors.read(read.tensor)
    if result.nbytes <= tensors.SMALL_BYTES:
        read.array = result
    return result


def known_array(value: ir.Value | None) -> Array:
    """For a caller that has already proven the value to be a constant."""
    held = array(value)
    assert held is not None
    return held


def integers(value: ir.Value | None) -> list[int] | None:
    return None if (held := array(value)) is None else held.reshape(-1).tolist()


def scalar(value: ir.Value | None) -> float | None:
    """The one element of a constant, whatever its rank."""
    if (stored := tensor(value)) is None or stored.size != 1:
        return None
    return None if (held := array(value)) is None else held.item()


def use_count(value: ir.Value) -> int:
    """Reads by nodes, plus one if it is a graph output."""
    return len(internals.uses(value)) + value.is_graph_output()


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The node of the same graph that holds the value's only use."""
    if use_count(value) != 1 or value.is_graph_output():
        return None
    (reader,) = value.consumers()
    return reader if reader.graph is value.graph else None
