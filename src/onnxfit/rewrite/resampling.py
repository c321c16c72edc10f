"""Writes a Resize as Gathers: along one axis after the other, each new row is picked or blended from old ones."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters
from onnxfit.rewrite import formulas
from onnxfit.rewrite.terms import Term

_FLOAT = ir.DataType.FLOAT
_INT64 = ir.DataType.INT64


def is_stretched(node: ir.Node) -> bool:
    """Whether the whole input is mapped to the whole of the size that is asked for."""
    is_cropped = parameters.resize_mode(node).coordinates == "tf_crop_and_resize"
    return not is_cropped and nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"


def is_gathers(node: ir.Node) -> bool:
    mode = parameters.resize_mode(node)
    if values.dims(node.inputs[0]) is None or values.dims(node.outputs[0]) is None or not is_stretched(node):
        return False
    if "axes" in node.attributes or nodes.attribute(node, "antialias") or mode.coordinates == "half_pixel_symmetric":
        return False
    is_real = values.dtype(node.inputs[0]) in families.FLOATS
    return mode.interpolation == "nearest" or (mode.interpolation == "linear" and is_real)


def as_gathers(x: Term, node: ir.Node) -> Term:
    """The caller has checked `is_gathers`. The indices and weights fold to constants where the lengths are fixed."""
    mode = parameters.resize_mode(node)
    factors = parameters.resize_scales(node)
    before = values.known_dims(x.value)
    shape = x.shape()
    for axis, (old, new) in enumerate(zip(before, values.known_dims(node.outputs[0]))):
        if factors[axis] == 1 if factors else old == new:
            continue
        length = shape.gather(axis).cast(_FLOAT)
        if (sizes := parameters.resize_sizes(node)) is not None:
            count = x.like(sizes).gather(axis).cast(_FLOAT)
            scale = count / length
        else:
            scale = x.like(nodes.required(node, parameters.resize_operands(node).scales)).gather(axis)
            count = (length * scale).op("Floor")
        source = _source_positions(mode.coordinates, length, count, scale)
        if mode.interpolation == "nearest":
            x = x.op("Gather", inside(_rounded(source, mode.rounding), length).cast(_INT64), axis=axis)
            continue
        source = inside(source, length)
        low = source.op("Floor")
        first, second = (x.op("Gather", inside(row, length).cast(_INT64), axis=axis) for row in (low, low + 1))
        share = (source - low).cast(x.dtype).unsqueeze(range(1, len(before) - axis))
        x = first * (1 - share) + second * share
    return x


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


def inside(position: Term, length: Term) -> Term:
    """The nearest position from 0 to `length - 1`."""
    return position.op("Max", 0).op("Min", length - 1)
