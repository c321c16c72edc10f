"""Nodes in which each frame depends on all the frames before it, through a state of fixed size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfit.changes import evaluation
from onnxfit.graph import nodes, values
from onnxfit.rewrite import build
from onnxfit.rewrite.terms import Term
from onnxfit.streaming.analysis import Facts, Inputs, NodePlan, first
from onnxfit.streaming.signals import CannotStreamError, Read, Signal
from onnxfit.streaming.writing import Writer

_LENGTHS = 4
_HIDDEN = 5


def running_sum(facts: Facts, node: ir.Node) -> NodePlan | None:
    """The total so far is put in front of the frames, so they are added in the original's order."""
    x = nodes.required(node)
    signal = facts.signals[x]
    if facts.along(node) is not None or values.scalar(node.inputs[1]) is None:
        return None
    if nodes.attribute(node, "reverse"):
        raise CannotStreamError(node, "sums backwards in time")

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        shape = writer.shape(x)
        count, shape[signal.axis] = shape[signal.axis], 1
        total = writer.states.new(values.dtype(x), shape)
        joined = build.concat(writer.editor, [total, first(inputs)], signal.axis)
        sums = writer.editor.op("CumSum", joined, inputs[1])
        writer.states.carried[total] = writer.part(sums, signal.axis, range(count, count + 1))
        skipped = 0 if nodes.attribute(node, "exclusive") else 1
        return [writer.part(sums, signal.axis, range(skipped, skipped + count))]

    result = Signal(signal.axis, signal.length, signal.delay, signal.origins)
    return NodePlan([result], {0: Read(x, -signal.delay, -signal.delay, before=1)}, write)


def recurrent_layer(facts: Facts, node: ir.Node) -> NodePlan | None:
    """A delayed signal starts in the middle of a call. The layer runs in two parts, and is reset between them."""
    x = nodes.required(node)
    signal = facts.signals[x]
    if signal.axis != 0 or nodes.attribute(node, "layout") or len(facts.streamed(node)) > 1:
        return None
    if nodes.attribute(node, "direction", "forward") != "forward":
        raise CannotStreamError(node, "runs backwards in time")
    if final := next((value for value in node.outputs[1:] if values.use_count(value)), None):
        raise CannotStreamError(node, f"gives '{final.name}', its state at the end of the whole signal")
    if nodes.operand(node, _LENGTHS) is not None and {*facts.listed(node, _LENGTHS)} != {signal.length}:
        raise CannotStreamError(node, "is given lengths that may differ from the signal's")
    initial = [nodes.operand(node, _HIDDEN + index) for index in range(2 if node.op_type == "LSTM" else 1)]
    starts_at_zero = all(value is None or _is_zero(facts, value) for value in initial)

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        editor = writer.editor
        count, *shape = writer.shape(node.outputs[0])
        states = [writer.states.new(values.dtype(x), shape) for _ in initial]
        held: Sequence[ir.Value] = states
        results = []
        call, offset = divmod(signal.delay, count)
        for frames in filter(None, (range(offset), range(offset, count))):
            if frames.start == offset and (signal.delay or not starts_at_zero):
                has_begun = writer.clock.calls > [call]
                held = [Term(editor, h).where(has_begun, value or 0).value for h, value in zip(held, initial)]
            operands = [writer.part(first(inputs), 0, frames), *(nodes.operand(node, i) for i in (1, 2, 3)), None]
            peepholes = inputs[_HIDDEN + len(held) :]
            result, *held = editor.node(
                node.op_type, [*operands, *held, *peepholes], node.attributes, 1 + len(held)
            ).outputs
            results.append(result)
        writer.states.carried.update(zip(states, held))
        return [build.concat(editor, results, 0)]

    result = replace(signal, is_steady=False, padding=None)
    return NodePlan([result], {0: Read(x, -signal.delay, -signal.delay)}, write, restated=[_LENGTHS])


def _is_zero(facts: Facts, value: ir.Value) -> bool:
    held = evaluation.computed(facts.context, value)
    return held is not None and not held.any()
