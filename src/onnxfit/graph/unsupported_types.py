"""Stand-ins for what onnx-ir cannot hold while a model is open: sparse weights and map types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

from onnxfit.graph import nodes, tensors

# The domain of the opaque type that stands for a map. Its name spells the map's type.
_MAP = "onnxfit.map"
# The doc string of the dense placeholder for a sparse weight starts with this.
_SPARSE = "onnxfit.sparse:"


class SparseConstant(tensors.SparseWeight):
    """The value of a Constant node. Ops take that as a dense tensor, but do not take a sparse initializer."""


def graphs_of(root: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield root
    for body in _bodies(root.node):
        yield from graphs_of(body)


def _bodies(members: Iterable[onnx.NodeProto]) -> list[onnx.GraphProto]:
    return [attr.g for node in members for attr in node.attribute if attr.type == onnx.AttributeProto.GRAPH]


def hide_maps(proto: onnx.ModelProto) -> None:
    for kind in _stated_types(proto):
        if kind.HasField("map_type"):
            kind.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=_MAP, name=kind.map_type.SerializeToString().hex()))


def restore_maps(proto: onnx.ModelProto) -> None:
    for kind in _stated_types(proto):
        if kind.opaque_type.domain == _MAP:
            kind.map_type.ParseFromString(bytes.fromhex(kind.opaque_type.name))


def _stated_types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    """The type of every value that has one. Of a sequence or an optional, that of its element."""
    infos = [info for function in proto.functions for info in function.value_info]
    for graph in graphs_of(proto.graph):
        infos += [*graph.input, *graph.output, *graph.value_info]
    for info in infos:
        kind = info.type
        while (container := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, container).elem_type
        yield kind


def set_sparse_aside(proto: onnx.ModelProto) -> dict[str, tensors.SparseWeight]:
    """Leaves a dense placeholder for each, whose doc string is its key: sibling subgraphs may share names."""
    found: dict[str, tensors.SparseWeight] = {}

    def set_aside(graph: onnx.GraphProto, name: str, weight: tensors.SparseWeight) -> None:
        key = f"{_SPARSE}{len(found)}"
        found[key] = weight
        graph.initializer.add(name=name, data_type=weight.dtype, dims=weight.proto.dims, doc_string=key)

    for graph in graphs_of(proto.graph):
        for stored in graph.sparse_initializer:
            set_aside(graph, stored.values.name, tensors.SparseWeight(stored))
        for node in _sparse_constants(graph.node):
            set_aside(graph, node.output[0], SparseConstant(node.attribute[0].sparse_tensor))
            graph.node.remove(node)
    for function in proto.functions:
        _make_dense(function.node)
    return found


def _sparse_constants(members: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    constants = (node for node in members if node.op_type == "Constant" and node.attribute and node.output)
    return [node for node in constants if node.attribute[0].HasField("sparse_tensor")]


def _make_dense(members: Iterable[onnx.NodeProto]) -> None:
    """A function has no initializers that could hold a placeholder."""
    for node in _sparse_constants(members):
        dense = tensors.SparseWeight(node.attribute[0].sparse_tensor).numpy()
        node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(dense)))
    for body in _bodies(members):
        _make_dense(body.node)


def fill_placeholders(model: ir.Model, sparse: dict[str, tensors.SparseWeight]) -> None:
    for graph in nodes.graphs(model.graph):
        for value in graph.initializers.values():
            if value.const_value is not None and (key := value.const_value.doc_string) in sparse:
                value.const_value = sparse[key]


def restore_sparse(proto: onnx.ModelProto, by_name: dict[str, tensors.SparseWeight]) -> None:
    """Puts each weight in the place of the initializer of its name."""
    for graph in graphs_of(proto.graph):
        for placeholder in [tensor for tensor in graph.initializer if tensor.name in by_name]:
            name = placeholder.name
            weight = by_name[name]
            if isinstance(weight, SparseConstant):
                graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], sparse_value=weight.proto))
            else:
                graph.sparse_initializer.append(weight.proto)
                graph.sparse_initializer[-1].values.name = name
            graph.initializer.remove(placeholder)
