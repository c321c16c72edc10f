"""The only code that changes a graph, but for `inlining`. It keeps names, order and inferred shapes right."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from onnxfit.graph import internals, nodes, normalize, tags, tensors, values
from onnxfit.graph.dims import Dims
from onnxfit.graph.names import Names
from onnxfit.graph.tensors import Array
from onnxfit.rewrite.journal import Journal
from onnxfit.shapes import infer

_FIRST_NAME = "onnxfit.first_name"


class Editor:
    """Adds nodes at a cursor and redirects readers. What an edit leaves unread goes at `finish`.

    A value never changes its meaning: a rewrite builds new values and calls `replace`. Every change goes
    through the journal, so that the driver can take back an edit that the target refuses.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = normalize.default_opset(model)
        self.names = Names(nodes.graphs(model.graph))
        self.graph = model.graph
        self.stale: set[ir.Node] = set()
        self.journal = Journal()
        # Counts the points that `undo` cannot go back past.
        self.commits = 0
        # The size of the model once its functions are inlined, which the driver's limit on edits goes by.
        self.inlined_nodes = 0
        self._before: ir.Node | None = None
        self._tags: Mapping[str, str] = {}
        self._created: dict[ir.Node, None] = {}
        self._new_values: set[ir.Value] = set()
        self._maybe_unread: list[ir.Value] = []
        self._unread_weights: list[ir.Value] = []

    @property
    def added(self) -> list[ir.Node]:
        """The nodes that this edit has added so far."""
        return list(self._created)

    # The cursor

    def before(self, node: ir.Node) -> Editor:
        assert node.graph is not None
        self.graph = node.graph
        self._before = node
        return self.tagging(tags.part(node))

    def at_end(self, graph: ir.Graph) -> Editor:
        self.graph = graph
        self._before = None
        return self.tagging({})

    def after(self, value: ir.Value, graph: ir.Graph) -> Editor:
        """The earliest place in `graph` where the value can be read."""
        producer = value.producer()
        if producer is None or producer.graph is not graph:
            following = next(iter(graph), None)
        else:
            following = internals.next_node(producer)
        return self.at_end(graph) if following is None else self.before(following).tagging({})

    @contextmanager
    def keeping_cursor(self) -> Iterator[None]:
        graph = self.graph
        before = self._before
        metadata = self._tags
        yield
        self.graph = graph
        self._before = before
        self._tags = metadata

    def tagging(self, metadata: Mapping[str, str]) -> Editor:
        """Tags the nodes that are added until the cursor moves."""
        self._tags = metadata
        return self

    # New nodes and constants

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Adds a node with one output. `op_type` may carry a domain: `com.microsoft:QGemm`."""
        return self.node(op_type, inputs, attributes).outputs[0]

    def node(
        self, op_type: str, inputs: Iterable[ir.Value | None], attributes: Mapping[str, Any], outputs: int = 1
    ) -> ir.Node:
        domain, _, op_type = op_type.rpartition(":")
        operands = _up_to_last_present(inputs)
        written = [ir.Value(name=self.names.fresh(op_type)) for _ in range(outputs)]
        attrs = [_attribute(name, value) for name, value in attributes.items() if value is not None]
        node = ir.Node(domain, op_type, operands, attrs, outputs=written, name=written[0].name)
        if not domain:
            node.version = self.opset
        elif domain not in self.model.opset_imports:
            self.journal.set_entries(self.model.opset_imports, {**self.model.opset_imports, domain: 1})
        if self._tags:
            node.metadata_props.update(self._tags)
        self._new_values.update(written)
        self.adopt(node)
        return node

    def copy(self, node: ir.Node, inputs: Iterable[ir.Value | None], **changed: Any) -> ir.Node:
        """The same op on other inputs. An attribute that is changed to None is left out."""
        attributes = {**node.attributes.data, **changed}
        last_present = max((index for index, value in enumerate(node.outputs) if value.name), default=0)
        copy = self.node(nodes.op(node), inputs, attributes, last_present + 1)
        if node.name and not node.name.startswith(node.op_type + "_"):  # so that users can still find their layer
            copy.meta[_FIRST_NAME] = node.meta.get(_FIRST_NAME, node.name)
            copy.name = self.names.fresh(copy.meta[_FIRST_NAME])
        return copy

    def adopt(self, node: ir.Node) -> None:
        """Puts a node at the cursor as an added one. It may be in no graph, or in another."""
        if node.graph is None:
            self.journal.insert(node, self.graph, self._before)
        else:
            self.move(node)
        infer.infer_node(node)
        self._created[node] = None
        self._maybe_unread += node.outputs

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None) -> ir.Value:
        return self.weight(tensors.as_tensor(np.asarray(data, dtype)))

    def integers(self, data: Iterable[int]) -> ir.Value:
        return self.constant(list(data), np.int64)

    def constant_like(self, value: ir.Value, data: ArrayLike) -> ir.Value:
        """A constant of the value's element type. Where that may be unknown, check first: it is then float32."""
        kind = values.dtype(value)
        return self.constant(data, np.float32 if kind in (None, ir.DataType.UNDEFINED) else kind.numpy())

    def weight(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=self.names.fresh("const"), const_value=tensor, type=ir.TensorType(tensor.dtype))
        self.journal.add_weight(self.graph, value)
        infer.infer_constant(value)
        self._new_values.add(value)
        self._maybe_unread.append(value)
        return value

    def derived(
        self,
        sources: Sequence[ir.Value],
        compute: Callable[..., Array],
        shape: Sequence[int] | None = None,
        dtype: ir.DataType | None = None,
    ) -> ir.Value:
        """A constant computed from others, by default with the first one's shape and type."""
        held = [tensor for value in sources if (tensor := values.tensor(value)) is not None]
        assert len(held) == len(sources)
        shape = held[0].shape.numpy() if shape is None else shape
        return self.weight(tensors.derive(held, compute, dtype or held[0].dtype, shape))

    # Who reads what

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        if (missing := index + 1 - len(node.inputs)) > 0:
            self.journal.set_inputs(node, [*node.inputs, *[None] * missing])
        if (old := node.inputs[index]) is not None:
            self._maybe_unread.append(old)
        self.journal.set_input(node, index, value)
        self.stale.add(node)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Makes every reader of `old` read `new`, which must hold the same tensor and come earlier."""
        if old is new:
            return
        for reader, index in old.uses():
            self.journal.set_input(reader, index, new)
            self.stale.add(reader)
        self._maybe_unread.append(old)
        if old.is_graph_output():
            self._replace_output(old, new)
        elif new in self._new_values and old.producer() is not None:
            self._hand_over_name(old, new)

    def replace_node(self, node: ir.Node, new: ir.Value | Sequence[ir.Value]) -> None:
        for old, value in zip(node.outputs, [new] if isinstance(new, ir.Value) else new):
            if old.name:
                self.replace(old, value)

    def reinterpret(self, value: ir.Value, known: Dims | None, restore: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """For a subgraph's input or its node's output that now arrives in another form, with these dims.

        Its readers get `restore(value)`, which also takes over its name.
        """
        graph = value.graph
        assert graph is not None
        uses = value.uses()
        name = value.name
        declared = value.shape
        self.journal.assign(value, "name", self.names.fresh("carried"))
        self.journal.assign(value, "shape", None)
        self.journal.record(value, known)
        restored = restore(value)
        self.journal.assign(restored, "name", name)
        self.journal.assign(restored, "shape", declared)
        self._new_values.discard(restored)
        for reader, index in uses:
            self.set_input(reader, index, restored)
        self._return_instead(graph, value, restored)
        return restored

    def release(self, value: ir.Value) -> None:
        """Notes that a value may have lost its last reader."""
        self._maybe_unread.append(value)

    # Graphs and their signatures

    def new_graph(self, stem: str) -> ir.Graph:
        """An empty subgraph, with the cursor in it. It joins the model as an attribute of a new node."""
        graph = ir.Graph([], [], nodes=[], name=self.names.fresh(stem))
        self.at_end(graph)
        return graph

    def add_input(self, graph: ir.Graph, stem: str, kind: ir.TypeProtocol | None, known: Dims | None) -> ir.Value:
        """Of the dims, the fixed lengths are declared."""
        shape = None if known is None else ir.Shape([dim if isinstance(dim, int) else None for dim in known])
        value = ir.Value(name=self.names.fresh(stem), type=kind, shape=shape)
        values.record(value, known)
        self.journal.append(graph.inputs, value)
        return value

    def set_inputs(self, graph: ir.Graph, inputs: Sequence[ir.Value]) -> None:
        """Those that are left out have to be weights, or unread by the end of the edit."""
        self.journal.set_list(graph.inputs, inputs)

    def add_output(self, graph: ir.Graph, value: ir.Value) -> None:
        self.journal.append(graph.outputs, self._returnable(graph, value))

    def set_output(self, graph: ir.Graph, index: int, value: ir.Value) -> None:
        """Changes what a subgraph returns."""
        self._maybe_unread.append(graph.outputs[index])
        self.journal.set_item(graph.outputs, index, self._returnable(graph, value))

    def set_outputs(self, graph: ir.Graph, outputs: Sequence[ir.Value]) -> None:
        """They are returned as they are, so they have to be the graph's own."""
        self._maybe_unread.extend(graph.outputs)
        self.journal.set_list(graph.outputs, outputs)

    def succeed(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes the name, the declaration and the place among outputs of `old`, which keeps its readers."""
        name = old.name
        self.journal.assign(old, "name", self.names.fresh("result"))
        self.journal.assign(new, "name", name)
        self.journal.assign(new, "doc_string", old.doc_string)
        self.declare(new, old.type, old.shape)
        assert new.graph is not None
        self._return_instead(new.graph, old, new)
        self.stale.update(node for node in (old.producer(), new.producer()) if node is not None)

    def declare(self, value: ir.Value, kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> None:
        """What the file will say of the value. After a change to an input of the model, call `restart`."""
        self.journal.assign(value, "type", kind)
        self.journal.assign(value, "shape", shape)

    def tag(self, owner: ir.Node | ir.Value | ir.Model, metadata: Mapping[str, str]) -> None:
        if metadata:
            self.journal.set_entries(owner.metadata_props, {**owner.metadata_props, **metadata})

    def make_opaque(self, node: ir.Node, known: Dims | None) -> None:
        """From now on passes take the node for an unknown op, whose output has these dims."""
        self.journal.assign(node, "version", None)
        self.journal.record(node.outputs[0], known)

    # Nodes that change their meaning, for a change that the user asked for

    def set_attributes(self, node: ir.Node, **changed: Any) -> None:
        """One that is changed to None is left out."""
        wanted = {**node.attributes, **changed}
        self.journal.set_entries(node.attributes, {k: _attribute(k, v) for k, v in wanted.items() if v is not None})
        self.stale.add(node)

    def restate(self, node: ir.Node) -> None:
        """The node is now spelled for `self.opset`, where it may have fewer optional inputs."""
        self.journal.set_inputs(node, _up_to_last_present(node.inputs))
        self.journal.assign(node, "version", self.opset)

    def import_opset(self) -> None:
        """Makes `self.opset` the model's, once every node is restated."""
        others = {domain: n for domain, n in self.model.opset_imports.items() if domain not in ("", "ai.onnx")}
        self.journal.set_entries(self.model.opset_imports, {"": self.opset, **others})

    def rename(self, owner: ir.Node | ir.Value, name: str) -> None:
        self.journal.assign(owner, "name", name)

    def take_name(self, new: ir.Value, old: ir.Value) -> None:
        name = values.name(old)
        self.rename(old, self.names.fresh("replaced"))
        self.rename(new, name)

    # Moving

    def move(self, node: ir.Node) -> None:
        """Moves a node to the cursor. The caller answers for the order."""
        self.journal.move(node, self.graph, self._before)

    def move_weights(self, source: ir.Graph, weights: Sequence[ir.Value]) -> None:
        """Moves initializers of `source` to the cursor's graph."""
        moved = set(weights)
        left = {name: value for name, value in source.initializers.items() if value not in moved}
        self.journal.set_entries(source.initializers, left)
        for value in weights:
            self.journal.add_weight(self.graph, value)

    def take_attributes(self, node: ir.Node) -> dict[str, ir.Attr]:
        """For the node's successor. A subgraph can belong to one node only."""
        attributes = dict(node.attributes)
        self.journal.set_entries(node.attributes, {})
        return attributes

    # The end of an edit

    def remove_unread(self) -> None:
        """Removes the nodes that nothing reads. Weights wait for `finish`, so that `undo` keeps their order."""
        while self._maybe_unread:
            value = self._maybe_unread.pop()
            if values.use_count(value) or value.is_graph_input() or value.graph is None:
                continue
            if (producer := value.producer()) is None:
                self._unread_weights.append(value)
            elif not any(map(values.use_count, producer.outputs)):
                self._maybe_unread += nodes.reads(producer)
                self.journal.drop_bodies(producer)
                self.journal.remove(producer)
                self.journal.set_inputs(producer, ())

    def finish(self) -> list[ir.Node]:
        """Ends an edit: removes what nothing reads, and returns the nodes that were added."""
        self.remove_unread()
        for value in self._unread_weights:
            if value.graph is not None and not values.use_count(value):
                del value.graph.initializers[values.name(value)]
        created = [node for node in self._created if node.graph is not None]
        self._end_edit()
        return created

    def undo(self) -> None:
        """Ends an edit by taking back all of it."""
        self.journal.undo()
        self.stale.update(self.journal.touched)  # what was inferred from the edit has to be inferred again
        self.at_end(self.model.graph)
        self._end_edit()

    def restart(self) -> None:
        """Catches up with changes that were made to the model from outside."""
        self.names = Names(nodes.graphs(self.model.graph))
        self.stale.clear()
        self.commits += 1
        infer.infer_model(self.model)

    def _end_edit(self) -> None:
        self.stale.difference_update(node for node in self.journal.touched if node.graph is None)
        self.journal.clear()
        self.commits += 1
        self._created.clear()
        self._new_values.clear()
        self._maybe_unread.clear()
        self._unread_weights.clear()

    def _returnable(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        """Each output needs a node of its own in its graph."""
        if _can_be_returned(graph, value):
            return value
        return self.at_end(graph).op("Identity", value)

    def _return_instead(self, graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
        for index, output in enumerate(graph.outputs):
            if output is old:
                self.journal.set_item(graph.outputs, index, new)

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        graph = old.graph
        producer = old.producer()
        assert graph is not None
        if producer is None:  # an input or a weight that is returned as it is keeps its name
            if graph is not self.model.graph:
                with self.keeping_cursor():
                    self._return_instead(graph, old, self._returnable(graph, new))
            return
        if not _can_be_returned(graph, new):
            with self.keeping_cursor():
                new = self.before(producer).op("Identity", new)
        self._return_instead(graph, old, new)
        self.declare(new, old.type, old.shape)
        self._hand_over_name(old, new)

    def _hand_over_name(self, old: ir.Value, new: ir.Value) -> None:
        """The tensor keeps the name that users know it by, and its node keeps its name and metadata."""
        self.take_name(new, old)
        self.journal.assign(new, "doc_string", old.doc_string)
        self.tag(new, old.metadata_props)
        self._new_values.discard(new)
        before = old.producer()
        after = new.producer()
        if after is not None:
            self.stale.add(after)
            if new.shape is None and after.version:  # for an unknown op, inference would trust it
                self.journal.assign(new, "shape", old.shape)
        if before is not None and after in self._created and after.op_type == before.op_type:
            node_name = before.name
            self.journal.assign(before, "name", after.name)
            self.journal.assign(after, "name", node_name)
            self.tag(after, {**before.metadata_props, **after.metadata_props})


def _up_to_last_present(inputs: Iterable[ir.Value | None]) -> list[ir.Value | None]:
    kept = list(inputs)
    while kept and kept[-1] is None:
        kept.pop()
    return kept


def _can_be_returned(graph: ir.Graph, value: ir.Value) -> bool:
    return value.producer() is not None and value.graph is graph and not value.is_graph_output()


def _attribute(name: str, value: Any) -> ir.Attr:
    if isinstance(value, ir.Attr):
        return value
    if isinstance(value, list | tuple | range) and all(isinstance(item, int) for item in value):
        return ir.AttrInt64s(name, list(value))
    return ir.convenience.convert_attribute(name, value)
