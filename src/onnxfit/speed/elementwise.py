"""Faster spellings for elementwise ops outside the blocked layout."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.analysis import measures
from onnxfit.graph import nodes, values
from onnxfit.ops import families
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.speed import infinities

_FEWEST_ELEMENTS = 4096
_SHORT_RUN = 4
_MOST_ROWS = 4096


class FastElementwise(Tunable, NodeOptimizer):
    """Writes PRelu as LeakyRelu or Max, and repeats a constant that is broadcast along a very short last axis.

    ONNX Runtime's PRelu branches on each element, and its broadcasts take a step for each run along the last axis.
    """

    name = "fast-elementwise"
    stage = Stage.FUSION  # a blocked spelling is better, so this takes what is left
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"PRelu": _prelu, **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _short_runs)}


def _is_large_float(x: ir.Value) -> bool:
    may_be_large = values.static_shape(x) is None or measures.elements(x) >= _FEWEST_ELEMENTS
    return measures.is_float(x) and may_be_large


def _prelu(node: ir.Node, context: Context) -> Decision:
    x = nodes.required(node)
    slope = nodes.required(node, 1)
    if not _is_large_float(x) or not values.is_constant(slope) or not context.can_write("LeakyRelu", "Max", "Mul"):
        return None
    if nodes.source(x, *families.DEQUANTIZE) is not None:
        return None
    if (uniform := patterns.with_scalar(node)) is not None:
        return Selection.replacing(node, lambda editor: editor.op("LeakyRelu", x, alpha=float(uniform.number)))
    if not (values.known_array(slope) <= 1).all():
        return Declined(node, "a slope is above 1")
    if not values.known_array(slope).all() and x in infinities.tensors(context.model):
        return Declined(node, infinities.REASON)
    return Selection.replacing(node, lambda editor: editor.op("Max", x, editor.op("Mul", x, slope)))


def _short_runs(node: ir.Node, _: Context) -> Decision:
    """Such as the mean of each colour, taken from a channels-last image."""
    if (pair := patterns.with_constant(node)) is None or not _is_large_float(pair.variable):
        return None
    x, numbers = pair
    known = values.dims(x)
    if known is None or len(known) < 2 or not patterns.keeps_shape(x, numbers):
        return None
    rows, run = known[-2:]
    if not isinstance(rows, int) or not isinstance(run, int) or run > _SHORT_RUN or not 1 < rows <= _MOST_ROWS:
        return None
    if measures.elements(numbers) != run or set(values.known_shape(numbers)[:-1]) - {1}:
        return None

    def write(editor: Editor) -> ir.Value:
        repeated = editor.constant(np.tile(values.known_array(numbers).reshape(-1), (rows, 1)))
        return editor.copy(node, [x, repeated]).outputs[0]

    return Selection.replacing(node, write)
