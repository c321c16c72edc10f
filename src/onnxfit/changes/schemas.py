"""Holds a node against the schema of its op at some opset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from onnxfit.graph import nodes, normalize, values

_SCHEMA = onnx.defs.OpSchema


class TypedPort(NamedTuple):
    """An input or output of a node, with the name of its type in the schema and the types that it may have."""

    value: ir.Value
    position: int
    is_output: bool
    parameter: str
    allowed: Sequence[str]

    def takes(self, kind: ir.DataType) -> bool:
        return f"tensor({kind.name.lower()})" in self.allowed


def schema_at(node: ir.Node, version: int) -> onnx.defs.OpSchema | None:
    found = normalize.schema(node.op_type, version)
    return None if found is None or found.deprecated else found


def crosses(node: ir.Node, version: int, step: int) -> bool:
    """Whether the change that came with opset `step` lies between the node's opset and `version`."""
    return (nodes.opset(node) >= step) != (version >= step)


def ports(node: ir.Node, schema: onnx.defs.OpSchema) -> Iterator[TypedPort]:
    constraints = {entry.type_param_str: entry.allowed_type_strs for entry in schema.type_constraints}
    for actual, formal, is_output in ((node.inputs, schema.inputs, False), (node.outputs, schema.outputs, True)):
        for position, value in enumerate(actual if formal else ()):
            if value is not None and value.name:
                parameter = formal[min(position, len(formal) - 1)].type_str
                yield TypedPort(value, position, is_output, parameter, constraints.get(parameter, [parameter]))


def refused_type(node: ir.Node, schema: onnx.defs.OpSchema) -> ir.DataType | None:
    """An element type of the node's that the schema does not take where it is."""
    seen: dict[str, ir.DataType] = {}
    for port in ports(node, schema):
        if (kind := values.dtype(port.value)) is None:
            continue
        has_to_agree = not nodes.bodies(node)
        if not port.takes(kind) or (has_to_agree and seen.setdefault(port.parameter, kind) is not kind):
            return kind
    return None


def default(schema: onnx.defs.OpSchema, name: str) -> Any:
    stated = schema.attributes[name].default_value if name in schema.attributes else None
    value = onnx.helper.get_attribute_value(stated) if stated is not None and stated.type else None
    return value.decode() if isinstance(value, bytes) else value


def misfit(node: ir.Node, version: int) -> str | None:
    """Why the node, as it is spelled, is not valid at that opset."""
    if (schema := schema_at(node, version)) is None:
        return f"is not in opset {version}, and cannot be spelled with the ops that are"
    for name in node.attributes:
        if name not in schema.attributes:
            return f"has {name}={nodes.attribute(node, name)}, which opset {version} cannot express"
    if not schema.min_input <= len(node.inputs) <= schema.max_input or len(node.outputs) > schema.max_output:
        return f"has a number of inputs or outputs that it cannot have in opset {version}"
    for position, formal in enumerate(schema.inputs):
        if formal.option == _SCHEMA.FormalParameterOption.Single and nodes.operand(node, position) is None:
            return f"needs its input '{formal.name}' in opset {version}"
    if (kind := refused_type(node, schema)) is not None:
        return f"does not take {kind.name.lower()} there in opset {version}"
    if any(port.value.type and not values.dtype(port.value) and _only_tensors(port) for port in ports(node, schema)):
        return f"takes only tensors in opset {version}"
    return None


def _only_tensors(port: TypedPort) -> bool:
    return all(name.startswith("tensor") for name in port.allowed)
