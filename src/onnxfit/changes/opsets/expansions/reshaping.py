"""Expansions of the ops that change a shape, or work along an axis."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.changes.opsets.expansions.features import Feature, Writer
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters, permutations, since
from onnxfit.rewrite import build
from onnxfit.rewrite.terms import Term
from onnxfit.shapes import rules

_INT64 = ir.DataType.INT64


def _shape(node: ir.Node) -> Writer | None:
    if not node.attributes:
        return None
    span = parameters.Span(nodes.attribute(node, "start", 0), nodes.attribute(node, "end", parameters.TO_THE_END))
    return lambda x: x.shape().slice({0: span})


def _softmax(node: ir.Node) -> Writer | None:
    """The old op takes in all the axes from its own on."""
    known = values.dims(node.inputs[0])
    axis = parameters.axis_of(node, -1)
    if nodes.attribute(node, "axis", -1) == -1 or (known and axis is not None and set(known[axis + 1 :]) <= {1}):
        return None

    def along_last(x: Term, perm: permutations.Perm) -> Term:
        return x.transpose(perm).op(node.op_type, axis=-1).transpose(permutations.inverse(perm))

    if known is not None and axis is not None:
        return lambda x: along_last(x, (*(other for other in range(len(known)) if other != axis), axis))

    def of_any_rank(x: Term) -> Term:
        stated = nodes.attribute(node, "axis")
        shape = x.shape()
        three_axes = shape.like([0]).concat(shape.gather([stated]), [-1])
        return along_last(x.op("Flatten", axis=stated).op("Reshape", three_axes), (0, 2, 1)).op("Reshape", shape)

    return of_any_rank


def _parts(x: Term, node: ir.Node, borders: Sequence[Term]) -> list[Term]:
    axes = x.editor.integers([nodes.attribute(node, "axis", 0)])
    return [x.op("Slice", start, end, axes) for start, end in itertools.pairwise(borders)]


def _uneven_split(node: ir.Node) -> Writer | None:
    sizes = rules.split_sizes(node)
    if "num_outputs" not in node.attributes or (sizes is not None and None not in sizes and len(set(sizes)) == 1):
        return None
    count = len(node.outputs)

    def write(x: Term) -> list[Term]:
        each = (x.shape().gather([nodes.attribute(node, "axis", 0)]) + (count - 1)) / count
        return _parts(x, node, [each * index for index in range(count + 1)])

    return write


def _computed_split(node: ir.Node) -> Writer | None:
    sizes = nodes.operand(node, 1)
    if sizes is None or values.is_constant(sizes):
        return None

    def write(x: Term) -> list[Term]:
        borders = [x.like(x.editor.integers([0]))]
        for index in range(len(node.outputs)):
            borders.append(borders[-1] + x.like(sizes).gather([index]))
        return _parts(x, node, borders)

    return write


def on_every_axis(given: Term, others: Term, places: Sequence[int], count: int) -> Term:
    """A vector of `count` elements that has `given` at `places`, and those of `others` elsewhere."""
    return others.concat(given).gather([count + places.index(n) if n in places else n for n in range(count)])


def _pad_axes(node: ir.Node) -> Writer | None:
    axes = parameters.listed(node, "axes", 3)
    rank = values.rank(node.inputs[0])
    if not axes or rank is None:
        return None
    places = [side + axis for side in (0, rank) for axis in parameters.positive(axes, rank)]

    def write(x: Term) -> Sequence[ir.Value]:
        given = x.like(nodes.required(node, 1))
        pads = on_every_axis(given, given.like([0] * 2 * rank), places, 2 * rank)
        return x.editor.copy(node, [x.value, pads.value, node.inputs[2]]).outputs

    return write


def _allow_zero(node: ir.Node) -> Writer | None:
    """Without `allowzero`, a 0 in the target copies the input's length on that axis, and a -1 fails beside a 0."""
    if not nodes.attribute(node, "allowzero"):
        return None
    before = values.dims(node.inputs[0])
    after = values.dims(node.outputs[0])
    if (shape := values.static_shape(node.outputs[0])) is not None and 0 in shape:
        return lambda x: x.like(np.zeros(shape))
    if after is not None and before != after and build.can_reshape(before, after):
        return lambda x: x.reshape(after)
    asked = rules.shape_operand(node.inputs[1])
    is_open = asked is None or any(length is None or not symbolic.never_negative(length) for length in asked)

    def write(x: Term) -> Term:
        target = x.like(nodes.required(node, 1))
        if is_open:
            target = _solved(target, x, asked, after)
        if before is not None and after is not None and _copies_only_zeros(before, after):
            return x.op("Reshape", target)
        # An empty tensor goes into a last axis of its own, so that Expand can make the right axes empty too.
        roomy = x.op("Reshape", (target + _is(target, 0)).concat([-1]))
        return roomy.op("Expand", target.concat([1])).op("Reshape", target)

    return write


def _is(numbers: Term, number: int) -> Term:
    return numbers.op("Equal", number).cast(_INT64)


def _copies_only_zeros(before: symbolic.Dims, after: symbolic.Dims) -> bool:
    """Whether the input is empty on each axis on which the result is."""
    return all(
        symbolic.never_zero(length) or (axis < len(before) and symbolic.quotient(before[axis], length) is not None)
        for axis, length in enumerate(after)
    )


def _solved(target: Term, x: Term, asked: rules.Partial, after: symbolic.Dims | None) -> Term:
    """With a length in the place of its -1. Beside a 0, ONNX Runtime finds that from the lengths that are not 0."""
    if asked is not None and after is not None and -1 in asked and isinstance(length := after[asked.index(-1)], int):
        return target + [length + 1 if other == -1 else 0 for other in asked]
    shape = x.shape()
    total = (shape + _is(shape, 0) * _is(target.op("ReduceProd"), 0)).op("ReduceProd")
    others = (target + _is(target, 0) + _is(target, -1) * 2).op("ReduceProd")
    return target + _is(target, -1) * (total / others + 1)


def _depth_to_space(node: ir.Node) -> Writer | None:
    """The old op has only the order DCR, which differs from CRD by a shuffle of the channels."""
    known = values.dims(node.inputs[0])
    if nodes.attribute(node, "mode") != "CRD" or known is None or not isinstance(channels := known[1], int):
        return None
    size = nodes.attribute(node, "blocksize")
    order = np.arange(channels).reshape(-1, size * size).T.ravel().tolist()
    return lambda x: x.gather(order, axis=1).op("DepthToSpace", blocksize=size)


FEATURES = (
    Feature({"DepthToSpace"}, since.DEPTH_TO_SPACE_MODES, _depth_to_space),
    Feature(families.SOFTMAX, since.SOFTMAX_ON_ONE_AXIS, _softmax),
    Feature({"Split"}, since.SPLIT_INPUT, _computed_split),
    Feature({"Reshape"}, since.ALLOW_ZERO, _allow_zero),
    Feature({"Shape"}, since.SHAPE_BOUNDS, _shape),
    Feature({"Pad"}, since.PAD_AND_RESIZE_AXES, _pad_axes),
    Feature({"Split"}, since.SPLIT_COUNT, _uneven_split),
)
