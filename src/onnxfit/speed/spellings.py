"""For ops that have no blocked kernel, or a slow plain one: the same op in terms of those that have."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import measures, residency
from onnxfit.analysis.blocked import AVX512, Kernel
from onnxfit.analysis.measures import CHANNEL_AXIS, HEIGHT_AXIS, WIDTH_AXIS
from onnxfit.analysis.times import NODE, PASS
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, parameters, ranks, since
from onnxfit.rewrite import build, patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.speed.pricing import Time

# Beyond these, the two terms of a spelled PRelu would cancel too many digits.
_FLATTEST_SLOPE = 1e-3
_STEEPEST_SLOPE = 16
_LARGEST_FACTOR = 1e15
_LONGEST_SUM = 1 << 14


@dataclass(frozen=True)
class Spelling:
    """`write` is given the node's operands as they are by then.

    `followed` are the operands that have to be blocked already; a Conv reorders the others by itself.
    One that `needs_finite` operands would turn an infinity into NaN.
    """

    time: Time
    write: Callable[[Editor, Sequence[ir.Value]], ir.Value]
    followed: Sequence[ir.Value] = ()
    needs_finite: bool = False


def spelling(node: ir.Node, *, is_finite: bool) -> Spelling | None:
    """The fastest that is right, given whether the node's result is known to be finite."""
    spell = _SPELLERS.get(nodes.op(node))
    found = None if spell is None else spell(node)
    if found is None or is_finite or not found.needs_finite:
        return found
    return _prelu_by_halves(node) if nodes.op(node) == "PRelu" else None


def per_channel(constant: ir.Value, x: ir.Value) -> Array | None:
    """One number for each channel, if that is all that the constant holds."""
    shape = values.static_shape(constant)
    if shape is None or not values.is_constant(constant) or not patterns.keeps_shape(x, constant):
        return None
    aligned = (1,) * (ranks.PICTURE - len(shape)) + shape
    if math.prod(shape) != aligned[CHANNEL_AXIS]:
        return None
    return values.known_array(constant).reshape(-1) * np.ones(_channels(x))


def _channels(x: ir.Value) -> int:
    channels = measures.length(x)
    assert channels is not None
    return channels


def _passes(x: ir.Value, count: int) -> Time:
    return lambda machine: count * (NODE + PASS * machine.padded(_channels(x)) * measures.positions(x))


def _pointwise(x: ir.Value, outputs: int) -> Time:
    return lambda machine: NODE + machine.time_among_blocks(Kernel(_channels(x), outputs)) * measures.positions(x)


def prelu_slope(node: ir.Node) -> Array | None:
    """For each channel of an image, unless it is too steep to be spelled."""
    slope = per_channel(nodes.required(node, 1), nodes.required(node))
    return slope if slope is not None and (np.abs(slope) <= _STEEPEST_SLOPE).all() else None


def _prelu(node: ir.Node) -> Spelling | None:
    x = nodes.required(node)
    if not residency.can_scale(x) or (slope := prelu_slope(node)) is None:
        return None
    is_uniform = (slope == slope[0]).all()
    is_flat = ((slope != 0) & (np.abs(slope) < _FLATTEST_SLOPE)).any() and (slope <= 1).all()

    def write(editor: Editor, operands: Sequence[ir.Value]) -> ir.Value:
        x = operands[0]
        if is_uniform:
            return editor.op("LeakyRelu", linear.scaled(editor, x), alpha=float(slope[0]))
        if is_flat:  # a little slower, but its terms do not cancel
            positive = editor.op("Relu", linear.scaled(editor, x, 1 - slope))
            return editor.op("Add", linear.scaled(editor, x, slope), positive)
        negative = editor.op("Relu", linear.scaled(editor, x, -1.0))
        return editor.op("Add", linear.scaled(editor, negative, 1 - slope), x)

    return Spelling(_passes(x, 2), write, [] if is_flat or is_uniform else [x], needs_finite=not is_uniform)


