"""From float16 back to float32. The inputs and outputs keep their types."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.changes.precision import casts
from onnxfit.changes.refusals import RefusedError
from onnxfit.graph import nodes, values
from onnxfit.rewrite.editor import Editor

HALF = ir.DataType.FLOAT16
SINGLE = ir.DataType.FLOAT


def widen(editor: Editor) -> list[ir.Value]:
    """Returns the tensors that nodes wrote in float16."""
    graph = editor.model.graph
    members = list(nodes.walk(graph))
    for node in members:
        is_known = node.version or node.domain == "com.microsoft" or node.op_type.endswith("LayerNormalization")
        if (not is_known or nodes.op(node) == "BitCast") and any(map(_is_half, (*nodes.present(node), *node.outputs))):
            raise RefusedError(node, "has float16 tensors, and may not take float32")
    written = [value for node in members for value in nodes.results(node) if _is_half(value)]
    for inner in nodes.graphs(graph):
        for value in [value for value in inner.initializers.values() if values.is_constant(value) and _is_half(value)]:
            _widen_constant(editor, inner, value)
        for value in filter(_is_half, inner.inputs):
            if inner is graph:
                _read_as_single(editor, value)
            else:
                _declare_single(editor, value)
    for node in members:
        casts.retype_attributes(editor, node, HALF, SINGLE, lambda array: array)
    for value in written:
        if value in graph.outputs and values.dtype(value) is HALF:
            editor.succeed(value, editor.at_end(graph).op("Cast", value, to=int(HALF)))
        _declare_single(editor, value)
    editor.finish()
    editor.restart()
    return [value for value in written if values.dtype(value) is SINGLE and value.graph is not None]


def _is_half(value: ir.Value) -> bool:
    return value.dtype is HALF


def _declare_single(editor: Editor, value: ir.Value) -> None:
    kind: ir.TypeProtocol = ir.TensorType(SINGLE)
    if isinstance(value.type, ir.SequenceType | ir.OptionalType):
        kind = type(value.type)(kind)
    editor.declare(value, kind, value.shape)


def _widen_constant(editor: Editor, graph: ir.Graph, value: ir.Value) -> None:
    single = editor.at_end(graph).derived([value], lambda array: array, dtype=SINGLE)
    for reader, index in value.uses():
        editor.set_input(reader, index, single)
    editor.take_name(single, value)
    editor.release(value)


def _read_as_single(editor: Editor, value: ir.Value) -> None:
    uses = value.uses()
    single = editor.after(value, editor.model.graph).op("Cast", value, to=int(SINGLE))
    for reader, index in uses:
        editor.set_input(reader, index, single)
