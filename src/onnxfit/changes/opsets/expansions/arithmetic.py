"""Expansions of normalizations, products and elementwise ops, and of element types that an op took only later."""

from __future__ import annotations

import functools
import operator
import re

import numpy as np
import onnx_ir as ir

from onnxfit.changes.opsets.expansions.features import Expansion, Feature, Writer
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, since
from onnxfit.rewrite import einsum, formulas
from onnxfit.rewrite.terms import Term

_T = ir.DataType
_LOGICAL = {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor", "BitwiseNot": "Not"}


def _einsum(node: ir.Node) -> Writer | None:
    return (lambda x: einsum.as_matmuls(x, node)) if einsum.is_products(node) else None


def _layer_norm(node: ir.Node) -> Writer | None:
    """The standard's own definition takes the variance as a difference of squares, which cancels."""
    if (kind := values.dtype(node.inputs[0])) is None:
        return None
    axis = nodes.attribute(node, "axis", -1)
    rank = values.rank(node.inputs[0])
    if rank is None and axis >= 0:
        return (lambda x: _layer_norm_of_rows(x, node)) if len(nodes.results(node)) == 1 else None

    def write(x: Term) -> list[Term]:
        axes = range(axis, 0) if rank is None else range(axis % rank, rank)
        wide = x if kind is _T.DOUBLE else x.cast(_T.FLOAT)
        normal, mean, deviation = formulas.normalized(wide, axes, parameters.epsilon(node))
        result = normal * x.like(nodes.required(node, 1)).cast(wide.dtype)
        if (bias := nodes.operand(node, 2)) is not None:
            result = result + x.like(bias).cast(wide.dtype)
        outputs = (result.cast(kind), mean.cast(_T.FLOAT), (1 / deviation).cast(_T.FLOAT))
        return [term for term, value in zip(outputs, node.outputs) if value.name]

    return write


def _layer_norm_of_rows(x: Term, node: ir.Node) -> Term:
    weights = [x.like(value).op("Flatten", axis=0).value for value in nodes.present(node)[1:]]
    rows = x.op("Flatten", axis=nodes.attribute(node, "axis"))
    return x.like(x.editor.copy(node, [rows.value, *weights], axis=-1).outputs[0]).op("Reshape", x.shape())


def _group_norm(node: ir.Node) -> Writer:
    """As InstanceNormalization over the groups, which runtimes know as a pattern."""
    groups = nodes.attribute(node, "num_groups")
    rank = values.rank(node.inputs[0])

    def write(x: Term) -> Term:
        shape = x.shape()
        grouped = x.op("Reshape", shape.like([0, groups, -1]))
        scale, bias = map(x.like, nodes.present(node)[1:])
        epsilon = nodes.attribute(node, "epsilon")
        if nodes.opset(node) < since.GROUP_NORM_BY_CHANNEL:
            return grouped.op("InstanceNormalization", scale, bias, epsilon=epsilon).op("Reshape", shape)
        normal = grouped.op("InstanceNormalization", np.ones(groups), np.zeros(groups), epsilon=epsilon)
        if rank is None:
            by_channel = normal.op("Reshape", shape.gather([0, 1]).concat([-1]))
            return (by_channel * scale.unsqueeze([1]) + bias.unsqueeze([1])).op("Reshape", shape)
        return normal.op("Reshape", shape) * scale.unsqueeze(range(1, rank - 1)) + bias.unsqueeze(range(1, rank - 1))

    return write


def _bitwise(node: ir.Node) -> Writer | None:
    kind = values.dtype(node.inputs[0])
    if kind is _T.BOOL:  # the standard does not allow it, but exporters write it
        return lambda x: x.op(_LOGICAL[node.op_type], *node.inputs[1:])
    if kind is None:
        return None

    def write(x: Term) -> Term:
        working = _T.INT32 if kind.bitwidth < _T.INT32.bitwidth or kind is _T.INT32 else _T.INT64
        a = x.cast(working)
        if node.op_type == "BitwiseNot":
            return (-1 - a).cast(kind)
        b = x.like(nodes.required(node, 1)).cast(working)
        both = _common_bits(a, b, node, kind)
        if node.op_type == "BitwiseAnd":
            return both.cast(kind)
        return ((a if node.op_type == "BitwiseOr" else a - both) + (b - both)).cast(kind)

    return write


def _common_bits(a: Term, b: Term, node: ir.Node, kind: ir.DataType) -> Term:
    """`a & b`, in a signed type that is at least as wide as `kind`."""
    width = min(kind.bitwidth, a.dtype.bitwidth)

    def low_bits(term: Term, count: int) -> Term:
        if count < a.dtype.bitwidth - 1:
            return term.op("Mod", 1 << count)
        return term if count == a.dtype.bitwidth else term - (term < 0).cast(a.dtype) * int(a.dtype.min)

    def bits(term: Term, start: int, stop: int) -> Term:
        return low_bits(term, stop) - low_bits(term, start) if start else low_bits(term, stop)

    for variable, other, operand in ((a, b, node.inputs[1]), (b, a, node.inputs[0])):
        if (cast := nodes.source(operand, "Cast")) is not None and values.dtype(cast.inputs[0]) is _T.BOOL:
            return low_bits(variable, 1) * other
        if (mask := values.scalar(operand)) is not None:
            digits = f"{int(mask) % (1 << width):b}"[::-1]
            return sum((bits(variable, *run.span()) for run in re.finditer("1+", digits)), variable * (other * 0))
    # A product, since Min gets bit 31 of an int64 wrong on ONNX Runtime 1.22. The sign bit is worth a negative number.
    worths = (int(a.dtype.min) if n == a.dtype.bitwidth - 1 else 1 << n for n in range(width))
    common = (bits(a, n, n + 1) / worth * bits(b, n, n + 1) for n, worth in enumerate(worths))
    return functools.reduce(operator.add, common)


def _remainder(node: ir.Node) -> Writer | None:
    """Of integers. Without `fmod` the result has the sign of the divisor."""
    kind = values.dtype(node.inputs[0])
    if kind not in (_T.INT32, _T.INT64):
        return _as_int32(node)

    def write(x: Term) -> Term:
        divisor = x.like(nodes.required(node, 1))
        rest = x - x / divisor * divisor
        if nodes.attribute(node, "fmod"):
            return rest
        return rest + divisor * (((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))).cast(x.dtype)

    return write


def _round(_: ir.Node) -> Writer:
    """Halves go to the even neighbour."""

    def write(x: Term) -> Term:
        low = x.op("Floor")
        is_odd = low - (low / 2).op("Floor") * 2 > 0
        rest = x - low
        return low + ((rest > 0.5) | (~(rest < 0.5) & is_odd)).cast(x.dtype)

    return write


def _is_infinite(node: ir.Node) -> Writer:
    def write(x: Term) -> Term:
        largest = float(x.dtype.max)
        above = x > (largest if nodes.attribute(node, "detect_positive", 1) else np.inf)
        return above | (x < (-largest if nodes.attribute(node, "detect_negative", 1) else -np.inf))

    return write


def _clip(node: ir.Node) -> Writer | None:
    """The old op has its bounds as float32 attributes."""
    kind = values.dtype(node.inputs[0])
    if kind not in families.FLOATS or (kind is not _T.DOUBLE and parameters.clip_bounds(node) is not None):
        return None

    def write(x: Term) -> Term:
        for op, bound in zip(("Max", "Min"), node.inputs[1:]):
            x = x if bound is None else x.op(op, bound)
        return x

    return write


def _by_way_of(kind: ir.DataType, node: ir.Node) -> Writer:
    """The op on another type, which holds every value of its inputs."""

    def write(x: Term) -> Term:
        inputs = [x.like(v).cast(kind).value if v and values.dtype(v) is x.dtype else v for v in node.inputs]
        result = x.like(x.editor.copy(node, inputs).outputs[0])
        return result.cast(x.dtype) if values.dtype(node.outputs[0]) is x.dtype else result

    return write


def _is_short(node: ir.Node) -> bool:
    kind = values.dtype(node.inputs[0])
    return kind is not None and (kind is _T.BOOL or (kind.is_integer() and kind.bitwidth < _T.INT32.bitwidth))


def _as_int32(node: ir.Node) -> Writer | None:
    return _by_way_of(_T.INT32, node) if _is_short(node) else None


def _as_float(node: ir.Node) -> Writer | None:
    return _by_way_of(_T.FLOAT, node) if _is_short(node) else None


def _integer_extremes(node: ir.Node) -> Writer | None:
    """Min, Max, Clip and Relu."""

    def write(x: Term) -> Term:
        if node.op_type == "Relu":
            return x.where(x > 0, 0)
        for position, other in enumerate(node.inputs[1:], 1):
            is_floor = node.op_type == "Max" or (node.op_type == "Clip" and position == 1)
            x = x if other is None else x.where(x > other if is_floor else x < other, other)
        return x

    return write if values.dtype(node.inputs[0]) in (_T.INT32, _T.INT64) else _as_int32(node)


def _equal(node: ir.Node) -> Writer | None:
    def write(x: Term) -> Term:
        other = x.like(nodes.required(node, 1))
        return ~((x < other) | (x > other) | x.op("IsNaN") | other.op("IsNaN"))

    return write if values.dtype(node.inputs[0]) in families.FLOATS else _as_int32(node)


def _mixed_power(node: ir.Node) -> Writer | None:
    if values.dtype(node.inputs[0]) not in families.FLOATS:
        return None
    return lambda x: x.op("Pow", x.like(nodes.required(node, 1)).cast(x.dtype))


FEATURES = (
    Feature({"IsInf"}, since.IS_INF, _is_infinite),
    Feature({"Mod"}, since.MOD, _remainder),
    Feature({"Clip"}, since.CLIP_INPUTS, _clip),
    Feature({"Round"}, since.ROUND, _round),
    Feature({"Einsum"}, since.EINSUM, _einsum),
    Feature({"LayerNormalization"}, since.LAYER_NORM, _layer_norm),
    Feature(_LOGICAL, since.BITWISE, _bitwise),
    Feature({"GroupNormalization"}, since.GROUP_NORM, _group_norm),
    Feature({"GroupNormalization"}, since.GROUP_NORM_BY_CHANNEL, _group_norm),
)
# For a node whose op took its element type only later.
FOR_TYPES: dict[str, Expansion] = {
    **dict.fromkeys(("Min", "Max", "Clip", "Relu"), _integer_extremes),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "ReduceMax", "ReduceMin"), _as_int32),
    "Equal": _equal,
    "Pad": _as_float,
    "Pow": _mixed_power,
}
