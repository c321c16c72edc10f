"""Two ops in a row that one can do."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters
from onnxfit.ops.parameters import Span, Widths
from onnxfit.rewrite import build, patterns
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection
from onnxfit.shapes import rules as shape_rules

_T = ir.DataType
_MOST_CONCAT_INPUTS = 64
# Two factors within this of 1 have a product that is far from the limits of float32.
_TAME_FACTOR = 1e12


class MergeChains(NodeOptimizer):
    """Merges runs of Reshape, Squeeze and Unsqueeze, and of Slice, Cast, Concat, Pad, Clip or scalar Mul."""

    name = "chains"

    def rules(self) -> Mapping[str, Rule]:
        return {
            **dict.fromkeys(families.RESHAPING, _reshapes),
            **dict.fromkeys(("Relu", "Clip", "Min", "Max"), _clips),
            "Cast": _casts,
            "Concat": _concats,
            "Mul": _scalings,
            "Pad": _pads,
            "Slice": _slices,
            "Split": _split_of_concat,
            "Where": _negated_condition,
        }


def _reshapes(node: ir.Node, context: Context) -> Decision:
    if (inner := nodes.source(node.inputs[0], *families.RESHAPING)) is None:
        return None
    x = nodes.required(inner)
    after = values.dims(node.outputs[0])
    if after is not None and values.dims(x) == after:
        return Selection.bypassing(node, x)
    if after is not None and build.can_reshape(values.dims(x), after) and context.can_write("Reshape"):
        return Selection.replacing(node, lambda editor: build.reshape(editor, x, after))
    if nodes.op(node) == "Reshape":
        target = shape_rules.shape_operand(node.inputs[1])
        copies_nothing = target is not None and all(isinstance(d, int) and d != 0 for d in target)
        if nodes.attribute(node, "allowzero") or copies_nothing:
            return Selection.replacing(node, lambda editor: editor.copy(node, [x, node.inputs[1]]).outputs)
    elif nodes.op(node) == nodes.op(inner) != "Flatten" and (axes := _merged_axes(inner, node)) is not None:
        write = build.squeeze if nodes.op(node) == "Squeeze" else build.unsqueeze
        return Selection.replacing(node, lambda editor: write(editor, x, axes))
    return Declined(node, "no constant shape gives the result of both")


def _merged_axes(inner: ir.Node, outer: ir.Node) -> list[int] | None:
    """Counted in the highest-rank tensor of the chain, as both ops count them."""
    wide, narrow = (inner, outer) if nodes.op(inner) == "Squeeze" else (outer, inner)
    rank = values.rank(wide.inputs[0] if wide is inner else wide.outputs[0])
    first = parameters.listed(wide, "axes", 1)
    second = parameters.listed(narrow, "axes", 1)
    if rank is None or not first or not second:
        return None
    first = parameters.positive(first, rank)
    others = [axis for axis in range(rank) if axis not in first]
    return sorted(first + [others[axis] for axis in second])


def _slices(node: ir.Node, _: Context) -> Decision:
    if nodes.source(node.inputs[0], "Concat"):
        return _slice_of_concat(node)
    if (inner := nodes.private_source(node.inputs[0], "Slice")) is None:
        return None
    x = nodes.required(inner)
    first = parameters.slice_spans(inner)
    second = parameters.slice_spans(node)
    if first is None or second is None:
        return Declined(node, "its bounds are not constant")
    merged = first | second
    for axis in first.keys() & second.keys():
        length = values.known_dims(x)[axis]
        if first[axis].takes_all:
            continue
        if second[axis].takes_all:
            merged[axis] = first[axis]
            continue
        if not isinstance(length, int) or first[axis].step < 0 or second[axis].step < 0:
            return Declined(node, "both cut one axis, whose length is dynamic or which one reverses")
        outer = first[axis].indices(length)
        taken = second[axis].indices(len(outer))
        kept = outer[taken.start : taken.stop : taken.step]
        merged[axis] = Span(kept.start, kept.stop, kept.step)
    return Selection.replacing(node, lambda editor: build.slice_(editor, x, dict(sorted(merged.items()))))


def _borders(concat: ir.Node, axis: int) -> dict[range, ir.Value] | None:
    """The interval of the axis that each input fills."""
    if parameters.axis_of(concat) != axis:
        return None
    intervals = {}
    start = 0
    for value in nodes.present(concat):
        if (known := values.dims(value)) is None or not isinstance(length := known[axis], int) or not length:
            return None
        intervals[range(start, start + length)] = value
        start += length
    return intervals


def _slice_of_concat(node: ir.Node) -> Decision:
    concat = nodes.source(node.inputs[0], "Concat")
    spans = parameters.slice_spans(node)
    if concat is None or spans is None or len(spans) != 1:
        return None
    ((axis, span),) = spans.items()
    if (parts := _borders(concat, axis)) is None:
        return None
    part = parts.get(span.indices(sum(map(len, parts))))
    return None if part is None else Selection.bypassing(node, part)


def _split_of_concat(node: ir.Node, _: Context) -> Decision:
    concat = nodes.source(node.inputs[0], "Concat")
    axis = parameters.axis_of(node)
    if concat is None or axis is None or (parts := _borders(concat, axis)) is None:
        return None
    if shape_rules.split_sizes(node) != list(map(len, parts)):
        return Declined(node, "it does not cut where the Concat joined")
    return Selection.replacing(node, lambda _: list(parts.values()))


class _Bits(NamedTuple):
    significand: int
    exponent: int


_FLOAT_WIDTHS = {_T.FLOAT16: _Bits(11, 5), _T.BFLOAT16: _Bits(8, 8), _T.FLOAT: _Bits(24, 8), _T.DOUBLE: _Bits(53, 11)}


def _holds_every(wide: ir.DataType | None, narrow: ir.DataType | None) -> bool:
    if wide is None or narrow is None:
        return False
    if narrow is _T.BOOL:
        return wide.is_integer() or wide in _FLOAT_WIDTHS
    if narrow in _FLOAT_WIDTHS:
        return wide in _FLOAT_WIDTHS and all(a >= b for a, b in zip(_FLOAT_WIDTHS[wide], _FLOAT_WIDTHS[narrow]))
    if not narrow.is_integer():
        return False
    if wide in _FLOAT_WIDTHS:
        return narrow.bitwidth <= _FLOAT_WIDTHS[wide].significand
    return wide.is_integer() and int(wide.min) <= int(narrow.min) and int(wide.max) >= int(narrow.max)


def _casts(node: ir.Node, _: Context) -> Decision:
    if (inner := nodes.source(node.inputs[0], "Cast")) is None:
        return None
    x = nodes.required(inner)
    first = values.dtype(x)
    middle = values.dtype(inner.outputs[0])
    last = values.dtype(node.outputs[0])
    # Out of range, a float converts to an integer differently from how an integer does.
    if not _holds_every(middle, first) or not (_holds_every(last, first) or last in _FLOAT_WIDTHS or last is _T.BOOL):
        return Declined(node, "the type in between changes some values")
    return Selection.replacing(node, lambda editor: x if first is last else editor.copy(node, [x]).outputs[0])


def _concats(node: ir.Node, _: Context) -> Decision:
    if (axis := parameters.axis_of(node)) is None:
        return None
    parts: list[ir.Value] = []
    for value in nodes.present(node):
        inner = nodes.private_source(value, "Concat")
        is_short = inner is not None and len(inner.inputs) + len(node.inputs) <= _MOST_CONCAT_INPUTS
        if inner is not None and is_short and parameters.axis_of(inner) == axis:
            parts += nodes.present(inner)
        elif (known := values.dims(value)) is None or known[axis] != 0:
            parts.append(value)
    if not parts or parts == nodes.present(node):
        return None
    return Selection.replacing(node, lambda editor: build.concat(editor, parts, axis))


def _pads(node: ir.Node, _: Context) -> Decision:
    if (inner := nodes.private_source(node.inputs[0], "Pad")) is None:
        return None
    first = parameters.pad_widths(inner)
    second = parameters.pad_widths(node)
    fill = parameters.pad_fill(node)
    if not first or not second or fill is None or fill != parameters.pad_fill(inner) or np.min(first + second) < 0:
        return Declined(node, "only constant, non-negative Pads with one fill value add up")
    widths = [Widths(a.before + b.before, a.after + b.after) for a, b in zip(first, second)]
    attributes = {name: attr for name, attr in node.attributes.items() if name != "pads"}
    return Selection.replacing(
        node,
        lambda editor: build.pad(editor, nodes.required(inner), widths, nodes.operand(node, 2), **attributes),
    )


class _Clamp(NamedTuple):
    x: ir.Value
    low: float
    high: float


def _bounds(node: ir.Node | None) -> _Clamp | None:
    if node is None:
        return None
    if nodes.op(node) in ("Relu", "Clip"):
        bounds = parameters.clip_bounds(node)
        return None if bounds is None else _Clamp(nodes.required(node), *bounds)
    if (pair := patterns.with_scalar(node)) is None or math.isnan(pair.number):
        return None
    x, bound = pair
    return _Clamp(x, bound, math.inf) if nodes.op(node) == "Max" else _Clamp(x, -math.inf, bound)


def _clips(node: ir.Node, context: Context) -> Decision:
    ops = ("Relu", "Clip", "Min", "Max")
    if not any(nodes.source(value, *ops) for value in node.inputs[:2]) or (outer := _bounds(node)) is None:
        return None
    if (inner := _bounds(nodes.private_source(outer.x, *ops))) is None:
        return None
    x = inner.x
    low = max(inner.low, outer.low)
    high = min(inner.high, outer.high)
    if low > high:
        return Declined(node, "the two ranges do not overlap")
    if (low, high) == (inner.low, inner.high):
        return Selection.bypassing(node, outer.x)
    # An absent bound of Clip is the largest finite number, which would change an infinity.
    if values.dtype(x) not in (_T.FLOAT, _T.FLOAT16) or math.isinf(high - low) or not context.can_write("Clip"):
        return None
    return Selection.replacing(node, lambda editor: build.clip(editor, x, low, high))


def _scalings(node: ir.Node, _: Context) -> Decision:
    if (outer := patterns.with_scalar(node)) is None or values.dtype(outer.variable) not in (_T.FLOAT, _T.DOUBLE):
        return None
    if (inner := patterns.with_scalar(nodes.private_source(outer.variable, "Mul"))) is None:
        return None
    x = inner.variable
    factor = inner.number * outer.number
    if not all(1 / _TAME_FACTOR < abs(number) < _TAME_FACTOR for number in (inner.number, outer.number)):
        return Declined(node, "a factor is so extreme that the order of the products matters")
    return Selection.replacing(node, lambda editor: editor.op("Mul", x, editor.constant_like(x, factor)))


def _negated_condition(node: ir.Node, _: Context) -> Decision:
    if (negation := nodes.private_source(node.inputs[0], "Not")) is None:
        return None
    return Selection.replacing(node, lambda e: e.op("Where", negation.inputs[0], node.inputs[2], node.inputs[1]))
