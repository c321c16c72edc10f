"""Puts a decomposed LayerNormalization back together."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection


class FuseLayerNorm(NodeOptimizer):
    """Puts a decomposed LayerNormalization over the last axes back together, from opset 17 on."""

    name = "fuse-layer-norm"

    def rules(self) -> Mapping[str, Rule]:
        return {
            "Div": _normalization,
            "Mul": lambda node, context: _normalization(node, context) or _absorbed(node, context),
            "Add": _absorbed,
        }


def _normalization(node: ir.Node, context: Context) -> Decision:
    """(x - mean(x)) / sqrt(mean((x - mean(x))**2) + epsilon)"""
    for centred, spread in patterns.either_order(node)[: 1 if nodes.op(node) == "Div" else 2]:
        if nodes.op(node) == "Mul":
            if (reciprocal := nodes.private_source(spread, "Reciprocal")) is None:
                continue
            spread = nodes.required(reciprocal)
        root = nodes.private_source(spread, "Sqrt")
        padded = root and patterns.with_scalar(nodes.private_source(root.inputs[0], "Add"))
        variance = nodes.private_source(padded[0], "ReduceMean") if padded else None
        difference = nodes.source(centred, "Sub")
        mean = difference and nodes.source(difference.inputs[1], "ReduceMean")
        if padded and variance and difference and mean and mean.inputs[0] is difference.inputs[0]:
            return _fused(node, context, mean, variance, padded[1]) if _squares(variance, centred) else None
    return None


def _squares(variance: ir.Node, centred: ir.Value) -> bool:
    square = nodes.private_source(variance.inputs[0], "Pow", "Mul")
    if square is None:
        return False
    if nodes.op(square) == "Pow":
        return patterns.with_scalar(square) == (centred, 2)
    return tuple(square.inputs) == (centred, centred)


def _fused(node: ir.Node, context: Context, mean: ir.Node, variance: ir.Node, epsilon: float) -> Decision:
    x, axes = nodes.required(mean), parameters.reduced_axes(mean)
    known = values.dims(x) or ()
    keeps = all(nodes.attribute(reduction, "keepdims", 1) for reduction in (mean, variance))
    if not axes or axes != parameters.reduced_axes(variance) or not keeps or values.dtype(x) is not ir.DataType.FLOAT:
        return None
    shape = [dim for dim in known[axes[0] :] if isinstance(dim, int)]
    if axes != list(range(axes[0], len(known))) or len(shape) != len(axes):
        return Declined(node, "LayerNormalization works only over the last axes, with fixed lengths")
    if not context.can_write("LayerNormalization"):
        return Declined(node, "the opset or the target lacks LayerNormalization")

    def build(editor: Editor) -> ir.Value:
        ones = editor.constant_like(x, np.ones(shape))
        return editor.op("LayerNormalization", x, ones, axis=-len(axes), epsilon=float(epsilon))

    return Selection.replacing(node, build)


def _absorbed(node: ir.Node, _: Context) -> Decision:
    """A scale or a shift over the normalized axes joins the op's own."""
    pair = patterns.with_constant(node)
    norm = pair and nodes.private_source(pair[0], "LayerNormalization")
    if not pair or not norm or len(nodes.results(norm)) > 1 or values.dtype(pair[0]) is not ir.DataType.FLOAT:
        return None
    scale, bias, factor = (
        values.array(norm.inputs[1]),
        nodes.operand(norm, 2),
        np.asarray(values.array(pair[1])),
    )
    if scale is None or (bias is not None and not values.is_constant(bias)) or not patterns.keeps_shape(*pair):
        return None
    if factor.size != 1 and (factor.size != scale.size or factor.shape[-scale.ndim :] != scale.shape):
        return None
    factor = factor.reshape(scale.shape if factor.size > 1 else ())
    shift = values.array(bias)
    if nodes.op(node) == "Mul":
        scale, shift = scale * factor, None if shift is None else shift * factor
    else:
        shift = np.zeros_like(scale) + factor + (0 if shift is None else shift)

    def build(editor: Editor) -> ir.Value:
        operands = (None if held is None else editor.constant_like(pair[0], held) for held in (scale, shift))
        return editor.copy(norm, [norm.inputs[0], *operands]).outputs[0]

    return Selection.replacing(node, build)
