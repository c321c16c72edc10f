"""Writes Trilu as a comparison of row and column numbers, so that a causal mask can be made block by block."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.splitting.rows import RowMap

# What ONNX Runtime's Where takes.
_SELECTABLE = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64)


def _triangle(editor: Editor, node: ir.Node, _: RowMap) -> bool:
    x = nodes.required(node)
    known = values.dims(x)
    if known is None or len(known) < 2 or values.dtype(x) not in (*_SELECTABLE, ir.DataType.BOOL):
        return False
    # Reading the shape of `x` itself would keep it whole.
    sources = Sources(editor.model.graph.inputs, editor.opset)
    if not all(map(sources.give, known[-2:])):
        return False
    lengths = Lengths(editor, sources)
    rows, columns = (editor.op("Range", *map(lengths.scalar, (0, count, 1))) for count in known[-2:])
    if (diagonal := nodes.operand(node, 1)) is not None:
        columns = editor.op("Sub", columns, diagonal)
    comparison = "LessOrEqual" if nodes.attribute(node, "upper", 1) else "GreaterOrEqual"
    is_kept = editor.op(comparison, build.unsqueeze(editor, rows, [1]), columns)
    if values.dtype(x) is ir.DataType.BOOL:
        editor.replace_node(node, editor.op("And", is_kept, x))
    else:
        editor.replace_node(node, editor.op("Where", is_kept, x, editor.constant_like(x, 0)))
    return True


STAGERS = {"Trilu": _triangle}
