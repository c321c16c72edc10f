"""Folds per-channel scales and shifts into the weights of the layer before or after them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.cleanup import activations, precision
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.linear import LinearLayer
from onnxfit.ops import families, parameters
from onnxfit.ops.parameters import Affine
from onnxfit.qdq import quantization
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection

_AFFINE_OPS = ("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")
# A bias that is this many times larger than the layer's weights is there to cancel a large input.
_DOMINANT = 1024


class FoldAffine(NodeOptimizer):
    """Folds BatchNormalization and per-channel Mul and Add into Conv, ConvTranspose, Gemm and MatMul."""

    name = "fold-affine"

    def rules(self) -> Mapping[str, Rule]:
        return {**dict.fromkeys(_AFFINE_OPS, _after_layer), "Conv": _before_conv}


def _variable(node: ir.Node) -> ir.Value | None:
    if nodes.op(node) in ("Neg", "BatchNormalization"):
        return node.inputs[0]
    pair = patterns.with_constant(node)
    return None if pair is None else pair.variable


def _affine(node: ir.Node, x: ir.Value, axis: int, channels: int) -> Affine | str:
    """What the node does to `x` along the axis, or why that is not a scale and a shift."""
    ones = np.ones(channels)
    zeros = np.zeros(channels)
    op = nodes.op(node)
    if op == "Neg":
        return Affine(-ones, zeros)
    if op == "BatchNormalization":
        if axis != 1 or (affine := parameters.batch_norm_affine(node)) is None:
            return "it does not normalize the layer's channels by constants"
        return affine
    constant = nodes.required(node, 1 if node.inputs[0] is x else 0)
    shape = values.known_shape(constant)
    rank = len(values.known_dims(x))
    padded = (1,) * (rank - len(shape)) + shape
    if len(shape) > rank or math.prod(shape) != padded[axis] or padded[axis] not in (1, channels):
        return "its constant does not run along the layer's channels"
    vector = np.asarray(values.array(constant), np.float64).reshape(-1) * ones
    if op in ("Add", "Sub"):
        return Affine(ones, vector if op == "Add" else -vector)
    with np.errstate(all="ignore"):
        return Affine(vector if op == "Mul" else 1 / vector, zeros)


def _obstacle(layer: LinearLayer, affine: Affine) -> str | None:
    if quantization.dq_of(layer.weight):
        return "the layer is quantized"
    if not values.is_constant(layer.weight) or (layer.bias is not None and not values.is_constant(layer.bias)):
        return "the layer's weights are not constant"
    if values.dtype(layer.weight) not in families.FLOATS:
        return "the layer is not in floating point"
    if not np.isfinite(affine.scale).all() or not np.isfinite(affine.shift).all():
        return "its constants are not finite"
    if affine.rescales and layer.is_shared:
        return "the layer's weight is shared, and would be stored twice"
    return None


def _loss_after_layer(layer: LinearLayer, affine: Affine) -> str | None:
    held = layer.grouped().swapaxes(1, 2)
    if affine.rescales and (fault := precision.range_fault(held, affine.scale)):
        return fault
    old_bias = layer.bias_array() * affine.scale
    new_bias = old_bias + affine.shift
    if not precision.fits(new_bias, held):
        return "the bias would overflow"
    old_size = np.abs(old_bias).max(initial=0)
    new_size = np.abs(new_bias).max(initial=0)
    if max(old_size, new_size) <= precision.largest_term(held):
        return None
    weight_size = (np.abs(held).max((1, 3), initial=0).reshape(-1) * np.abs(affine.scale)).max(initial=0)
    if old_size > _DOMINANT * max(new_size, weight_size):
        return "its shift cancels a large bias, and the rounding between them would be lost"
    if affine.rescales and new_size > _DOMINANT * weight_size:
        return "a large bias cancels the layer's sum, and would magnify the rounding of scaled weights"
    return None


def _loss_before_conv(grouped: Array, affine: Affine) -> str | None:
    """`grouped` is the weight as [groups, outputs of one group, inputs of one group, kernel]."""
    if affine.rescales and (fault := precision.range_fault(grouped, affine.scale)):
        return fault
    if not affine.shift.any():
        return None
    terms = grouped * affine.shift.reshape(len(grouped), 1, -1, 1)
    largest = max(np.abs(affine.shift).max(), np.sqrt(np.square(terms).sum((2, 3))).max(initial=0))
    if grouped.dtype == np.float16 or largest > precision.largest_term(grouped):
        return "the shift is so large for its type that the Conv's sum would cancel"
    return None


def _after_layer(node: ir.Node, _: Context) -> Decision:
    if (x := _variable(node)) is None or (layer := LinearLayer.ending_in(x.producer())) is None:
        return None
    if layer.op == "MatMul" and layer.bias is None and nodes.op(node) in ("Add", "Sub"):
        return None  # this is its bias
    if not values.sole_reader(x):
        return Declined(node, "the layer's output has other readers")
    affine = _affine(node, x, layer.axis, layer.outputs)
    if isinstance(affine, str):
        return Declined(node, affine)
    if reason := _obstacle(layer, affine) or _loss_after_layer(layer, affine):
        return Declined(node, reason)
    scale = affine.scale.reshape(layer.group, -1, 1, 1)

    def build(editor: Editor) -> ir.Value:
        weight = layer.mapped(editor, partial(_scaled, scale)) if affine.rescales else layer.weight
        bias = None
        if layer.bias is not None or affine.shift.any():
            bias = editor.constant_like(weight, layer.bias_array() * affine.scale + affine.shift)
        return layer.write(editor, layer.x, weight, bias)

    return Selection.replacing(node, build)


def _scaled(scale: Array, weight: Array) -> Array:
    """The product is taken in float64 only where the factor alone does not fit the usual type."""
    usual = np.promote_types(weight.dtype, np.float32)
    fits = (np.abs(np.frexp(scale)[1]) < -np.finfo(usual).minexp).all()
    return np.asarray(weight * (scale.astype(usual) if fits else scale))


def _before_conv(conv: ir.Node, _: Context) -> Decision:
    node = nodes.private_source(conv.inputs[0], "Gather", *_AFFINE_OPS)
    if node is None or (layer := LinearLayer.of(conv)) is None:
        return None
    if nodes.op(node) == "Gather":
        return _reordered_channels(layer, node)
    if (x := _variable(node)) is None or values.dims(x) is None or values.dims(x) != values.dims(layer.x):
        return None
    if activations.ends_gelu(node):
        return Declined(node, "it ends a spelled-out Gelu, which runtimes fuse only while it is whole")
    affine = _affine(node, x, layer.axis, layer.inputs)
    if isinstance(affine, str):
        return Declined(node, affine)
    if reason := _obstacle(layer, affine):
        return Declined(node, reason)
    if affine.shift.any() and (layer.pads is None or any(layer.pads)):
        return Declined(node, "the Conv after it pads with zeros, which a folded shift would not reach")
    if reason := _loss_before_conv(layer.grouped(), affine):
        return Declined(node, reason)
    scale = affine.scale.reshape(layer.group, 1, -1, 1)
    shift = affine.shift.reshape(scale.shape)

    def build(editor: Editor) -> ir.Value:
        weight = layer.mapped(editor, lambda grouped: grouped * scale) if affine.rescales else layer.weight
        bias = layer.bias
        if shift.any():
            bias = editor.constant_like(weight, layer.bias_array() + (layer.grouped() * shift).sum((2, 3)).reshape(-1))
        return layer.write(editor, x, weight, bias)

    return Selection.replacing(conv, build)


def _reordered_channels(layer: LinearLayer, gather: ir.Node) -> Decision:
    x = nodes.required(gather)
    order = values.integers(gather.inputs[1])
    if order is None or parameters.axis_of(gather) != layer.axis or values.dims(x) != values.dims(layer.x):
        return None
    if sorted(order) != list(range(len(order))):
        return None
    if layer.group != 1 or not values.is_constant(layer.weight) or layer.is_shared:
        return Declined(gather, "the Conv after it is grouped, or its weight is shared or not a plain constant")

    def build(editor: Editor) -> ir.Value:
        return layer.write(editor, x, layer.mapped(editor, lambda w: w[:, :, np.argsort(order)]), layer.bias)

    return Selection.replacing(layer.node, build)
