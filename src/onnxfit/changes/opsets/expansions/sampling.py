"""Expansions of the ops that resize, warp and pool images."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfit.changes.opsets.expansions.features import Feature, Writer
from onnxfit.changes.opsets.expansions.reshaping import on_every_axis
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, ranks, since, windows
from onnxfit.rewrite import formulas
from onnxfit.rewrite.terms import Term

_FLOAT = ir.DataType.FLOAT
_INT64 = ir.DataType.INT64
_COORDINATES = "coordinate_transformation_mode"


def _is_stretched(node: ir.Node) -> bool:
    is_cropped = nodes.attribute(node, _COORDINATES) == "tf_crop_and_resize"
    return not is_cropped and nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"


def _resize_axes(node: ir.Node) -> Writer | None:
    rank = values.rank(node.inputs[0])
    if "axes" not in node.attributes or rank is None or not _is_stretched(node):
        return None
    axes = parameters.positive(nodes.attribute(node, "axes"), rank)

    def write(x: Term) -> Sequence[ir.Value]:
        if (sizes := parameters.resize_sizes(node)) is not None:
            inputs = [x.value, None, None, on_every_axis(x.like(sizes), x.shape(), axes, rank).value]
        else:
            scales = x.like(nodes.required(node, 2))
            inputs = [x.value, None, on_every_axis(scales, scales.like([1] * rank), axes, rank).value]
        return x.editor.copy(node, inputs, axes=None).outputs

    return write


def is_upsample(node: ir.Node) -> bool:
    """Whether a Resize does what Upsample does, and Resize did in opset 10: enlarge from the corner, by constants."""
    scales = parameters.resize_scales(node)
    if scales is None or min(scales) < 1 or nodes.attribute(node, "antialias"):
        return False
    if parameters.resizes_by_size(node) and not parameters.has_simple_scales(node):
        return False
    mode = parameters.resize_mode(node)
    if mode.interpolation != "nearest" or mode[1:] == ("asymmetric", "floor"):
        return mode.interpolation != "cubic" and mode.coordinates == "asymmetric"
    return all(scale.is_integer() for scale in scales) and parameters.repeats_pixels(mode)


def _resize(node: ir.Node) -> Writer | None:
    """One axis after the other, by picking the rows around each position."""
    before = values.dims(node.inputs[0])
    after = values.dims(node.outputs[0])
    kind = values.dtype(node.inputs[0])
    mode = parameters.resize_mode(node)
    factors = parameters.resize_scales(node)
    if is_upsample(node) or before is None or after is None or kind is None or "axes" in node.attributes:
        return None
    if not _is_stretched(node) or nodes.attribute(node, "antialias") or mode.coordinates == "half_pixel_symmetric":
        return None
    if mode.interpolation == "cubic" or (mode.interpolation == "linear" and kind not in families.FLOATS):
        return None
    axes = [axis for axis in range(len(before)) if (factors[axis] != 1 if factors else before[axis] != after[axis])]

    def write(x: Term) -> Term:
        shape = x.shape()
        for axis in axes:
            length = shape.gather(axis).cast(_FLOAT)
            if (sizes := parameters.resize_sizes(node)) is not None:
                count = x.like(sizes).gather(axis).cast(_FLOAT)
                scale = count / length
            else:
                scale = x.like(nodes.required(node, parameters.resize_operands(node).scales)).gather(axis)
                count = (length * scale).op("Floor")
            source = _source_positions(mode.coordinates, length, count, scale)
            if mode.interpolation == "nearest":
                x = x.op("Gather", _inside(_rounded(source, mode.rounding), length).cast(_INT64), axis=axis)
                continue
            source = _inside(source, length)
            low = source.op("Floor")
            first, second = (x.op("Gather", _inside(row, length).cast(_INT64), axis=axis) for row in (low, low + 1))
            share = (source - low).cast(kind).unsqueeze(range(1, len(before) - axis))
            x = first * (1 - share) + second * share
        return x

    return write


def _source_positions(coordinates: str, length: Term, count: Term, scale: Term) -> Term:
    """Where each of `count` new rows lies among the `length` old ones, rounded as ONNX Runtime rounds it."""
    rows = formulas.positions(count.cast(_INT64)).cast(_FLOAT)
    if coordinates == "asymmetric":
        return rows / scale
    if coordinates == "align_corners":
        return rows * (length - 1) / (count - 1).op("Max", 1)
    centres = (rows + 0.5) / scale
    if coordinates == "pytorch_half_pixel":  # a single row is the first
        return (centres - 0.5) * (count - 1).op("Min", 1)
    return centres if coordinates == "tf_half_pixel_for_nn" else centres - 0.5


def _rounded(source: Term, rounding: str) -> Term:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return (source + shift).op("Ceil" if rounding in ("ceil", "round_prefer_floor") else "Floor")


def _inside(position: Term, length: Term) -> Term:
    return position.op("Max", 0).op("Min", length - 1)


def _affine_grid(node: ir.Node) -> Writer | None:
    """Each coordinate of a point, from -1 to 1, times its column of the matrix, plus the last column."""
    count = values.static_shape(node.inputs[1])
    kind = values.dtype(node.inputs[0])
    if count not in ((ranks.PICTURE,), (ranks.VOLUME,)) or kind is None:
        return None
    spatial = count[0] - 2

    def write(theta: Term) -> Term:
        def column(index: int) -> Term:
            return theta.gather(index, axis=2).unsqueeze(range(1, 1 + spatial))

        grid = column(spatial)
        for index in range(spatial):  # the first column is for the last axis
            length = theta.like(nodes.required(node, 1)).gather(-1 - index)
            last = (length - 1).cast(_FLOAT)
            steps = formulas.positions(length).cast(_FLOAT)
            if nodes.attribute(node, "align_corners"):  # ONNX Runtime puts a single point at 1
                points = 1 - (last - steps) * 2 / last.op("Max", 1)
            else:
                points = (steps * 2 - last) / (last + 1)
            grid = grid + points.cast(kind).unsqueeze(range(1, 2 + index)) * column(index)
        return grid

    return write


def _grid_sample(node: ir.Node) -> Writer | None:
    """Picks the pixels around each point from the flattened image."""
    mode = nodes.attribute(node, "mode", "linear").removeprefix("bi")
    padding = nodes.attribute(node, "padding_mode", "zeros")
    if values.rank(node.inputs[0]) != ranks.PICTURE or mode == "cubic" or padding == "reflection":
        return None
    if any(values.dtype(value) is not _FLOAT for value in node.inputs):
        return None

    def write(x: Term) -> Term:
        grid = x.like(nodes.required(node, 1))
        shape = x.shape()
        height, width = (shape.gather(axis) for axis in (2, 3))
        pixels = x.transpose((0, 2, 3, 1)).op("Flatten", axis=3)
        first_rows = (formulas.positions(shape.gather(0)) * height).unsqueeze([1, 2])

        def taps(index: int, count: Term) -> list[tuple[Term, Term]]:
            """Along one axis: the rows to read, and the weight of each."""
            length = count.cast(_FLOAT)
            point = grid.gather(index, axis=3) + 1
            point = point / 2 * (length - 1) if nodes.attribute(node, "align_corners") else (point * length - 1) / 2
            point = _inside(point, length) if padding == "border" else point
            low = point.op("Round" if mode == "nearest" else "Floor")
            rows = [(low, low.like(1))] if mode == "nearest" else [(low, low + 1 - point), (low + 1, point - low)]
            return [(_inside(row, length).cast(_INT64), w.where((row > -1) & (row < length), 0)) for row, w in rows]

        corners = [
            pixels.op("Gather", (first_rows + row) * width + column) * (down * across).unsqueeze([3])
            for (row, down), (column, across) in itertools.product(taps(1, height), taps(0, width))
        ]
        return functools.reduce(operator.add, corners).transpose((0, 3, 1, 2))

    return write


def _ceil_mode(node: ir.Node) -> Writer | None:
    """More padding at the end gives the last window, provided that the padding does not count."""
    resolved = windows.windows(node)
    known = values.dims(node.inputs[0])
    if not nodes.attribute(node, "ceil_mode") or resolved is None or known is None:
        return None
    if nodes.attribute(node, "count_include_pad") and any(windows.pads_attribute(resolved)):
        return None
    padded = []
    for window, length, count in zip(resolved, known[2:], values.known_dims(node.outputs[0])[2:]):
        after = window.pad_after + window.stride - 1
        if isinstance(length, int) and isinstance(count, int):
            after = max(window.rows_read(range(count)).stop - length, 0)
        if after >= window.size:
            return None
        padded.append(replace(window, pad_after=after))
    changed = {"pads": windows.pads_attribute(padded), "ceil_mode": None, "auto_pad": None, "count_include_pad": None}
    return lambda x: x.editor.copy(node, node.inputs, **changed).outputs


FEATURES = (
    Feature({"MaxPool", "AveragePool"}, since.CEIL_MODE, _ceil_mode),
    Feature({"Resize"}, since.RESIZE_MODES, _resize),
    Feature({"GridSample"}, since.GRID_SAMPLE, _grid_sample),
    Feature({"Resize"}, since.PAD_AND_RESIZE_AXES, _resize_axes),
    Feature({"AffineGrid"}, since.AFFINE_GRID, _affine_grid),
)
