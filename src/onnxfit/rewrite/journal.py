"""The few primitive changes that every edit is made of, each kept with its inverse."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfit.graph import internals, nodes, values
from onnxfit.graph.dims import Dims


class _Step(NamedTuple):
    do: Callable[[], object]
    undo: Callable[[], object]


class Journal:
    """Makes the changes of one edit, and can take them back."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        # The nodes that came, went or read something else, and the writers of what they read.
        self.touched: dict[ir.Node, None] = {}

    def clear(self) -> None:
        self._steps.clear()
        self.touched.clear()

    def undo(self) -> None:
        for step in reversed(self._steps):
            step.undo()

    @contextmanager
    def undone(self) -> Iterator[None]:
        """A look at the model as it was before the edit."""
        self.undo()
        yield
        for step in self._steps:
            step.do()

    def assign(self, owner: ir.Value | ir.Node, field: str, new: object) -> None:
        write = partial(setattr, owner, field)
        self._make(partial(write, new), partial(write, getattr(owner, field)))

    def record(self, value: ir.Value, known: Dims | None) -> None:
        write = partial(values.record, value)
        self._make(partial(write, known), partial(write, values.dims(value), values.contents(value)))

    def set_entries(self, table: MutableMapping[str, Any], entries: dict[str, Any]) -> None:
        """Replaces all of a table, so that undoing brings back its order too."""
        self._make(partial(_refill, table, entries), partial(_refill, table, dict(table)))

    def set_list(self, ports: MutableSequence[ir.Value], new: Sequence[ir.Value]) -> None:
        """For the inputs or the outputs of a graph."""
        self._touch_writers([*ports, *new])
        write = partial(ports.__setitem__, slice(None))
        self._make(partial(write, list(new)), partial(write, list(ports)))

    def set_item(self, ports: MutableSequence[ir.Value], index: int, new: ir.Value) -> None:
        self._touch_writers([ports[index], new])
        write = partial(ports.__setitem__, index)
        self._make(partial(write, new), partial(write, ports[index]))

    def append(self, ports: MutableSequence[ir.Value], new: ir.Value) -> None:
        self._touch_writers([new])
        self._make(partial(ports.append, new), ports.pop)

    def set_input(self, node: ir.Node, index: int, new: ir.Value | None) -> None:
        self.touched[node] = None
        self._touch_writers([node.inputs[index], new])
        write = partial(node.replace_input_with, index)
        self._make(partial(write, new), partial(write, node.inputs[index]))

    def set_inputs(self, node: ir.Node, new: Sequence[ir.Value | None]) -> None:
        self.touched[node] = None
        self._touch_writers([*node.inputs, *new])
        self._make(partial(_rewire, node, new), partial(_rewire, node, node.inputs))

    def insert(self, node: ir.Node, graph: ir.Graph, before: ir.Node | None) -> None:
        """A node is among the readers of its inputs from when it is created, so undoing cuts it loose."""
        self.touched[node] = None
        self._touch_writers(node.inputs)
        self._steps.append(_Step(partial(_rewire, node, node.inputs), partial(_rewire, node, ())))
        self._make(partial(_place, node, graph, before), partial(graph.remove, node))

    def move(self, node: ir.Node, graph: ir.Graph, before: ir.Node | None) -> None:
        self.remove(node)
        self._make(partial(_place, node, graph, before), partial(graph.remove, node))

    def remove(self, node: ir.Node) -> None:
        graph = node.graph
        assert graph is not None
        self.touched[node] = None
        self._make(partial(graph.remove, node), partial(_place, node, graph, internals.next_node(node)))

    def add_weight(self, graph: ir.Graph, value: ir.Value) -> None:
        self._make(partial(graph.initializers.add, value), lambda: graph.initializers.pop(values.name(value)))

    def drop_bodies(self, node: ir.Node) -> None:
        """The nodes inside stop reading anything, and are no longer part of the model."""
        for body in nodes.bodies(node):
            for member in list(nodes.walk(body)):
                self.set_inputs(member, ())
                self.remove(member)

    def _make(self, do: Callable[[], object], undo: Callable[[], object]) -> None:
        do()
        self._steps.append(_Step(do, undo))

    def _touch_writers(self, read: Sequence[ir.Value | None]) -> None:
        for value in read:
            if value is not None and (writer := value.producer()) is not None:
                self.touched[writer] = None


def _refill(table: MutableMapping[str, Any], entries: dict[str, Any]) -> None:
    for key in list(table):
        del table[key]
    table.update(entries)


def _rewire(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        if node.inputs[index] is not value:
            node.replace_input_with(index, value)


def _place(node: ir.Node, graph: ir.Graph, before: ir.Node | None) -> None:
    if before is None:
        graph.append(node)
    else:
        graph.insert_before(before, node)
