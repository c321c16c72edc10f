"""Lets Shape read the earliest tensors that tell the same lengths, since a region could not hide one that it reads."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources


def detach(editor: Editor, graph: ir.Graph) -> None:
    sources = Sources([*editor.model.graph.inputs, *graph.inputs], editor.opset)
    telling = set(graph.inputs)
    lengths = Lengths(editor, sources)
    for node in list(graph):
        elements = values.contents(node.outputs[0]) if nodes.op(node) == "Shape" else None
        if elements is not None and node.inputs[0] not in telling and all(map(sources.give, elements.flat)):
            editor.before(node)
            editor.replace_node(node, editor.op("Identity", lengths.vector(elements.tolist())))
            continue
        for value in nodes.results(node):
            if (known := values.dims(value)) is not None and not all(map(sources.give, known)):
                sources.add(value)
                telling.add(value)
