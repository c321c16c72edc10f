"""The shape of a tensor that is joined from the bands that a Loop appends to a sequence."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops import loops

_PROMISED = "onnxfit.promised_dims"


def promise(joined: ir.Value, known: Dims) -> None:
    """For the writer of the Loop, who knows what the bands add up to. It holds for this run only."""
    producer = joined.producer()
    assert producer is not None
    producer.meta[_PROMISED] = known
    values.record(joined, known)


def last_appended(sequence: ir.Value) -> ir.Value | None:
    """The band, if the sequence is one that starts empty and gains one tensor in each step of a Loop."""
    loop = nodes.source(sequence, "Loop")
    if loop is None or (slot := loop.outputs.index(sequence)) >= loops.carried_count(loop):
        return None
    (body,) = nodes.bodies(loop)
    append = nodes.source(body.outputs[loops.FIRST_OUTPUT + slot], "SequenceInsert")
    if append is None or append.inputs[0] is not body.inputs[loops.FIRST_INPUT + slot]:
        return None
    starts_empty = nodes.source(loop.inputs[loops.FIRST_INPUT + slot], "SequenceEmpty") is not None
    return append.inputs[1] if starts_empty else None


def joined_dims(node: ir.Node, steps: int) -> list[Dim | None] | None:
    """Of a ConcatFromSequence, after a Loop of about this many steps."""
    if _PROMISED in node.meta.data:
        return list(node.meta[_PROMISED])
    band = values.dims(last_appended(nodes.required(node)))
    axis = nodes.attribute(node, "axis")
    if band is None or nodes.attribute(node, "new_axis") or not -len(band) <= axis < len(band):
        return None
    # Runtimes check that the bands agree on the other axes, but a length of the Loop's own would not last.
    name = values.name(node.outputs[0])
    return [
        symbolic.unknown_dim(name, index, symbolic.nominal(length) * (steps if index == axis % len(band) else 1))
        if index == axis % len(band) or symbolic.depends_on_data(length)
        else length
        for index, length in enumerate(band)
    ]
