"""Merges the linear layers that read one tensor: those for queries, keys and values, or the gate and up layers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit import linear
from onnxfit.graph import nodes, tags, values
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable


class MergeProjections(Tunable, NodeOptimizer):
    """Writes MatMuls of one tensor as one MatMul and a Split, which can pay for one token on several threads.

    The Split copies the results, which costs a prompt more than it saves. So no target runs this by itself.
    """

    name = "merge-projections"
    stage = Stage.FUSION
    default = False
    on_trial = True

    def rules(self) -> Mapping[str, Rule]:
        return {"MatMul": _siblings}


def _siblings(node: ir.Node, _: Context) -> Decision:
    x = nodes.required(node)
    readers = (reader for reader in x.consumers() if reader.graph is node.graph and nodes.op(reader) == "MatMul")
    layers = [layer for reader in readers if (layer := linear.LinearLayer.of(reader)) and layer.x is x]
    layers = [
        layer for layer in layers if values.is_constant(layer.weight) and tags.part(layer.node) == tags.part(node)
    ]
    if len(layers) < 2 or all(layer.node is not node for layer in layers):
        return None
    if any(values.use_count(layer.weight) > 1 for layer in layers):
        return Declined(node, "some of the weights have other readers, and would be stored twice")
    widths = [layer.outputs for layer in layers]

    def apply(editor: Editor) -> None:
        assert node.graph is not None
        shape = (layers[0].inputs, sum(widths))
        editor.after(x, node.graph)
        weight = editor.derived([layer.weight for layer in layers], lambda *parts: np.hstack(parts), shape)
        for layer, part in zip(layers, build.split(editor, editor.op("MatMul", x, weight), layers[0].axis, widths)):
            editor.replace_node(layer.node, part)

    return Selection(tuple(layer.node for layer in layers), apply)
