"""Records the type, dims and contents of values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, tags, values
from onnxfit.graph.dims import Axis, Dim
from onnxfit.ops import loops, maps
from onnxfit.ops.index_map import IndexMap
from onnxfit.ops.misfit import MisfitError
from onnxfit.shapes import contents, element_types, fallback, nonempty, rules, sequences, wellformed
from onnxfit.shapes.fallback import Fact
from onnxfit.shapes.rules import Partial

_UNSOUND = "onnxfit.unsound"
_STAND_INS = "onnxfit.stand_ins"
# A Loop's body is inferred until its carried shapes settle, which multiplies with each level of nesting.
_MAX_SETTLING_DEPTH = 3
_STAND_IN_TRIPS = 8
_KEEP_THEIR_AXES = frozenset({"Slice", "Pad", "Tile", "Expand", "Resize", "Upsample", "Split", "TopK", "Compress"})


def assume_lengths(model: ir.Model, lengths: Mapping[Axis, int]) -> None:
    """Gives dynamic axes these stand-ins from the next inference on. They count in costs, never in proofs."""
    model.graph.meta[_STAND_INS] = {**_stand_ins(model.graph), **lengths}


def _stand_ins(graph: ir.Graph | None) -> Mapping[Axis, int]:
    return {} if graph is None else graph.meta.data.get(_STAND_INS, {})


def infer_model(model: ir.Model) -> None:
    _infer_from_inputs(model, {})
    if least := nonempty.least_lengths(model.graph):
        _infer_from_inputs(model, least)


def _infer_from_inputs(model: ir.Model, least: Mapping[Axis, int]) -> None:
    assumed = _stand_ins(model.graph)
    for value in model.graph.inputs:
        shape = fallback.declared(value).shape
        name = values.name(value)
        if shape is None:
            values.record(value, None)
            continue
        axes = (Axis(name, position) for position in range(len(shape)))
        unknowns = (symbolic.input_dim(*axis, assumed.get(axis), least=least.get(axis, 0)) for axis in axes)
        values.record(value, tuple(unknown if d is None else d for d, unknown in zip(shape, unknowns)))
    infer_graph(model.graph)


def infer_graph(graph: ir.Graph, loop_depth: int = 0) -> None:
    for value in graph.initializers.values():
        if values.dims(value) is None and not value.is_graph_input():
            infer_constant(value)
    for node in graph:
        infer_node(node, loop_depth)


def infer_constant(value: ir.Value) -> None:
    assert value.const_value is not None
    values.record(value, tuple(value.const_value.shape.numpy()))
    values.record(value, values.dims(value), contents.of_constant(value))


def is_sound(node: ir.Node) -> bool:
    """False for a node that could not run, such as one in a branch meant for other shapes."""
    return _UNSOUND not in node.meta.data


def infer_node(node: ir.Node, loop_depth: int = 0) -> bool:
    """Updates what is known about the node's outputs, and says whether that changed."""
    if not node.outputs:
        return False
    before = [_summary(value) for value in node.outputs]
    try:
        for value, (kind, shape) in zip(node.outputs, _facts(node, loop_depth), strict=True):
            _record(value, kind, shape, _likeness(node, value) if shape is not None and None in shape else None)
        first = node.outputs[0]
        values.record(first, values.dims(first), contents.of_result(node))
        node.meta.data.pop(_UNSOUND, None)
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        if not isinstance(error, MisfitError) and not wellformed.is_at_fault(node):
            raise  # a bug in the op's rule
        node.meta.data[_UNSOUND] = True
        for value in node.outputs:
            values.record(value, None)
    return before != [_summary(value) for value in node.outputs]


def _summary(value: ir.Value) -> object:
    elements = values.contents(value)
    return values.dtype(value), values.dims(value), None if elements is None else elements.tolist()


def _likeness(node: ir.Node, result: ir.Value) -> Partial:
    """Lengths that stand in for the result's unknown ones.

    They have to move with their axes. Else a tensor would seem to shrink when its layout changes, and the
    layout cut would go on changing it for ever.
    """
    op = nodes.op(node)
    index = node.outputs.index(result)
    if op == "If":
        return values.dims(nodes.bodies(node)[0].outputs[index])
    if op == "Loop":
        (body,) = nodes.bodies(node)
        if index < loops.carried_count(node):
            return values.dims(body.inputs[loops.FIRST_INPUT + index])
        step = values.dims(body.outputs[loops.FIRST_OUTPUT + index])
        return None if step is None else [None, *step]
    if op in _KEEP_THEIR_AXES:
        return values.dims(node.inputs[0])
    return None if node.version else fallback.declared(result).shape


def _record(value: ir.Value, kind: ir.TypeProtocol | None, shape: Partial, like: Partial = None) -> None:
    if kind is not None and not (value.type is not None and value.is_graph_output()):
        value.type = kind
    if shape is None or not isinstance(value.type, ir.TensorType | None):
        values.record(value, None)
        return
    name = values.name(value)
    assumed = _stand_ins(value.graph) if None in shape else {}
    if like is None or len(like) != len(shape):
        like = [None] * len(shape)

    def unknown(axis: int, similar: Dim | None) -> Dim:
        about = None if similar is None else symbolic.nominal(similar)
        return symbolic.unknown_dim(name, axis, assumed.get(Axis(name, axis), about))

    values.record(value, tuple(unknown(axis, like[axis]) if d is None else d for axis, d in enumerate(shape)))


