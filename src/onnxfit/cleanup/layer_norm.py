"""Puts a decomposed LayerNormalization back together."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.matching import OneOf, Op, Scalar
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection

_MEAN = Op("ReduceMean", "x", ..., keepdims=1, shared=True).named("mean")
_CENTRED = Op("Sub", "x", _MEAN, shared=True).named("centred")
_SQUARE = OneOf(Op("Pow", "centred", 2), Op("Mul", "centred", "centred"))
_VARIANCE = Op("ReduceMean", _SQUARE, ..., keepdims=1).named("variance")
_SPREAD = Op("Sqrt", Op("Add", _VARIANCE, Scalar().named("epsilon")))
_NORMALIZED = OneOf(Op("Div", _CENTRED, _SPREAD), Op("Mul", _CENTRED, Op("Reciprocal", _SPREAD)))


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
    if (found := _NORMALIZED.match(node)) is None:
        return None
    x = found["x"]
    known = values.dims(x)
    axes = parameters.reduced_axes(found.node("mean"))
    if not axes or axes != parameters.reduced_axes(found.node("variance")):
        return None
    if known is None or values.dtype(x) is not ir.DataType.FLOAT:
        return None
    shape = [dim for dim in known[axes[0] :] if isinstance(dim, int)]
    if axes != list(range(axes[0], len(known))) or len(shape) != len(axes):
        return Declined(node, "LayerNormalization works only over the last axes, with fixed lengths")
    if not context.can_write("LayerNormalization"):
        return Declined(node, "the opset or the target lacks LayerNormalization")

    def build(editor: Editor) -> ir.Value:
        ones = editor.constant_like(x, np.ones(shape))
        return editor.op("LayerNormalization", x, ones, axis=-len(axes), epsilon=float(found.number("epsilon")))

    return Selection.replacing(node, build)


def _absorbed(node: ir.Node, _: Context) -> Decision:
    """A scale or a shift over the normalized axes joins the op's own."""
    pair = patterns.with_constant(node)
    norm = pair and nodes.private_source(pair.variable, "LayerNormalization")
    if not pair or not norm or len(nodes.results(norm)) > 1 or values.dtype(pair.variable) is not ir.DataType.FLOAT:
        return None
    scale = values.array(norm.inputs[1])
    bias = nodes.operand(norm, 2)
    factor = np.asarray(values.array(pair.constant))
    if (
        scale is None
        or (bias is not None and not values.is_constant(bias))
        or not patterns.keeps_shape(pair.variable, pair.constant)
    ):
        return None
    if factor.size != 1 and (factor.size != scale.size or factor.shape[-scale.ndim :] != scale.shape):
        return None
    factor = factor.reshape(scale.shape if factor.size > 1 else ())
    shift = values.array(bias)
    if nodes.op(node) == "Mul":
        scale = scale * factor
        shift = None if shift is None else shift * factor
    else:
        shift = np.zeros_like(scale) + factor + (0 if shift is None else shift)

    def build(editor: Editor) -> ir.Value:
        operands = (None if held is None else editor.constant_like(pair.variable, held) for held in (scale, shift))
        return editor.copy(norm, [norm.inputs[0], *operands]).outputs[0]

    return Selection.replacing(node, build)
