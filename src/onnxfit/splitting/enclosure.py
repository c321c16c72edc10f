"""Puts a whole model inside a Loop of one step, which about halves what a stock session holds.

From its second run on, ONNX Runtime allocates one block for all of a graph's tensors, and keeps the
first run's memory beside it. It plans no such block for a body that reads a sequence, even an empty one.
The price is a second copy of the weights, which it keeps for every subgraph.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
from onnxfit.rewrite import bodies, build
from onnxfit.rewrite.editor import Editor


def can_enclose(editor: Editor) -> bool:
    return editor.opset >= 11 and all(values.dtype(value) is not None for value in editor.model.graph.outputs)


def enclose(editor: Editor) -> None:
    graph, body = editor.model.graph, bodies.new_loop_body(editor, "model")
    results = [value for value in dict.fromkeys(graph.outputs) if value.producer() is not None]
    outputs = list(graph.outputs)
    graph.outputs.clear()
    for value in list(graph.initializers.values()):
        if not value.is_graph_input() and value not in outputs:
            body.initializers.add(graph.initializers.pop(values.name(value)))
    members, sequence = list(graph), editor.at_end(graph).op("SequenceEmpty")
    zero = editor.at_end(body).op("SequenceLength", sequence)
    for value in graph.inputs:
        if any(nodes.op(reader) != "Loop" and reader.graph is graph for reader in value.consumers()):
            _veil(editor, value, zero)
    for node in members:
        graph.remove(node)
        body.append(node)
    body.outputs.extend([*results, zero])
    outer = {}
    for inner, stack in zip(results, bodies.new_loop(editor.at_end(graph), body, 1, [], tags.WHOLE)):
        value = outer[inner] = build.squeeze(editor, stack, [0])
        value.name, inner.name = inner.name, editor.names.fresh("result")
        value.type, value.shape, value.doc_string = inner.type, inner.shape, inner.doc_string
        editor.stale.update(node for node in (inner.producer(), value.producer()) if node is not None)
    graph.outputs.extend(outer.get(value, value) for value in outputs)


def _veil(editor: Editor, value: ir.Value, zero: ir.Value) -> None:
    """Hides an input's batch, so that the layers before the first bands free their buffers too."""
    shape, uses = values.static_shape(value), value.uses()
    if shape is None or len(shape) < 3 or 0 in shape:
        return
    veiled = editor.op("Reshape", value, editor.op("Add", editor.integers(shape), zero))
    veiled.shape, veil = ir.Shape([None, *shape[1:]]), editor.added[-1]
    veil.version, veil.metadata_props[tags.VEIL] = None, "batch"
    values.record(veiled, shape)
    for reader, index in uses:
        editor.set_input(reader, index, veiled)
