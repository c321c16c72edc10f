"""Makes Loops, and changes the signature of an If or a Loop."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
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


def new_loop_body(editor: Editor, name: str) -> ir.Graph:
    """It carries one idle number, since a Loop before opset 11 has to carry something."""
    body = ir.Graph([], [], nodes=[], name=editor.names.fresh(name))
    for stem, kind in (
        ("step", ir.DataType.INT64),
        ("proceed", ir.DataType.BOOL),
        ("idle", ir.DataType.FLOAT),
    ):
        body.inputs.append(ir.Value(name=editor.names.fresh(stem), type=ir.TensorType(kind), shape=ir.Shape([])))
        values.record(body.inputs[-1], ())
    body.outputs.extend([editor.at_end(body).op("Identity", value) for value in body.inputs[1:]])
    return body


def new_loop(editor: Editor, body: ir.Graph, steps: int, carried: Sequence[ir.Value], tag: str) -> list[ir.Value]:
    """For a body from `new_loop_body`. Returns the scan outputs."""
    inputs = [
        editor.constant(steps, np.int64),
        editor.constant(True),
        editor.constant(0, np.float32),
        *carried,
    ]
    loop = editor.node("Loop", inputs, {"body": body}, len(body.outputs) - 1)
    loop.metadata_props[tags.LOOP] = tag
    return list(loop.outputs[1 + len(carried) :])
