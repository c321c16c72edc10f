"""Lets a global pool or reduction be accumulated band by band, by reducing within each row first."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.qdq import quantization
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.splitting.rows import RowMap

_PER_ROW = {
    "GlobalAveragePool": "ReduceMean",
    "GlobalMaxPool": "ReduceMax",
    **{op: op for op in ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")},
}


@dataclass(frozen=True)
class Staged:
    """`reduction` now reads `per_row`, which is local, and so small that a region can end there."""

    per_row: ir.Node
    reduction: ir.Node


def stage(editor: Editor, row_map: RowMap) -> list[Staged]:
    staged = []
    for node in (unit.node for unit in row_map.graph.units if nodes.op(unit.node) in _PER_ROW):
        x, axes = nodes.required(node), parameters.reduced_axes(node) or []
        rows = row_map.rows.get(x)
        if rows is None or rows.axis not in axes or len(axes) < 2 or values.dtype(x) is not ir.DataType.FLOAT:
            continue
        if not quantization.dq_of(x):  # a second op would take it out of its group
            per_row = build.reduce(
                editor.before(node), _PER_ROW[nodes.op(node)], x, [a for a in axes if a != rows.axis]
            )
            editor.set_input(node, 0, per_row)
            staged.append(Staged(editor.added[-1], node))
    return staged


def unstage(editor: Editor, staged: list[Staged]) -> None:
    """Undoes those that no region took."""
    for entry in staged:
        if entry.per_row.graph is not None and entry.reduction.inputs[0] is entry.per_row.outputs[0]:
            editor.set_input(entry.reduction, 0, entry.per_row.inputs[0])
