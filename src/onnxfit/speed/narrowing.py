"""Computes only what a Slice or a Gather keeps, and each part of a Split by itself."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import cost, measures, residency
from onnxfit.analysis.blocked import Kernel, Machine
from onnxfit.analysis.measures import CHANNEL_AXIS
from onnxfit.analysis.times import NODE, PASS, REORDER
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.speed import pricing
from onnxfit.speed.slice_pushdown import Pushdown

_LARGEST_SHARE = 0.75


class NarrowToSlice(NodeOptimizer):
    """Moves a Slice or a Gather above the layers that work only for it, so that they compute only what it keeps."""

    name = "narrow-layers"

    def rules(self) -> Mapping[str, Rule]:
        return {"Slice": _sliced, "Gather": _gathered}


def _sliced(node: ir.Node, context: Context) -> Decision:
    spans = parameters.slice_spans(node)
    if spans is None:
        return None
    for axis, span in spans.items():
        if (pushdown := _worthwhile(node, axis, span)) is not None:
            return _narrowed_slice(node, pushdown, axis, spans)
    return None


def _narrowed_slice(node: ir.Node, pushdown: Pushdown, axis: int, spans: Mapping[int, Span]) -> Selection:
    others = {other: span for other, span in spans.items() if other != axis}
    return Selection.replacing(node, lambda editor: build.slice_(editor, pushdown.write(editor, spans[axis]), others))


def _gathered(node: ir.Node, context: Context) -> Decision:
    """Of one position, such as a transformer's first or last token."""
    index = values.scalar(node.inputs[1])
    axis = parameters.axis_of(node)
    if index is None or axis is None or not context.can_write("Slice"):
        return None
    span = Span(int(index), parameters.TO_THE_END if index == -1 else int(index) + 1)
    if (pushdown := _worthwhile(node, axis, span)) is None:
        return None

    def write(editor: Editor) -> ir.Value:
        first = editor.constant_like(nodes.required(node, 1), 0 * values.known_array(nodes.required(node, 1)))
        return editor.copy(node, [pushdown.write(editor, span), first]).outputs[0]

    return Selection.replacing(node, write)


def _worthwhile(node: ir.Node, axis: int, span: Span) -> Pushdown | None:
    known = values.dims(node.inputs[0])
    if known is None:
        return None
    share = len(span.indices(symbolic.nominal(known[axis]))) / max(1, symbolic.nominal(known[axis]))
    if not 0 < share <= _LARGEST_SHARE:
        return None
    pushdown = Pushdown.above(node, axis, is_last=span == Span(-1, parameters.TO_THE_END))
    saving = (1 - share) * sum(map(cost.multiply_adds, pushdown.members))
    copying = sum(NODE + PASS * share * measures.elements(value) for value in pushdown.entries())
    return pushdown if saving > copying else None


class SplitConvOutputs(Tunable, NodeOptimizer):
    """Gives each part of a Split of channels a Conv of its own, so that the parts stay in the blocked layout."""

    name = "split-conv-outputs"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"Split": _split}


def _split(node: ir.Node, context: Context) -> Decision:
    x = nodes.required(node)
    sizes = [size for value in node.outputs if (size := measures.length(value)) is not None]
    if not residency.is_image(x) or parameters.axis_of(node) != CHANNEL_AXIS or len(sizes) != len(node.outputs):
        return None
    pushdown = Pushdown.above(node, CHANNEL_AXIS)
    convs = [conv for member in pushdown.members if (conv := linear.plain_conv(member)) is not None]
    if not convs or pushdown.entries():
        return None
    positions = measures.positions(x)

    def before(machine: Machine) -> float:
        convolving = sum(machine.time(Kernel.of(conv)) for conv in convs)
        return 3 * NODE + (convolving + (2 * REORDER + PASS) * sum(sizes)) * positions

    def after(machine: Machine) -> float:
        kernels = [Kernel(conv.inputs, size, conv.taps) for conv in convs for size in sizes]
        return (len(sizes) - 1) * len(convs) * NODE + sum(map(machine.time, kernels)) * positions

    if not pricing.never_loses(context, before, after):
        return Declined(node, "its parts would not fill the blocks")
    ends = list(itertools.accumulate(sizes))
    spans = [Span(end - size, end) for end, size in zip(ends, sizes)]
    return Selection.replacing(node, lambda editor: [pushdown.write(editor, span) for span in spans])
