"""The vertices of the cut, which can change sides: ops, and the values that cross into and out of subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, cast

import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
from onnxfit.layout.forms import Change, Form
from onnxfit.layout.transforms import Transform
from onnxfit.ops import loops, permutations
from onnxfit.ops.permutations import Perm
from onnxfit.qdq import quantization, weights
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context
from onnxfit.shapes import infer

_MAX_COPIED_WEIGHT_BYTES = 1 << 20


class Place(NamedTuple):
    """A value as one graph sees it. A subgraph has its own place for each value that it captures."""

    value: ir.Value
    graph: ir.Graph


@dataclass(frozen=True)
class Read:
    node: ir.Node
    index: int


@dataclass(frozen=True)
class Returned:
    graph: ir.Graph
    index: int


@dataclass(frozen=True)
class Captured:
    inner: Place


@dataclass(frozen=True)
class Written:
    place: Place


Site = Read | Returned | Captured | Written


class Demand(NamedTuple, Generic[Change]):
    """How a value has to change for a vertex to flip."""

    place: Place
    change: Change


@dataclass(frozen=True)
class Vertex(Generic[Change]):
    """An op or a crossing. `flip` writes its other form, correct by itself between transforms, and returns those."""

    key: Hashable
    graph: ir.Graph
    ports: Mapping[Site, Demand[Change]]
    flip: Callable[[Editor], list[ir.Value]]
    cost: float = 0


class Vertices(Generic[Change]):
    """Finds the vertex at a site of a model."""

    def __init__(self, transform: Transform[Change], context: Context) -> None:
        self.transform = transform
        self.context = context
        self._owner = {body: node for node in nodes.walk(context.model.graph) for body in nodes.bodies(node)}

    def runs(self, graph: ir.Graph) -> int:
        """How often the graph runs for one run of the model."""
        if (owner := self._owner.get(graph)) is None or owner.graph is None:
            return 1
        return infer.nominal_trips(owner) * self.runs(owner.graph)

    def at(self, site: Site, change: Change) -> Vertex[Change] | None:
        if isinstance(site, Read) and not nodes.bodies(site.node):
            return self._op(site.node, site.index, change)
        if isinstance(site, Written) and site.place.value.graph is site.place.graph:
            producer = site.place.value.producer()
            if producer is not None and not nodes.bodies(producer):
                return self._op(producer, None, change)
        if not self.transform.crosses_subgraphs:
            return None
        crossings = _Crossings(cast("Transform[Perm]", self.transform), self._owner)
        return cast("Vertex[Change] | None", crossings.at(site, cast("Perm", change)))

    def _op(self, node: ir.Node, index: int | None, change: Change) -> Vertex[Change] | None:
        graph = node.graph
        form = self.transform.form(node, index, change, self.context)
        if form is None or graph is None:
            return None
        ports: dict[Site, Demand[Change]] = {}
        for position, wanted in form.reads.items():
            value = nodes.required(node, position)
            if not weights.is_rearrangeable(value):
                if _enters_a_device(value, node):
                    return None
                ports[Read(node, position)] = Demand(Place(value, graph), wanted)
            elif weights.is_shared(value) and values.nominal_bytes(weights.stored(value)) > _MAX_COPIED_WEIGHT_BYTES:
                return None
        for position, wanted in form.writes.items():
            place = Place(node.outputs[position], graph)
            ports[Written(place)] = Demand(place, wanted)
        return Vertex(node, graph, ports, lambda editor: self._flip(editor, node, form), form.cost)

    def _flip(self, editor: Editor, node: ir.Node, form: Form[Change]) -> list[ir.Value]:
        last = form.replaces or node
        transform = self.transform
        editor.before(last)
        inputs = list(node.inputs)
        for position, change in form.reads.items():
            inputs[position] = transform.make(editor, nodes.required(node, position), change)
        written = form.write(editor, inputs)
        results = [written] if isinstance(written, ir.Value) else list(written)
        made = [value for position in form.reads if (value := inputs[position])] + results
        for position, change in form.writes.items():
            results[position] = transform.make(
                editor, results[position], transform.undoing(change, node.outputs[position])
            )
        editor.replace_node(last, results)
        return made + results


def _enters_a_device(value: ir.Value, reader: ir.Node) -> bool:
    """A transform that moved above such a reader would be shared, and the other devices would wait for its owner."""
    writer = value.producer()
    return tags.DEVICE in reader.metadata_props and (writer is None or tags.part(writer) != tags.part(reader))


def _first_result(owner: ir.Node) -> int:
    """The position, among the outputs of a body, of the first one that its node writes."""
    return loops.FIRST_OUTPUT if nodes.op(owner) == "Loop" else 0


class _Crossings:
    """Captured values, carried values, scan outputs and branch results change layout with their bodies."""

    def __init__(self, transform: Transform[Perm], owner: Mapping[ir.Graph, ir.Node]) -> None:
        self._make = transform.make
        self._owner = owner

    def at(self, site: Site, perm: Perm) -> Vertex[Perm] | None:
        if isinstance(site, Captured):
            return self._capture(site.inner, perm)
        if isinstance(site, Read):
            return (
                self._result(site.node, site.index - loops.FIRST_INPUT, perm) if nodes.op(site.node) == "Loop" else None
            )
        if isinstance(site, Returned):
            owner = self._owner.get(site.graph)
            if owner is None:
                return None
            return self._result(owner, site.index - _first_result(owner), perm, from_inside=True)
        value, graph = site.place
        if value.graph is not graph:
            return self._capture(site.place, perm)
        if (producer := value.producer()) is not None:
            return self._result(producer, producer.outputs.index(value), perm)
        owner = self._owner.get(graph)
        if owner is None or nodes.op(owner) != "Loop" or not value.is_graph_input():
            return None
        return self._result(owner, graph.inputs.index(value) - loops.FIRST_INPUT, perm)

    def _capture(self, inner: Place, perm: Perm) -> Vertex[Perm] | None:
        value = inner.value
        home = value.graph
        if home is None or quantization.dq_of(value) or self._saves_memory(inner.graph, home):
            return None

        def flip(editor: Editor) -> list[ir.Value]:
            uses = [use for use in value.uses() if use.node.graph is inner.graph]
            outside = self._make(editor.after(value, home), value, perm)
            inside = self._make(editor.after(outside, inner.graph), outside, permutations.inverse(perm))
            for reader, index in uses:
                editor.set_input(reader, index, inside)
            return [outside, inside]

        ports: dict[Site, Demand[Perm]] = {
            Captured(inner): Demand(Place(value, home), perm),
            Written(inner): Demand(inner, perm),
        }
        return Vertex(inner, home, ports, flip)

    def _saves_memory(self, graph: ir.Graph | None, home: ir.Graph) -> bool:
        """Whether a Loop of a split lies between the two. Outside it, a Transpose would write its tensor whole."""
        while graph is not None and graph is not home:
            owner = self._owner[graph]
            if tags.LOOP in owner.metadata_props:
                return True
            graph = owner.graph
        return False

    def _result(self, node: ir.Node, slot: int, perm: Perm, from_inside: bool = False) -> Vertex[Perm] | None:
        graph = node.graph
        is_loop = nodes.op(node) == "Loop"
        if slot < 0 or graph is None or nodes.op(node) not in ("Loop", "If") or not infer.is_sound(node):
            return None
        carried = is_loop and slot < loops.carried_count(node)
        inner = perm
        outer = perm
        if is_loop and not carried:  # a scan output gains a first axis, which has to stay first
            outer = permutations.with_axes(perm, [0]) if from_inside else perm
            inner = permutations.without(outer, [0])
            if outer[0] != 0:
                return None
        result = node.outputs[slot]
        position = _first_result(node) + slot
        start = loops.FIRST_INPUT + slot
        ports: dict[Site, Demand[Perm]] = {Written(Place(result, graph)): Demand(Place(result, graph), outer)}
        for body in nodes.bodies(node):
            ports[Returned(body, position)] = Demand(Place(body.outputs[position], body), inner)
            if carried:
                state = Place(body.inputs[start], body)
                ports[Written(state)] = Demand(state, inner)
                ports[Read(node, start)] = Demand(Place(nodes.required(node, start), graph), outer)
        if not result.name or any(values.rank(place.value) != len(change) for place, change in ports.values()):
            return None

        def flip(editor: Editor) -> list[ir.Value]:
            made = []
            for body in nodes.bodies(node):
                made.append(self._make(editor.at_end(body), body.outputs[position], inner))
                editor.set_output(body, position, made[-1])
                if carried:
                    made.append(self._make(editor.before(node), nodes.required(node, start), outer))
                    editor.set_input(node, start, made[-1])
                    made.append(self._arrives_transposed(editor, body.inputs[start], body, inner))
            editor.stale.add(node)
            return [*made, self._arrives_transposed(editor, result, graph, outer)]

        return Vertex((node, slot), graph, ports, flip)

    def _arrives_transposed(self, editor: Editor, value: ir.Value, graph: ir.Graph, perm: Perm) -> ir.Value:
        before = values.dims(value)
        known = None if before is None else permutations.permuted(before, perm)
        return editor.reinterpret(
            value, known, lambda v: self._make(editor.after(v, graph), v, permutations.inverse(perm))
        )
