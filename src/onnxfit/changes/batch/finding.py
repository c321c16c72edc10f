"""Finds the batch axis of each input, and the one size that a graph holds although it declares any."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from onnxfit.errors import UnmetError
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Axis, Dim, Kind
from onnxfit.ops import families, parameters
from onnxfit.shapes import axes

_RECURRENT = ("LSTM", "GRU", "RNN")
_NEVER_BROADCAST = ("Concat", "GridSample", *_RECURRENT)


def leading(model: ir.Model) -> tuple[ir.Value, int]:
    """The first input with more than one axis, and its batch axis: one that is named so, or else the first."""
    inputs = [value for value in nodes.fed_inputs(model.graph) if values.dims(value)]
    if not inputs:
        raise UnmetError("no input has an axis that could be the batch")
    first = next((value for value in inputs if len(values.known_dims(value)) > 1), inputs[0])
    known = values.known_dims(first)
    named = [axis for axis, name in enumerate(_names(first)) if "batch" in name.lower()]
    recurrent = (node for node in model.graph if nodes.op(node) in _RECURRENT and not nodes.attribute(node, "layout"))
    is_time = any((values.dims(node.inputs[0]) or ())[:2] == known[:2] for node in recurrent)
    return first, named[0] if named else int(is_time and known[0] != 1 and known[0] != known[1])


def fixed_axes(model: ir.Model, exported: int) -> dict[ir.Value, int]:
    """The inputs that have this length on one of their first two axes."""
    shapes = {value: values.dims(value) or () for value in nodes.fed_inputs(model.graph)}
    return {value: known.index(exported) for value, known in shapes.items() if exported in known[:2]}


def dynamic_axes(model: ir.Model) -> dict[ir.Value, int]:
    """The axes that have the batch's name, are named a batch, or run in step with the batch in some node."""
    first, position = leading(model)
    name = _names(first)[position]
    is_telling = bool(name) and _names(first).count(name) == 1  # some exporters call every length "?"
    in_step = _in_step_with(model.graph, values.known_dims(first)[position])
    found = {first: position}
    for value in nodes.fed_inputs(model.graph):
        for axis, (own, length) in enumerate(zip(_names(value), values.dims(value) or ())):
            if (is_telling and own == name) or length in in_step or (axis == 0 and "batch" in own.lower()):
                found.setdefault(value, axis)
    return found


def _names(value: ir.Value) -> list[str]:
    return ["" if isinstance(dim, int) else dim.value or "" for dim in value.shape or ()]


def _in_step_with(graph: ir.Graph, batch: Dim) -> set[Dim]:
    groups = {
        frozenset(member for length in lengths for member in _broadcast_from(length) if not isinstance(member, int))
        for node in graph
        for lengths in _lengths_in_step(node)
    }
    reached = {batch}
    while joining := [group for group in groups if group & reached and not group <= reached]:
        reached = reached.union(*joining)
    return reached


def _lengths_in_step(node: ir.Node) -> Iterator[list[Dim]]:
    """For each axis of the result, the lengths that the inputs have along it."""
    for along in axes.axis_maps(node).values():
        shapes = ((values.known_dims(node.inputs[index]), axis) for index, axis in along.inputs.items())
        yield [known[axis] for known, axis in shapes if -axis <= len(known) and 0 not in known]


def _broadcast_from(length: Dim) -> Collection[Dim]:
    atom = symbolic.atom_of(length)
    return atom.arguments if atom is not None and atom.kind is Kind.BROADCAST else [length]


def held_size(graph: ir.Graph, inputs: Mapping[ir.Value, int]) -> int | None:
    """The size that the graph's constants hold for a batch that is declared dynamic. None if it takes any."""
    one = {Axis(values.name(value), axis): 1 for value, axis in inputs.items()}
    sizes = [size for node in graph for size in _sizes_demanded(node, one)]
    suspects = [node.outputs[0] for node in graph if _may_lose_samples(node, one)]
    if any(value.is_graph_output() and _lacks_batch(value, one) for value in nodes.downstream(suspects)):
        sizes.append(1)
    return max(sizes, default=None)


def _varies(length: Dim, one: Mapping[Axis, int]) -> bool:
    return symbolic.substitute(length, one) != length


def _is_batch(length: Dim, one: Mapping[Axis, int]) -> bool:
    return length != 1 and symbolic.substitute(length, one) == 1


def _sizes_demanded(node: ir.Node, one: Mapping[Axis, int]) -> Iterator[int]:
    """Where a length that follows the batch meets one that does not."""
    op = nodes.op(node)
    before = values.dims(nodes.operand(node, 0))
    after = values.dims(node.outputs[0])
    if before is None or after is None:
        return
    if op in families.RESHAPING:
        given, taken = symbolic.product(before), symbolic.product(after)
        size = symbolic.quotient(taken, symbolic.substitute(given, one))
        if _varies(given, one) and isinstance(size, int) and size:
            yield size
    elif op in families.RESIZE:
        yield from (new for old, new in zip(before, after) if _is_batch(old, one) and isinstance(new, int))
    for lengths in _lengths_in_step(node):
        fixed = [length for length in lengths if isinstance(length, int)]
        if any(_is_batch(length, one) for length in lengths):
            yield from fixed if op in _NEVER_BROADCAST else (1 for length in fixed if length > 1)


def _may_lose_samples(node: ir.Node, one: Mapping[Axis, int]) -> bool:
    """A Reshape to [1, -1] and a Gather of sample 0 run at any batch. Some models undo them later."""
    op = nodes.op(node)
    before = values.dims(nodes.operand(node, 0))
    if not before or not _is_batch(before[0], one):
        return False
    if op == "Gather":
        return parameters.axis_of(node) == 0 and values.integers(node.inputs[1]) == [0]
    if op == "Slice":
        return (parameters.slice_spans(node) or {}).get(0) == parameters.Span(0, 1)
    return op == "Reshape" and (values.dims(node.outputs[0]) or ())[:1] == (1,)


def _lacks_batch(output: ir.Value, one: Mapping[Axis, int]) -> bool:
    known = values.dims(output)
    if known is None or any(map(symbolic.depends_on_data, known)):
        return False
    samples = [symbolic.input_dim(*axis) for axis in one]
    has_own_axis = any(member in samples for length in known for member in _broadcast_from(length))
    return not has_own_axis and not (known and any(symbolic.quotient(known[0], batch) for batch in samples))
