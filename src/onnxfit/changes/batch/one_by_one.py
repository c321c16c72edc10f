"""The model that a new batch is verified against: the original, run on each sample alone."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.changes.batch import Axes, looping
from onnxfit.graph import nodes, values
from onnxfit.ops import since
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build, lengths
from onnxfit.rewrite.editor import Editor


def wrap(model: ir.Model, axes: Axes, batched: ir.Model) -> None:
    """Puts all of the model into a Loop, and gives it the inputs and outputs of `batched`.

    It knows nothing of how the batch was followed. A model of several samples gets copies of one.
    """
    graph = model.graph
    editor = Editor(model)
    declared = list(graph.outputs)
    results = list(dict.fromkeys(declared))
    shapes = {value.name: value.shape for value in (*batched.graph.inputs, *batched.graph.outputs)}
    members = list(graph)
    editor.set_outputs(graph, [])
    editor.at_end(graph)
    rows = {}
    for value in graph.inputs:
        if (axis := axes.inputs.get(values.name(value))) is not None:
            rows[value] = _as_rows(editor, value, axis, axes.exported)
            count = editor.op("Gather", editor.op("Shape", value), editor.constant(axis, "int64"))
    # With no sample it fails, as the original does.
    trips = lengths.maximum(editor, count, editor.constant(1, "int64"))
    returned = {}
    for value, stacked in zip(results, looping.for_each(editor, members, trips, rows, results)):
        joined = _joined(editor, stacked, value, axes)
        if value.is_graph_input():
            joined = value
        else:
            editor.succeed(value, joined)
        editor.declare(joined, value.type, shapes[joined.name])
        returned[value] = joined
    editor.set_outputs(graph, [returned[value] for value in declared])
    for value in nodes.fed_inputs(graph):
        editor.declare(value, value.type, shapes[value.name])
    editor.finish()
    editor.restart()


def _as_rows(editor: Editor, value: ir.Value, axis: int, copies: int) -> ir.Value:
    rank = len(values.known_dims(value))
    apart = build.unsqueeze(editor, value, [axis + 1])
    rows = build.transpose(editor, apart, [axis, *(other for other in range(rank + 1) if other != axis)])
    return build.concat(editor, [rows] * copies, axis + 1)


def _joined(editor: Editor, stacked: ir.Value, value: ir.Value, axes: Axes) -> ir.Value:
    axis = axes.outputs.get(values.name(value))
    if axis is None:
        return editor.op("Gather", stacked, editor.constant(0, "int64"))
    rank = len(values.known_dims(value) if value.shape is None else value.shape)
    if rank == 0:
        return editor.op("Identity", stacked)
    if axes.exported > 1:
        count = axes.exported if editor.opset >= since.SPLIT_COUNT else None
        stacked = editor.node("Split", [stacked], {"axis": axis + 1, "num_outputs": count}, axes.exported).outputs[0]
    turned = build.transpose(editor, stacked, [*range(1, axis + 1), 0, *range(axis + 1, rank + 1)])
    rest = build.slice_(editor, editor.op("Shape", turned), {0: Span(axis + 2, rank + 1)})
    return editor.op("Reshape", turned, build.concat(editor, [editor.integers([0] * axis + [-1]), rest], 0))
