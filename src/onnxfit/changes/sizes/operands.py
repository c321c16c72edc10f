"""Checks that the operands of a node still fit each other, and names the weight that is tied to the size."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.changes import evaluation
from onnxfit.changes.refusals import RefusedError
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import families, maps, since
from onnxfit.ops.index_map import IndexMap, Label, Port
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context

# Their constant input 1 holds positions in input 0.
_BY_POSITION = frozenset({"GatherND", "GatherElements", "ScatterND", "ScatterElements", "GridSample", "MaxUnpool"})


def refit(context: Context, editor: Editor, node: ir.Node, twin: ir.Node, varying: set[ir.Value]) -> None:
    """`twin` is the node at the old size, and `varying` has the values that depend on an input."""
    grew = values.dims(node.inputs[0]) != values.dims(twin.inputs[0])
    if grew and nodes.op(node) in _BY_POSITION and node.inputs[1] not in varying:
        raise _tied(node, nodes.required(node, 1))
    if (described := maps.index_map(twin)) is None:
        return
    channels = described.ports(twin, described.channels) if described.channels is not None else []
    if channels and len(node.inputs) > 1 and _length(node, channels[0]) != _length(twin, channels[0]):
        raise _tied(node, nodes.required(node, 1))
    for label in dict.fromkeys(label for labels in described.inputs.values() for label in labels):
        if nodes.op(node) != "Concat" or label not in described.whole:
            _refit_label(context, editor, node, twin, described, label, varying)


def _refit_label(
    context: Context,
    editor: Editor,
    node: ir.Node,
    twin: ir.Node,
    described: IndexMap,
    label: Label,
    varying: set[ir.Value],
) -> None:
    ports = described.ports(twin, label)
    changed = [port for port in ports if _length(node, port) != _length(twin, port)]
    if not changed:
        return
    old = _length(twin, changed[0])
    new = _length(node, changed[0])
    if not isinstance(new, int):
        return
    for port in ports:
        value = nodes.required(node, port.input)
        found = _length(node, port)
        broadcasts = found == 1 and old == 1 and nodes.op(node) in families.BROADCASTING
        if _length(twin, port) != old or found == new or broadcasts or not isinstance(found, int):
            continue
        single = None if described.products else _single_slice(context, editor, value, port.axis)
        if single is None and value in varying and not values.is_constant(_behind(value)):
            raise RefusedError(node, f"gets the lengths {new} and {found} on one axis; try a size that divides evenly")
        if single is None:
            raise _tied(node, value)
        if nodes.op(node) not in families.BROADCASTING:
            shape = [new if axis == port.axis else 1 for axis in range(len(values.known_dims(value)))]
            single = editor.op("Expand" if editor.opset >= since.EXPAND else "Tile", single, editor.integers(shape))
        editor.set_input(node, port.input, single)


def _length(node: ir.Node, port: Port) -> Dim | None:
    known = values.dims(node.inputs[port.input])
    return None if known is None else known[port.axis]


def _single_slice(context: Context, editor: Editor, value: ir.Value, axis: int) -> ir.Value | None:
    """The value with length 1 on the axis, if it is the same all along it."""
    if _is_broadcast(value, axis - len(values.known_dims(value))):
        return build.slice_(editor, value, {axis: Span(0, 1)})
    whole = evaluation.computed(context, value)
    if whole is None or not whole.size or (whole != np.take(whole, [0], axis)).any():
        return None
    return editor.constant(np.take(whole, [0], axis))


def _is_broadcast(value: ir.Value, axis_from_end: int) -> bool:
    while (writer := nodes.source(value, "Expand", "Slice", "Tile")) is not None:
        value = nodes.required(writer)
    known = values.dims(value)
    return known is not None and (len(known) < -axis_from_end or known[axis_from_end] == 1)


def _tied(node: ir.Node, value: ir.Value) -> RefusedError:
    weight = _behind(value)
    shape = values.static_shape(weight)
    spelled = "" if shape is None else f" {list(shape)}"
    return RefusedError(node, f"reads '{weight.name}'{spelled}, which is tied to the size; export the model again")


def _behind(value: ir.Value) -> ir.Value:
    """The stored weight that a value is a view of, or else the value."""
    current = value
    views = families.RESHAPING | families.DEQUANTIZE | {"Cast", "Expand", "Gather", "Identity", "Slice", "Transpose"}
    while (producer := nodes.source(current, *views)) is not None:
        current = nodes.required(producer)
    return current if values.is_constant(current) else value
