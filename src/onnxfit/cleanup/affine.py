"""Folds per-channel scales and shifts into the weights of the layer before or after them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.cleanup import activations
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, parameters, windows
from onnxfit.qdq import quantization, weights
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection

_AFFINE_OPS = ("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_HALF_PRECISION_RANGE = (2.0**-6, 2.0**6)


class FoldAffine(NodeOptimizer):
    """Folds BatchNormalization and per-channel Mul and Add into Conv, ConvTranspose, Gemm and MatMul."""

    name = "fold-affine"

    def rules(self) -> Mapping[str, Rule]:
        return {**dict.fromkeys(_AFFINE_OPS, _after_layer), "Conv": _before_conv}


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, in float64, with one element per channel."""

    scale: Array
    shift: Array


def _variable(node: ir.Node) -> ir.Value | None:
    if nodes.op(node) in ("Neg", "BatchNormalization"):
        return node.inputs[0]
    pair = patterns.with_constant(node)
    return None if pair is None else pair[0]


def _affine(node: ir.Node, x: ir.Value, axis: int, channels: int) -> Affine | str:
    """What the node does to `x` along the axis, or why that is not a scale and a shift."""
    ones, zeros, op = np.ones(channels), np.zeros(channels), nodes.op(node)
    if op == "Neg":
        return Affine(-ones, zeros)
    if op == "BatchNormalization":
        held = [values.array(value) for value in node.inputs[1:]]
        if axis != 1 or any(a is None for a in held) or not parameters.is_inference_batch_norm(node):
            return "it does not normalize the layer's channels by constants"
        gamma, beta, mean, variance = (np.asarray(a, np.float64) for a in held)
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + nodes.attribute(node, "epsilon", 1e-5))
            return Affine(scale, beta - mean * scale)
    constant = next(value for value in nodes.present(node) if value is not x)
    shape, rank = values.static_shape(constant) or (), values.rank(x) or 0
    padded = (1,) * (rank - len(shape)) + shape
    if len(shape) > rank or math.prod(shape) != padded[axis] or padded[axis] not in (1, channels):
        return "its constant does not run along the layer's channels"
    vector = np.asarray(values.array(constant), np.float64).reshape(-1) * ones
    if op in ("Add", "Sub"):
        return Affine(ones, vector if op == "Add" else -vector)
    with np.errstate(all="ignore"):
        return Affine(vector if op == "Mul" else 1 / vector, zeros)


def _obstacle(affine: Affine, weight: ir.Value, bias: ir.Value | None) -> str | None:
    rescales = bool((affine.scale != 1).any())
    if quantization.dq_of(weight):
        return "the layer is quantized"
    if not values.is_constant(weight) or (bias is not None and not values.is_constant(bias)):
        return "the layer's weights are not constant"
    if values.dtype(weight) not in families.FLOATS:
        return "the layer is not in floating point"
    if not (np.abs(affine.scale) < 1e15).all() or not (np.abs(affine.shift) < 1e30).all():
        return "its constants are not finite, or would overflow the weights"
    if values.dtype(weight) is ir.DataType.FLOAT16:
        low, high = _HALF_PRECISION_RANGE
        if (
            not ((low <= np.abs(affine.scale)) & (np.abs(affine.scale) <= high)).all()
            or (np.abs(affine.shift) > 1e4).any()
        ):
            return "float16 weights would lose precision or overflow"
    return "the layer's weight is shared, and would be stored twice" if rescales and weights.is_shared(weight) else None


def _after_layer(node: ir.Node, context: Context) -> Decision:
    if (x := _variable(node)) is None:
        return None
    bias_add = nodes.private_source(x, "Add")
    pair = patterns.with_constant(bias_add)
    layer = nodes.source(x, *_LAYERS) or (pair and nodes.private_source(pair[0], "MatMul"))
    if not layer or (rank := values.rank(x)) is None or (shape := values.static_shape(layer.inputs[1])) is None:
        return None
    op, weight = nodes.op(layer), nodes.required(layer, 1)
    if op == "MatMul" and (len(shape) != 2 or (pair is None and nodes.op(node) in ("Add", "Sub"))):
        return None
    if not values.sole_reader(x):
        return Declined(node, "the layer's output has other readers")
    axis = rank - 1 if op in ("Gemm", "MatMul") else 1
    if not isinstance(channels := (values.dims(x) or ())[axis], int):
        return None
    affine = _affine(node, x, axis, channels)
    if isinstance(affine, str):
        return Declined(node, affine)
    bias = pair[1] if pair else nodes.operand(layer, 2)
    if pair and bias_add and (values.dims(pair[0]) != values.dims(x) or channels != shape[1]):
        return None
    if reason := _obstacle(affine, weight, bias):
        return Declined(node, reason)
    return Selection.replacing(node, lambda editor: _rescaled_layer(editor, layer, bias, affine))


