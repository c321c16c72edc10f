"""How each op is streamed. An op that is not listed here has to treat each frame by itself."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.ops import families
from onnxfit.streaming.analysis import Facts, NodePlan
from onnxfit.streaming.rules import framewise, padding, recurrences, resizing, sliding, sources

# A rule gives None where the node does not work along the streamed axis.
_RULES: dict[str, Callable[[Facts, ir.Node], NodePlan | None]] = {
    **dict.fromkeys(families.CONVOLUTION | families.POOL, sliding.convolution_or_pool),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), sliding.blocks),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), recurrences.recurrent_layer),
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
    rule = _RULES.get(nodes.op(node)) if node.inputs[0] in facts.signals or nodes.op(node) == "Concat" else None
    return (rule and rule(facts, node)) or framewise.plan(facts, node)
