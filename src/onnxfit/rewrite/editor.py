"""The only code that changes a graph. It keeps names, order and inferred shapes right as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from onnxfit.graph import nodes, normalize, tags, tensors, values
from onnxfit.graph.dims import Dims
from onnxfit.graph.names import Names
from onnxfit.graph.tensors import Array
from onnxfit.shapes import infer

_FIRST_NAME = "onnxfit.first_name"


class Editor:
    """Adds nodes at a cursor and redirects readers. What an edit leaves unread goes at `finish`.

    A value never changes its meaning: a rewrite builds new values and calls `replace`.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = normalize.default_opset(model)
        self.names = Names(nodes.graphs(model.graph))
        self.graph = model.graph
        self.stale: set[ir.Node] = set()
        self._before: ir.Node | None = None
        self._tags: Mapping[str, str] = {}
        self._created: dict[ir.Node, None] = {}
        self._new_values: set[ir.Value] = set()
        self._maybe_unread: list[ir.Value] = []

    @property
    def added(self) -> list[ir.Node]:
        """The nodes that this edit has added so far."""
        return list(self._created)

    def restart(self) -> None:
        """Catches up with changes that were made to the model from outside."""
        self.names = Names(nodes.graphs(self.model.graph))
        self.stale.clear()
        infer.infer_model(self.model)

    def before(self, node: ir.Node) -> Editor:
        assert node.graph is not None
        self.graph, self._before, self._tags = node.graph, node, tags.part(node)
        return self

    def at_end(self, graph: ir.Graph) -> Editor:
        self.graph, self._before, self._tags = graph, None, {}
        return self

    def after(self, value: ir.Value, graph: ir.Graph) -> Editor:
        """The earliest place in `graph` where the value can be read."""
        producer = value.producer()
        if producer is None or producer.graph is not graph:
            following = next(iter(graph), None)
        else:  # onnx-ir can insert after a node, but cannot say which node is next
            following = graph._nodes._value_ids_to_boxes[id(producer)].next.value
        return self.at_end(graph) if following is None else self.before(following).tagging({})

    @contextmanager
    def keeping_cursor(self) -> Iterator[None]:
        cursor = self.graph, self._before, self._tags
        yield
        self.graph, self._before, self._tags = cursor

    def tagging(self, metadata: Mapping[str, str]) -> Editor:
        """Tags the nodes that are added until the cursor moves."""
        self._tags = metadata
        return self

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Adds a node with one output. `op_type` may carry a domain: `com.microsoft:QGemm`."""
        return self.node(op_type, inputs, attributes).outputs[0]

    def node(
        self, op_type: str, inputs: Iterable[ir.Value | None], attributes: Mapping[str, Any], outputs: int = 1
    ) -> ir.Node:
        domain, _, op_type = op_type.rpartition(":")
        operands = list(inputs)
        while operands and operands[-1] is None:
            operands.pop()
        written = [ir.Value(name=self.names.fresh(op_type)) for _ in range(outputs)]
        attrs = [_attribute(name, value) for name, value in attributes.items() if value is not None]
        node = ir.Node(domain, op_type, operands, attrs, outputs=written, name=written[0].name)
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        else:
            node.version = self.opset
        if self._tags:
            node.metadata_props.update(self._tags)
        self._new_values.update(written)
        self.adopt(node)
        return node

    def copy(self, node: ir.Node, inputs: Iterable[ir.Value | None], **changed: Any) -> ir.Node:
        """The same op on other inputs. An attribute that is changed to None is left out."""
        attributes = {**node.attributes.data, **changed}
        copy = self.node(nodes.op(node), inputs, attributes, max(1, len(nodes.results(node))))
        if node.name and not node.name.startswith(node.op_type + "_"):  # so that users can still find their layer
            copy.meta[_FIRST_NAME] = node.meta.get(_FIRST_NAME, node.name)
            copy.name = self.names.fresh(copy.meta[_FIRST_NAME])
        return copy

    def adopt(self, node: ir.Node) -> None:
        """Puts a node that is in no graph at the cursor."""
        if self._before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._before, node)
        infer.infer_node(node)
        self._created[node] = None
        self._maybe_unread += node.outputs

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None) -> ir.Value:
        return self.weight(tensors.as_tensor(np.asarray(data, dtype)))

    def integers(self, data: Iterable[int]) -> ir.Value:
        return self.constant(list(data), np.int64)

    def constant_like(self, value: ir.Value, data: ArrayLike) -> ir.Value:
        """A constant of the value's element type."""
        return self.constant(data, (values.dtype(value) or ir.DataType.FLOAT).numpy())

    def weight(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=self.names.fresh("const"), const_value=tensor, type=ir.TensorType(tensor.dtype))
        self.graph.initializers.add(value)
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

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        if (old := node.inputs[index]) is not None:
            self._maybe_unread.append(old)
        node.replace_input_with(index, value)
        self.stale.add(node)

    def set_output(self, graph: ir.Graph, index: int, value: ir.Value) -> None:
        """Changes what a subgraph returns."""
        if value.producer() is None or value.graph is not graph or value.is_graph_output():
            value = self.at_end(graph).op("Identity", value)
        self._maybe_unread.append(graph.outputs[index])
        graph.outputs[index] = value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Makes every reader of `old` read `new`, which must hold the same tensor and come earlier."""
        if old is new:
            return
        for reader, index in old.uses():
            reader.replace_input_with(index, new)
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
        graph, uses = value.graph, value.uses()
        assert graph is not None
        name, value.name = value.name, self.names.fresh("carried")
        declared, value.shape = value.shape, None
        values.record(value, known)
        restored = restore(value)
        restored.name, restored.shape = name, declared
        self._new_values.discard(restored)
        for reader, index in uses:
            self.set_input(reader, index, restored)
        for index, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[index] = restored
        return restored

    def release(self, value: ir.Value) -> None:
        """Notes that a value may have lost its last reader."""
        self._maybe_unread.append(value)

    def finish(self) -> list[ir.Node]:
        """Ends an edit: removes what nothing reads, and returns the nodes that were added."""
        while self._maybe_unread:
            value = self._maybe_unread.pop()
            if values.use_count(value) or value.is_graph_input() or (graph := value.graph) is None:
                continue
            if (producer := value.producer()) is None:
                del graph.initializers[values.name(value)]
            elif not any(map(values.use_count, producer.outputs)):
                graph.remove(producer)
                self._detach(producer)
        created = [node for node in self._created if node.graph is not None]
        self._created.clear()
        self._new_values.clear()
        return created

    def _detach(self, node: ir.Node) -> None:
        self.stale.discard(node)
        for member in (node, *(inner for body in nodes.bodies(node) for inner in nodes.walk(body))):
            self._maybe_unread += [v for v in nodes.present(member) if member is node or v.graph is not member.graph]
            member.resize_inputs(0)

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        graph, producer = old.graph, old.producer()
        assert graph is not None
        assert producer is not None
        if new.producer() is None or new.graph is not graph or new.is_graph_output():
            with self.keeping_cursor():
                new = self.before(producer).op("Identity", new)
        for index, output in enumerate(graph.outputs):
            if output is old:
                graph.outputs[index] = new
        new.type, new.shape = old.type, old.shape
        self._hand_over_name(old, new)

    def _hand_over_name(self, old: ir.Value, new: ir.Value) -> None:
        """The tensor keeps the name that users know it by, and its node keeps its name and metadata."""
        name, old.name = old.name, self.names.fresh("replaced")
        new.name, new.doc_string = name, old.doc_string
        new.metadata_props.update(old.metadata_props)
        self._new_values.discard(new)
        before, after = old.producer(), new.producer()
        if after is not None:
            self.stale.add(after)
        if before is not None and after in self._created and after.op_type == before.op_type:
            before.name, after.name = after.name, before.name
            after.metadata_props.update({**before.metadata_props, **after.metadata_props})


def _attribute(name: str, value: Any) -> ir.Attr:
    if isinstance(value, ir.Attr):
        return value
    if isinstance(value, list | tuple | range) and all(isinstance(item, int) for item in value):
        return ir.AttrInt64s(name, list(value))
    return ir.convenience.convert_attribute(name, value)
