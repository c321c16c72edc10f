"""Fills the vectors of a Conv with few output channels, by computing parts of its kernel as channels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import measures
from onnxfit.analysis.blocked import Kernel, Machine
from onnxfit.analysis.times import NODE, PASS, REORDER
from onnxfit.linear import LinearLayer
from onnxfit.ops.parameters import UNPADDED, Widths
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.speed import infinities, pricing

# The channels between the three Convs are a multiple of this, which fills the blocks of every machine.
_BLOCK = 16
_MOST_CHANNELS = 2 * _BLOCK


class TapsAsChannels(Tunable, NodeOptimizer):
    """Writes a Conv with few output channels as a smaller kernel with more of them, a shift and a sum."""

    name = "taps-as-channels"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"Conv": _factored}


@dataclass(frozen=True)
class _Axis:
    """One axis of the kernel, cut into pieces of equal length. The last is filled up with zeros."""

    taps: int
    pieces: int
    stride: int
    dilation: int
    pads: Widths

    @property
    def span(self) -> int:
        return -(-self.taps // self.pieces)

    @property
    def filling(self) -> int:
        return self.span * self.pieces - self.taps

    @property
    def is_possible(self) -> bool:
        """The pieces have to lie a whole number of output positions apart."""
        return self.pieces == 1 or (self.filling < self.span and self.span * self.dilation % self.stride == 0)

    @property
    def distance(self) -> int:
        return self.span * self.dilation // self.stride if self.pieces > 1 else 1

    @property
    def shift_pads(self) -> Widths:
        """Single taps give zeros where they read zeros, so the padding can wait until they are shifted."""
        return self.pads if self.span == self.stride == 1 else UNPADDED

    @property
    def first_pads(self) -> Widths:
        after = self.pads.after - self.shift_pads.after + self.filling * self.dilation
        return Widths(self.pads.before - self.shift_pads.before, after)

    @property
    def extra_positions(self) -> int:
        return max(0, (self.pieces - 1) * self.distance - sum(self.shift_pads))


def _factored(node: ir.Node, context: Context) -> Decision:
    conv = linear.plain_conv(node)
    if conv is None or conv.group != 1 or len(conv.kernel) != 2 or conv.outputs >= _BLOCK or conv.is_shared:
        return None
    if (pads := conv.pads) is None:
        return None
    most = _MOST_CHANNELS // conv.outputs
    choices = [
        [
            _Axis(taps, pieces, conv.strides[index], conv.dilations[index], Widths(pads[index], pads[index + 2]))
            for pieces in range(1, min(taps, most) + 1)
        ]
        for index, taps in enumerate(conv.kernel)
    ]
    times = {
        axes: functools.partial(_time, conv, axes)
        for axes in itertools.product(*choices)
        if 1 < _pieces(axes) <= most and all(axis.is_possible for axis in axes)
    }

    def now(machine: Machine) -> float:
        return NODE + machine.time(Kernel.of(conv)) * measures.positions(conv.result)

    if not (paying := [axes for axes in times if pricing.pays(context, now, times[axes])]):
        return None
    if conv.result in infinities.tensors(context.model):
        return Declined(node, infinities.REASON)
    best = min(paying, key=lambda axes: pricing.total(context, times[axes]))
    return Selection.replacing(node, lambda editor: _write(editor, conv, best))


def _pieces(axes: Sequence[_Axis]) -> int:
    return math.prod(axis.pieces for axis in axes)


def _width(conv: LinearLayer, axes: Sequence[_Axis]) -> int:
    return -(-_pieces(axes) * conv.outputs // _BLOCK) * _BLOCK


def _time(conv: LinearLayer, axes: Sequence[_Axis], machine: Machine) -> float:
    width = _width(conv, axes)
    first = Kernel(conv.inputs, width, math.prod(axis.span for axis in axes))
    first_time = machine.time(first) + (0 if machine.writes_blocks(first) else REORDER * width)
    for axis, length in zip(axes, measures.spatial_lengths(conv.result)):
        first_time *= 1 + axis.extra_positions / length
    rest = machine.time(Kernel(width, width, _pieces(axes), width)) + machine.time(Kernel(width, conv.outputs))
    # Two more tensors leave the cache and come back.
    return 3 * NODE + (first_time + rest + 2 * PASS * width) * measures.positions(conv.result)


def _write(editor: Editor, conv: LinearLayer, axes: Sequence[_Axis]) -> ir.Value:
    rows, columns = axes
    width = _width(conv, axes)
    filled = np.pad(conv.weight_array(), [(0, 0), (0, 0), (0, rows.filling), (0, columns.filling)])
    cut = filled.reshape(conv.outputs, conv.inputs, rows.pieces, rows.span, columns.pieces, columns.span)
    first = np.zeros((width, conv.inputs, rows.span, columns.span))
    shifts = np.zeros((width, 1, rows.pieces, columns.pieces))
    sums = np.zeros((conv.outputs, width, 1, 1))
    for channel, (output, row, column) in enumerate(np.ndindex(conv.outputs, rows.pieces, columns.pieces)):
        first[channel] = cut[output, :, row, :, column]
        shifts[channel, 0, row, column] = 1
        sums[output, channel] = 1
    partial = conv.rewritten(editor, conv.x, first, None, pads=_listed(rows.first_pads, columns.first_pads))
    aligned = linear.write_conv(
        editor,
        partial,
        shifts,
        group=width,
        dilations=[rows.distance, columns.distance],
        pads=_listed(rows.shift_pads, columns.shift_pads),
    )
    return linear.write_conv(editor, aligned, sums, conv.bias_array())


def _listed(rows: Widths, columns: Widths) -> list[int]:
    return [rows.before, columns.before, rows.after, columns.after]
