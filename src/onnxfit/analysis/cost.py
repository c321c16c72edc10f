"""Counts of nodes, weights and work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxfit.analysis import measures
from onnxfit.graph import nodes, save, values
from onnxfit.graph.dims import STAND_IN_LENGTH, nominal
from onnxfit.ops import maps, permutations
from onnxfit.report import Summary
from onnxfit.shapes import infer


def multiply_adds(node: ir.Node) -> int:
    """Of convolutions, matrix products, attention and recurrent layers, with those in the node's bodies."""
    if bodies := nodes.bodies(node):
        return infer.nominal_trips(node) * max(sum(map(multiply_adds, body)) for body in bodies)
    if not infer.is_sound(node) or (described := maps.index_map(node)) is None:
        return 0
    total = 0
    for labels in described.products:
        lengths = [described.length(node, label) for label in labels]
        total += math.prod(STAND_IN_LENGTH if length is None else nominal(length) for length in lengths)
    return total


def _with_runs(graph: ir.Graph, runs: int = 1) -> Iterator[tuple[ir.Node, int]]:
    for node in graph:
        yield node, runs
        for body in nodes.bodies(node):
            yield from _with_runs(body, runs * infer.nominal_trips(node))


def summarize(model: ir.Model) -> Summary:
    members = [(node, runs) for node, runs in _with_runs(model.graph) if nodes.op(node) != "Constant"]
    transposes = [(node, runs) for node, runs in members if nodes.op(node) == "Transpose"]
    transposes = [(node, runs) for node, runs in transposes if not measures.is_tied_weight(node.outputs[0])]
    moving = [
        runs * values.nominal_bytes(node.outputs[0])
        for node, runs in transposes
        if not infer.is_sound(node)
        or permutations.moves_data(permutations.perm_of(node) or (1, 0), values.dims(node.inputs[0]))
    ]
    written = (value for node, _ in members for value in nodes.results(node))
    return Summary(
        nodes=len(members),
        transposes=len(transposes),
        transposed_bytes=sum(moving),
        weight_bytes=save.weight_bytes(model),
        parameters=sum(math.prod(tensor.shape.numpy()) for tensor in save.weights(model).values()),
        multiply_adds=sum(map(multiply_adds, model.graph)),
        static=all(values.static_shape(value) is not None for value in written if not _is_container(value)),
    )


def _is_container(value: ir.Value) -> bool:
    return isinstance(value.type, ir.SequenceType | ir.OptionalType)


def milestones(members: Iterable[ir.Node]) -> list[float]:
    """How far along the run each node starts, and then 1. It goes by work, which rewrites hardly change."""
    work = [0, *itertools.accumulate(1 + multiply_adds(node) for node in members)]
    return [done / max(work[-1], 1) for done in work]
