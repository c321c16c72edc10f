"""One reading of each op's parameters, whether its opset holds them in attributes or in inputs.

Each reader returns None where a parameter is not constant or a rank that it needs is unknown.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import families
from onnxfit.ops.misfit import MisfitError


def listed(node: ir.Node, name: str, index: int) -> list[int] | None:
    """An integer list given as attribute `name` or as input `index`; empty if it is absent."""
    if (found := nodes.attribute(node, name)) is not None:
        return list(found)
    value = nodes.operand(node, index)
    return [] if value is None else values.integers(value)


def positive(axes: Iterable[int], rank: int) -> list[int]:
    result = [axis + rank if axis < 0 else axis for axis in axes]
    if not all(0 <= axis < rank for axis in result):
        raise MisfitError(f"an axis is out of range for rank {rank}")
    return result


def axis_of(node: ir.Node, default: int = 0) -> int | None:
    """The `axis` attribute, counted from the front of input 0."""
    axis = nodes.attribute(node, "axis", default)
    rank = values.rank(nodes.operand(node, 0))
    return None if rank is None or not -rank <= axis < rank else int(axis % rank)


def softmax_axes(node: ir.Node) -> list[int] | None:
    """Before opset 13 the Softmax family works on all the axes from `axis` on."""
    modern = nodes.opset(node) >= 13
    if (axis := axis_of(node, -1 if modern else 1)) is None:
        return None
    return [axis] if modern else list(range(axis, values.rank(node.inputs[0]) or 0))


def reduced_axes(node: ir.Node) -> list[int] | None:
    """For the Reduce ops, ArgMax, ArgMin and global pools."""
    if (rank := values.rank(nodes.operand(node, 0))) is None:
        return None
    if nodes.op(node) in families.GLOBAL_POOL:
        return list(range(2, rank))
    if nodes.op(node) in families.ARG_REDUCE:
        return positive([nodes.attribute(node, "axis", 0)], rank)
    if (axes := listed(node, "axes", 1)) is None:
        return None
    if axes or nodes.attribute(node, "noop_with_empty_axes", 0):
        return sorted(set(positive(axes, rank)))
    return list(range(rank))


@dataclass(frozen=True)
class Span:
    """What a Slice takes along one axis, as written."""

    start: int
    end: int
    step: int = 1

    def indices(self, length: int) -> range:
        start, end = (bound + length if bound < 0 else bound for bound in (self.start, self.end))
        if self.step > 0:
            return range(min(max(start, 0), length), min(max(end, 0), length), self.step)
        return range(min(max(start, 0), length - 1), min(max(end, -1), length - 1), self.step)

    @property
    def is_open_ended(self) -> bool:
        """Exporters write "to the end" as the largest int32 or int64."""
        return self.end >= 2**31 - 1


def slice_axes(node: ir.Node) -> list[int] | None:
    """The axes that a Slice cuts, also where its bounds are not constant."""
    axes = listed(node, "axes", 3)
    rank = values.rank(nodes.operand(node, 0))
    if axes is None or rank is None:
        return None
    if axes:
        return positive(axes, rank)
    if (starts := nodes.attribute(node, "starts")) is not None:
        return positive(range(len(starts)), rank)
    count = values.static_shape(nodes.operand(node, 1))
    return positive(range(count[0]), rank) if count else None


def slice_spans(node: ir.Node) -> dict[int, Span] | None:
    starts = listed(node, "starts", 1)
    ends = listed(node, "ends", 2)
    axes = listed(node, "axes", 3)
    steps = listed(node, "steps", 4)
    rank = values.rank(nodes.operand(node, 0))
    if starts is None or ends is None or axes is None or steps is None or rank is None or 0 in steps:
        return None
    spans = list(map(Span, starts, ends, steps or [1] * len(starts)))
    if any(span.step < 0 and span.is_open_ended for span in spans):
        return None  # ONNX Runtime reads this as "to the front"; the standard says "nothing"
    return dict(zip(positive(axes or range(len(starts)), rank), spans))


def pad_widths(node: ir.Node) -> list[tuple[int, int]] | None:
    """(before, after) for every axis."""
    pads = listed(node, "pads", 1)
    axes = listed(node, "axes", 3)
    if pads is None or axes is None:
        return None
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :]))
    if not axes:
        return pairs
    if (rank := values.rank(nodes.operand(node, 0))) is None:
        return None
    by_axis = dict(zip(positive(axes, rank), pairs))
    return [by_axis.get(axis, (0, 0)) for axis in range(rank)]


def pad_fill(node: ir.Node) -> float | None:
    """The value that a constant-mode Pad writes."""
    if nodes.attribute(node, "mode", "constant") != "constant":
        return None
    fill = nodes.operand(node, 2)
    return float(nodes.attribute(node, "value", 0.0)) if fill is None else values.scalar(fill)


def clip_bounds(node: ir.Node) -> tuple[float, float] | None:
    """For Clip and Relu. An absent bound is infinite."""
    if nodes.op(node) == "Relu":
        return 0.0, math.inf
    low, high = (
        nodes.attribute(node, name, default) if (bound := nodes.operand(node, index)) is None else values.scalar(bound)
        for index, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    return None if low is None or high is None or math.isnan(low) or math.isnan(high) else (low, high)


def resize_operands(node: ir.Node) -> tuple[int, int | None]:
    """The positions of `scales` and of `sizes` among the inputs."""
    return (2, 3) if nodes.op(node) == "Resize" and nodes.opset(node) >= 11 else (1, None)


def resizes_by_size(node: ir.Node) -> bool:
    _, sizes_at = resize_operands(node)
    sizes = None if sizes_at is None else nodes.operand(node, sizes_at)
    return sizes is not None and values.static_shape(sizes) != (0,)


def has_simple_scales(node: ir.Node) -> bool:
    """Only whole factors and powers of two give the same lengths when they are written as float32 scales."""
    scales = resize_scales(node)
    return scales is not None and all(s > 0 and (s.is_integer() or math.log2(s).is_integer()) for s in scales)


def resize_scales(node: ir.Node) -> list[float] | None:
    """The factor on every axis, also where it is given as a size."""
    scales_at, _ = resize_operands(node)
    before = values.dims(node.inputs[0])
    after = values.dims(node.outputs[0])
    if before is None:
        return None
    if resizes_by_size(node):
        if after is None or nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
            return None
        ratios = list(map(_ratio, after, before))
        return None if None in ratios else [ratio for ratio in ratios if ratio is not None]
    scales = nodes.attribute(node, "scales") or values.array(nodes.operand(node, scales_at))
    if scales is None or not len(scales):
        return None
    axes = positive(nodes.attribute(node, "axes", range(len(before))), len(before))
    by_axis = dict(zip(axes, np.asarray(scales).tolist()))
    return [by_axis.get(axis, 1.0) for axis in range(len(before))]


def _ratio(after: Dim, before: Dim) -> float | None:
    if isinstance(after, int) and isinstance(before, int) and before:
        return after / before
    whole = 1 if after == before else symbolic.quotient(after, before)
    return float(whole) if isinstance(whole, int) else None


def is_inference_batch_norm(node: ir.Node) -> bool:
    training = nodes.attribute(node, "training_mode", 0) or len(nodes.results(node)) > 1
    return not training and nodes.attribute(node, "spatial", 1) == 1
