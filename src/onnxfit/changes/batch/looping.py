"""Runs nodes once for each sample, in a Loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.rewrite import bodies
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
    with editor.keeping_cursor():
        body = bodies.new_loop_body(editor, "each_sample")
        taken = {whole: editor.op("Gather", stacked, body.inputs[0], axis=0) for whole, stacked in rows.items()}
        first_member = len(body)
        for member in members:
            editor.move(member)
        for reader in list(nodes.walk(body))[first_member:]:
            for index, value in enumerate(reader.inputs):
                if value in taken:
                    editor.set_input(reader, index, taken[value])
        for value in results:
            copy = editor.op("Identity", taken.get(value, value))
            editor.declare(copy, value.type, None)
            editor.add_output(body, copy)
    scans = bodies.loop(editor, body, trips, []).stacked
    for stacked, value in zip(scans, results):
        if (known := values.dims(value)) is not None and (count := values.contents(trips)) is not None:
            values.record(stacked, (count.item(), *known))
    return scans
