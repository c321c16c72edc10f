"""The element types of a node, as its op's schema names them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import normalize, values


class Binding(NamedTuple):
    """A type parameter such as `T`, and the type that a node gives it, such as `tensor(float)`."""

    parameter: str
    type: str


class _Schema(NamedTuple):
    inputs: Sequence[str]
    outputs: Sequence[str]
    allowed: Mapping[str, frozenset[str]]


def bindings(node: ir.Node) -> list[Binding]:
    """For the tensors of a standard op whose types are known."""
    if not node.version or (schema := _schema(node.op_type, node.version)) is None:
        return []
    found = []
    for parameters, given in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        for index, value in enumerate(given if parameters else ()):
            if (kind := values.dtype(value)) is not None and kind is not ir.DataType.UNDEFINED:
                parameter = parameters[min(index, len(parameters) - 1)]  # the last may be variadic
                found.append(Binding(parameter, _spelled(kind)))
    return found


def type_fault(node: ir.Node) -> str | None:
    """Says so if the node has a type that its op does not take at its opset."""
    if not node.version or (schema := _schema(node.op_type, node.version)) is None:
        return None
    for binding in bindings(node):
        if binding.type not in schema.allowed.get(binding.parameter, {binding.parameter}):
            return f"{node.op_type} does not take {binding.type} at opset {node.version}"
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