def _prelu_by_halves(node: ir.Node) -> Spelling:
    """`Relu(x) - slope * Relu(-x)`. It takes a third pass, but one term is always 0, so an infinity stays one."""
    slope = prelu_slope(node)
    assert slope is not None

    def write(editor: Editor, operands: Sequence[ir.Value]) -> ir.Value:
        negative = editor.op("Relu", linear.scaled(editor, operands[0], -1.0))
        return editor.op("Add", linear.scaled(editor, negative, -slope), editor.op("Relu", operands[0]))

    return Spelling(_passes(node.outputs[0], 3), write, [nodes.required(node)])


def _activation(node: ir.Node) -> Spelling | None:
    """These have a blocked kernel only as the end of a Conv."""
    x = nodes.required(node)
    if not residency.can_scale(x) or not residency.can_end_conv(node):
        return None
    return Spelling(
        _passes(x, 1),
        lambda editor, operands: editor.copy(node, [linear.scaled(editor, operands[0]), *node.inputs[1:]]).outputs[0],
    )


def _arithmetic(node: ir.Node) -> Spelling | None:
    left = nodes.required(node, 0)
    right = nodes.required(node, 1)
    if values.is_constant(left) or values.is_constant(right):
        return _affine(node, 1 if values.is_constant(left) else 0)
    if not residency.can_scale(node.outputs[0]) or not residency.is_image(left) or not residency.is_image(right):
        return None
    if values.dims(left) == values.dims(right):
        return _difference(node) if nodes.op(node) == "Sub" else None
    if values.dims(left) == values.dims(node.outputs[0]):
        return _broadcast(node, 0)
    is_swapped = values.dims(right) == values.dims(node.outputs[0]) and nodes.op(node) in families.COMMUTATIVE
    return _broadcast(node, 1) if is_swapped else None


def _affine(node: ir.Node, variable: int) -> Spelling | None:
    x = nodes.required(node, variable)
    op = nodes.op(node)
    if not residency.can_scale(x) or (numbers := per_channel(nodes.required(node, 1 - variable), x)) is None:
        return None
    if op == "Div" and (variable == 1 or not numbers.all()):
        return None
    ones = np.ones_like(numbers)
    sign = -1 if op == "Sub" else 1
    if op in ("Mul", "Div"):
        scale = numbers if op == "Mul" else 1 / numbers
        shift = 0 * ones
    else:
        scale = ones * (sign if variable == 1 else 1)
        shift = numbers * (sign if variable == 0 else 1)
    if not (np.abs([scale, shift]) < _LARGEST_FACTOR).all():
        return None
    return Spelling(_passes(x, 1), lambda editor, operands: linear.scaled(editor, operands[variable], scale, shift))


def _difference(node: ir.Node) -> Spelling:
    def write(editor: Editor, operands: Sequence[ir.Value]) -> ir.Value:
        return editor.op("Add", operands[0], linear.scaled(editor, operands[1], -1.0))

    return Spelling(_passes(node.outputs[0], 1), write, [nodes.required(node)])


def _broadcast(node: ir.Node, full: int) -> Spelling | None:
    """One number for each position, as in a norm over channels. A Conv repeats it for every channel."""
    x = nodes.required(node, full)
    other = nodes.required(node, 1 - full)
    op = nodes.op(node)
    known = values.known_dims(x)
    if values.dims(other) != (known[0], 1, *known[2:]):
        return None
    if op in ("Mul", "Div") and values.static_shape(x) is None:
        return None  # the runtime would not see that the shapes are equal
    if op == "Div" and nodes.source(other, "Sqrt") is None:
        return None  # the reciprocal of a root cannot overflow

    def write(editor: Editor, operands: Sequence[ir.Value]) -> ir.Value:
        plane = editor.op("Reciprocal", operands[1]) if op == "Div" else operands[1 - full]
        repeated = linear.write_conv(editor, plane, np.full((_channels(x), 1, 1, 1), -1 if op == "Sub" else 1))
        return editor.op("Add" if op in ("Add", "Sub") else "Mul", operands[full], repeated)

    # The unused channels of a block have weights of 0.
    return Spelling(_passes(x, 2), write, [x], needs_finite=not AVX512.fills_blocks(_channels(x)))


