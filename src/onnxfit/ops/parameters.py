"""One reading of each op's parameters, whether its opset holds them in attributes or in inputs.

Each reader returns None where a parameter is not constant or a rank that it needs is unknown.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, since
from onnxfit.ops.misfit import MisfitError

# Exporters write "to the end" as the largest int32 or int64.
NO_END = 2**31 - 1
TO_THE_END = 2**63 - 1
_DEFAULT_EPSILON = 1e-5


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
    has_one_axis = nodes.opset(node) >= since.SOFTMAX_ON_ONE_AXIS
    if (axis := axis_of(node, -1 if has_one_axis else 1)) is None:
        return None
    return [axis] if has_one_axis else list(range(axis, len(values.known_dims(node.inputs[0]))))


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
        return self.end >= NO_END

    @property
    def takes_all(self) -> bool:
        """Whatever the length."""
        return self.start == 0 and self.step == 1 and self.is_open_ended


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


class Widths(NamedTuple):
    """What a Pad adds to one axis. A negative width crops."""

    before: int
    after: int


UNPADDED = Widths(0, 0)


def pad_widths(node: ir.Node) -> list[Widths] | None:
    """For every axis."""
    pads = listed(node, "pads", 1)
    axes = listed(node, "axes", 3)
    if pads is None or axes is None:
        return None
    pairs = list(map(Widths, pads[: len(pads) // 2], pads[len(pads) // 2 :]))
    if not axes:
        return pairs
    if (rank := values.rank(nodes.operand(node, 0))) is None:
        return None
    by_axis = dict(zip(positive(axes, rank), pairs))
    return [by_axis.get(axis, UNPADDED) for axis in range(rank)]


def pad_fill(node: ir.Node) -> float | None:
    """The value that a constant-mode Pad writes."""
    if nodes.attribute(node, "mode", "constant") != "constant":
        return None
    return _number(node, "value", 2, 0.0)


def fill_element(constant_of_shape: ir.Node) -> Array:
    """The one element that it repeats, with no axes."""
    given = nodes.attribute(constant_of_shape, "value")
    return np.zeros((), np.float32) if given is None else np.asarray(given.numpy()).reshape(())


class ClipBounds(NamedTuple):
    low: float
    high: float


def clip_bounds(node: ir.Node) -> ClipBounds | None:
    """For Clip and Relu. An absent bound is infinite."""
    if nodes.op(node) == "Relu":
        return ClipBounds(0.0, math.inf)
    low = _number(node, "min", 1, -math.inf)
    high = _number(node, "max", 2, math.inf)
    return None if low is None or high is None or math.isnan(low) or math.isnan(high) else ClipBounds(low, high)


def _number(node: ir.Node, name: str, index: int, default: float) -> float | None:
    """Given as attribute `name` or as input `index`."""
    value = nodes.operand(node, index)
    return float(nodes.attribute(node, name, default)) if value is None else values.scalar(value)


class ResizeMode(NamedTuple):
    interpolation: str
    coordinates: str
    rounding: str  # matters only for "nearest"


def resize_mode(node: ir.Node) -> ResizeMode:
    """Of a Resize or Upsample of any opset, in the words of the newest. Opset 10 rounds up where it shrinks."""
    interpolation = nodes.attribute(node, "mode", "nearest").lower().removeprefix("bi")
    if nodes.op(node) == "Upsample" or nodes.opset(node) < since.RESIZE_MODES:
        return ResizeMode(interpolation, "asymmetric", "floor")
    coordinates = nodes.attribute(node, "coordinate_transformation_mode", "half_pixel")
    return ResizeMode(interpolation, coordinates, nodes.attribute(node, "nearest_mode", "round_prefer_floor"))


def repeats_pixels(mode: ResizeMode) -> bool:
    """Whether enlarging by a whole factor repeats each pixel that many times."""
    if mode.coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
        return mode.interpolation == "nearest" and mode.rounding == "floor"
    return mode.interpolation == "nearest" and "half_pixel" in mode.coordinates and mode.rounding.startswith("round")


class ResizeOperands(NamedTuple):
    """Positions among the inputs."""

    scales: int
    sizes: int | None


def resize_operands(node: ir.Node) -> ResizeOperands:
    if nodes.op(node) == "Resize" and nodes.opset(node) >= since.RESIZE_MODES:
        return ResizeOperands(scales=2, sizes=3)
    return ResizeOperands(scales=1, sizes=None)


def resize_sizes(node: ir.Node) -> ir.Value | None:
    """The operand `sizes`. None if the node goes by its scales."""
    position = resize_operands(node).sizes
    sizes = None if position is None else nodes.operand(node, position)
    return None if values.static_shape(sizes) == (0,) else sizes


def resizes_by_size(node: ir.Node) -> bool:
    return resize_sizes(node) is not None


def has_simple_scales(node: ir.Node) -> bool:
    """Only whole factors and powers of two give the same lengths when they are written as float32 scales."""
    scales = resize_scales(node)
    return scales is not None and all(s > 0 and (s.is_integer() or math.log2(s).is_integer()) for s in scales)


def resize_scales(node: ir.Node) -> list[float] | None:
    """The factor on every axis, also where it is given as a size."""
    before = values.dims(node.inputs[0])
    after = values.dims(node.outputs[0])
    if before is None:
        return None
    if resizes_by_size(node):
        if after is None or nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
            return None
        ratios = list(map(_ratio, after, before))
        return None if None in ratios else [ratio for ratio in ratios if ratio is not None]
    scales = nodes.attribute(node, "scales") or values.array(nodes.operand(node, resize_operands(node).scales))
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


def epsilon(norm: ir.Node) -> float:
    return float(nodes.attribute(norm, "epsilon", _DEFAULT_EPSILON))


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, in float64, with one element per channel."""

    scale: Array
    shift: Array

    @property
    def rescales(self) -> bool:
        return bool((self.scale != 1).any())


def batch_norm_affine(node: ir.Node) -> Affine | None:
    """None also for one in training mode."""
    held = [values.array(value) for value in node.inputs[1:]]
    if any(array is None for array in held) or not is_inference_batch_norm(node):
        return None
    gamma, beta, mean, variance = (np.asarray(array, np.float64) for array in held)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + epsilon(node))
        return Affine(scale, beta - mean * scale)
