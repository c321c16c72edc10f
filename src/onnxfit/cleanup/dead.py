"""What no output depends on."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection

# Leaving out the later outputs of these does not change the first.
_OPTIONAL_OUTPUTS = frozenset({"MaxPool", "Dropout", "LayerNormalization", "Unique"})


class RemoveDeadCode(Optimizer):
    """Removes nodes, weights and optional outputs that nothing reads."""

    name = "dead-code"

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        for node in reversed(list(nodes.walk(graph))):
            if node.graph is None or not node.outputs:
                continue
            if not any(map(values.use_count, node.outputs)):
                yield Selection((node,), partial(_release, node.outputs[0]))
            elif nodes.op(node) in _OPTIONAL_OUTPUTS and _only_first_is_read(node):
                yield Selection.replacing(node, partial(_first_output_only, node))
        for current in nodes.graphs(graph):
            for value in list(current.initializers.values()):
                if not values.use_count(value) and not value.is_graph_input():
                    yield Selection((), partial(_release, value))


def _only_first_is_read(node: ir.Node) -> bool:
    return len(nodes.results(node)) > 1 and not any(map(values.use_count, node.outputs[1:]))


def _release(value: ir.Value, editor: Editor) -> None:
    editor.release(value)


def _first_output_only(node: ir.Node, editor: Editor) -> ir.Value:
    return editor.op(nodes.op(node), *node.inputs, **node.attributes)
