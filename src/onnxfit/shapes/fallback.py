"""Inference for the ops without a rule: onnx's own, or what the model declares for unknown ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxfit.graph import nodes, normalize, tensors, values
from onnxfit.graph.dims import Dim, Dims, Symbol
from onnxfit.shapes.rules import Partial

# onnx's lengths for these differ from the runtime's for some attributes, so only the rank is taken.
_RANK_ONLY = frozenset({"DFT", "MaxUnpool"})


class Fact(NamedTuple):
    """What is known of one output."""

    kind: ir.TypeProtocol | None
    shape: Partial


def declared(value: ir.Value) -> Fact:
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return Fact(value.type, None)
    return Fact(value.type, [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape])


def of_unknown_op(node: ir.Node) -> list[Fact]:
    """What the model declares, as far as it cannot be left over from other input shapes.

    People edit the shapes of a model's inputs and leave the inner ones as they were.
    """
    operands = [value for value in nodes.present(node) if not values.is_constant(value)]
    is_stale = any(map(_is_declared_wrongly, operands))
    is_dynamic = any(values.static_shape(value) is None for value in operands)
    facts: list[Fact] = []
    for value in node.outputs:
        kind, shape = declared(value)
        if shape is not None and operands and (is_stale or is_dynamic or _departs_from(operands[0], shape)):
            shape = _confirmed(shape, values.dims(operands[0]))
            if is_stale and not value.is_graph_output():  # the evidence will be gone once the operands are declared
                value.shape = ir.Shape([length if isinstance(length, int) else None for length in shape])
        facts.append(Fact(kind, shape))
    return facts


def _is_declared_wrongly(value: ir.Value) -> bool:
    stated = declared(value).shape
    known = values.static_shape(value)
    if stated is None or known is None:
        return False
    return len(stated) != len(known) or any(a is not None and a != b for a, b in zip(stated, known))


def _departs_from(operand: ir.Value, shape: Sequence[Dim | None]) -> bool:
    """Whether the batch differs from the operand's, or any length from that of one of the model's inputs."""
    known = values.dims(operand)
    if known is None or len(known) != len(shape):
        return False
    compared = len(known) if operand.is_graph_input() else 1
    return tuple(shape[:compared]) != known[:compared]


def _confirmed(shape: Sequence[Dim | None], operand: Dims | None) -> list[Dim | None]:
    """The lengths that the op's first operand has too."""
    if operand is None or len(operand) != len(shape):
        return [None] * len(shape)
    return [length if length == other else None for length, other in zip(shape, operand)]


def by_onnx(node: ir.Node) -> Sequence[Fact]:
    if node.op_type == "STFT":  # onnx refuses the signal of two axes that PyTorch writes, and the runtime takes
        return [Fact(nodes.required(node).type, [None] * 4)]
    facts = _by_standard(node)
    if node.op_type not in _RANK_ONLY:
        return facts
    return [Fact(kind, None if shape is None else [None] * len(shape)) for kind, shape in facts]


def standard_bytes(node: ir.Node) -> float:
    """The size that the standard gives the results, which is close to the runtime's. Infinite if it gives none."""
    try:
        facts = _by_standard(node)
    except ValueError:
        return math.inf
    total = 0
    for value, (kind, shape) in zip(node.outputs, facts):
        if not value.name:
            continue
        if not isinstance(kind, ir.TensorType) or shape is None or not all(isinstance(dim, int) for dim in shape):
            return math.inf
        total += math.prod(dim for dim in shape if isinstance(dim, int)) * math.ceil(kind.dtype.itemsize)
    return total


def _by_standard(node: ir.Node) -> Sequence[Fact]:
    unknown = [Fact(value.type, None) for value in node.outputs]
    schema = normalize.schema(node.op_type, nodes.opset(node))
    if schema is None or any(value.type is None for value in nodes.present(node)):
        return unknown
    symbols: dict[Symbol, str] = {}
    types = {}
    data = {}
    for value in nodes.present(node):
        name = values.name(value)
        types[name] = type_proto(value, symbols)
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
            facts.append(Fact(value.type or _container_type(found), None))
            continue
        shape = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else by_name.get(d.dim_param)
            for d in found.tensor_type.shape.dim
        ]
        element = ir.TensorType(ir.DataType(found.tensor_type.elem_type))
        facts.append(Fact(element, shape if found.tensor_type.HasField("shape") else None))
    return facts


def _container_type(proto: onnx.TypeProto) -> ir.TypeProtocol | None:
    is_known = proto.WhichOneof("value") in ("sequence_type", "optional_type")
    return ir.serde.deserialize_type_proto_for_type(proto) if is_known else None


def type_proto(value: ir.Value | None, symbols: dict[Symbol, str]) -> onnx.TypeProto:
    """What is inferred of the value, for onnx's own tools. `symbols` gains a name for each dynamic length."""
    if value is None or value.type is None:
        return onnx.TypeProto()
    if (element := values.dtype(value)) is None:
        return ir.serde.serialize_type(value.type)
    if (known := values.dims(value)) is None:
        return onnx.helper.make_tensor_type_proto(element.value, None)
    spelled = [d if isinstance(d, int) else symbols.setdefault(d, f"s{len(symbols)}") for d in known]
    return onnx.helper.make_tensor_type_proto(element.value, spelled)
