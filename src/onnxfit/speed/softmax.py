"""Spells out a Softmax over channels, which ONNX Runtime would transpose to the last axis and back."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.analysis import measures
from onnxfit.graph import nodes, values
from onnxfit.ops import families, parameters
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable

# The spelled form works on runs of the elements after the axis, and starts five nodes.
_SHORTEST_RUN = 64
_FEWEST_ELEMENTS = 4096


class SpellSoftmax(Tunable, NodeOptimizer):
    """Writes a Softmax that is not over the last axis as ReduceMax, Sub, Exp, ReduceSum and Div."""

    name = "spell-softmax"
    stage = Stage.FUSION  # the layout cut and the splitter see more in the one op
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"Softmax": _spelled}


def _spelled(node: ir.Node, context: Context) -> Decision:
    x = nodes.required(node)
    axes = parameters.softmax_axes(node)
    if axes is None or len(axes) != 1 or not measures.is_float(x) or nodes.source(x, *families.DEQUANTIZE):
        return None
    run = math.prod(values.nominal_shape(x)[axes[0] + 1 :])
    if run < _SHORTEST_RUN or measures.elements(x) < _FEWEST_ELEMENTS:
        return None
    if measures.length(x, axes[0]) is None:
        return Declined(node, "its axis may be empty")
    if not context.can_write("ReduceMax", "Sub", "Exp", "ReduceSum", "Div"):
        return Declined(node, "the target lacks one of the ops")

    def write(editor: Editor) -> ir.Value:
        powers = editor.op("Exp", editor.op("Sub", x, build.reduce(editor, "ReduceMax", x, axes)))
        return editor.op("Div", powers, build.reduce(editor, "ReduceSum", powers, axes))

    return Selection.replacing(node, write)
