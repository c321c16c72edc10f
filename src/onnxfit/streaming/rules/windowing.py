"""What all nodes that read frames through a window share: their delay, and the frames that they keep."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.ops.reach import POINTWISE, Reach
from onnxfit.shapes import axes
from onnxfit.streaming.analysis import Facts
from onnxfit.streaming.lengths import Length
from onnxfit.streaming.signals import Border, Read, Repeat, Signal


class Windowed(NamedTuple):
    """`reach` is that into `read.value`, which may be the tensor before a Pad."""

    read: Read
    result: Signal
    reach: Reach


def through_window(
    facts: Facts,
    x: ir.Value,
    result: ir.Value,
    reach: Reach,
    length: Length,
    border: Border,
    lag: Callable[[int], int] | None = None,
) -> Windowed:
    """`length` is that of `result`. `lag` gives its delay from the input's, where that is less than the reach says."""
    signal = facts.signals[x]
    unread = _unread_frames(result, signal.axis)
    before, after = _outside(reach, signal.length, length, unread)
    padding = signal.padding
    has_same_border = padding is not None and border == padding.border and not isinstance(border, Repeat)
    if padding is not None and not reach.upward and (has_same_border or not (before or after)):
        # Padding in front is there before any input, so reading around it takes no delay.
        x, border, signal = padding.source, padding.border, facts.signals[padding.source]
        reach = replace(reach, window=replace(reach.window, pad_before=reach.window.pad_before + padding.before))
        before, after = _outside(reach, signal.length, length, unread)
    late = max(signal.delay, signal.length.end_delay) if after else signal.delay
    delay = lag(late) if lag else _lag(reach, late)
    delay = delay if facts.may_lead else max(delay, 0)
    if before and isinstance(border, Repeat) and not reach.upward:
        # The first result has to wait for the call that brings the frames that stand before the signal.
        repeated = late + (before if border is Repeat.MIRROR else 0)
        together = math.lcm(signal.length.growth, reach.window.stride)
        delay = max(delay, repeated // together * together // reach.window.stride)
    frames = reach.rows_read(range(-delay, -delay))
    read = Read(x, frames.start, min(frames.stop, -late), border, before, after)
    return Windowed(read, Signal(signal.axis, length, delay, signal.origins), reach)


def _lag(reach: Reach, late: int) -> int:
    """It is negative where the first frames of the result need no input."""
    window = reach.window
    if reach.upward:
        return late * window.stride + window.pad_before
    return (late + window.size - 1 - window.pad_before) // window.stride


def _outside(reach: Reach, given: Length, length: Length, unread: int) -> tuple[int, int]:
    """How many frames before the input, and behind it, the result depends on."""
    window = reach.window
    if reach.upward:
        end = length.mapped(lambda n: (n - unread - 1 + window.pad_before) // window.stride + 1, window.stride)
    else:
        end = length.mapped(lambda n: (n - unread - 1) * window.stride - window.pad_before + window.size)
    behind = end.combined(given, lambda read, held: read - held)
    return max(0, -reach.rows_read(range(1)).start), max(0, *behind.offsets)


def _unread_frames(value: ir.Value, axis: int) -> int:
    """How many of its last frames are sliced away, as after a convolution that is made causal that way."""
    while (reader := values.sole_reader(value)) is not None and len(nodes.results(reader)) == 1:
        if nodes.op(reader) == "Slice" and (span := (parameters.slice_spans(reader) or {}).get(axis)) is not None:
            return max(0, -span.end) if span.step > 0 else 0
        held = (reader.inputs.index(value), axis)
        along = next((along for along in axes.axis_maps(reader).values() if held in along.cut.items()), None)
        if along is None or along.reach != POINTWISE:
            break
        value, axis = reader.outputs[0], along.outputs[0]
    return 0
