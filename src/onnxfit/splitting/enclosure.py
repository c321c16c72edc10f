"""Puts a whole model inside a Loop of one step, which about halves what a stock session holds.

From its second run on, ONNX Runtime allocates one block for all of a graph's tensors, and keeps the
first run's memory beside it. It plans no such block for a body that reads a sequence, even an empty one.
The price is a second copy of the weights, which it keeps for every subgraph.
"""

from __future__ import annotations

from onnxfit.graph import tags, values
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
    for node in list(graph):
        graph.remove(node)
        body.append(node)
    body.outputs.extend(results)
    sequence = editor.at_end(graph).op("SequenceEmpty")
    body.outputs.append(editor.at_end(body).op("SequenceLength", sequence))
    outer = {}
    for inner, stack in zip(results, bodies.new_loop(editor.at_end(graph), body, 1, [], tags.WHOLE)):
        value = outer[inner] = build.squeeze(editor, stack, [0])
        value.name, inner.name = inner.name, editor.names.fresh("result")
        value.type, value.shape, value.doc_string = inner.type, inner.shape, inner.doc_string
        editor.stale.update(node for node in (inner.producer(), value.producer()) if node is not None)
    graph.outputs.extend(outer.get(value, value) for value in outputs)
