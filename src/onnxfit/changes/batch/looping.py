"""Runs nodes once for each sample, in a Loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import since
from onnxfit.rewrite.editor import Editor


def for_each(
    editor: Editor,
    members: Sequence[ir.Node],
    trips: ir.Value,
    rows: Mapping[ir.Value, ir.Value],
    results: Sequence[ir.Value],
) -> Sequence[ir.Value]:
    """Moves the members into a Loop at the cursor, and returns each of their `results` stacked.

    In place of a key of `rows` they read the step's row of its value.
    """
    # An old Loop has to carry something, so it hands its count on.
    carried = [trips] if editor.opset < since.LOOP_WITHOUT_STATE else []
    with editor.keeping_cursor():
        body = editor.new_graph("each_sample")
        step = editor.add_input(body, "sample", ir.TensorType(ir.DataType.INT64), ())
        condition = editor.add_input(body, "goes_on", ir.TensorType(ir.DataType.BOOL), ())
        states = [editor.add_input(body, "unused", ir.TensorType(ir.DataType.INT64), ()) for _ in carried]
        taken = {whole: editor.op("Gather", stacked, step, axis=0) for whole, stacked in rows.items()}
        for member in members:
            editor.move(member)
        for reader in list(nodes.walk(body))[len(taken) :]:
            for index, value in enumerate(reader.inputs):
                if value in taken:
                    editor.set_input(reader, index, taken[value])
        for value in (condition, *states, *results):
            copy = editor.op("Identity", taken.get(value, value))
            editor.declare(copy, value.type, None)
            editor.add_output(body, copy)
    loop = editor.node("Loop", [trips, editor.constant(True), *carried], {"body": body}, len(carried) + len(results))
    scans = loop.outputs[len(carried) :]
    for stacked, value in zip(scans, results):
        if (known := values.dims(value)) is not None and (count := values.contents(trips)) is not None:
            values.record(stacked, (count.item(), *known))
    return scans
