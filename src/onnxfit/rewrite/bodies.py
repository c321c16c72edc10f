"""Edits that change the signature of an If or a Loop."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.rewrite.editor import Editor


def keep_outputs(editor: Editor, body: ir.Graph, kept: Sequence[int]) -> None:
    for index in reversed(range(len(body.outputs))):
        if index not in kept:
            editor.release(body.outputs.pop(index))


def rebuild(editor: Editor, node: ir.Node, inputs: Sequence[ir.Value | None], kept: Sequence[int]) -> None:
    """Moves the node's bodies to a new node, which writes the kept outputs."""
    attributes = dict(node.attributes)
    node.attributes.clear()
    rebuilt = editor.before(node).node(nodes.op(node), inputs, attributes, len(kept))
    if len(rebuilt.inputs) < len(inputs):  # a Loop's two optional inputs have to be spelled out
        rebuilt.resize_inputs(len(inputs))
    for index, value in zip(kept, rebuilt.outputs):
        editor.replace(node.outputs[index], value)
