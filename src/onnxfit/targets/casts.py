"""Converts an input of bytes in the way that a target takes."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families
from onnxfit.qdq import quantization
from onnxfit.qdq.quantization import Grid
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage

_MOVING = families.MOVING - {"Split"}
_LONGEST_RUN = 8


class CastFirst(NodeOptimizer):
    """Casts a uint8 input before it is transposed, reshaped or sliced, where the target refuses those in uint8."""

    name = "cast-first"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"Cast": _after_moves}


class DequantizeInputs(NodeOptimizer):
    """Writes the Cast of an 8-bit input as a DequantizeLinear by 1, where the target takes only that."""

    name = "dequantize-inputs"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"Cast": _as_dequantization}


def _as_dequantization(cast: ir.Node, context: Context) -> Decision:
    x = nodes.required(cast)
    if not x.is_graph_input() or (kind := values.dtype(x)) not in quantization.EIGHT_BIT:
        return None
    if context.target.refusal(cast) is None or values.dtype(cast.outputs[0]) is not ir.DataType.FLOAT:
        return None
    if not context.can_write("DequantizeLinear"):
        return Declined(cast, "the opset or the target lacks DequantizeLinear")
    return Selection.replacing(cast, lambda editor: quantization.dequantize(editor, x, Grid.of_whole_numbers(kind)))


def is_repairable(node: ir.Node, context: Context) -> bool:
    """Whether `cast-first` would rewrite the run of moves that the node is in."""
    reader: ir.Node | None = node
    for _ in range(_LONGEST_RUN):
        if reader is not None and nodes.op(reader) in _MOVING:
            reader = values.sole_reader(reader.outputs[0])
    return reader is not None and reader is not node and CastFirst().rewrites(reader, context)


def _moves_before(cast: ir.Node) -> list[ir.Node]:
    """The run of ops, first to last, that only moves a uint8 input of the model to this Cast."""
    run: list[ir.Node] = []
    value = nodes.required(cast)
    while len(run) < _LONGEST_RUN and (move := nodes.private_source(value, *_MOVING)) is not None:
        run.insert(0, move)
        value = nodes.required(move)
    return run if value.is_graph_input() and values.dtype(value) is ir.DataType.UINT8 else []


def _after_moves(cast: ir.Node, context: Context) -> Decision:
    run = _moves_before(cast)
    refused = [move for move in run if context.target.refusal(move) is not None]
    if not refused or not all(context.target.takes(nodes.op(move), cast.outputs[0]) for move in refused):
        return None

    def write(editor: Editor) -> ir.Value:
        x = editor.copy(cast, [run[0].inputs[0]]).outputs[0]
        for move in run:
            x = editor.copy(move, [x, *move.inputs[1:]]).outputs[0]
        return x

    return Selection.replacing(cast, write)
