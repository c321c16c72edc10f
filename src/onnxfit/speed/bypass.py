"""Writes a PRelu between two Convs as a Relu and a linear path around it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import residency
from onnxfit.analysis.blocked import Kernel, Machine
from onnxfit.analysis.times import PASS
from onnxfit.graph import nodes
from onnxfit.linear import AffineMap
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.speed import infinities, pricing, spellings


class BypassPRelu(Tunable, NodeOptimizer):
    """Writes a wide PRelu between two narrow Convs as a fused Relu, and a small Conv that goes around it.

    PRelu(u) is `a * u + (1 - a) * Relu(u)`, and the first term is linear from the first Conv to the second.
    """

    name = "bypass-prelu"
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return {"Conv": _bypassed}


def _bypassed(node: ir.Node, context: Context) -> Decision:
    second = linear.dense(node)
    if second is None or not second.is_pointwise or not residency.is_image(second.x):
        return None
    prelu = patterns.sole_source(second.x)
    if prelu is None or nodes.op(prelu) != "PRelu":
        return None
    middle = nodes.required(prelu)
    first = linear.dense(patterns.sole_source(middle))
    if first is None or first.op != "Conv" or (slope := spellings.prelu_slope(prelu)) is None:
        return None

    def spelled(machine: Machine) -> float:
        return 2 * PASS * machine.padded(first.outputs)

    def bypassed(machine: Machine) -> float:
        return machine.time(Kernel(first.inputs, second.outputs, first.taps))

    if not pricing.pays(context, spelled, bypassed):
        return None
    if middle in infinities.tensors(context.model):
        return Declined(node, infinities.REASON)

    def write(editor: Editor) -> ir.Value:
        mix = second.affine_map()
        around = first.computing(editor, first.x, AffineMap(mix.matrix * slope, mix.bias).after(first.affine_map()))
        rectified = editor.op("Relu", middle)
        through = second.computing(editor, rectified, AffineMap(mix.matrix * (1 - slope), np.zeros(second.outputs)))
        return editor.op("Add", through, around)

    return Selection.replacing(node, write)
