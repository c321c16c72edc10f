"""Inference for the ops without a rule: onnx's own, or what the model declares for unknown ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import onnx
import onnx_ir as ir

from onnxfit.graph import nodes, normalize, tensors, values
from onnxfit.graph.dims import Symbol
from onnxfit.shapes.rules import Partial

Fact: TypeAlias = tuple[ir.TypeProtocol | None, Partial]

# onnx's lengths for these differ from the runtime's for some attributes, so only the rank is taken.
_RANK_ONLY = frozenset({"DFT", "STFT", "MaxUnpool"})


def declared(value: ir.Value) -> Fact:
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return value.type, None
    return value.type, [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]


def by_onnx(node: ir.Node) -> Sequence[Fact]:
    unknown: list[Fact] = [(value.type, None) for value in node.outputs]
    schema = normalize.schema(node.op_type, nodes.opset(node))
    if schema is None or any(value.type is None for value in nodes.present(node)):
        return unknown
    symbols: dict[Symbol, str] = {}
    types, data = {}, {}
    for value in nodes.present(node):
        name = values.name(value)
        types[name] = _type_proto(value, symbols)
        if values.nominal_bytes(value) <= tensors.SMALL_BYTES and (held := values.tensor(value)) is not None:
            data[name] = ir.serde.serialize_tensor(held)
    opsets = [onnx.helper.make_opsetid("", nodes.opset(node))]
    try:
        proto = ir.serde.serialize_node(node)
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    except onnx.shape_inference.InferenceError as error:
        raise ValueError("the node does not fit its inputs") from error
    except (onnx.checker.ValidationError, RuntimeError):
        return unknown
    by_name = {name: symbol for symbol, name in symbols.items()}
    facts: list[Fact] = []
    for value in node.outputs:
        found = inferred.get(values.name(value), onnx.TypeProto())
        kind = found.WhichOneof("value")
        if kind != "tensor_type" or not found.tensor_type.elem_type:
            facts.append((value.type or _container_type(found), None))
            continue
        shape = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else by_name.get(d.dim_param)
            for d in found.tensor_type.shape.dim
        ]
        if node.op_type in _RANK_ONLY:
            shape = [None] * len(shape)
        element = ir.TensorType(ir.DataType(found.tensor_type.elem_type))
        facts.append((element, shape if found.tensor_type.HasField("shape") else None))
    return facts


def _container_type(proto: onnx.TypeProto) -> ir.TypeProtocol | None:
    is_known = proto.WhichOneof("value") in ("sequence_type", "optional_type")
    return ir.serde.deserialize_type_proto_for_type(proto) if is_known else None


def _type_proto(value: ir.Value, symbols: dict[Symbol, str]) -> onnx.TypeProto:
    if (element := values.dtype(value)) is None:
        assert value.type is not None
        return ir.serde.serialize_type(value.type)
    known = values.dims(value)
    spelled = [d if isinstance(d, int) else symbols.setdefault(d, f"s{len(symbols)}") for d in known or ()]
    return onnx.helper.make_tensor_type_proto(element.value, None if known is None else spelled)
