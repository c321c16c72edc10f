"""Writes out the attributes that a compiler has no default for."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph import nodes, normalize
from onnxfit.rewrite import patterns
from onnxfit.rewrite.optimizer import ANY_OP, Context, Decision, NodeOptimizer, Rule, Selection, Stage


class StateAttributes(NodeOptimizer):
    """Writes out the default attributes of an op that the target takes only with them."""

    name = "state-attributes"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {ANY_OP: _unstated}


def _unstated(node: ir.Node, context: Context) -> Decision:
    schema = normalize.schema(node.op_type, nodes.opset(node)) if node.version else None
    if schema is None or StateAttributes.name not in context.target.fixes(node):
        return None
    defaults = {name: patterns.attribute_or_default(node, name) for name in sorted(schema.attributes)}
    missing = {name: value for name, value in defaults.items() if value is not None and name not in node.attributes}
    if not missing:
        return None
    return Selection.replacing(node, lambda editor: editor.copy(node, node.inputs, **missing).outputs)