def _square(node: ir.Node) -> Spelling | None:
    power = patterns.with_scalar(node)
    if power is None or power.number != 2 or not residency.is_image(x := power.variable):
        return None
    return Spelling(_passes(x, 1), lambda editor, operands: editor.op("Mul", operands[0], operands[0]), [x])


def added_channels(pad: ir.Node) -> parameters.Widths | None:
    """For a Pad that only adds channels of zeros."""
    widths = parameters.pad_widths(pad)
    if widths is None or parameters.pad_fill(pad) != 0 or len(widths) != ranks.PICTURE:
        return None
    others = {width for axis, width in enumerate(widths) if axis != CHANNEL_AXIS}
    return widths[CHANNEL_AXIS] if others == {parameters.UNPADDED} and min(widths[CHANNEL_AXIS]) >= 0 else None


def _channel_pad(node: ir.Node) -> Spelling | None:
    x = nodes.required(node)
    if not residency.can_scale(x) or (added := added_channels(node)) is None:
        return None
    outputs = _channels(node.outputs[0])

    def write(editor: Editor, operands: Sequence[ir.Value]) -> ir.Value:
        return linear.write_conv(editor, operands[0], np.eye(outputs, _channels(x), -added.before)[:, :, None, None])

    return Spelling(_pointwise(x, outputs), write, needs_finite=True)


def _reduction(node: ir.Node) -> Spelling | None:
    x = nodes.required(node)
    axes = parameters.reduced_axes(node)
    is_mean = nodes.op(node) == "ReduceMean"
    if not residency.has_pixels(x):
        return None
    if axes == [CHANNEL_AXIS]:
        weight = np.full((1, _channels(x), 1, 1), 1 / _channels(x) if is_mean else 1)
        return Spelling(_pointwise(x, 1), lambda editor, operands: linear.write_conv(editor, operands[0], weight))
    return _spatial_mean(x) if axes == [HEIGHT_AXIS, WIDTH_AXIS] and is_mean else None


def _spatial_mean(x: ir.Value) -> Spelling | None:
    """A pool adds its elements one after the other, which loses digits. So a large image is pooled by rows first."""
    height = measures.length(x, HEIGHT_AXIS)
    width = measures.length(x, WIDTH_AXIS)
    if height is None or width is None:
        return None

    def write(editor: Editor, operands: Sequence[ir.Value]) -> ir.Value:
        is_large = height * width > _LONGEST_SUM
        rows = editor.op("AveragePool", operands[0], kernel_shape=[1, width]) if is_large else operands[0]
        return editor.op("GlobalAveragePool", rows)

    return Spelling(_passes(x, 1), write, [x])


def _resize(node: ir.Node) -> Spelling | None:
    """Whole factors, in the one way of writing them that the blocked kernel takes."""
    if (scales := residency.whole_factors(node)) is None or nodes.opset(node) < since.RESIZE_MODES:
        return None
    if not residency.has_pixels(nodes.required(node)):
        return None
    coordinates = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
    rounding = nodes.attribute(node, "nearest_mode", "round_prefer_floor")
    mode = nodes.attribute(node, "mode", "nearest")
    is_centred = coordinates in ("half_pixel", "pytorch_half_pixel")
    if mode == "nearest" and is_centred and rounding.startswith("round"):
        changed = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif mode == "linear" and is_centred:
        changed = {"coordinate_transformation_mode": "half_pixel"}
    elif residency.has_blocked_modes(node):
        changed = {}
    else:
        return None

    def write(editor: Editor, operands: Sequence[ir.Value]) -> ir.Value:
        by_factors = build.resize(editor, node, operands[0], scales).producer()
        assert by_factors is not None
        return editor.copy(by_factors, by_factors.inputs, **changed).outputs[0]

    return Spelling(_passes(node.outputs[0], 1), write, [nodes.required(node)])


_SPELLERS: dict[str, Callable[[ir.Node], Spelling | None]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _arithmetic),
    **dict.fromkeys(("LeakyRelu", "Clip"), _activation),
    **dict.fromkeys(("ReduceMean", "ReduceSum"), _reduction),
    "Pad": _channel_pad,
    "Pow": _square,
    "PRelu": _prelu,
    "Resize": _resize,
}
