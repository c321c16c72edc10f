"""Expansions of the ops that resize, warp and pool images."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import onnx_ir as ir

from onnxfit.changes.opsets.expansions.features import Feature, Writer
from onnxfit.changes.opsets.expansions.reshaping import on_every_axis
from onnxfit.graph import nodes, values
from onnxfit.ops import parameters, ranks, since, windows
from onnxfit.rewrite import formulas, resampling
from onnxfit.rewrite.terms import Term

_FLOAT = ir.DataType.FLOAT
_INT64 = ir.DataType.INT64


def _resize_axes(node: ir.Node) -> Writer | None:
    rank = values.rank(node.inputs[0])
    if "axes" not in node.attributes or rank is None or not resampling.is_stretched(node):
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
    return partial(resampling.as_gathers, node=node) if resampling.is_gathers(node) and not is_upsample(node) else None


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
            point = resampling.inside(point, length) if padding == "border" else point
            low = point.op("Round" if mode == "nearest" else "Floor")
            rows = [(low, low.like(1))] if mode == "nearest" else [(low, low + 1 - point), (low + 1, point - low)]
            return [
                (resampling.inside(row, length).cast(_INT64), w.where((row > -1) & (row < length), 0))
                for row, w in rows
            ]

        corners = [
            pixels.op("Gather", (first_rows + row) * width + column) * (down * across).unsqueeze([3])
            for (row, down), (column, across) in itertools.product(taps(1, height), taps(0, width))
        ]
        return reduce(operator.add, corners).transpose((0, 3, 1, 2))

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
