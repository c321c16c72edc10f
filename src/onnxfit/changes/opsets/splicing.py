"""Puts nodes that onnx wrote, a function's body or a converter's answer, in the place of one node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, tensors, values
from onnxfit.rewrite.editor import Editor

_PLAIN_CONSTANTS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


def type_proto(value: ir.Value | None) -> onnx.TypeProto:
    if value is None or value.type is None:
        return onnx.TypeProto()
    if (kind := values.dtype(value)) is None:
        return ir.serde.serialize_type(value.type)
    known = values.dims(value)
    lengths = None if known is None else [None if isinstance(d, symbolic.Symbol) else d for d in known]
    return onnx.helper.make_tensor_type_proto(kind.value, lengths)


def splice(
    editor: Editor,
    written: Iterable[onnx.NodeProto],
    scope: Mapping[str, ir.Value | None],
    wanted: Sequence[str],
    arguments: Mapping[str, ir.Attr],
) -> list[ir.Value]:
    """`scope` has the values that the nodes read, and `arguments` the attributes that they refer to."""
    known = {"": None, **scope}
    for proto in written:
        attributes = {}
        for entry in proto.attribute:
            if not entry.ref_attr_name:
                attributes[entry.name] = ir.serde.deserialize_attribute(entry)
            elif (given := arguments.get(entry.ref_attr_name)) is not None:
                attributes[entry.name] = ir.Attr(entry.name, given.type, given.value)
        if proto.op_type == "Constant":
            known[proto.output[0]] = _constant(editor, *attributes.values())
        else:
            made = editor.node(proto.op_type, [known.get(name) for name in proto.input], attributes, len(proto.output))
            known.update({name: value for name, value in zip(proto.output, made.outputs) if name})
    return [value for name in wanted if (value := known[name]) is not None]


def _constant(editor: Editor, held: ir.Attr) -> ir.Value:
    if held.name == "value":
        return editor.weight(tensors.stand_in(held.value))
    return editor.constant(held.value, _PLAIN_CONSTANTS[held.name])


def replace(editor: Editor, node: ir.Node, new: Sequence[ir.Value]) -> None:
    """`new` has a value for each output that is not left out."""
    for old, value in zip(nodes.results(node), new, strict=True):
        editor.replace(old, value)
