"""Measures how large each float32 tensor gets, in branches and loops too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit import limits, observing
from onnxfit.graph import nodes, values
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Allowance, Feeds, RunError
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.runtime.staging import runnable

# What a probe gives for a tensor that was empty, or was not computed.
_UNSEEN = -1.0


class _Probes(NamedTuple):
    """A vector in some graph, with the largest magnitude of each named tensor."""

    names: list[str]
    vector: ir.Value


def magnitudes(model: ir.Model, samples: Iterable[Feeds], *, may_fail: bool = False) -> Iterator[dict[str, float]]:
    """For each sample, the largest magnitude of each tensor that held anything, by name.

    With `may_fail`, a sample that the model does not take is passed over.
    """
    editor = observing.copy_of(model)
    graph = editor.model.graph
    probes = _probed(editor, graph)
    editor.set_outputs(graph, [*graph.outputs, probes.vector])
    editor.finish()
    with runnable(editor.model) as staged, IsolatedSession(staged) as session:
        for feeds in samples:
            try:
                found = np.asarray(session.run(feeds, Allowance(limits.GIVEN_DATA_SECONDS))[values.name(probes.vector)])
            except RunError:
                if may_fail:
                    continue
                raise
            yield {name: size for name, size in zip(probes.names, found.tolist()) if size != _UNSEEN}


def _probed(editor: Editor, graph: ir.Graph) -> _Probes:
    members = list(graph)
    every = (*nodes.fed_inputs(graph), *(value for node in members for value in nodes.results(node)))
    parts = [_probe(editor, graph, value) for value in every if values.dtype(value) is ir.DataType.FLOAT]
    for node in members:
        if nodes.op(node) == "If":
            parts.append(_of_branches(editor, node))
        elif nodes.op(node) == "Loop" or (nodes.op(node) == "Scan" and not _orders_its_outputs(node)):
            parts.append(_of_steps(editor, node))
    vector = editor.at_end(graph).op("Concat", *(part.vector for part in parts), _unseen(editor, 1), axis=0)
    return _Probes([*(name for part in parts for name in part.names), ""], vector)


def _probe(editor: Editor, graph: ir.Graph, value: ir.Value) -> _Probes:
    editor.after(value, graph)
    flat = editor.op("Reshape", editor.op("Abs", value), editor.integers([-1]))
    if (shape := values.static_shape(value)) is None or 0 in shape:
        flat = editor.op("Concat", flat, _unseen(editor, 1), axis=0)
    return _Probes([values.name(value)], editor.op("ReduceMax", flat))


def _of_branches(editor: Editor, node: ir.Node) -> _Probes:
    """Each branch returns its own probes, and says of the other's that they were not seen."""
    branches = nodes.bodies(node)
    inner = [_probed(editor, branch) for branch in branches]
    for branch, own in zip(branches, inner):
        editor.at_end(branch)
        parts = [own.vector if probes is own else _unseen(editor, len(probes.names)) for probes in inner]
        editor.add_output(branch, build.concat(editor, parts, 0))
    return _Probes([name for probes in inner for name in probes.names], _further_output(editor, node))


def _of_steps(editor: Editor, node: ir.Node) -> _Probes:
    """The body returns its probes at every step, and the largest are taken."""
    (body,) = nodes.bodies(node)
    inner = _probed(editor, body)
    editor.add_output(body, inner.vector)
    stacked = _further_output(editor, node)
    flat = editor.op(
        "Concat", editor.op("Reshape", stacked, editor.integers([-1])), _unseen(editor, len(inner.names)), axis=0
    )
    rows = editor.op("Reshape", flat, editor.integers([-1, len(inner.names)]))
    return _Probes(inner.names, build.reduce(editor, "ReduceMax", rows, [0], keepdims=0))


def _orders_its_outputs(scan: ir.Node) -> bool:
    return any(name.startswith("scan_output") for name in scan.attributes)


def _further_output(editor: Editor, node: ir.Node) -> ir.Value:
    """Replaces the node by one with an output for the probes that its bodies now return."""
    attributes = editor.take_attributes(node)
    wider = editor.before(node).node(node.op_type, node.inputs, attributes, len(node.outputs) + 1)
    editor.replace_node(node, wider.outputs)
    return wider.outputs[-1]


def _unseen(editor: Editor, count: int) -> ir.Value:
    return editor.constant([_UNSEEN] * count, np.float32)
