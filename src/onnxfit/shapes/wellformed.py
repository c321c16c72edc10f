"""Tells a faulty node from a fault in the rule that read it."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.shapes import fallback


def is_at_fault(node: ir.Node) -> bool:
    """Whether onnx, too, finds something wrong with the node. An op that onnx does not know gets the blame."""
    if not node.version or nodes.bodies(node) or any(value.type is None for value in nodes.present(node)):
        return True
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {"": node.version}
    try:
        onnx.checker.check_node(ir.serde.serialize_node(node), context)
        fallback.by_onnx(node)
    except (onnx.checker.ValidationError, ValueError):
        return True
    return False
