"""Nodes that add frames at the ends of a signal, or take some away."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfit.changes import evaluation
from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.ops.parameters import Span
from onnxfit.ops.reach import Reach
from onnxfit.ops.windows import Window
from onnxfit.rewrite import build
from onnxfit.streaming.analysis import Facts, Inputs, NodePlan, first
from onnxfit.streaming.lengths import Length
from onnxfit.streaming.rules.windowing import through_window
from onnxfit.streaming.signals import Border, CannotStreamError, Padding, Read, Repeat, Signal
from onnxfit.streaming.writing import Writer

_REPEATS = {"edge": Repeat.EDGE, "reflect": Repeat.MIRROR}


def _padded(
    facts: Facts, node: ir.Node, x: ir.Value, before: int, after: Length, border: Border
) -> tuple[Read, Signal]:
    length = facts.signals[x].length.combined(after, lambda frames, added: before + frames + added)
    read, result, reach = through_window(facts, x, node.outputs[0], Reach(Window(1, 1, before, 0)), length, border)
    if min(before, *after.offsets) >= 0:
        result = replace(result, padding=Padding(read.value, reach.window.pad_before, read.border))
    return read, result


def pad(facts: Facts, node: ir.Node) -> NodePlan | None:
    x = nodes.required(node)
    axis = facts.signals[x].axis
    rank = len(values.known_dims(x))
    listed = parameters.positive(parameters.listed(node, "axes", 3) or range(rank), rank)
    amounts = facts.listed(node, 1)
    by_axis = dict(zip(listed, zip(amounts, amounts[len(listed) :])))
    before, after = by_axis.pop(axis, (Length(0), Length(0)))
    others = {other: (pair[0].fixed, pair[1].fixed) for other, pair in by_axis.items()}
    if before.fixed is None or after.growth or any(None in pair for pair in others.values()):
        raise CannotStreamError(node, "has padding that depends on the length of the whole signal")
    widths = [(a or 0, b or 0) for a, b in (others.get(other, (0, 0)) for other in range(rank))]
    mode = nodes.attribute(node, "mode", "constant")
    border = _REPEATS.get(mode, parameters.pad_fill(node))
    crops = min(before.fixed, *after.offsets) < 0
    if before.fixed == after.fixed == 0:
        border = 0
    elif border is None or (crops and mode != "constant"):
        raise CannotStreamError(node, f"pads in a way that cannot be streamed (mode '{mode}')")
    if border is Repeat.MIRROR:
        facts.needs.add((facts.signals[x].length, max(before.fixed, *after.offsets) + 1))
    if crops:  # where no frame is left, ONNX Runtime 1.22 does not write the padding either
        facts.needs.add((facts.signals[x].length, 1 - min(before.fixed, 0) - min(*after.offsets, 0)))
    read, result = _padded(facts, node, x, before.fixed, after, border)
    pads_others = any(map(any, widths))

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        if not pads_others:
            return [first(inputs)]
        return [build.pad(writer.editor, first(inputs), widths, nodes.operand(node, 2), mode=mode)]

    if pads_others and result.padding is not None:
        return NodePlan([replace(result, padding=None)], {0: read}, write, restated=[1])
    return NodePlan([result], {0: read}, write, restated=[1])


def concat(facts: Facts, node: ir.Node) -> NodePlan | None:
    """Along the streamed axis, it is a Pad if all its other inputs hold one number."""
    (position, signal), *others = facts.streamed(node).items()
    if nodes.attribute(node, "axis") % len(values.known_dims(node.outputs[0])) != signal.axis:
        return None
    parts = [evaluation.computed(facts.context, v) for index, v in enumerate(nodes.present(node)) if index != position]
    held = [part for part in parts if part is not None]
    numbers = {number for part in held for number in np.unique(part).tolist()}
    if others or len(held) < len(parts) or len(numbers) > 1:
        raise CannotStreamError(node, "puts tensors one after the other in time")
    sizes = [part.shape[signal.axis] for part in held]
    after = Length(0, (sum(sizes[position:]),))
    read, result = _padded(
        facts, node, nodes.required(node, position), sum(sizes[:position]), after, min(numbers, default=0)
    )
    return NodePlan([result], {position: read}, lambda _, inputs: [first(inputs[position:])])


def slice_(facts: Facts, node: ir.Node) -> NodePlan | None:
    x = nodes.required(node)
    signal = facts.signals[x]
    listed = parameters.slice_axes(node)
    steps = parameters.listed(node, "steps", 4)
    if listed is None or steps is None or signal.axis not in listed:
        return None
    bounds = dict(zip(listed, zip(_bounds(facts, node, 1), _bounds(facts, node, 2), steps or [1] * len(listed))))
    start, end, step = bounds.pop(signal.axis)
    others = {
        axis: Span(a.fixed, b.fixed, by)
        for axis, (a, b, by) in bounds.items()
        if a.fixed is not None and b.fixed is not None
    }
    skipped = (start.combined(signal.length, np.add) if start.growth < 0 else start).fixed
    if step < 0:
        raise CannotStreamError(node, "reverses time")
    if end.fixed is not None and (end.fixed < 0 or end.fixed >= parameters.NO_END):
        end = signal.length.mapped(lambda frames: frames + min(end.offsets[0], 0))
    elif not end.growth and max(end.offsets) < 0:
        end = signal.length.combined(end, np.add)
    if skipped is None or skipped < 0 or end.rate != signal.length.rate or len(others) < len(bounds):
        raise CannotStreamError(node, "takes a part of the signal that is fixed, or counted from its end")
    length = signal.length.combined(end, np.minimum).mapped(lambda last: -((skipped - last) // step), step)
    read, result, _ = through_window(facts, x, node.outputs[0], Reach(Window(1, step, -skipped, 0)), length, 0)

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        strided = {signal.axis: Span(0, parameters.TO_THE_END, step)} if step > 1 else {}
        return [build.slice_(writer.editor, first(inputs), others | strided)]

    return NodePlan([result], {0: read}, write, restated=[1, 2])


def _bounds(facts: Facts, node: ir.Node, index: int) -> list[Length]:
    if (numbers := values.integers(node.inputs[index])) is not None:
        return [Length(0, (number,)) for number in numbers]
    return facts.listed(node, index)