def _facts(node: ir.Node, loop_depth: int) -> Sequence[Fact]:
    op = nodes.op(node)
    if op in rules.RULES or op == "Split":
        element = element_types.element_type(node)
        kind = None if element is None else ir.TensorType(element)
        if op == "Split":
            return [Fact(kind, shape) for shape in rules.split(node)]
        return [Fact(nodes.required(node).type if op == "Identity" else kind, rules.RULES[op](node))]
    described = maps.index_map(node)
    if described is not None and described.gives_lengths and len(described.outputs) == len(node.outputs):
        return _from_index_map(node, described)
    if tags.SHAPE_BARRIER in node.metadata_props:
        return [Fact(nodes.required(node).type, values.dims(node.inputs[0]))]
    if op == "ConcatFromSequence" and (band := sequences.last_appended(nodes.required(node))) is not None:
        loop = nodes.required(node).producer()
        assert loop is not None
        return [Fact(band.type, sequences.joined_dims(node, nominal_trips(loop)))]
    if op == "If":
        return _branches(node, loop_depth)
    if op == "Loop":
        return _loop(node, loop_depth)
    if bodies := nodes.bodies(node):
        for body in bodies:
            for value in body.inputs:
                _record(value, value.type, None)
            infer_graph(body, loop_depth)
        return [Fact(value.type, None) for value in node.outputs]
    return fallback.by_onnx(node) if node.version else fallback.of_unknown_op(node)


def _from_index_map(node: ir.Node, described: IndexMap) -> list[Fact]:
    facts: list[Fact] = []
    for index, labels in enumerate(described.outputs):
        element = described.types.get(index, values.dtype(node.inputs[0]))
        shape = [described.length(node, label) for label in labels]
        facts.append(Fact(None if element is None else ir.TensorType(element), shape))
    return facts


def _common(a: Partial, b: Partial) -> Partial:
    return None if a is None or b is None or len(a) != len(b) else [x if x == y else None for x, y in zip(a, b)]


def _branches(node: ir.Node, loop_depth: int) -> list[Fact]:
    first, second = nodes.bodies(node)
    infer_graph(first, loop_depth)
    infer_graph(second, loop_depth)
    return [Fact(a.type, _common(values.dims(a), values.dims(b))) for a, b in zip(first.outputs, second.outputs)]


def _loop(node: ir.Node, loop_depth: int) -> list[Fact]:
    """Assumes that carried values keep their shapes, and drops each assumption that the body breaks."""
    (body,) = nodes.bodies(node)
    initial = node.inputs[loops.FIRST_INPUT :]
    states = body.inputs[loops.FIRST_INPUT :]
    results = body.outputs[loops.FIRST_OUTPUT :]
    shapes: list[Partial] = [values.dims(v) if loop_depth < _MAX_SETTLING_DEPTH else None for v in initial]
    for value, element in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL)):
        _record(value, ir.TensorType(element), fallback.declared(value).shape)
    _count_steps(body.inputs[0])
    while True:
        for value, start, shape in zip(states, initial, shapes, strict=True):
            _record(value, start.type if start else None, shape, values.dims(start))
        infer_graph(body, loop_depth + 1)
        settled = [_common(shape, values.dims(end)) for shape, end in zip(shapes, results)]
        if settled == [None if shape is None else list(shape) for shape in shapes]:
            break
        shapes = settled
    carried = [Fact(value.type, shape) for value, shape in zip(states, shapes)]
    return carried + _scan_outputs(node, results[len(initial) :])


def _scan_outputs(loop: ir.Node, steps: Sequence[ir.Value]) -> list[Fact]:
    """`steps` are what the body returns for them. Of its dynamic lengths, only those from outside last."""
    outer = {dim for known in map(values.dims, nodes.reads(loop)) if known is not None for dim in known}
    trips = trip_count(loop)
    facts = []
    for value in steps:
        if (known := values.dims(value)) is None or trips == 0:
            facts.append(Fact(value.type, None))
        else:
            facts.append(Fact(value.type, [trips, *(d if isinstance(d, int) or d in outer else None for d in known)]))
    return facts


def _count_steps(step: ir.Value) -> None:
    """A Loop's step is a number that lengths in its body can be computed from."""
    if (shape := values.static_shape(step)) in ((), (1,)):
        number = symbolic.unknown_dim(values.name(step), 0, about=0)
        values.record(step, shape, np.full(shape, number, object))


def trip_count(loop: ir.Node) -> Dim | None:
    """Known only if the condition can never end the Loop early."""
    (body,) = nodes.bodies(loop)
    limit = values.contents(loop.inputs[0])
    start = loop.inputs[1]
    condition = nodes.before_copies(body.outputs[0])
    holds = (start is None or values.scalar(start)) and (condition is body.inputs[1] or values.scalar(condition))
    return limit.item() if holds and limit is not None and symbolic.never_negative(limit.item()) else None


def nominal_trips(node: ir.Node) -> int:
    """How often the node's body runs, for costs."""
    if nodes.op(node) not in ("Loop", "Scan"):
        return 1
    trips = trip_count(node) if nodes.op(node) == "Loop" and is_sound(node) else None
    if trips is None or (symbolic.depends_on_data(trips) and tags.LOOP not in node.metadata_props):
        return _STAND_IN_TRIPS
    return max(symbolic.nominal(trips), 1)
