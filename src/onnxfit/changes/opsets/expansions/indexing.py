"""Expansions of the ops that count, pick and scatter elements."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfit.changes.opsets.expansions.features import Feature, Writer
from onnxfit.graph import nodes, tensors, values
from onnxfit.ops import families, parameters, since
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import bodies, formulas
from onnxfit.rewrite.terms import Term

_INT64 = ir.DataType.INT64
_COMBINERS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
# The elements of the mask that compares every update with every place. Past this, a Loop needs less memory.
_LARGEST_MASK = 1 << 22


def from_front(indices: Term, length: Term) -> Term:
    """Negative indices count from the end."""
    indices = indices.cast(_INT64)
    return indices + (indices < 0).cast(_INT64) * length


def _triangle(node: ir.Node) -> Writer | None:
    if values.dtype(node.inputs[0]) in (None, ir.DataType.STRING):
        return None
    return lambda x: formulas.triangle(node, x.shape().gather(-2), x.shape().gather(-1))


def _range(node: ir.Node) -> Writer | None:
    """The places of the ones in a vector of ones are 0, 1 and so on."""
    if (kind := values.dtype(node.inputs[0])) is None:
        return None

    def write(start: Term) -> Term:
        limit, step = (start.like(nodes.required(node, index)) for index in (1, 2))
        if kind in families.FLOATS:
            count = ((limit - start) / step).op("Ceil").cast(_INT64)
        else:
            count = ((limit - start + step - step.op("Sign")) / step).cast(_INT64)
        one = tensors.as_tensor(np.ones(1, np.float32))
        ones = count.op("Max", 0).op("Reshape", [1]).op("ConstantOfShape", value=one)
        return ones.op("NonZero").squeeze([0]).cast(kind) * step + start

    return write


def _slice(node: ir.Node) -> Writer | None:
    """The old op has constant bounds, and no steps."""
    axes = parameters.slice_axes(node)
    steps = parameters.listed(node, "steps", 4)
    if axes is None or steps is None or (set(steps) <= {1} and parameters.slice_spans(node) is not None):
        return None

    def write(x: Term) -> Term:
        starts, ends = (x.like(nodes.required(node, index)) for index in (1, 2))
        shape = x.shape()
        for index, (axis, step) in enumerate(zip(axes, steps or [1] * len(axes))):
            length = shape.gather(axis)
            last = length if step > 0 else length - 1
            start = from_front(starts.gather(index), length).op("Max", 0).op("Min", last)
            end = from_front(ends.gather(index), length).op("Max", 0 if step > 0 else -1).op("Min", last)
            x = x.op("Gather", start.op("Range", end, step), axis=axis)
        return x

    return write


def _gather_elements(node: ir.Node) -> Writer | None:
    """As one Gather from the flattened data."""
    rank = values.rank(node.inputs[0])
    if rank is None or (along := parameters.axis_of(node)) is None:
        return None

    def write(x: Term) -> Term:
        indices = x.like(nodes.required(node, 1))
        shape = x.shape()
        flat = shape.like(0)
        for axis in range(rank):
            if axis == along:
                own = from_front(indices, shape.gather(axis))
            else:
                own = formulas.positions(indices.shape().gather(axis)).unsqueeze(range(1, rank - axis))
            flat = flat * shape.gather(axis) + own if axis else own
        return x.op("Reshape", shape.like([-1])).op("Gather", flat)

    return write


def _cumulative_sum(node: ir.Node) -> Writer | None:
    """Each round adds the elements that lie twice as far back as in the last."""
    known = values.dims(node.inputs[0])
    stated = values.scalar(node.inputs[1])
    if known is None or stated is None or nodes.attribute(node, "exclusive"):
        return None
    axis = int(stated) % len(known)
    if not isinstance(length := known[axis], int):
        return None

    def write(x: Term) -> Term:
        for distance in (1 << power for power in range(max(length - 1, 0).bit_length())):
            sums = x.slice({axis: Span(distance, length)}) + x.slice({axis: Span(0, length - distance)})
            if nodes.attribute(node, "reverse"):
                x = sums.concat(x.slice({axis: Span(length - distance, length)}), axis=axis)
            else:
                x = x.slice({axis: Span(0, distance)}).concat(sums, axis=axis)
        return x

    return write


def _reducing_scatter(reductions: tuple[str, ...], node: ir.Node) -> Writer | None:
    """Several updates may go to one place, so they are summed by a mask or made one after the other."""
    reduction = nodes.attribute(node, "reduction")
    axis = parameters.axis_of(node)
    if reduction not in reductions or axis is None or values.rank(node.inputs[1]) is None:
        return None
    data, indices = (values.static_shape(value) for value in node.inputs[:2])
    if node.op_type == "ScatterElements" and reduction == "add" and data and indices:
        spans_data = all(a == b for other, (a, b) in enumerate(zip(data, indices)) if other != axis)
        if spans_data and math.prod(indices) * data[axis] <= _LARGEST_MASK:
            return lambda x: _added_by_mask(x, node, axis)
    return lambda x: _scattered_in_turn(x, node, axis, _COMBINERS[reduction])


def _added_by_mask(x: Term, node: ir.Node, axis: int) -> Term:
    indices, updates = (x.like(nodes.required(node, index)).unsqueeze([axis]) for index in (1, 2))
    length = x.shape().gather(axis)
    places = formulas.positions(length).unsqueeze(range(1, len(values.known_dims(x.value)) + 1 - axis))
    return x + updates.where(from_front(indices, length).op("Equal", places), 0).reduce("ReduceSum", [axis + 1], 0)


def _scattered_in_turn(x: Term, node: ir.Node, axis: int, combiner: str) -> Term:
    """One step makes the updates of one index along `axis`, which cannot meet."""
    indices, updates = (x.like(nodes.required(node, index)) for index in (1, 2))
    gather, attributes = "GatherElements", {"axis": axis}
    if node.op_type == "ScatterND":
        gather, attributes = "GatherND", {}
        rows = len(values.known_dims(indices.value)) - 1
        indices, updates = (term.op("Flatten", axis=rows) for term in (indices, updates))

    def step(state: Term, number: Term) -> Term:
        places, new = (term.op("Gather", number.unsqueeze([0]), axis=axis) for term in (indices, updates))
        old = state.op(gather, places, **attributes)
        new = new if attributes else new.op("Reshape", old.shape())
        return state.op(node.op_type, places, old.op(combiner, new), **attributes)

    return _repeated(x, indices.shape().gather(axis), step)


def _repeated(start: Term, count: Term, step: Callable[[Term, Term], Term]) -> Term:
    """A Loop that gives `step` its last result and the number of the round."""
    editor = start.editor
    with editor.keeping_cursor():
        body = bodies.new_loop_body(editor, "each_update")
        state = editor.add_input(body, "scattered", start.value.type, values.dims(start.value))
        editor.add_output(body, step(start.like(state), start.like(body.inputs[0])).value)
    return start.like(bodies.loop(editor, body, count.value, [start.value]).carried[0])


def _smallest(node: ir.Node) -> Writer | None:
    """The old TopK finds only the largest."""
    if nodes.attribute(node, "largest", 1) or values.dtype(node.inputs[0]) not in families.FLOATS:
        return None

    def write(x: Term) -> list[Term | ir.Value]:
        found, places = x.editor.copy(node, [(-x).value, node.inputs[1]], largest=None).outputs
        return [-x.like(found), places]

    return write


_SCATTERS = {"ScatterElements", "ScatterND"}
FEATURES = (
    Feature({"Slice"}, since.SLICE_INPUTS, _slice),
    Feature({"CumSum"}, since.CUMULATIVE_SUM, _cumulative_sum),
    Feature({"GatherElements"}, since.GATHER_AND_SCATTER_ELEMENTS, _gather_elements),
    Feature({"Range"}, since.RANGE, _range),
    Feature({"TopK"}, since.TOP_K_OF_SMALLEST, _smallest),
    Feature({"Trilu"}, since.TRILU, _triangle),
    Feature(_SCATTERS, since.SCATTER_ADD_MUL, lambda node: _reducing_scatter(("add", "mul"), node)),
    Feature(_SCATTERS, since.SCATTER_MIN_MAX, lambda node: _reducing_scatter(("min", "max"), node)),
)
