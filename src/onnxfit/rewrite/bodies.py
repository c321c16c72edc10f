"""Makes Loops, and changes the signature of an If or a Loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, tags
from onnxfit.rewrite.editor import Editor


def keep_outputs(editor: Editor, body: ir.Graph, kept: Sequence[int]) -> None:
    editor.set_outputs(body, [body.outputs[index] for index in kept])


def rebuild(editor: Editor, node: ir.Node, inputs: Sequence[ir.Value | None], kept: Sequence[int]) -> None:
    """Moves the node's bodies to a new node, which writes the kept outputs."""
    rebuilt = editor.before(node).node(nodes.op(node), inputs, editor.take_attributes(node), len(kept))
    if len(rebuilt.inputs) < len(inputs):  # a Loop's two optional inputs have to be spelled out
        editor.set_input(rebuilt, len(inputs) - 1, None)
    for index, value in zip(kept, rebuilt.outputs):
        editor.replace(node.outputs[index], value)


def new_loop_body(editor: Editor, name: str) -> ir.Graph:
    """It carries one idle number, since a Loop before opset 11 has to carry something."""
    body = editor.new_graph(name)
    editor.add_input(body, "step", ir.TensorType(ir.DataType.INT64), ())
    proceed = editor.add_input(body, "proceed", ir.TensorType(ir.DataType.BOOL), ())
    idle = editor.add_input(body, "idle", ir.TensorType(ir.DataType.FLOAT), ())
    editor.add_output(body, proceed)
    editor.add_output(body, idle)
    return body


class LoopResults(NamedTuple):
    carried: list[ir.Value]  # their last values
    stacked: list[ir.Value]  # the scan outputs


def loop(editor: Editor, body: ir.Graph, steps: ir.Value, carried: Sequence[ir.Value], tag: str = "") -> LoopResults:
    """For a body from `new_loop_body`. `steps` is an int64 scalar. Later runs leave a Loop with a `tag` alone."""
    inputs = [steps, editor.constant(True), editor.constant(0, np.float32), *carried]
    node = editor.node("Loop", inputs, {"body": body}, len(body.outputs) - 1)
    editor.tag(node, {tags.LOOP: tag} if tag else {})
    _idle, *results = node.outputs
    return LoopResults(results[: len(carried)], results[len(carried) :])
