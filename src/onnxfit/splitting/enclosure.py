"""Puts a whole model inside a Loop of one step, which about halves what a stock session holds.

From its second run on, ONNX Runtime allocates one block for all of a graph's tensors, and keeps the
first run's memory beside it. It plans no such block for a body that reads a sequence, even an empty one.
The price is a second copy of the weights that move into the body, which it keeps for every subgraph.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import nodes, tags, values
from onnxfit.rewrite import bodies, build
from onnxfit.rewrite.editor import Editor


def can_enclose(graph: ir.Graph) -> bool:
    return all(values.dtype(value) is not None for value in graph.outputs)


def enclose(editor: Editor, costs: CostModel) -> None:
    graph = editor.model.graph
    members = list(graph)
    outputs = list(graph.outputs)
    results = [value for value in dict.fromkeys(outputs) if value.producer() is not None]
    sequence = editor.at_end(graph).op("SequenceEmpty")
    body = bodies.new_loop_body(editor, "model")
    editor.set_outputs(graph, [])
    editor.at_end(body)
    private = (v for v in graph.initializers.values() if not v.is_graph_input() and v not in outputs)
    editor.move_weights(graph, [weight for weight in private if not costs.stays_outside(weight)])
    zero = editor.op("SequenceLength", sequence)
    for value in graph.inputs:
        if any(nodes.op(reader) not in ("Loop", "Shape") and reader.graph is graph for reader in value.consumers()):
            _add_shape_barrier(editor, value, zero)
    for node in members:
        editor.move(node)
    editor.set_outputs(body, [*body.outputs, *results, zero])
    editor.at_end(graph)
    stacks = bodies.loop(editor, body, editor.constant(1, "int64"), [], tags.WHOLE).stacked
    outer = {inner: build.squeeze(editor, stack, [0]) for inner, stack in zip(results, stacks)}
    for inner, value in outer.items():
        editor.succeed(inner, value)
    editor.set_outputs(graph, [outer.get(value, value) for value in outputs])


def _add_shape_barrier(editor: Editor, value: ir.Value, zero: ir.Value) -> None:
    """Hides an input's batch, so that the layers before the first bands free their buffers too."""
    shape = values.static_shape(value)
    if shape is None or len(shape) < 3 or 0 in shape:
        return
    uses = value.uses()
    hidden = editor.op("Reshape", value, editor.op("Add", editor.integers(shape), zero))
    barrier = editor.added[-1]
    editor.declare(hidden, hidden.type, ir.Shape([None, *shape[1:]]))
    editor.tag(barrier, {tags.SHAPE_BARRIER: "batch"})
    editor.make_opaque(barrier, shape)
    for reader, index in uses:
        editor.set_input(reader, index, hidden)
