"""Says where a model that cannot be streamed could be cut, so that a part of it can."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.rewrite.optimizer import Context
from onnxfit.streaming import planning
from onnxfit.streaming.analysis import dynamic_axes
from onnxfit.streaming.signals import CannotStreamError


def advice(context: Context, inputs: Mapping[ir.Value, int], refusal: CannotStreamError) -> str:
    """Sentences to add to the refusal, or nothing."""
    members = list(context.model.graph)
    waists = [(position, value) for position, value in _waists(members, inputs) if len(dynamic_axes(value)) == 1]
    reached = members.index(refusal.node)
    said = ""
    if head := [value for position, value in waists if position < reached and value in refusal.streamed]:
        said += f". The part before it streams: add --outputs {shlex.quote(values.name(head[-1]))}"
    for position, value in waists:
        if position < reached or position == len(members) - 1:
            continue
        (axis,) = dynamic_axes(value)
        try:
            planning.plan(context, {value: axis}, members[position + 1 :])
        except CannotStreamError as error:
            reached = members.index(error.node)
        else:
            name = shlex.quote(values.name(value))
            return f"{said}. The part after it streams: use --inputs {name} --stream {axis}"
    return said


def _waists(members: list[ir.Node], inputs: Mapping[ir.Value, int]) -> Iterator[tuple[int, ir.Value]]:
    """Each tensor that all of the signal passes through, with the position of its node."""
    last_read = {value: position for position, node in enumerate(members) for value in nodes.reads(node)}
    live = {value for value in inputs if value in last_read}
    for position, node in enumerate(members):
        if live.isdisjoint(nodes.reads(node)):
            continue
        live = {v for v in (*live, *node.outputs) if last_read.get(v, -1) > position or v.is_graph_output()}
        if len(live) == 1 and live <= {*node.outputs}:
            yield position, next(iter(live))
