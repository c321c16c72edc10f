"""Edits to a throwaway copy of a model, made to observe it.

They change what values mean, which the Editor forbids, and the verifier should not share the Editor's faults.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from onnxfit.graph import load, nodes, values
from onnxfit.graph.names import Names


class Copy:
    """`named` holds every value of the copy under the name that it has in the source."""

    def __init__(self, source: ir.Model) -> None:
        self.model = load.load(source)
        graphs = nodes.graphs(self.model.graph)
        self._names = Names(graphs)
        self._pending: list[ir.Node] = []
        self.named = {
            values.name(value): value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())
        }
        for node in nodes.walk(self.model.graph):
            self.named.update((values.name(value), value) for value in nodes.results(node))

    def value(self, kind: ir.TypeProtocol | None = None) -> ir.Value:
        return ir.Value(name=self._names.fresh("probe"), type=kind)

    def op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        """A node that joins a graph at the next `place`."""
        node = ir.node(op_type, inputs, attributes, outputs=[self.value()])
        self._pending.append(node)
        return node.outputs[0]

    def constant(self, data: ArrayLike, dtype: DTypeLike = np.float32) -> ir.Value:
        return self.op("Constant", value=ir.tensor(np.asarray(data, dtype)))

    def place(self, graph: ir.Graph, before: ir.Node | None = None) -> None:
        """Puts the new nodes before a node of the graph, or at its end."""
        if before is None:
            graph.extend(self._pending)
        else:
            graph.insert_before(before, self._pending)
        self._pending = []

    def alter_input(self, node: ir.Node, index: int, change: Callable[[ir.Value], ir.Value]) -> None:
        assert node.graph is not None
        node.replace_input_with(index, change(nodes.required(node, index)))
        self.place(node.graph, before=node)

    def alter_value(self, value: ir.Value, change: Callable[[ir.Value], ir.Value]) -> None:
        """Its readers get `change(value)`, and so does the caller if a node writes it."""
        graph = value.graph
        assert graph is not None
        uses = value.uses()
        changed = change(value)
        for reader, index in uses:
            reader.replace_input_with(index, changed)
        if (producer := value.producer()) is None:
            self.place(graph, before=next(iter(graph), None))
            return
        graph.insert_after(producer, self._pending)
        self._pending = []
        if value.is_graph_output():
            name = value.name
            value.name = self._names.fresh("probe")
            changed.name = name
            changed.type = value.type
            for index, output in enumerate(graph.outputs):
                if output is value:
                    graph.outputs[index] = changed

    def feed(self, value: ir.Value, kind: ir.TypeProtocol | None) -> str:
        """Makes the value's readers read a new input, and returns that input's name."""
        fed = self.value(kind)
        self.model.graph.inputs.append(fed)
        for reader, index in value.uses():
            reader.replace_input_with(index, fed)
        return values.name(fed)

    def keep_only(self, outputs: Iterable[ir.Value]) -> None:
        """Returns these, and drops the nodes, weights and inputs that they do not need."""
        graph = self.model.graph
        graph.outputs.clear()
        graph.outputs.extend(outputs)
        needed = set(graph.outputs)
        for node in reversed(list(graph)):
            if needed.isdisjoint(node.outputs):
                graph.remove(node)
            else:
                needed.update(nodes.reads(node))
                for value in node.outputs:
                    value.shape = None
        for value in [value for value in graph.inputs if value not in needed]:
            graph.inputs.remove(value)
        for name in [name for name, value in graph.initializers.items() if value not in needed]:
            del graph.initializers[name]
