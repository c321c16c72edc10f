"""Puts nodes that onnx wrote, a function's body or a converter's answer, in the place of one node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxfit.graph import nodes, normalize
from onnxfit.rewrite.editor import Editor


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
            tensor = normalize.constant_tensor(*attributes.values())
            assert tensor is not None
            known[proto.output[0]] = editor.weight(tensor)
        else:
            made = editor.node(proto.op_type, [known.get(name) for name in proto.input], attributes, len(proto.output))
            known.update({name: value for name, value in zip(proto.output, made.outputs) if name})
    return [value for name in wanted if (value := known[name]) is not None]


def replace(editor: Editor, node: ir.Node, new: Sequence[ir.Value]) -> None:
    """`new` has a value for each output that is not left out."""
    for old, value in zip(nodes.results(node), new, strict=True):
        editor.replace(old, value)
