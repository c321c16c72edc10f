"""Works out a function of relative position once for each distance, and looks it up for each pair of tokens.

T5 and DeBERTa take row less column through some twenty ops, logarithms among them, which a band of queries would
repeat in every layer. DeBERTa also needs one result by rows and another by columns, and no band can serve both.
So each result gets row and column numbers of its own.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import families, permutations
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.lengths import Lengths, Sources
from onnxfit.splitting.loops import DYNAMIC_OPSET
from onnxfit.splitting.rows import RowMap

# A Gather of single elements takes about as long as this many elementwise ops.
_OPS_PER_LOOKUP = 8


class _Ramp(NamedTuple):
    """Consecutive integers along one axis, which is counted from the last."""

    first: Dim
    length: Dim
    axis: int


class _Distances(NamedTuple):
    """The tensor that holds each element of `minuend` less each of `subtrahend`."""

    tensor: ir.Value
    minuend: _Ramp
    subtrahend: _Ramp

    @property
    def lowest(self) -> Dim:
        return self.minuend.first - (self.subtrahend.first + self.subtrahend.length - 1)

    @property
    def how_many(self) -> Dim:
        """With no pairs there is none, so that no op gets a number that it never got."""
        has_pairs = symbolic.minimum(symbolic.minimum(self.minuend.length, self.subtrahend.length), 1)
        return has_pairs * (self.minuend.length + self.subtrahend.length - 1)


class _Function(NamedTuple):
    """The nodes that proposal from the distances to a result, and the axes that the two ramps have there."""

    steps: tuple[ir.Node, ...]
    minuend_axis: int
    subtrahend_axis: int

    @property
    def axes(self) -> tuple[int, int]:
        return self.minuend_axis, self.subtrahend_axis

    @property
    def is_worth_a_table(self) -> bool:
        return sum(nodes.op(step) in families.ELEMENTWISE for step in self.steps) >= _OPS_PER_LOOKUP


def _by_distance(editor: Editor, node: ir.Node, _rows: RowMap, _costs: CostModel) -> bool:
    minuend, subtrahend = (_ramp(value) for value in nodes.present(node))
    if minuend is None or subtrahend is None or minuend.axis == subtrahend.axis or editor.opset < DYNAMIC_OPSET:
        return False
    sources = Sources(editor.model.graph.inputs, editor.opset)
    distances = _Distances(node.outputs[0], minuend, subtrahend)
    if not all(map(sources.give, (distances.lowest, distances.how_many, minuend.length, subtrahend.length))):
        return False
    functions = _functions(distances)
    results = [value for value in functions if _is_read_elsewhere(value, functions)]
    if len(results) < 2 and not any(functions[value].is_worth_a_table for value in results):
        return False
    replacements: dict[ir.Value, ir.Value] = {}
    for value in results:
        assert value.graph is not None
        lengths = Lengths(editor.after(value, value.graph), sources)
        replacements.update([_rewritten(editor, lengths, distances, value, functions[value])])
    for old, new in replacements.items():
        editor.replace(old, new)
    return True


def _long_axes(value: ir.Value) -> dict[int, Dim]:
    """The lengths other than 1, by their axis counted from the last."""
    known = values.dims(value) or ()
    return {axis - len(known): length for axis, length in enumerate(known) if length != 1}


def _ramp(value: ir.Value) -> _Ramp | None:
    axes = _long_axes(value)
    if len(axes) != 1 or values.dtype(value) is not ir.DataType.INT64 or (first := _first_of_ramp(value)) is None:
        return None
    ((axis, length),) = axes.items()
    return _Ramp(first, length, axis)


def _first_of_ramp(value: ir.Value) -> Dim | None:
    """The first element, if each of the others is one more than the one before it."""
    if (stored := values.array(value)) is not None:
        return int(stored.flat[0]) if stored.size and (np.diff(stored.reshape(-1)) == 1).all() else None
    if (node := value.producer()) is None:
        return None
    if nodes.op(node) in families.RESHAPING:
        return _first_of_ramp(nodes.required(node))
    if nodes.op(node) == "Range" and _number(nodes.required(node, 2)) == 1:
        return _number(nodes.required(node))
    if nodes.op(node) == "Add":  # the length of a cache
        ramp, offset = sorted(nodes.present(node), key=lambda operand: _number(operand) is not None)
        if (shift := _number(offset)) is not None and (first := _first_of_ramp(ramp)) is not None:
            return first + shift
    return None


def _number(value: ir.Value) -> Dim | None:
    elements = values.contents(value)
    return elements.item() if elements is not None and elements.size == 1 else None


def _functions(distances: _Distances) -> dict[ir.Value, _Function]:
    """By their results: all the tensors whose elements depend on the distance alone."""
    found = {distances.tensor: _Function((), distances.minuend.axis, distances.subtrahend.axis)}
    assert distances.tensor.graph is not None
    for node in distances.tensor.graph:
        operands = [found[value] for value in nodes.present(node) if value in found]
        if operands and (axes := _axes_after(node, found)) is not None:
            earlier = dict.fromkeys(step for operand in operands for step in operand.steps)
            lengths = dict(zip(axes, (distances.minuend.length, distances.subtrahend.length)))
            if _long_axes(node.outputs[0]) == lengths:
                found[node.outputs[0]] = _Function((*earlier, node), *axes)
    return found


def _axes_after(node: ir.Node, functions: Mapping[ir.Value, _Function]) -> tuple[int, ...] | None:
    """Where the node's result has the minuend's axis and the subtrahend's."""
    op = nodes.op(node)
    placings = {functions[value].axes for value in nodes.present(node) if value in functions}
    if len(placings) != 1:
        return None
    (axes,) = placings
    if op in families.ELEMENTWISE:
        return axes if all(value in functions or _is_uniform(value) for value in nodes.present(node)) else None
    if op == "Transpose" and (perm := permutations.perm_of(node)) is not None:
        return tuple(perm.index(axis % len(perm)) - len(perm) for axis in axes)
    if op in families.RESHAPING and len(after := _long_axes(node.outputs[0])) == len(axes):
        return tuple(sorted(after, reverse=axes[0] > axes[1]))
    return None


