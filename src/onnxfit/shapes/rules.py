"""Output dims that take arithmetic, as ONNX Runtime computes them. Other ops get theirs from their index map.

onnx's own inference is slower per node and forgets how dynamic lengths relate. A rule returns
None for an unknown rank or length, and raises MisfitError for a node that could not run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops import families, parameters, permutations
from onnxfit.ops.index_map import common_length
from onnxfit.ops.misfit import MisfitError
from onnxfit.shapes import contents

Partial: TypeAlias = Sequence[Dim | None] | None


def broadcast(shapes: Sequence[Sequence[Dim | None] | None]) -> Partial:
    if any(shape is None for shape in shapes):
        return None
    known = [shape for shape in shapes if shape is not None]
    axes = range(-max(map(len, known)), 0)
    return [common_length([shape[axis] for shape in known if len(shape) >= -axis]) for axis in axes]


def shape_operand(value: ir.Value | None) -> list[Dim | None] | None:
    """The elements of a tensor that holds a shape."""
    if (elements := values.contents(value)) is not None:
        return list(elements.reshape(-1))
    shape = values.static_shape(value)
    return [None] * shape[0] if shape is not None and len(shape) == 1 and shape[0] <= contents.MAX_ELEMENTS else None


def _input(node: ir.Node, index: int = 0) -> Dims | None:
    return values.dims(nodes.required(node, index))


def _or_unknown(numbers: Partial, count: int) -> Sequence[Dim | None]:
    return numbers if numbers else [None] * count


def _transpose(node: ir.Node) -> Partial:
    if (perm := permutations.perm_of(node)) is None:
        return None
    if (x := _input(node)) is None:
        return [None] * len(perm)
    if len(x) != len(perm):
        raise MisfitError("perm does not fit the rank")
    return permutations.permuted(x, perm)


def _reshape(node: ir.Node) -> Partial:
    if (target := shape_operand(node.inputs[1])) is None:
        return None
    x = _input(node)
    if not nodes.attribute(node, "allowzero", 0):
        target = [(x[axis] if x is not None else None) if d == 0 else d for axis, d in enumerate(target)]
    # A length such as H - 2 is not negative if a tensor has it.
    target = [d if isinstance(d, int) or _is_length(d, x) else None for d in target]
    free = [axis for axis, d in enumerate(target) if d is None or d == -1]
    others = symbolic.product(d for d in target if d is not None and d != -1)
    total = None if x is None else symbolic.product(x)
    if total is not None and len(free) == 1:
        target[free[0]] = symbolic.quotient(total, others)
        if target[free[0]] is None and isinstance(total, int) and isinstance(others, int):
            raise MisfitError("the element count does not divide")
        if target[free[0]] is None and others != 0:
            target[free[0]] = total // others
    elif not free and isinstance(total, int) and isinstance(others, int) and total != others:
        raise MisfitError("the element count changes")
    return [None if d == -1 else d for d in target]


def _is_length(dim: Dim | None, among: Dims | None) -> bool:
    return dim is not None and (symbolic.never_negative(dim) or (among is not None and dim in among))


def _flatten(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return [None, None]
    axis = nodes.attribute(node, "axis", 1)
    return [symbolic.product(x[:axis]), symbolic.product(x[axis:])]


def _squeeze(node: ir.Node) -> Partial:
    x = _input(node)
    axes = parameters.listed(node, "axes", 1)
    if x is None or axes is None:
        return None
    if not axes:
        sure = nodes.operand(node, 1) is None and values.static_shape(node.inputs[0]) is not None
        return [d for d in x if d != 1] if sure else None
    dropped = parameters.positive(axes, len(x))
    if any(isinstance(x[axis], int) and x[axis] != 1 for axis in dropped):
        raise MisfitError("a squeezed axis is longer than 1")
    return [d for axis, d in enumerate(x) if axis not in dropped]


def _unsqueeze(node: ir.Node) -> Partial:
    x = _input(node)
    axes = parameters.listed(node, "axes", 1)
    if x is None or axes is None:
        return None
    result = list(x)
    for axis in sorted(parameters.positive(axes, len(x) + len(axes))):
        result.insert(axis, 1)
    return result


def _concat(node: ir.Node) -> Partial:
    shapes = [values.dims(value) for value in nodes.present(node)]
    if not (known := [shape for shape in shapes if shape is not None]):
        return None
    if len(set(map(len, known))) > 1:
        raise MisfitError("the ranks differ")
    (axis,) = parameters.positive([nodes.attribute(node, "axis")], len(known[0]))
    filled = [shape for shape in known if 0 not in shape] or known  # the runtime skips empty inputs
    result: list[Dim | None] = [next((d for d in c if isinstance(d, int)), c[0]) for c in zip(*filled)]
    result[axis] = sum(shape[axis] for shape in known) if len(known) == len(shapes) else None
    return result


def split_sizes(node: ir.Node) -> list[Dim | None] | None:
    x = _input(node)
    axis = parameters.axis_of(node)
    count = len(node.outputs)
    if x is None or axis is None:
        return None
    if (given := nodes.attribute(node, "split")) is not None:
        return list(given)
    if (sizes := nodes.operand(node, 1)) is not None:
        return shape_operand(sizes)
    if isinstance(length := x[axis], int):
        each = -(-length // count)
        return [max(0, min(each, length - each * index)) for index in range(count)]
    return [symbolic.quotient(length, count)] * count


def split(node: ir.Node) -> list[Partial]:
    x = _input(node)
    axis = parameters.axis_of(node)
    if x is None or axis is None:
        return [None] * len(node.outputs)
    sizes = _or_unknown(split_sizes(node), len(node.outputs))
    return [[*x[:axis], size, *x[axis + 1 :]] for size in sizes]


def _slice(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return None
    if (spans := parameters.slice_spans(node)) is not None:
        return [_constant_slice(d, spans[axis]) if axis in spans else d for axis, d in enumerate(x)]
    if (axes := parameters.slice_axes(node)) is None:
        return [None] * len(x)
    starts = shape_operand(nodes.operand(node, 1))
    ends = shape_operand(nodes.operand(node, 2))
    steps = parameters.listed(node, "steps", 4)
    result: list[Dim | None] = list(x)
    for index, axis in enumerate(axes):
        result[axis] = None
        if starts is not None and ends is not None and steps is not None:
            result[axis] = _sliced(x[axis], starts[index], ends[index], steps[index] if steps else 1)
    return result


def _constant_slice(length: Dim, span: parameters.Span) -> Dim | None:
    if isinstance(length, int):
        return len(span.indices(length))
    if span.step == -1 and span.start == -1 and span.end <= -parameters.NO_END:
        return length
    return _sliced(length, span.start, span.end, span.step)


def _sliced(length: Dim, start: Dim | None, end: Dim | None, step: int) -> Dim | None:
    first = _position(start, length)
    last = _position(end, length)
    if first is None or last is None or step < 1:
        return None
    return symbolic.ceiling_quotient(symbolic.maximum(last - first, 0), step)


def _position(bound: Dim | None, length: Dim) -> Dim | None:
    """Counted from the front, and clamped to the axis."""
    if bound is None:
        return None
    if isinstance(bound, int) and abs(bound) >= parameters.NO_END:
        return length if bound > 0 else 0
    if symbolic.never_negative(bound):
        return symbolic.minimum(bound, length)
    if symbolic.never_negative(-1 - bound):
        return length - symbolic.minimum(-bound, length)
    # 1 if the bound is negative, and else 0.
    is_negative = symbolic.minimum(symbolic.maximum(-bound, 0), 1)
    return symbolic.minimum(symbolic.maximum(bound + is_negative * length, 0), length)


def _gather(node: ir.Node) -> Partial:
    x = _input(node)
    indices = _input(node, 1)
    axis = parameters.axis_of(node)
    return None if x is None or indices is None or axis is None else [*x[:axis], *indices, *x[axis + 1 :]]


def _pad(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return None
    if (widths := parameters.pad_widths(node)) is not None:
        return [d + before + after for d, (before, after) in zip(x, widths, strict=True)]
    pads = values.contents(nodes.operand(node, 1))
    if pads is None or nodes.operand(node, 3) is not None:
        return [None] * len(x)
    return [d + pads[axis] + pads[axis + len(x)] for axis, d in enumerate(x)]


def _reduce(node: ir.Node) -> Partial:
    x = _input(node)
    axes = parameters.reduced_axes(node)
    keep = nodes.attribute(node, "keepdims", 1)
    if x is None or axes is None:
        return [None] * len(x) if x is not None and keep else None
    return [1 if axis in axes else d for axis, d in enumerate(x) if keep or axis not in axes]


def _resize(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return None
    if (sizes := parameters.resize_sizes(node)) is not None:
        axes = parameters.positive(nodes.attribute(node, "axes", range(len(x))), len(x))
        stretches = nodes.attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        by_axis = dict(zip(axes, _or_unknown(shape_operand(sizes) if stretches else None, len(axes))))
        return [by_axis.get(axis, d) for axis, d in enumerate(x)]
    scales = parameters.resize_scales(node)
    if scales is None or nodes.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return [None] * len(x)
    return [_scaled(length, scale) for length, scale in zip(x, scales)]


def _scaled(length: Dim, scale: float) -> Dim | None:
    if scale.is_integer():
        return length * int(scale)
    if scale > 0 and math.log2(scale).is_integer():
        return length // round(1 / scale)
    # Runtimes multiply in float32 and the checker in float64; only an agreed length is known.
    if isinstance(length, int) and int(length * scale) == int(np.float32(length) * np.float32(scale)):
        return int(length * scale)
    return None


def _tile(node: ir.Node) -> Partial:
    if (x := _input(node)) is None:
        return None
    repeats = _or_unknown(shape_operand(node.inputs[1]), len(x))
    return [None if n is None else d * n for d, n in zip(x, repeats)]


def _range(node: ir.Node) -> Partial:
    start, limit, step = (values.contents(value) for value in node.inputs)
    if start is None or limit is None or step is None or not isinstance(step.item(), int) or step.item() < 1:
        return [None]
    return [symbolic.ceiling_quotient(symbolic.maximum(limit.item() - start.item(), 0), step.item())]


def _shape(node: ir.Node) -> Partial:
    x = _input(node)
    return [None if x is None else len(x[nodes.attribute(node, "start") : nodes.attribute(node, "end")])]


# For the first output. Those that an index map could give too are here because they are so frequent.
RULES: dict[str, Callable[[ir.Node], Partial]] = {
    **dict.fromkeys(families.UNARY | families.QDQ | {"ScatterND", "Trilu"}, _input),
    **dict.fromkeys(families.BROADCASTING, lambda node: broadcast([values.dims(v) for v in node.inputs])),
    **dict.fromkeys(families.REDUCE | families.ARG_REDUCE | families.GLOBAL_POOL, _reduce),
    **dict.fromkeys(families.RESIZE, _resize),
    "Concat": _concat,
    "ConstantOfShape": lambda node: shape_operand(node.inputs[0]),
    "Expand": lambda node: broadcast([_input(node), shape_operand(node.inputs[1])]),
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda node: (),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