def _rescaled_layer(editor: Editor, layer: ir.Node, bias: ir.Value | None, affine: Affine) -> ir.Value:
    op, weight, scale = nodes.op(layer), nodes.required(layer, 1), affine.scale
    groups, by_rows = nodes.attribute(layer, "group", 1), op == "Conv" or nodes.attribute(layer, "transB")

    def rescale(w: Array) -> Array:
        factors = scale.astype(np.promote_types(w.dtype, np.float32))
        if op == "ConvTranspose":  # [inputs, outputs of one group, kernel...]
            return np.asarray(w.reshape(groups, len(w) // groups, w.shape[1], -1) * factors.reshape(groups, 1, -1, 1))
        return np.asarray(w.reshape(len(w), -1) * factors[:, None] if by_rows else w * factors)

    if (scale != 1).any():
        weight = editor.derived([weight], rescale)
    new_bias = None
    if bias is not None or affine.shift.any():
        old = 0.0 if bias is None else np.asarray(values.array(bias), np.float64) * nodes.attribute(layer, "beta", 1.0)
        new_bias = editor.constant_like(weight, old * scale + affine.shift)
    if op == "MatMul":
        product = editor.op("MatMul", layer.inputs[0], weight)
        return product if new_bias is None else editor.op("Add", product, new_bias)
    return editor.copy(layer, [layer.inputs[0], weight, new_bias], beta=None).outputs[0]


def _before_conv(conv: ir.Node, _: Context) -> Decision:
    if reorder := nodes.private_source(conv.inputs[0], "Gather"):
        return _reordered_channels(conv, reorder)
    node = nodes.private_source(conv.inputs[0], *_AFFINE_OPS)
    if node is None or (x := _variable(node)) is None or (shape := values.static_shape(conv.inputs[1])) is None:
        return None
    if values.dims(x) is None or values.dims(x) != values.dims(node.outputs[0]):
        return None
    if activations.ends_gelu(node):
        return Declined(node, "it ends a spelled-out Gelu, which runtimes fuse only while it is whole")
    weight, bias, groups = nodes.required(conv, 1), nodes.operand(conv, 2), nodes.attribute(conv, "group", 1)
    affine = _affine(node, x, 1, shape[1] * groups)
    if isinstance(affine, str) or (reason := _obstacle(affine, weight, bias)):
        return Declined(node, affine if isinstance(affine, str) else reason or "")
    resolved = windows.windows(conv)
    if affine.shift.any() and (resolved is None or any(windows.pads_attribute(resolved))):
        return Declined(node, "the Conv after it pads with zeros, which a folded shift would not reach")
    if affine.shift.any() and values.dtype(weight) is ir.DataType.FLOAT16:
        return Declined(node, "in float16 the folded shift would cancel badly")
    grouped = (groups, shape[0] // groups, shape[1], -1)
    scale, shift = (vector.reshape(groups, 1, -1, 1) for vector in (affine.scale, affine.shift))

    def build(editor: Editor) -> ir.Value:
        new_weight, new_bias = weight, bias
        if (scale != 1).any():
            new_weight = editor.derived([weight], lambda w: w.reshape(grouped) * scale)
        if shift.any():
            new_bias = editor.derived(
                nodes.present(conv)[1:],
                lambda w, b=0.0: b + (w.reshape(grouped) * shift).sum((2, 3)).reshape(-1),
                shape[:1],
            )
        return editor.copy(conv, [x, new_weight, new_bias]).outputs[0]

    return Selection.replacing(conv, build)


def _reordered_channels(conv: ir.Node, gather: ir.Node) -> Decision:
    x, weight, order = nodes.required(gather), nodes.required(conv, 1), values.integers(gather.inputs[1])
    if order is None or parameters.axis_of(gather) != 1 or values.dims(x) != values.dims(gather.outputs[0]):
        return None
    if sorted(order) != list(range(len(order))):
        return None
    if nodes.attribute(conv, "group", 1) != 1 or not values.is_constant(weight) or weights.is_shared(weight):
        return Declined(gather, "the Conv after it is grouped, or its weight is shared or not a plain constant")

    def build(editor: Editor) -> ir.Value:
        reordered = editor.derived([weight], lambda w: w[:, np.argsort(order)])
        return editor.copy(conv, [x, reordered, *conv.inputs[2:]]).outputs[0]

    return Selection.replacing(conv, build)
