"""Writes a causal mask as a comparison of row and column numbers, so that it can be made block by block."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.rewrite import formulas
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.rewrite.terms import Term
from onnxfit.splitting.rows import RowMap

# What ONNX Runtime's Where takes.
_SELECTABLE = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64)


def _sides(editor: Editor, sources: Sources, *sides: Dim) -> list[Term]:
    lengths = Lengths(editor, sources)
    return [Term(editor, lengths.scalar(side)) for side in sides]


def _triangle(editor: Editor, node: ir.Node, _rows: RowMap, _costs: CostModel) -> bool:
    x = nodes.required(node)
    known = values.dims(x)
    if known is None or len(known) < 2 or values.dtype(x) not in (*_SELECTABLE, ir.DataType.BOOL):
        return False
    # Reading the shape of `x` itself would keep it whole.
    sources = Sources(editor.model.graph.inputs, editor.opset)
    if not all(map(sources.give, known[-2:])):
        return False
    editor.replace_node(node, formulas.triangle(node, *_sides(editor, sources, *known[-2:])).value)
    return True


def _causal_attention(editor: Editor, node: ir.Node, _rows: RowMap, _costs: CostModel) -> bool:
    """The op would count the queries of a band from 0. A cache or a window moves the diagonal, so those stay."""
    operands = nodes.present(node)
    has_window = any(nodes.attribute(node, f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    if not nodes.attribute(node, "is_causal") or has_window or len(operands) > 3 or len(nodes.results(node)) > 1:
        return False
    query, keys, _values = operands
    if values.dtype(query) is not ir.DataType.FLOAT or values.dims(query) is None or values.dims(keys) is None:
        return False
    sources = Sources([*editor.model.graph.inputs, query, keys], editor.opset)
    sides = _sides(editor, sources, values.known_dims(query)[-2], values.known_dims(keys)[-2])
    rows, columns = map(formulas.positions, sides)
    mask = Term(editor, query).like(-math.inf).where(columns > rows.unsqueeze([1]), 0).value
    editor.replace_node(node, editor.copy(node, [*operands, mask], is_causal=None).outputs)
    return True


ENABLERS = {"Trilu": _triangle, "Attention": _causal_attention}
