"""Merges Convs that read one tensor, where their results are added or joined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis.measures import CHANNEL_AXIS
from onnxfit.graph import nodes
from onnxfit.graph.tensors import Array
from onnxfit.linear import LinearLayer
from onnxfit.ops import parameters
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection


class MergeSiblings(NodeOptimizer):
    """Writes Convs of one tensor as one Conv, where their results are added or concatenated."""

    name = "merge-siblings"

    def rules(self) -> Mapping[str, Rule]:
        return {"Add": _added, "Concat": _joined}


def _siblings(results: Sequence[ir.Value]) -> list[LinearLayer] | None:
    convs = [conv for value in results if (conv := linear.plain_conv(patterns.sole_source(value))) is not None]
    if len(convs) != len(results) or len(convs) < 2 or any(conv.is_shared or conv.pads is None for conv in convs):
        return None
    forms = {(conv.x, conv.group, tuple(conv.strides), tuple(conv.dilations)) for conv in convs}
    return convs if len(forms) == 1 else None


def _added(node: ir.Node, _: Context) -> Decision:
    if (convs := _siblings(nodes.present(node))) is None:
        return None
    small, large = sorted(convs, key=lambda conv: conv.taps)
    margins = _margins(small, large)
    if margins is None or small.outputs != large.outputs:
        return Declined(node, "neither kernel lies within the other")

    def write(editor: Editor) -> ir.Value:
        weight = large.weight_array() + np.pad(small.weight_array(), [(0, 0), (0, 0), *margins])
        return large.rewritten(editor, large.x, weight, large.bias_array() + small.bias_array())

    return Selection.replacing(node, write)


def _margins(small: LinearLayer, large: LinearLayer) -> list[parameters.Widths] | None:
    """The taps of zero on each axis that turn the small kernel into the large one."""
    rank = len(large.kernel)
    extra: Array = np.subtract(large.pads, small.pads).reshape(2, rank)  # type: ignore[arg-type]
    taps, rest = np.divmod(extra, large.dilations)
    if rest.any() or (taps < 0).any() or (taps.sum(0) != np.subtract(large.kernel, small.kernel)).any():
        return None
    return [parameters.Widths(int(before), int(after)) for before, after in taps.T]


def _joined(node: ir.Node, _: Context) -> Decision:
    if parameters.axis_of(node) != CHANNEL_AXIS:
        return None
    operands = nodes.present(node)
    sources = [patterns.sole_source(value) for value in operands]
    relus = [source for source in sources if source is not None and nodes.op(source) == "Relu"]
    is_rectified = len(relus) == len(operands)
    convs = _siblings([nodes.required(relu) for relu in relus] if is_rectified else operands)
    if convs is None:
        return None
    first = convs[0]
    if first.group != 1 or any((conv.kernel, conv.pads) != (first.kernel, first.pads) for conv in convs):
        return Declined(node, "the Convs are grouped, or their windows differ")

    def write(editor: Editor) -> ir.Value:
        weight = np.concatenate([conv.weight_array() for conv in convs])
        merged = first.rewritten(editor, first.x, weight, np.concatenate([conv.bias_array() for conv in convs]))
        return editor.op("Relu", merged) if is_rectified else merged

    return Selection.replacing(node, write)
