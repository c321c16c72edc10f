"""From float16 or float64 to float32. The inputs and outputs keep their types."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.changes.precision import casts
from onnxfit.changes.refusals import RefusedError
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.rewrite.editor import Editor
from onnxfit.targets import masks

HALF = ir.DataType.FLOAT16
SINGLE = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE
_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST = float(np.finfo(np.float32).smallest_normal)


def widen(editor: Editor) -> list[ir.Value]:
    """From float16, which is exact. Returns the tensors that nodes wrote in that type."""
    return _to_single(editor, HALF)


def narrow(editor: Editor) -> list[ir.Value]:
    """From float64, which is lossy. Returns the tensors that nodes wrote in that type."""
    graph = editor.model.graph
    fills = masks.filled(graph, _LARGEST)
    for node in nodes.walk(graph):
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype is DOUBLE and (held := masks.held(value)) is not None:
                size = np.abs(held[np.isfinite(held)]).max(initial=0)
                is_a_limit = value in fills or (index and nodes.op(node) == "Clip")
                if 0 < size < _SMALLEST or (size > _LARGEST and not is_a_limit):
                    raise RefusedError(node, f"has a constant of {size:.3g}, which float32 does not hold")
    return _to_single(editor, DOUBLE)


def has(graph: ir.Graph, kind: ir.DataType) -> bool:
    return any(value.dtype is kind for node in nodes.walk(graph) for value in (*nodes.present(node), *node.outputs))


def _in_range(constant: Array) -> Array:
    return np.where(np.isfinite(constant), constant.astype(np.float64).clip(-_LARGEST, _LARGEST), constant)


def _to_single(editor: Editor, old: ir.DataType) -> list[ir.Value]:
    def is_old(value: ir.Value) -> bool:
        return value.dtype is old

    graph = editor.model.graph
    members = list(nodes.walk(graph))
    for node in members:
        is_known = node.version or node.domain == "com.microsoft" or node.op_type.endswith("LayerNormalization")
        if (not is_known or nodes.op(node) == "BitCast") and any(map(is_old, (*nodes.present(node), *node.outputs))):
            raise RefusedError(node, f"has {old.numpy().name} tensors, and may not take float32")
    written = [value for node in members for value in nodes.results(node) if is_old(value)]
    for inner in nodes.graphs(graph):
        for value in [value for value in inner.initializers.values() if values.is_constant(value) and is_old(value)]:
            _store_as_single(editor, inner, value)
        for value in filter(is_old, inner.inputs):
            if inner is graph:
                _read_as_single(editor, value)
            else:
                _declare_single(editor, value)
    for node in members:
        casts.retype_attributes(editor, node, old, SINGLE, _in_range)
    for value in written:
        if value in graph.outputs and values.dtype(value) is old:
            editor.succeed(value, editor.at_end(graph).op("Cast", value, to=int(old)))
        _declare_single(editor, value)
    editor.finish()
    editor.restart()
    return [value for value in written if values.dtype(value) is SINGLE and value.graph is not None]


def _declare_single(editor: Editor, value: ir.Value) -> None:
    kind: ir.TypeProtocol = ir.TensorType(SINGLE)
    if isinstance(value.type, ir.SequenceType | ir.OptionalType):
        kind = type(value.type)(kind)
    editor.declare(value, kind, value.shape)


def _store_as_single(editor: Editor, graph: ir.Graph, value: ir.Value) -> None:
    single = editor.at_end(graph).derived([value], _in_range, dtype=SINGLE)
    for reader, index in value.uses():
        editor.set_input(reader, index, single)
    editor.take_name(single, value)
    editor.release(value)


def _read_as_single(editor: Editor, value: ir.Value) -> None:
    uses = value.uses()
    single = editor.after(value, editor.model.graph).op("Cast", value, to=int(SINGLE))
    for reader, index in uses:
        editor.set_input(reader, index, single)
