"""Checks a loaded model and brings it to the one form that every pass assumes.

Nodes are sorted, constants are initializers, and `node.version` is set on exactly the ops whose meaning is
known. Names are unique across all graphs, but for the inputs and outputs of the bodies of unknown ops.
"""

from __future__ import annotations

import functools
import math
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir

from onnxfit import limits
from onnxfit.errors import ModelError
from onnxfit.graph import nodes, tags, tensors, values
from onnxfit.graph.names import Names

OLDEST_OPSET = 7
# Key of `graph.meta`: how many initializers the file had, before Constant nodes joined them.
STORED_WEIGHTS = "onnxfit.stored_weights"

_PLAIN_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def normalize(model: ir.Model) -> None:
    _check_tree(model.graph)
    if not model.graph.outputs:
        raise ModelError("the model has no outputs")
    model.graph.meta[STORED_WEIGHTS] = len(model.graph.initializers)
    version = default_opset(model)
    all_graphs = nodes.graphs(model.graph)
    for graph in all_graphs:
        for node in graph:
            known = not node.domain and understands(version) and schema(node.op_type, version)
            opaque = node.op_identifier() in model.functions or tags.SHAPE_BARRIER in node.metadata_props
            node.version = version if known and not opaque else None
            if node.version and node.op_type == "Constant":
                _lift_constant(node, graph)
        for value in graph.initializers.values():
            _check_weight(value)
    if not _is_sorted(model.graph, set()):
        try:
            model.graph.sort()
        except ValueError as error:
            raise ModelError("the graph has a cycle: some node depends on its own output") from error
    _make_names_unique(all_graphs)


def default_opset(model: ir.Model) -> int:
    return model.opset_imports.get("") or model.opset_imports.get("ai.onnx", 0)


def understands(opset: int) -> bool:
    return bool(OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version())


@functools.cache
def schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def check_size(node_count: int, depth: int) -> None:
    if node_count > limits.MAX_NODES:
        raise ModelError(f"the model is past the limit of {limits.MAX_NODES:,} nodes")
    if depth > limits.MAX_NESTING:
        raise ModelError(f"the model nests subgraphs past the limit of {limits.MAX_NESTING}")


def _check_tree(root: ir.Graph) -> None:
    count = 0
    pending = [(root, 0)]
    while pending:
        graph, depth = pending.pop()
        count += len(graph)
        check_size(count, depth)
        pending += [(body, depth + 1) for node in graph for body in nodes.bodies(node)]


def constant_tensor(attr: ir.Attr) -> ir.TensorProtocol | None:
    """What a Constant node with this attribute gives. None for a sparse tensor and for plain strings."""
    if attr.name == "value":
        return tensors.stand_in(attr.value)
    kind = _PLAIN_CONSTANTS.get(attr.name)
    return None if kind is None else tensors.as_tensor(np.array(attr.value, kind))


def _lift_constant(node: ir.Node, graph: ir.Graph) -> None:
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise ModelError(f"Constant '{nodes.label(node)}' is malformed: it needs one value and one output")
    (attr,) = node.attributes.values()
    (old,) = node.outputs
    if (tensor := constant_tensor(attr)) is None:
        return
    name = values.name(old)
    if old.is_graph_output():  # an output needs a node that writes it
        if tensor.dtype is ir.DataType.STRING or not tensors.is_on_disk(tensor):
            return
        name += "_value"
    new = ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype))
    graph.initializers.add(new)
    if old.is_graph_output():
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, new)
    else:
        old.replace_all_uses_with(new)
        graph.remove(node)


def _check_weight(value: ir.Value) -> None:
    tensor = value.const_value
    if tensor is None or tensor.dtype is ir.DataType.UNDEFINED or min(tensor.shape.numpy(), default=0) < 0:
        raise ModelError(f"initializer '{value.name}' is malformed: it lacks a type, a shape or data")
    if not value.is_graph_input():
        value.type = ir.TensorType(tensor.dtype)
    if tensor.dtype is ir.DataType.STRING or math.prod(tensor.shape.numpy()) > tensors.SMALL_BYTES:
        return
    try:
        held = tensors.read(tensor)
    except (ValueError, TypeError) as error:
        raise ModelError(f"initializer '{value.name}' is corrupt: its data does not fit its shape") from error
    if isinstance(tensor, ir.ExternalTensor) and held.nbytes <= tensors.SMALL_BYTES:
        value.const_value = tensors.as_tensor(held.copy())  # runtimes need shape operands inline


def _is_sorted(graph: ir.Graph, defined: set[ir.Value]) -> bool:
    """Also refuses a read of a value that nothing writes."""
    defined.update(graph.inputs, graph.initializers.values())
    in_order = True
    for node in graph:
        for value in node.inputs:
            if value is not None and value not in defined:
                if value.producer() is None:
                    raise ModelError(f"node '{nodes.label(node)}' reads '{value.name}', which nothing writes")
                in_order = False
        for body in nodes.bodies(node):
            in_order &= _is_sorted(body, defined)
        defined.update(node.outputs)
    for value in graph.outputs:
        if value not in defined:
            raise ModelError(f"nothing in graph '{graph.name}' writes its output '{value.name}'")
    return in_order


def _make_names_unique(all_graphs: list[ir.Graph]) -> None:
    """Sibling subgraphs may reuse names, which would clash once one is inlined."""
    names = Names(all_graphs)
    fixed = _named_by_contract(all_graphs)
    seen: set[str] = set()
    node_names: Counter[str] = Counter()
    for graph in all_graphs:
        written = [value for node in graph for value in nodes.results(node)]
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *written]):
            if value.name in seen and value not in fixed:
                value.name = names.fresh(values.name(value))
            seen.add(values.name(value))
        if graph is all_graphs[0]:
            seen.update(map(values.name, fixed))
        for node in graph:
            if node.name:
                node_names[node.name] += 1
                if node_names[node.name] > 1:
                    node.name = names.fresh(node.name)


def _named_by_contract(all_graphs: list[ir.Graph]) -> set[ir.Value]:
    """An unknown op may find its body's inputs and outputs by name, as BeamSearch and GreedySearch do."""
    bodies = (body for graph in all_graphs for node in graph if not node.version for body in nodes.bodies(node))
    return {value for body in bodies for value in (*body.inputs, *body.outputs)}
