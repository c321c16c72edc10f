"""Moves work above a DepthToSpace, so that only the last few channels are shuffled."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import residency
from onnxfit.analysis.blocked import Kernel, Machine
from onnxfit.analysis.times import REORDER, SLOW_KERNELS
from onnxfit.graph import nodes
from onnxfit.graph.tensors import Array
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.speed import infinities, pricing, spellings

_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip", "PRelu")
_MOST_WEIGHTS = 1 << 18


class ConvolveBeforeShuffle(Tunable, NodeOptimizer):
    """Moves an activation, and a Conv with few output channels, above the DepthToSpace before it."""

    name = "conv-before-shuffle"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {**dict.fromkeys(_ACTIVATIONS, _activation), "Conv": _conv}


def _shuffle_before(node: ir.Node) -> ir.Node | None:
    source = patterns.sole_source(nodes.required(node))
    is_shuffle = source is not None and nodes.op(source) == "DepthToSpace"
    return source if is_shuffle and residency.is_image(nodes.required(node)) else None


def _packed(shuffle: ir.Node, channels: int) -> Array:
    """[channel, row, column]: the input channel that ends up there in each block."""
    size = nodes.attribute(shuffle, "blocksize")
    numbers = np.arange(channels * size * size)
    if nodes.attribute(shuffle, "mode", "DCR") == "CRD":
        return numbers.reshape(channels, size, size)
    return numbers.reshape(size, size, channels).transpose(2, 0, 1)


def _unpacked(shuffle: ir.Node, numbers: Array) -> Array:
    """One number for each channel after the shuffle, as one for each before it."""
    packed = _packed(shuffle, len(numbers))
    spread = np.empty(packed.size, np.float32)
    spread[packed] = numbers[:, None, None]
    return spread


def _activation(node: ir.Node, context: Context) -> Decision:
    """There it is blocked, or fused into the Conv."""
    shuffle = _shuffle_before(node)
    if shuffle is None or not pricing.machines(context) or not nodes.private_source(shuffle.inputs[0], "Conv"):
        return None
    slope = None
    if nodes.op(node) == "PRelu":
        slope = spellings.per_channel(nodes.required(node, 1), nodes.required(node))
        if slope is None:
            return None

    def write(editor: Editor) -> ir.Value:
        rest = node.inputs[1:] if slope is None else [editor.constant(_unpacked(shuffle, slope).reshape(-1, 1, 1))]
        return editor.copy(shuffle, editor.copy(node, [shuffle.inputs[0], *rest]).outputs).outputs[0]

    return Selection.replacing(node, write)


def _kernel_within(pads: list[int]) -> tuple[int, ...]:
    """The kernel that keeps the size of an image with these pads."""
    top, left, bottom, right = pads
    return top + 1 + bottom, left + 1 + right


def _conv(node: ir.Node, context: Context) -> Decision:
    conv = linear.plain_conv(node)
    if conv is None or (shuffle := _shuffle_before(node)) is None:
        return None
    pads = conv.pads
    if pads is None or not conv.strides == conv.dilations == [1, 1] or _kernel_within(pads) != conv.kernel:
        return Declined(node, "it does not keep the size, or is dilated")
    top, left, _, _ = pads
    size: int = nodes.attribute(shuffle, "blocksize")
    area = size * size
    coarse_pads = [-(-pad // size) for pad in pads]
    coarse_top, coarse_left, _, _ = coarse_pads
    rows, columns = _kernel_within(coarse_pads)
    coarse = Kernel(conv.inputs * area, conv.outputs * area, rows * columns)
    if conv.group != 1 or coarse.inputs * coarse.outputs * coarse.taps > _MOST_WEIGHTS:
        return None
    shuffling = SLOW_KERNELS["DepthToSpace"]

    def before(machine: Machine) -> float:
        return area * (machine.time(Kernel.of(conv)) + (shuffling + 2 * REORDER) * conv.inputs)

    def after(machine: Machine) -> float:
        return machine.time(coarse) + (shuffling + REORDER) * coarse.outputs

    if not pricing.pays(context, before, after):
        return Declined(node, "above the DepthToSpace it would take longer")
    if conv.result in infinities.tensors(context.model):
        return Declined(node, infinities.REASON)

    def write(editor: Editor) -> ir.Value:
        read = _packed(shuffle, conv.inputs)
        written = _packed(shuffle, conv.outputs)
        fine = conv.weight_array()
        weight = np.zeros((coarse.outputs, coarse.inputs, rows, columns), np.float32)
        for (row, column), (down, across) in itertools.product(np.ndindex(size, size), np.ndindex(*conv.kernel)):
            coarse_row, read_row = divmod(row + down - top, size)
            coarse_column, read_column = divmod(column + across - left, size)
            tap = weight[:, :, coarse_row + coarse_top, coarse_column + coarse_left]
            tap[np.ix_(written[:, row, column], read[:, read_row, read_column])] = fine[:, :, down, across]
        bias = _unpacked(shuffle, conv.bias_array())
        result = conv.rewritten(editor, nodes.required(shuffle), weight, bias, pads=coarse_pads)
        return editor.copy(shuffle, [result]).outputs[0]

    return Selection.replacing(node, write)
