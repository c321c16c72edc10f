"""Checks that the operands of a node still fit each other, and names the weight that is tied to the size."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.changes import evaluation
from onnxfit.changes.refusals import RefusedError
from onnxfit.changes.sizes.step import Step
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


def refit(context: Context, step: Step) -> None:
    """A constant that is the same all along a changed axis is stretched to fit. Any other is refused."""
    node, twin = step.node, step.twin
    grew = values.dims(node.inputs[0]) != values.dims(twin.inputs[0])
    if grew and nodes.op(node) in _BY_POSITION and twin.inputs[1] not in step.varying:
        raise _tied(node, nodes.required(node, 1))
    if (described := maps.index_map(twin)) is None:
        return
    channels = described.ports(twin, described.channels) if described.channels is not None else []
    if channels and len(node.inputs) > 1 and _length(node, channels[0]) != _length(twin, channels[0]):
        raise _tied(node, nodes.required(node, 1))
    for label in dict.fromkeys(label for labels in described.inputs.values() for label in labels):
        if nodes.op(node) != "Concat" or label not in described.whole:
            _refit_label(context, step, described, label)


def _refit_label(context: Context, step: Step, described: IndexMap, label: Label) -> None:
    editor, node, twin = step.editor, step.node, step.twin
    ports = described.ports(twin, label)
    changed = [port for port in ports if _length(node, port) != _length(twin, port)]
    if not changed:
        return
    old = _length(twin, changed[0])
    new = _length(node, changed[0])
    if new is None:
        return
    for port in ports:
        value = nodes.required(node, port.input)
        found = _length(node, port)
        broadcasts = found == 1 and old == 1 and nodes.op(node) in families.BROADCASTING
        if _length(twin, port) != old or found == new or broadcasts or not isinstance(found, int):
            continue
        single = None if described.products else _single_slice(context, editor, value, port.axis)
        if single is None and twin.inputs[port.input] in step.varying and not values.is_constant(_behind(value)):
            if not isinstance(new, int):
                raise RefusedError(node, f"gets a dynamic length and the fixed length {found} on one axis")
            raise RefusedError(node, f"gets the lengths {new} and {found} on one axis; try a size that divides evenly")
        if single is None:
            raise _tied(node, value)
        if nodes.op(node) not in families.BROADCASTING:
            shape = [new if axis == port.axis else 1 for axis in range(len(values.known_dims(value)))]
            single = editor.op("Expand" if editor.opset >= since.EXPAND else "Tile", single, step.vector(shape))
        editor.set_input(node, port.input, single)


def _length(node: ir.Node, port: Port) -> Dim | None:
    known = values.dims(node.inputs[port.input])
    return None if known is None else known[port.axis]


def _single_slice(context: Context, editor: Editor, value: ir.Value, axis: int) -> ir.Value | None:
    """The value with length 1 on the axis, if it is the same all along it."""
    source = value
    while (writer := nodes.source(source, "Expand", "Slice", "Tile")) is not None:
        source = nodes.required(writer)
    from_end = axis - len(values.known_dims(value))
    if (known := values.dims(source)) is None:
        return None
    if len(known) >= -from_end and known[from_end] != 1:
        whole = evaluation.computed(context, source)
        if whole is None or not whole.size or (whole != np.take(whole, [0], from_end)).any():
            return None
        if source is value:
            return editor.constant(np.take(whole, [0], axis))
    return build.slice_(editor, value, {axis: Span(0, 1)})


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
