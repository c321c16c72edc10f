"""Convolutions, pools and other ops that slide a window along the streamed axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import windows
from onnxfit.ops.reach import POINTWISE, Direction, Reach
from onnxfit.ops.windows import Window
from onnxfit.rewrite import build
from onnxfit.streaming.analysis import Facts, Inputs, NodePlan, copied, first
from onnxfit.streaming.rules.windowing import through_window
from onnxfit.streaming.signals import CannotStreamError, Read, Signal
from onnxfit.streaming.writing import Writer

_FIRST_SPATIAL_AXIS = 2
_ZERO_POINT = 2


def _windows(facts: Facts, node: ir.Node) -> tuple[list[Window], int] | None:
    """The node's windows, and which is on the streamed axis. None if that axis is not a spatial one."""
    index = facts.signals[nodes.required(node)].axis - _FIRST_SPATIAL_AXIS
    if index < 0 or len(facts.streamed(node)) > 1 or len(nodes.results(node)) > 1:
        return None
    if (resolved := windows.windows(node)) is None:
        raise CannotStreamError(node, "has padding that depends on the length of the whole signal")
    return resolved, index


def convolution_or_pool(facts: Facts, node: ir.Node) -> NodePlan | None:
    if (found := _windows(facts, node)) is None:
        return None
    resolved, index = found
    window = resolved[index]
    x = nodes.required(node)
    rounds_up = bool(nodes.attribute(node, "ceil_mode")) and window.stride > 1
    counts_padding = nodes.attribute(node, "count_include_pad")
    if rounds_up and counts_padding and (window.pad_before or window.pad_after):
        raise CannotStreamError(node, "rounds up and counts its padding, on which runtimes disagree")

    def count(frames: Array) -> Any:
        fitting = frames + window.pad_before + window.pad_after - window.size + rounds_up * (window.stride - 1)
        last = fitting // window.stride
        return last + 1 - (rounds_up & (last * window.stride >= frames + window.pad_before))

    signal = facts.signals[x]
    length = signal.length.mapped(count, window.stride)
    leaves_out_padding = node.op_type == "AveragePool" and (rounds_up or not counts_padding)
    if leaves_out_padding and (rounds_up or window.pad_before or window.pad_after):
        facts.signals[x] = replace(signal, padding=None)  # the frames of a Pad count, and its own padding does not
    else:
        leaves_out_padding = False
    read, result, _ = through_window(facts, x, node.outputs[0], Reach(window), length, _neutral(node))
    facts.signals[x] = signal
    resolved[index] = replace(window, pad_before=0, pad_after=0)

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        written = writer.editor.copy(node, inputs, pads=windows.pads_attribute(resolved), auto_pad=None).outputs[0]
        if not leaves_out_padding or not (read.before or read.after):
            return [written]
        return [writer.editor.op("Div", written, _share_inside(writer, node, signal, read))]

    return NodePlan([result], {0: read}, write)


def _neutral(node: ir.Node) -> float:
    """What the op pads with."""
    kind = values.dtype(node.inputs[0])
    assert kind is not None
    if node.op_type == "MaxPool":
        return int(np.iinfo(kind.numpy()).min) if kind.is_integer() else -math.inf
    zero_point = nodes.operand(node, _ZERO_POINT) if kind.is_integer() else None
    if (number := 0 if zero_point is None else values.scalar(zero_point)) is None:
        raise CannotStreamError(node, "pads with a zero point that is computed")
    return number


def _share_inside(writer: Writer, pool: ir.Node, signal: Signal, read: Read) -> ir.Value:
    """How much of each window lies in the signal."""
    editor = writer.editor
    kind = values.dtype(pool.outputs[0])
    frames = range(read.start, writer.clock.frames(signal.length) + read.stop)
    inside = writer.clock.mask(signal.length, frames, 0, kind, read.after > 0)
    index = signal.axis - _FIRST_SPATIAL_AXIS
    listed = (name for name in ("kernel_shape", "strides", "dilations") if name in pool.attributes)
    attributes = {name: [windows.per_axis(pool, name, index, 1)] for name in listed}
    share = editor.op("AveragePool", editor.op("Reshape", inside, editor.integers([1, 1, -1])), **attributes)
    units = len(values.known_dims(pool.outputs[0])) - signal.axis - 1
    return editor.op("Reshape", share, editor.integers([-1, *[1] * units]))


def transposed_convolution(facts: Facts, node: ir.Node) -> NodePlan | None:
    """It runs on the new frames and those that overlap them, and its pads crop what is not complete."""
    if (found := _windows(facts, node)) is None:
        return None
    resolved, index = found
    window = resolved[index]
    x = nodes.required(node)
    extras = [windows.per_axis(node, "output_padding", axis, 0) for axis in range(len(resolved))]
    added = window.size + extras[index] - window.pad_before - window.pad_after
    length = facts.signals[x].length.mapped(lambda frames: (frames - 1) * window.stride + added)
    read, result, _ = through_window(facts, x, node.outputs[0], Reach(window, Direction.UP), length, 0)
    overlap = window.size - window.stride
    resolved[index] = replace(window, pad_before=(read.stop - read.start) * window.stride, pad_after=max(overlap, 0))
    extras[index] = max(-overlap, 0)
    changed = {"pads": windows.pads_attribute(resolved), "output_padding": extras if any(extras) else None}
    return NodePlan(
        [result], {0: read}, lambda w, inputs: w.editor.copy(node, inputs, auto_pad=None, **changed).outputs
    )


def blocks(facts: Facts, node: ir.Node) -> NodePlan | None:
    """DepthToSpace and SpaceToDepth."""
    if (along := facts.along(node)) is None or along.reach == POINTWISE:
        return None
    x = nodes.required(node)
    size = along.reach.window.stride
    given = facts.signals[x].length
    length = given.mapped(lambda n: n * size) if along.reach.upward else given.mapped(lambda n: n // size, size)
    if not along.reach.upward:
        facts.demands.add((given, length.mapped(lambda n: n * size)))
    read, result, _ = through_window(facts, x, node.outputs[0], along.reach, length, 0)
    return NodePlan([result], {0: read}, copied(node))


def short_time_transform(facts: Facts, node: ir.Node) -> NodePlan | None:
    x = nodes.required(node)
    step = values.scalar(node.inputs[1])
    shape = values.static_shape(nodes.operand(node, 2))
    size = values.scalar(nodes.operand(node, 3)) or (shape and shape[0])
    if facts.signals[x].axis != 1 or not step or not size:
        return None
    window = Window(int(size), int(step), 0, 0)
    length = facts.signals[x].length.mapped(lambda n: (n - window.size) // window.stride + 1, window.stride)
    batch, samples, *parts = values.known_dims(x)
    bins = window.size // 2 + 1 if nodes.attribute(node, "onesided", 1) else window.size
    values.record(node.outputs[0], (batch, (samples - window.size) // window.stride + 1, bins, 2))
    read, result, _ = through_window(facts, x, node.outputs[0], Reach(window), length, 0)

    def write(writer: Writer, inputs: Inputs) -> Sequence[ir.Value]:
        if not parts:  # PyTorch leaves out that axis, which ONNX asks for
            inputs[0] = build.unsqueeze(writer.editor, first(inputs), [2])
        return writer.editor.copy(node, inputs).outputs

    return NodePlan([result], {0: read}, write)
