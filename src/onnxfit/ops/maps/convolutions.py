"""Ops that slide a window over an image whose channels come first."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import families, since, windows
from onnxfit.ops.index_map import Combiner, IndexMap, Label, Labels, entire, numbered
from onnxfit.ops.maps.reading import Describe, count_attribute, input_dims, input_type
from onnxfit.ops.reach import Border, Direction, Reach
from onnxfit.ops.windows import Window

BATCH = "batch"
READ = "channels in"
WRITTEN = "channels out"
_WITHIN_GROUP = "channels of a group"
_FUSED_SUMMAND = 3
_NO_BIAS = 4  # past the last input of ConvInteger


def _windowed(node: ir.Node, written: Label) -> IndexMap | None:
    """What convolutions and pools share. Spatial axes are labelled by their positions."""
    if (kernel := windows.kernel_shape(node)) is None or nodes.attribute(node, "channels_last"):
        return None
    x = input_dims(node, 0, [len(kernel) + 2])
    spatial = numbered(len(kernel) + 2)[2:]
    given: list[Dim | None] = [None] * len(kernel) if x is None else list(x[2:])
    slides = windows.axis_windows(node)
    reaches = {label: _reach(node, index, slides[index], given[index]) for index, label in enumerate(spatial)}
    is_pointwise = windows.is_pointwise(node) and not windows.is_transposed(node)
    return IndexMap(
        inputs={0: (BATCH, READ, *spatial)},
        outputs=[(BATCH, written, *spatial)],
        whole=entire(READ, written, *(label for label, reach in reaches.items() if reach is None)),
        reach={label: reach for label, reach in reaches.items() if reach is not None},
        pinned={READ, written} if is_pointwise else {BATCH, READ, written, *spatial},
        becomes={READ: written},
        lengths={label: _length(node, index, slides[index], given[index]) for index, label in enumerate(spatial)},
        channels=READ,
    )


def _length(node: ir.Node, index: int, window: Window | None, given: Dim | None) -> Dim | None:
    if given is None:
        return None
    if window is None:
        is_plain = not windows.is_pool(node) and not windows.is_transposed(node)
        return symbolic.ceiling_quotient(given, windows.per_axis(node, "strides", index, 1)) if is_plain else None
    if windows.is_transposed(node):
        extra = windows.per_axis(node, "output_padding", index, 0)
        return (given - 1) * window.stride + (window.size + extra - window.pad_before - window.pad_after)
    rounds_up = bool(nodes.attribute(node, "ceil_mode", 0))
    count = window.output_length(given, rounds_up)
    if not isinstance(count, int) or not isinstance(given, int):
        if rounds_up and window.stride > 1:
            return None
        return window.pooled_length(given) if windows.is_pool(node) else count
    if given + window.pad_before + window.pad_after < window.size:
        return 1 if rounds_up and count == 1 else None
    if rounds_up and window.starts_outside(count - 1, given):
        # The runtime drops a window that starts in the padding, as the standard does only in later opsets.
        return count - 1 if nodes.opset(node) >= since.POOL_DROPS_OUTSIDE_WINDOW else None
    return count


def _reach(node: ir.Node, index: int, window: Window | None, given: Dim | None) -> Reach | None:
    if window is None:
        widest = windows.widest_window(node, index)
        return None if widest is None else Reach(widest, border=Border.NOTHING)
    direction = Direction.UP if windows.is_transposed(node) else Direction.DOWN
    if given is None:
        return None
    # How far the windows overhang depends only on the length's remainder by the stride.
    long_enough = 2 * (window.size + window.stride)
    samples = [given] if isinstance(given, int) else range(long_enough, long_enough + window.stride)
    counts = [count for length in samples if isinstance(count := _length(node, index, window, length), int)]
    if len(counts) < len(samples):
        return None
    reads = [Reach(window, direction).rows_read(range(count)) for count in counts]
    overhang = max(read.stop - length for read, length in zip(reads, samples))
    if windows.is_pool(node) and not isinstance(given, int) and window.may_not_fit(given):
        overhang = max(overhang, window.pad_after + 1)  # or more: any that passes the padding has the same border
    if reads[0].start >= 0 and overhang <= 0:
        return Reach(window, direction)
    return Reach(window, direction, _border(node, window, overhang))


def _border(node: ir.Node, window: Window, overhang: int) -> Border:
    if not windows.is_pool(node):
        return Border.ZERO
    if node.op_type == "MaxPool" and set(nodes.attribute(node, "dilations", [1])) == {1}:
        return Border.EDGE
    counts_padding = node.op_type == "AveragePool" and nodes.attribute(node, "count_include_pad")
    return Border.ZERO if counts_padding and overhang <= window.pad_after else Border.NOTHING


def _pool(node: ir.Node) -> IndexMap | None:
    plain = _windowed(node, READ)
    if plain is None or len(node.outputs) == 1:
        return plain
    with_indices = replace(plain, outputs=[*plain.outputs] * 2, types={1: ir.DataType.INT64})
    if len(nodes.results(node)) == 1:
        return with_indices
    every = plain.inputs[0]  # an index counts along all the axes
    return replace(with_indices, whole=entire(*every), pinned=every)


def _convolution(node: ir.Node, bias: int = 2) -> IndexMap | None:
    if (plain := _windowed(node, WRITTEN)) is None:
        return None
    spatial = plain.outputs[0][2:]
    weight_at = windows.weight_position(node)
    weight = input_dims(node, weight_at, [len(spatial) + 2])
    taps: Labels = tuple(f"taps {label}" for label in spatial)
    groups = nodes.attribute(node, "group", 1)
    lengths = dict(plain.lengths)
    whole = {**plain.whole, **entire(*taps)}
    if windows.is_transposed(node):
        weight_labels = (READ, WRITTEN if groups == 1 else _WITHIN_GROUP, *taps)
        x = values.dims(node.inputs[0])
        positions: Labels = tuple(f"read {label}" for label in spatial)
        lengths.update(zip(positions, [None] * len(spatial) if x is None else x[2:]))
        lengths[WRITTEN] = None if weight is None else weight[1] * groups
    else:
        weight_labels = (WRITTEN, READ if groups == 1 else _WITHIN_GROUP, *taps)
        positions = spatial
        lengths[WRITTEN] = None if weight is None else weight[0]
    if weight is not None and READ in weight_labels:
        lengths[READ] = weight[weight_labels.index(READ)]
    if groups == 1:
        whole[READ] = Combiner.SUM
        del whole[WRITTEN]
    return replace(
        plain,
        inputs={**plain.inputs, weight_at: weight_labels, bias: (WRITTEN,)},
        whole=whole,
        lengths=lengths,
        products=[(BATCH, *positions, *weight_labels)],
    )


def _fused_convolution(node: ir.Node) -> IndexMap | None:
    """With an activation, and perhaps a summand, which is not read through the window."""
    if (plain := _convolution(node)) is None:
        return None
    if nodes.operand(node, _FUSED_SUMMAND) is None:
        return replace(plain, whole={**plain.whole, **entire(READ)})
    every = (READ, *plain.outputs[0])
    return replace(plain, whole={**plain.whole, **entire(*every)}, pinned=every)


def _quantized_convolution(node: ir.Node, bias: int, result: int | ir.DataType) -> IndexMap | None:
    """`result` is a type, or the input that has it."""
    if (plain := _convolution(node, bias)) is None:
        return None
    kind = result if isinstance(result, ir.DataType) else input_type(node, result)
    return replace(plain, whole={**plain.whole, **entire(READ, WRITTEN)}, types={0: kind})


def _blocks(node: ir.Node, direction: Direction) -> IndexMap:
    """DepthToSpace goes up, and SpaceToDepth down."""
    x = input_dims(node, 0, [4])
    size = count_attribute(node, "blocksize")
    lengths: dict[Label, Dim | None] = dict.fromkeys((WRITTEN, 2, 3))
    if x is not None and direction is Direction.UP:
        lengths = {WRITTEN: x[1] // size**2, 2: x[2] * size, 3: x[3] * size}
    elif x is not None:
        lengths = {WRITTEN: x[1] * size**2, 2: x[2] // size, 3: x[3] // size}
    return IndexMap(
        inputs={0: (BATCH, READ, 2, 3)},
        outputs=[(BATCH, WRITTEN, 2, 3)],
        whole=entire(READ, WRITTEN),
        reach=dict.fromkeys((2, 3), Reach(Window(size, size, 0, 0), direction)),
        pinned={BATCH, READ, WRITTEN, 2, 3},
        becomes={READ: WRITTEN},
        lengths=lengths,
        channels=READ,
    )


MAPS: dict[str, Describe] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(families.POOL | {"com.microsoft:QLinearAveragePool"}, _pool),
    **dict.fromkeys(("QLinearConv", "com.microsoft:QLinearConv"), partial(_quantized_convolution, bias=8, result=7)),
    "ConvInteger": partial(_quantized_convolution, bias=_NO_BIAS, result=ir.DataType.INT32),
    "com.microsoft:FusedConv": _fused_convolution,
    "DepthToSpace": partial(_blocks, direction=Direction.UP),
    "SpaceToDepth": partial(_blocks, direction=Direction.DOWN),
}
