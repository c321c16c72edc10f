"""The questions about shapes, axes and windows that the conditions of a profile ask of a node."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, maps, parameters, windows


class Factors(enum.StrEnum):
    """The factors by which a Resize may change its axes."""

    WHOLE = "whole"  # it enlarges by whole numbers, or shrinks by divisors of the lengths
    SHRINKS_EVENLY = "shrinks-evenly"  # it enlarges by any number, or shrinks by divisors of the lengths
    WHOLE_GAPS = "whole-gaps"  # as WHOLE, for the gaps between the pixels, which is what align_corners scales


def resizes_by(node: ir.Node, allowed: Factors) -> bool:
    scales = parameters.resize_scales(node)
    before = values.dims(node.inputs[0])
    after = values.dims(node.outputs[0])
    if scales is None or before is None or after is None or min(scales) < 1 < max(scales):
        return False

    def fits(scale: float, old: object, new: object) -> bool:
        if scale == 1 or (scale > 1 and allowed is not Factors.WHOLE_GAPS):
            return scale.is_integer() or allowed is Factors.SHRINKS_EVENLY
        if not isinstance(old, int) or not isinstance(new, int):
            return False
        if allowed is Factors.WHOLE_GAPS:
            fewer, more = sorted((old - 1, new - 1))
            return fewer == 0 or more % fewer == 0
        return new > 0 and old % new == 0 and math.isclose(old * scale, new, rel_tol=1e-6)

    return all(map(fits, scales, before, after))


def is_matmul(einsum: ir.Node) -> bool:
    """Whether it multiplies the matrices of two equal batches. The second may be transposed."""
    described = maps.index_map(einsum)
    if described is None or len(described.inputs) != 2:
        return False
    match described.inputs[0], described.inputs[1], described.outputs[0]:
        case (*batch, row, depth), (*other, first, second), result if batch == other and depth in (first, second):
            return result == (*batch, row, second if first == depth else first)
    return False


def has_static_axis(node: ir.Node) -> bool:
    """Whether the axis that a Split, a Softmax or a Hardmax works on has a fixed length."""
    known = values.dims(node.inputs[0])
    axes = parameters.softmax_axes(node) if nodes.op(node) in families.SOFTMAX else [parameters.axis_of(node)]
    return known is not None and all(axis is not None and isinstance(known[axis], int) for axis in axes or [None])


def is_per_channel(value: ir.Value) -> bool:
    shape = values.static_shape(value)
    return shape is not None and (math.prod(shape) == 1 or (len(shape) == 3 and shape[1:] == (1, 1)))


def have_equal_batches(node: ir.Node) -> bool:
    known = [values.dims(value) for value in nodes.present(node)]
    return None not in known and len({(len(dims), dims[:-2]) for dims in known if dims is not None}) == 1


def works_only_on(node: ir.Node, allowed: tuple[int, ...]) -> bool:
    rank = values.rank(nodes.operand(node, 0))
    if not rank:
        return False
    axes = parameters.reduced_axes(node) if nodes.op(node) in families.REDUCE else [parameters.axis_of(node, -1)]
    return axes is not None and set(axes) <= {axis % rank for axis in allowed if -rank <= axis < rank}


def keeps_batch_and_channels(node: ir.Node) -> bool:
    if nodes.op(node) == "Pad":
        widths = parameters.pad_widths(node)
        return widths is not None and not any(map(any, widths[:2]))
    scales = parameters.resize_scales(node)
    return scales is not None and scales[:2] == [1, 1]


def kernel(node: ir.Node) -> Sequence[int] | None:
    """A global pool's is its image."""
    if nodes.op(node) not in ("GlobalAveragePool", "GlobalMaxPool"):
        return windows.kernel_shape(node)
    shape = values.static_shape(node.inputs[0])
    return None if shape is None else shape[2:]


def is_depthwise(node: ir.Node) -> bool:
    known = values.dims(node.inputs[0])
    return known is not None and known[1:2] == (nodes.attribute(node, "group", 1),)
