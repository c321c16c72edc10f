"""How each op is streamed. An op that is not listed here has to treat each frame by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.ops import families
from onnxfit.streaming.analysis import Facts, NodePlan
from onnxfit.streaming.rules import framewise, padding, recurrences, resizing, sliding, sources

_RECURRENT = ("GRU", "LSTM", "RNN")
_STATEFUL = (*_RECURRENT, "CumSum")

# A rule gives None where the node does not work along the streamed axis.
_RULES: dict[str, Callable[[Facts, ir.Node], NodePlan | None]] = {
    **dict.fromkeys(families.CONVOLUTION | families.POOL, sliding.convolution_or_pool),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), sliding.blocks),
    **dict.fromkeys(_RECURRENT, recurrences.recurrent_layer),
    **dict.fromkeys(families.RESHAPING, framewise.reshape),
    **dict.fromkeys(families.RESIZE, resizing.resize),
    "Concat": padding.concat,
    "ConvTranspose": sliding.transposed_convolution,
    "CumSum": recurrences.running_sum,
    "Pad": padding.pad,
    "STFT": sliding.short_time_transform,
    "Slice": padding.slice_,
}


def plan(facts: Facts, node: ir.Node) -> NodePlan | None:
    """None for a node whose results are no signals. Raises CannotStreamError."""
    if not facts.streamed(node):
        return sources.plan(facts, node)
    if not facts.may_lead or _has_constant_prelude(facts, node):
        return _by_rule(facts, node)
    planned = _by_rule(replace(facts, may_lead=False), node)
    return _by_rule(facts.without_lead(node), node) if any(s.delay < 0 for s in planned.signals) else planned


def _by_rule(facts: Facts, node: ir.Node) -> NodePlan:
    rule = _RULES.get(nodes.op(node)) if node.inputs[0] in facts.signals or nodes.op(node) == "Concat" else None
    return (rule and rule(facts, node)) or framewise.plan(facts, node)


def _has_constant_prelude(facts: Facts, node: ir.Node) -> bool:
    """Whether it is enough that its first frames are known. An output has to show them, and a state to see them."""
    if nodes.op(node) in _STATEFUL or any(value.is_graph_output() for value in node.outputs):
        return False
    return facts.given.isdisjoint(node.inputs)
