"""Finds the branches and loop bodies that no input ran."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, normalize, values
from onnxfit.ops import loops, since
from onnxfit.runtime.base import Allowance, Feeds, RunError
from onnxfit.verifier.baseline import session_for
from onnxfit.verifier.surgery import Copy


@dataclass(frozen=True)
class Branch:
    """A body of an If or a Loop. `outer` is the one that holds the node."""

    node: ir.Node
    attribute: str
    outer: Branch | None

    @property
    def body(self) -> ir.Graph:
        return self.node.attributes[self.attribute].as_graph()

    @property
    def label(self) -> str:
        return f"the {self.attribute.replace('_', ' ')} of {nodes.named(self.node)}"

    @property
    def path(self) -> list[Branch]:
        """From the outermost to this one."""
        return [self] if self.outer is None else [*self.outer.path, self]


def branches(graph: ir.Graph, outer: Branch | None = None) -> Iterator[Branch]:
    """Each comes before those inside it."""
    for node in graph:
        for attribute in _bodies(node):
            branch = Branch(node, attribute, outer)
            yield branch
            yield from branches(branch.body, branch)


def conditions(node: ir.Node) -> Sequence[ir.Value | None]:
    """The inputs of an If or a Loop that decide whether a body runs."""
    return node.inputs[: 1 if nodes.op(node) == "If" else loops.FIRST_INPUT]


def never_run(model: ir.Model, runs: Iterable[tuple[Feeds, Allowance]]) -> list[Branch]:
    if not (listed := list(branches(model.graph))):
        return []
    copy = Copy(model)
    marks = np.eye(len(listed) + 1, len(listed), dtype=np.float32)
    position = {branch.body: index for index, branch in enumerate(branches(copy.model.graph))}
    total = _marked(copy.model.graph, copy, {body: marks[index] for body, index in position.items()}, marks[-1])
    copy.keep_only([total])
    taken = {values.name(value) for value in copy.model.graph.inputs}
    seen = np.zeros(len(listed))
    with ExitStack() as stack:
        session = session_for(copy.model, stack)
        for feeds, allowance in runs:
            try:
                seen += session.run({name: feeds[name] for name in taken & feeds.keys()}, allowance)[values.name(total)]
            except RunError:
                continue  # what was not seen to run counts as not run
            if seen.all():
                break
    return [branch for branch, count in zip(listed, seen) if not count]


def _bodies(node: ir.Node) -> list[str]:
    if nodes.op(node) not in ("If", "Loop") or not nodes.results(node):
        return []
    return sorted(name for name, attr in node.attributes.items() if isinstance(attr.value, ir.Graph))


def _marked(graph: ir.Graph, copy: Copy, marks: dict[ir.Graph, np.ndarray], none: np.ndarray) -> ir.Value:
    """A new value of the graph, with a count for each branch that ran, its own included."""
    inner = [node for node in graph if _bodies(node)]
    for node in inner:
        for body in nodes.bodies(node):
            body.outputs.append(_marked(body, copy, marks, none))
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = copy.value().name
    counts = [node.outputs[-1] if nodes.op(node) == "If" else _of_any_trip(node, copy, none) for node in inner]
    total = copy.op("Sum", copy.constant(marks.get(graph, none)), *counts)
    total.type = ir.TensorType(ir.DataType.FLOAT)
    total.shape = ir.Shape(none.shape)
    copy.place(graph)
    return total


def _of_any_trip(loop: ir.Node, copy: Copy, none: np.ndarray) -> ir.Value:
    rows = copy.op("Concat", copy.constant(none[np.newaxis]), loop.outputs[-1], axis=0)
    if normalize.default_opset(copy.model) < since.REDUCE_AXES_INPUT:
        return copy.op("ReduceMax", rows, axes=[0], keepdims=0)
    return copy.op("ReduceMax", rows, copy.constant([0], np.int64), keepdims=0)