def _is_uniform(value: ir.Value) -> bool:
    source = value if (expand := nodes.source(value, "Expand")) is None else nodes.required(expand)
    is_single = values.dims(source) is not None and not _long_axes(source)
    return is_single or nodes.source(value, "ConstantOfShape") is not None


def _is_read_elsewhere(value: ir.Value, functions: Container[ir.Value]) -> bool:
    """A Shape does not count, since it is about to read the model's inputs instead."""
    others = (reader for reader in value.consumers() if reader.outputs[0] not in functions)
    return value.is_graph_output() or any(nodes.op(reader) != "Shape" for reader in others)


def _rewritten(
    editor: Editor, lengths: Lengths, distances: _Distances, result: ir.Value, function: _Function
) -> tuple[ir.Value, ir.Value]:
    """A tensor and its replacement. That is the result, or the embedding of it if nothing else reads it."""
    rank = len(values.known_dims(result))
    lowest = 0 if function.is_worth_a_table else distances.lowest
    # The distances in the result's shape, shifted so that they start at `lowest`.
    minuend = _numbers(editor, lengths, lowest + distances.subtrahend.length - 1, distances.minuend.length)
    subtrahend = _numbers(editor, lengths, 0, distances.subtrahend.length)
    pairs = editor.op("Sub", *map(partial(_along, editor, rank), (minuend, subtrahend), function.axes))
    if not function.is_worth_a_table:
        return result, _applied(editor, function.steps, {distances.tensor: pairs})
    each = _numbers(editor, lengths, distances.lowest, distances.how_many)
    table = _applied(editor, function.steps, {distances.tensor: each})
    reader = values.sole_reader(result)
    if reader is not None and reader.graph is result.graph and _is_embedding(reader):
        return reader.outputs[0], editor.op("Gather", editor.op("Gather", reader.inputs[0], table), pairs)
    return result, editor.op("Gather", table, pairs)


def _is_embedding(node: ir.Node) -> bool:
    return nodes.op(node) == "Gather" and values.is_constant(node.inputs[0]) and not nodes.attribute(node, "axis", 0)


def _numbers(editor: Editor, lengths: Lengths, first: Dim, count: Dim) -> ir.Value:
    return editor.op("Range", *map(lengths.scalar, (first, first + count, 1)))


def _along(editor: Editor, rank: int, vector: ir.Value, axis: int) -> ir.Value:
    return build.unsqueeze(editor, vector, [other for other in range(rank) if other != axis % rank])


def _applied(editor: Editor, steps: Sequence[ir.Node], copies: dict[ir.Value, ir.Value]) -> ir.Value:
    """`copies` starts with the distances, in whatever shape. The steps that only move axes are left out."""
    (latest,) = copies.values()
    for step in steps:
        if nodes.op(step) not in families.ELEMENTWISE:
            latest = copies[nodes.required(step)]
        else:
            copies.update({value: _single(editor, value) for value in nodes.present(step) if value not in copies})
            latest = editor.copy(step, [None if value is None else copies[value] for value in step.inputs]).outputs[0]
        copies[step.outputs[0]] = latest
    return latest


def _single(editor: Editor, uniform: ir.Value) -> ir.Value:
    """One of its elements, with no axes."""
    no_axes = editor.integers([])
    if (fill := nodes.source(uniform, "ConstantOfShape")) is not None:
        return editor.copy(fill, [no_axes]).outputs[0]
    source = uniform if (expand := nodes.source(uniform, "Expand")) is None else nodes.required(expand)
    return editor.op("Reshape", source, no_axes) if values.rank(source) else source


ENABLERS = {"Sub": _by_distance}
