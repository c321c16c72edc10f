"""Brings a model from opset 6 to 7, the oldest that passes understand and that ONNX Runtime runs."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.changes.refusals import RefusedError
from onnxfit.graph import nodes, normalize, values
from onnxfit.ops import families
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import infer

VERSION = 6


def raise_to_7(model: ir.Model) -> None:
    editor = Editor(model)
    editor.opset = normalize.OLDEST_OPSET
    editor.import_opset()
    normalize.normalize(model)
    editor.restart()
    for node in list(nodes.walk(model.graph)):
        if node.version:
            _respell(editor.before(node), node)
            infer.infer_node(node)
            editor.finish()
    editor.restart()


def _respell(editor: Editor, node: ir.Node) -> None:
    if nodes.attribute(node, "broadcast") and "axis" in node.attributes:
        _align(editor, node, nodes.attribute(node, "axis"))
    elif node.op_type == "PRelu" and values.rank(node.inputs[1]) == 1 and values.rank(node.inputs[0]) != 1:
        _align(editor, node, 1)  # a slope for each channel
    elif node.op_type == "Upsample":
        scales = [1.0, 1.0, nodes.attribute(node, "height_scale"), nodes.attribute(node, "width_scale")]
        mode = nodes.attribute(node, "mode", "nearest").removeprefix("bi")
        editor.set_attributes(node, scales=scales, mode=mode, height_scale=None, width_scale=None)
    elif node.op_type == "BatchNormalization" and len(nodes.results(node)) > 1:
        raise RefusedError(node, "is in training mode")
    if node.op_type in families.BROADCASTING or node.op_type == "Gemm":
        editor.set_attributes(node, broadcast=None, axis=None)
    editor.set_attributes(node, is_test=None, output_sequence=None)


def _align(editor: Editor, node: ir.Node, axis: int) -> None:
    """The second operand started at `axis` of the first. Now their last axes meet."""
    rank, own = (values.rank(value) for value in node.inputs)
    if rank is None or own is None:
        raise RefusedError(node, "broadcasts from an axis, and the ranks of its inputs are not known")
    editor.set_input(node, 1, build.unsqueeze(editor, nodes.required(node, 1), range(own, rank - axis % rank)))
