"""Nodes that treat each frame by itself, or only regroup frames."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters
from onnxfit.ops.reach import POINTWISE
from onnxfit.shapes import axes
from onnxfit.streaming.analysis import Facts, Inputs, NodePlan, copied, dynamic_axes
from onnxfit.streaming.signals import CannotStreamError, Read
from onnxfit.streaming.writing import Writer

# Garbage in input 1 of these would fail the whole call, as an index out of range does. This number is harmless.
_HARMLESS = {"Gather": 0, "GatherElements": 0, "GatherND": 0, "Div": 1, "Mod": 1}
_RESIZE_SIZES = 3
_STATISTIC = "takes a statistic over all time, which is known only when the signal has ended"


def plan(facts: Facts, node: ir.Node) -> NodePlan:
    along = facts.along(node)
    if along is None or along.reach != POINTWISE:
        raise CannotStreamError(node, _obstacle(facts, node))
    streamed = facts.streamed(node)
    if tied := [nodes.required(node, index) for index in along.cut if index not in streamed]:
        raise CannotStreamError(node, f"reads '{tied[0].name}', which has a frame for each position of one signal")
    signal = facts.joined(node)
    kind = values.dtype(nodes.operand(node, 1))
    harmless = _HARMLESS.get(nodes.op(node)) if 1 in streamed and kind is not None and kind.is_integer() else None
    if harmless is not None:
        signal = replace(signal, delay=max(signal.delay, streamed[1].length.end_delay), is_steady=False)
    reads = {index: Read(nodes.required(node, index), -signal.delay, -signal.delay) for index in streamed}
    if harmless is not None:
        reads[1] = replace(reads[1], border=harmless, before=1, after=1)
    signals = [replace(signal, axis=axis) for axis in along.outputs]
    is_by_size = nodes.op(node) in families.RESIZE and parameters.resizes_by_size(node)
    if nodes.op(node) != "Expand" and not is_by_size:
        return NodePlan(signals, reads, copied(node))
    position = _RESIZE_SIZES if is_by_size else 1

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        inputs[position] = writer.editor.integers(writer.shape(node.outputs[0]))
        return writer.editor.copy(node, inputs, axes=None).outputs

    return NodePlan(signals, reads, write, restated=[position])


def _obstacle(facts: Facts, node: ir.Node) -> str:
    described = axes.described(node)
    if families.is_random(node):
        return "draws random numbers, which would not be those of one run"
    if described is None:
        return "is an op that onnxfit cannot follow the streamed axis through"
    if len(facts.streamed(node)) > 1 and (described.products or len(dynamic_axes(node.outputs[0])) > 1):
        return "relates every frame to every other, as full attention does"
    return _STATISTIC if _takes_statistic(node) else "needs all the frames at once"


def _takes_statistic(node: ir.Node) -> bool:
    op = nodes.op(node)
    is_reduction = op in families.REDUCE | families.ARG_REDUCE | families.GLOBAL_POOL
    return is_reduction or op.endswith(("Normalization", "Softmax"))


def reshape(facts: Facts, node: ir.Node) -> NodePlan:
    """The frames stay in order if the same number of elements comes before the streamed axis."""
    x = nodes.required(node)
    signal = facts.signals[x]
    before = values.known_dims(x)
    after = values.dims(node.outputs[0]) or ()
    dynamic = dynamic_axes(node.outputs[0])
    if after and not dynamic:
        raise CannotStreamError(node, "has the length of one signal built in; export the model with a dynamic one")
    if len(dynamic) != 1 or symbolic.product(after[: dynamic[0]]) != symbolic.product(before[: signal.axis]):
        reader = values.sole_reader(node.outputs[0])
        if reader is not None and nodes.op(reader) == "InstanceNormalization":  # as a GroupNorm is exported
            raise CannotStreamError(reader, _STATISTIC)
        raise CannotStreamError(node, "mixes the streamed axis with another, so that the frames are not in order")
    (axis,) = dynamic
    old_frame, new_frame = (
        symbolic.stand_in(symbolic.product(d)) for d in (before[signal.axis + 1 :], after[axis + 1 :])
    )
    factor = Fraction(old_frame, new_frame)
    group = factor.denominator
    delay = -(-signal.delay // group) * group
    if group > 1:
        facts.demands.add((signal.length, signal.length.mapped(lambda n: n // group * group, group)))
    length = signal.length.mapped(lambda n: n // group * factor.numerator, group)
    is_steady = signal.is_steady and factor == 1
    result = replace(signal, axis=axis, length=length, delay=int(delay * factor), is_steady=is_steady, padding=None)

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        return [writer.editor.op("Reshape", inputs[0], writer.editor.integers(writer.shape(node.outputs[0])))]

    return NodePlan([result], {0: Read(x, -delay, -delay)}, write, restated=[1])
