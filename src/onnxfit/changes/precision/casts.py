"""Gives nodes a narrower element type, and places the Casts around the others by minimum cut.

A Cast is a transform as a Transpose is: each tensor costs its bytes, once, unless its writer and readers agree.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, tensors, values
from onnxfit.graph.tensors import Array
from onnxfit.mincut import SINK, SOURCE, Network
from onnxfit.ops import signatures
from onnxfit.rewrite.editor import Editor

_WIDE = SOURCE
_NARROW = SINK
# What it costs to start a kernel, in bytes of traffic. It makes one large Cast cheaper than many tiny ones.
_LAUNCH_BYTES = 4096
# These read either type.
INDIFFERENT = frozenset({"Cast", "Shape", "Size"})


@dataclass(frozen=True)
class Types:
    wide: ir.DataType
    narrow: ir.DataType


@dataclass(frozen=True)
class Retyping:
    """The inputs and outputs that change with a node. `gain` is in bytes; None says that it has to change."""

    inputs: Collection[int]
    outputs: Collection[int]
    gain: int | None


def narrowable_ports(node: ir.Node, types: Types) -> list[signatures.TypedPort]:
    """The inputs and outputs of a standard op that have the wide type, and may have the narrow one."""
    ports = signatures.ports(node, nodes.opset(node))
    return [port for port in ports if values.dtype(port.value) is types.wide and port.takes(types.narrow)]


def choose(graph: ir.Graph, types: Types, retypings: Mapping[ir.Node, Retyping]) -> dict[ir.Node, Retyping]:
    """Those of the nodes that can change which should."""
    network = Network()
    vertex = {node: network.vertex() for node in retypings}
    for node, retyping in retypings.items():
        from_narrow = nodes.op(node) == "Cast" and values.dtype(node.inputs[0]) is types.narrow
        saved = _cost(node.outputs[0]) if from_narrow else 0
        network.edge(vertex[node], _NARROW, None if retyping.gain is None else retyping.gain + saved)
    for value in _tensors(graph, types):
        members = [_WIDE] if value.is_graph_output() else []
        writer = _changing_writer(value, retypings)
        members.append(_WIDE if writer is None else vertex[writer])
        for reader, index in value.uses():
            if nodes.op(reader) == "Cast" and values.dtype(reader.outputs[0]) is types.narrow:
                members.append(_NARROW)
            elif nodes.op(reader) not in INDIFFERENT:
                members.append(vertex[reader] if reader in retypings and index in retypings[reader].inputs else _WIDE)
        network.together(members, _cost(value))
    _, is_narrow = network.cut()
    return {node: retyping for node, retyping in retypings.items() if is_narrow[vertex[node]]}


def _changing_writer(value: ir.Value, retypings: Mapping[ir.Node, Retyping]) -> ir.Node | None:
    writer = value.producer()
    return writer if writer is not None and writer in retypings and value.index() in retypings[writer].outputs else None


def _cost(value: ir.Value) -> int:
    return _LAUNCH_BYTES + values.nominal_bytes(value)


def _tensors(graph: ir.Graph, types: Types) -> list[ir.Value]:
    """Without constants, which are stored in the type that each reader needs."""
    every = (v for inner in nodes.graphs(graph) for v in (*inner.inputs, *(v for n in inner for v in nodes.results(n))))
    return [value for value in every if values.dtype(value) is types.wide]


def apply(editor: Editor, types: Types, chosen: Mapping[ir.Node, Retyping], convert: Callable[[Array], Array]) -> None:
    """`convert` is for constants, before they are stored in the narrow type."""
    graph = editor.model.graph
    before = _tensors(graph, types)
    stored: dict[ir.Value, ir.Value] = {}
    for node, retyping in chosen.items():
        for index in retyping.inputs:
            if values.is_constant(value := nodes.required(node, index)):
                if value not in stored:
                    stored[value] = _narrow_constant(editor, value, types, convert)
                editor.set_input(node, index, stored[value])
        retype_attributes(editor, node, types.wide, types.narrow, convert)
    for value in before:
        narrow_uses = [(r, i) for r, i in value.uses() if r in chosen and i in chosen[r].inputs]
        if _changing_writer(value, chosen) is not None:
            wide_uses = [u for u in value.uses() if u not in narrow_uses and nodes.op(u.node) not in INDIFFERENT]
            _cast_for(editor, value, types.wide, wide_uses, is_returned=value.is_graph_output())
            editor.declare(value, ir.TensorType(types.narrow), value.shape)
        else:
            _cast_for(editor, value, types.narrow, narrow_uses, is_returned=False)
    for old, new in stored.items():
        if not values.use_count(old):
            editor.take_name(new, old)
    drop_idle_casts(editor)


def _narrow_constant(editor: Editor, value: ir.Value, types: Types, convert: Callable[[Array], Array]) -> ir.Value:
    assert value.graph is not None
    return editor.at_end(value.graph).derived([value], convert, dtype=types.narrow)


def _cast_for(
    editor: Editor, value: ir.Value, kind: ir.DataType, uses: Collection[tuple[ir.Node, int]], *, is_returned: bool
) -> None:
    if not uses and not is_returned:
        return
    assert value.graph is not None
    cast = editor.after(value, value.graph).op("Cast", value, to=int(kind))
    for reader, index in uses:
        editor.set_input(reader, index, cast)
    if is_returned:
        editor.succeed(value, cast)


def retype_attributes(
    editor: Editor, node: ir.Node, old: ir.DataType, new: ir.DataType, convert: Callable[[Array], Array]
) -> None:
    """For the ops that state the type of their output."""
    changed = {}
    for name, attribute in node.attributes.items():
        if name in ("to", "dtype", "output_dtype", "output_datatype") and attribute.value == old:
            changed[name] = ir.AttrInt64(name, int(new))
        elif attribute.type is ir.AttributeType.TENSOR and attribute.value.dtype is old:
            changed[name] = ir.AttrTensor(name, tensors.as_tensor(convert(attribute.value.numpy()).astype(new.numpy())))
    if nodes.op(node) == "ConstantOfShape" and "value" not in node.attributes and old is ir.DataType.FLOAT:
        changed["value"] = ir.AttrTensor("value", ir.tensor([0], new))
    if changed:
        editor.set_attributes(node, **changed)


def drop_idle_casts(editor: Editor) -> None:
    for node in list(nodes.walk(editor.model.graph)):
        if nodes.op(node) == "Cast" and values.dtype(node.inputs[0]) == nodes.attribute(node, "to"):
            editor.replace(node.outputs[0], nodes.required(node))
