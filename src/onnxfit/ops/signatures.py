"""The element types of a node, as its op's schema names them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import normalize, values


class Binding(NamedTuple):
    """A type parameter such as `T`, and the type that a node gives it, such as `tensor(float)`."""

    parameter: str
    type: str


class TypedPort(NamedTuple):
    """An input or output of a node, with the name of its type in the schema and the types that it may have."""

    value: ir.Value
    position: int
    is_output: bool
    parameter: str
    allowed: Collection[str]

    def takes(self, kind: ir.DataType) -> bool:
        return _spelled(kind) in self.allowed


class _Schema(NamedTuple):
    inputs: Sequence[str]
    outputs: Sequence[str]
    allowed: Mapping[str, frozenset[str]]


def ports(node: ir.Node, opset: int) -> Iterator[TypedPort]:
    """The node's inputs and outputs under its op's schema at that opset. There are none if it has no schema."""
    if (schema := _schema(node.op_type, opset)) is None:
        return
    for parameters, given, is_output in ((schema.inputs, node.inputs, False), (schema.outputs, node.outputs, True)):
        for position, value in enumerate(given if parameters else ()):
            if value is not None and value.name:
                parameter = parameters[min(position, len(parameters) - 1)]  # the last may be variadic
                yield TypedPort(value, position, is_output, parameter, schema.allowed.get(parameter, [parameter]))


def _known_types(node: ir.Node) -> Iterator[tuple[TypedPort, ir.DataType]]:
    for port in ports(node, node.version) if node.version else ():
        if (kind := values.dtype(port.value)) is not None and kind is not ir.DataType.UNDEFINED:
            yield port, kind


def bindings(node: ir.Node) -> list[Binding]:
    """For the tensors of a standard op whose types are known."""
    return [Binding(port.parameter, _spelled(kind)) for port, kind in _known_types(node)]


def type_fault(node: ir.Node) -> str | None:
    """Says so if the node has a type that its op does not take at its opset."""
    for port, kind in _known_types(node):
        if not port.takes(kind):
            return f"{node.op_type} does not take {_spelled(kind)} at opset {node.version}"
    return None


@functools.cache
def _spelled(kind: ir.DataType) -> str:
    return f"tensor({kind.name.lower()})"


@functools.cache
def _schema(op_type: str, opset: int) -> _Schema | None:
    if (schema := normalize.schema(op_type, opset)) is None:
        return None
    return _Schema(
        [formal.type_str for formal in schema.inputs],
        [formal.type_str for formal in schema.outputs],
        {constraint.type_param_str: frozenset(constraint.allowed_type_strs) for constraint in schema.type_constraints},
    )
