"""Nodes that make a signal from nothing but a length: positions, and one frame over and over."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.streaming.analysis import Facts, Inputs, NodePlan, dynamic_axes
from onnxfit.streaming.signals import CannotStreamError, Signal
from onnxfit.streaming.writing import Writer

_NOT_SIMPLE = "makes a tensor whose frames depend on the length of the whole signal"


def plan(facts: Facts, node: ir.Node) -> NodePlan | None:
    """For a node that reads no signal. None if it only computes with lengths, or with none."""
    op = nodes.op(node)
    if facts.sized.isdisjoint(node.inputs) or values.static_shape(node.outputs[0]) is not None:
        return None
    if op == "Range":
        return _positions(facts, node)
    if op == "ConstantOfShape" or (op in ("Expand", "Tile") and node.inputs[0] not in facts.sized):
        return _steady(facts, node)
    return _rows_of_table(facts, node) if op == "Slice" and node.inputs[0] not in facts.sized else None


def _steady(facts: Facts, node: ir.Node) -> NodePlan:
    after = values.dims(node.outputs[0]) or ()
    dynamic = dynamic_axes(node.outputs[0])
    fills = node.op_type == "ConstantOfShape"
    given = () if fills else values.static_shape(node.inputs[0])
    if len(dynamic) != 1 or given is None:
        raise CannotStreamError(node, "makes a tensor with an element for each pair of frames, as full attention does")
    (axis,) = dynamic
    own = (1,) * (len(after) - len(given)) + given
    if own[axis] != 1:
        raise CannotStreamError(node, _NOT_SIMPLE)

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        shape = writer.shape(node.outputs[0])
        listed = [length // each for length, each in zip(shape, own)] if node.op_type == "Tile" else shape
        return writer.editor.copy(node, [*inputs[:-1], writer.editor.integers(listed)]).outputs

    signal = Signal(axis, facts.length(node, after[axis]), is_steady=True)
    return NodePlan([signal], {}, write, restated=[len(node.inputs) - 1])


def _positions(facts: Facts, node: ir.Node) -> NodePlan:
    limit = nodes.required(node, 1)
    while (cast := nodes.source(limit, "Cast")) is not None:
        limit = nodes.required(cast)
    numbers = (values.scalar(node.inputs[0]), values.scalar(node.inputs[2]))
    whole = [int(number) for number in numbers if number is not None and float(number).is_integer()]
    if len(whole) < len(numbers) or whole[1] < 1:
        raise CannotStreamError(node, _NOT_SIMPLE)
    start, step = whole
    held = values.contents(limit)
    length = facts.length(node, None if held is None else held.item()).mapped(lambda n: -((start - n) // step), step)
    kind = values.dtype(node.outputs[0])
    assert kind is not None

    def write(writer: Writer, _: Inputs) -> Sequence[ir.Value]:
        return [(writer.clock.positions(length) * [step] + [start]).cast(kind).value]

    return NodePlan([Signal(0, length)], {}, write, restated=[1])


def _rows_of_table(facts: Facts, node: ir.Node) -> NodePlan:
    """As for position embeddings. A signal that is longer than the table fails, as it does in the original."""
    listed = parameters.slice_axes(node)
    if not listed or len(listed) > 1 or values.integers(node.inputs[1]) != [0]:
        raise CannotStreamError(node, _NOT_SIMPLE)
    if parameters.listed(node, "steps", 4) not in ([], [1]):
        raise CannotStreamError(node, _NOT_SIMPLE)
    (length,) = facts.listed(node, 2)
    signal = Signal(listed[0], length, max(length.end_delay, 0))

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        rows = writer.clock.positions(length) - [signal.delay]
        frames = range(-signal.delay, writer.clock.frames(length) - signal.delay)
        inside = writer.masked(rows.value, Signal(0, length), frames, 0, ends=True)
        return [writer.editor.op("Gather", inputs[0], inside, axis=signal.axis)]

    return NodePlan([signal], {}, write, restated=[2])
