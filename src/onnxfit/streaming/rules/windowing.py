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


class _Unread(NamedTuple):
    """How many of a tensor's first and last frames are sliced away."""

    first: int = 0
    last: int = 0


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
    if (padding := signal.padding) is not None:
        # Padding in front is there before any input, so reading around it takes no delay.
        shift = -padding.before * reach.window.stride if reach.upward else padding.before
        around = replace(reach, window=replace(reach.window, pad_before=reach.window.pad_before + shift))
        has_one_border = not (before or after) or (border == padding.border and not isinstance(border, Repeat))
        # An upsampling would have to give its first frames before any input, unless they are sliced away.
        is_in_time = facts.may_lead and padding.border is Repeat.EDGE and around.window.pad_before + unread.first >= 0
        if has_one_border and (is_in_time or not reach.upward):
            x, border, signal, reach = padding.source, padding.border, facts.signals[padding.source], around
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


def _outside(reach: Reach, given: Length, length: Length, unread: _Unread) -> tuple[int, int]:
    """How many frames before the input, and behind it, the result depends on."""
    window = reach.window
    if reach.upward:
        end = length.mapped(lambda n: (n - unread.last - 1 + window.pad_before) // window.stride + 1, window.stride)
    else:
        end = length.mapped(lambda n: (n - unread.last - 1) * window.stride - window.pad_before + window.size)
    behind = end.combined(given, lambda read, held: read - held)
    return max(0, -reach.rows_read(range(unread.first, unread.first + 1)).start), max(0, *behind.offsets)


def _unread_frames(value: ir.Value, axis: int) -> _Unread:
    """As after a convolution that is made causal by a Slice."""
    while (reader := values.sole_reader(value)) is not None and len(nodes.results(reader)) == 1:
        if nodes.op(reader) == "Slice" and (span := (parameters.slice_spans(reader) or {}).get(axis)) is not None:
            return _Unread(max(0, span.start), max(0, -span.end)) if span.step > 0 else _Unread()
        held = (reader.inputs.index(value), axis)
        along = next((along for along in axes.axis_maps(reader).values() if held in along.cut.items()), None)
        if along is None or along.reach != POINTWISE:
            break
        value, axis = reader.outputs[0], along.outputs[0]
    return _Unread()
