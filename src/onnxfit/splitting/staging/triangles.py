"""Writes a causal mask as a comparison of row and column numbers, so that it can be made block by block."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.splitting.rows import RowMap

# What ONNX Runtime's Where takes.
_SELECTABLE = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64)


def _numbers(editor: Editor, sources: Sources, height: Dim, width: Dim) -> tuple[ir.Value, ir.Value]:
    """Of the rows, as a column, and of the columns."""
    lengths = Lengths(editor, sources)
    rows, columns = (editor.op("Range", *map(lengths.scalar, (0, count, 1))) for count in (height, width))
    return build.unsqueeze(editor, rows, [1]), columns


def _triangle(editor: Editor, node: ir.Node, _: RowMap) -> bool:
    x = nodes.required(node)
    known = values.dims(x)
    if known is None or len(known) < 2 or values.dtype(x) not in (*_SELECTABLE, ir.DataType.BOOL):
        return False
    # Reading the shape of `x` itself would keep it whole.
    sources = Sources(editor.model.graph.inputs, editor.opset)
    if not all(map(sources.give, known[-2:])):
        return False
    rows, columns = _numbers(editor, sources, *known[-2:])
    if (diagonal := nodes.operand(node, 1)) is not None:
        columns = editor.op("Sub", columns, diagonal)
    comparison = "LessOrEqual" if nodes.attribute(node, "upper", 1) else "GreaterOrEqual"
    is_kept = editor.op(comparison, rows, columns)
    if values.dtype(x) is ir.DataType.BOOL:
        editor.replace_node(node, editor.op("And", is_kept, x))
    else:
        editor.replace_node(node, editor.op("Where", is_kept, x, editor.constant_like(x, 0)))
    return True


def _causal_attention(editor: Editor, node: ir.Node, _: RowMap) -> bool:
    """The op would count the queries of a band from 0. A cache or a window moves the diagonal, so those stay."""
    operands = nodes.present(node)
    has_window = any(nodes.attribute(node, f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    if not nodes.attribute(node, "is_causal") or has_window or len(operands) > 3 or len(nodes.results(node)) > 1:
        return False
    query, keys, _values = operands
    if values.dtype(query) is not ir.DataType.FLOAT or values.dims(query) is None or values.dims(keys) is None:
        return False
    sources = Sources([*editor.model.graph.inputs, query, keys], editor.opset)
    rows, columns = _numbers(editor, sources, values.known_dims(query)[-2], values.known_dims(keys)[-2])
    is_seen = editor.op("GreaterOrEqual", rows, columns)
    mask = editor.op("Where", is_seen, editor.constant_like(query, 0), editor.constant_like(query, -math.inf))
    editor.replace_node(node, editor.copy(node, [*operands, mask], is_causal=None).outputs)
    return True


STAGERS = {"Trilu": _triangle, "Attention": _causal_attention}
