"""Patterns for the parts of a normalization over the last axis, as exporters spell them."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.rewrite.matching import OneOf, Op, Pattern, Scalar


def _keeps_axes(node: ir.Node) -> bool:
    return bool(nodes.attribute(node, "keepdims", 1))


def _is_over_last_axis(node: ir.Node) -> bool:
    known = values.dims(node.inputs[0])
    if not known or not isinstance(known[-1], int):
        return False
    return parameters.reduced_axes(node) == [len(known) - 1] and _keeps_axes(node)


def mean(x: Pattern | str, *, shared: bool = False, any_axes: bool = False) -> Pattern:
    """The mean over the last axis, or any. tf2onnx writes that over the last of three axes as a pool."""
    spellings = ("ReduceMean", "GlobalAveragePool")
    where = _keeps_axes if any_axes else _is_over_last_axis
    return OneOf(*(Op(op, x, ..., where=where, shared=shared) for op in spellings))


def square(name: str) -> Pattern:
    return OneOf(Op("Pow", name, 2), Op("Mul", name, name))


def root(mean_square: Pattern) -> Pattern:
    return Op("Sqrt", Op("Add", mean_square, Scalar().named("epsilon"))).named("root")


def inverse(x: Pattern) -> Pattern:
    return OneOf(Op("Reciprocal", x), Op("Div", 1, x))


RMS = root(mean(square("x")))
OVER_RMS = OneOf(Op("Div", "x", RMS), Op("Mul", "x", inverse(RMS)))


def normalized_length(node: ir.Node) -> int | None:
    """The length of the rows, if the node divides each by its root mean square."""
    found = OVER_RMS.match(node) if nodes.op(node) in ("Div", "Mul") else None
    if found is None or not found.number("epsilon") > 0:
        return None
    return values.nominal_shape(found["x"])[-1]
