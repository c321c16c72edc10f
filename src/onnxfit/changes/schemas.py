"""Holds a node against the schema of its op at some opset."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxfit.graph import nodes, normalize, values
from onnxfit.ops import signatures

_SCHEMA = onnx.defs.OpSchema


def schema_at(node: ir.Node, version: int) -> onnx.defs.OpSchema | None:
    found = normalize.schema(node.op_type, version)
    return None if found is None or found.deprecated else found


def crosses(node: ir.Node, version: int, step: int) -> bool:
    """Whether the change that came with opset `step` lies between the node's opset and `version`."""
    return (nodes.opset(node) >= step) != (version >= step)


def refused_type(node: ir.Node, version: int) -> ir.DataType | None:
    """An element type of the node's that the schema at that opset does not take where it is."""
    seen: dict[str, ir.DataType] = {}
    for port in signatures.ports(node, version):
        if (kind := values.dtype(port.value)) is None:
            continue
        has_to_agree = not nodes.bodies(node)
        if not port.takes(kind) or (has_to_agree and seen.setdefault(port.parameter, kind) is not kind):
            return kind
    return None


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
    if (kind := refused_type(node, version)) is not None:
        return f"does not take {kind.name.lower()} there in opset {version}"
    containers = (port for port in signatures.ports(node, version) if port.value.type and not values.dtype(port.value))
    if any(map(_only_tensors, containers)):
        return f"takes only tensors in opset {version}"
    return None


def _only_tensors(port: signatures.TypedPort) -> bool:
    return all(name.startswith("tensor") for name in port.allowed)
