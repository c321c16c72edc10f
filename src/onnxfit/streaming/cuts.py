"""Says where a model that cannot be streamed could be cut, so that a part of it can."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.rewrite.optimizer import Context
from onnxfit.streaming import planning
from onnxfit.streaming.signals import CannotStreamError


def advice(context: Context, inputs: Mapping[ir.Value, int], obstacle: ir.Node) -> str:
    """Sentences to add to the refusal, or nothing."""
    members = list(context.model.graph)
    waists = list(_waists(members, inputs))
    reached = members.index(obstacle)
    said = ""
    if head := [value for position, value in waists if position < reached and _has_time(value)]:
        said += f". The part before it streams: add --outputs {head[-1].name}"
    for position, value in waists:
        if position < reached or not _has_time(value) or position == len(members) - 1:
            continue
        (axis,) = (axis for axis, dim in enumerate(values.known_dims(value)) if not isinstance(dim, int))
        try:
            planning.plan(context, {value: axis}, members[position + 1 :])
        except CannotStreamError as error:
            reached = members.index(error.node)
        else:
            return f"{said}. The part after it streams: use --inputs {value.name} --stream {value.name}={axis}"
    return said


def _has_time(value: ir.Value) -> bool:
    return sum(not isinstance(dim, int) for dim in values.dims(value) or ()) == 1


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
