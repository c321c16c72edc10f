"""Folds per-channel scales and shifts into the weights of the layer before or after them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.cleanup import activations, precision
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, parameters, windows
from onnxfit.ops.parameters import Affine
from onnxfit.qdq import quantization, weights
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection

_AFFINE_OPS = ("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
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


def _obstacle(affine: Affine, weight: ir.Value, bias: ir.Value | None) -> str | None:
    if quantization.dq_of(weight):
        return "the layer is quantized"
    if not values.is_constant(weight) or (bias is not None and not values.is_constant(bias)):
        return "the layer's weights are not constant"
    if values.dtype(weight) not in families.FLOATS:
        return "the layer is not in floating point"
    if not np.isfinite(affine.scale).all() or not np.isfinite(affine.shift).all():
        return "its constants are not finite"
    if affine.rescales and weights.is_shared(weight):
        return "the layer's weight is shared, and would be stored twice"
    return None


def _by_output_channel(layer: ir.Node) -> Callable[[Array], Array]:
    """Views the layer's weight as [groups, before, output channels of one group, after]."""
    groups = nodes.attribute(layer, "group", 1)
    if nodes.op(layer) == "ConvTranspose":  # [inputs, outputs of one group, kernel...]
        return lambda w: w.reshape(groups, len(w) // groups, w.shape[1], math.prod(w.shape[2:]))
    if nodes.op(layer) == "Conv" or nodes.attribute(layer, "transB"):
        return lambda w: w.reshape(1, 1, len(w), math.prod(w.shape[1:]))
    return lambda w: w.reshape(1, *w.shape, 1)


def _scaled_bias(layer: ir.Node, bias: ir.Value | None, affine: Affine) -> Array:
    held = np.zeros(1) if bias is None else np.asarray(values.array(bias), np.float64)
    return np.asarray(held * nodes.attribute(layer, "beta", 1.0) * affine.scale)


def _loss_after_layer(layer: ir.Node, bias: ir.Value | None, affine: Affine) -> str | None:
    held = _by_output_channel(layer)(np.asarray(values.array(layer.inputs[1])))
    if affine.rescales and (fault := precision.range_fault(held, affine.scale)):
        return fault
    old_bias = _scaled_bias(layer, bias, affine)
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


def _after_layer(node: ir.Node, context: Context) -> Decision:
    if (x := _variable(node)) is None:
        return None
    bias_add = nodes.private_source(x, "Add")
    pair = patterns.with_constant(bias_add)
    layer = nodes.source(x, *_LAYERS) or (pair and nodes.private_source(pair.variable, "MatMul"))
    if not layer or (rank := values.rank(x)) is None or (shape := values.static_shape(layer.inputs[1])) is None:
        return None
    op = nodes.op(layer)
    weight = nodes.required(layer, 1)
    if op == "MatMul" and (len(shape) != 2 or (pair is None and nodes.op(node) in ("Add", "Sub"))):
        return None
    if not values.sole_reader(x):
        return Declined(node, "the layer's output has other readers")
    axis = rank - 1 if op in ("Gemm", "MatMul") else 1
    if not isinstance(channels := values.known_dims(x)[axis], int):
        return None
    affine = _affine(node, x, axis, channels)
    if isinstance(affine, str):
        return Declined(node, affine)
    bias = pair.constant if pair else nodes.operand(layer, 2)
    if pair and bias_add and (values.dims(pair.variable) != values.dims(x) or channels != shape[1]):
        return None
    if reason := _obstacle(affine, weight, bias) or _loss_after_layer(layer, bias, affine):
        return Declined(node, reason)
    return Selection.replacing(node, lambda editor: _rescaled_layer(editor, layer, bias, affine))


def _rescaled_layer(editor: Editor, layer: ir.Node, bias: ir.Value | None, affine: Affine) -> ir.Value:
    weight = nodes.required(layer, 1)
    view = _by_output_channel(layer)

    def rescale(w: Array) -> Array:
        grouped = view(w)
        # The product is taken in float64 only where the factor alone does not fit the usual type.
        usual = np.promote_types(w.dtype, np.float32)
        exponents = np.abs(np.frexp(affine.scale)[1])
        factors = affine.scale.astype(usual) if (exponents < -np.finfo(usual).minexp).all() else affine.scale
        return np.asarray(grouped * factors.reshape(len(grouped), 1, -1, 1))

    if affine.rescales:
        weight = editor.derived([weight], rescale)
    new_bias = None
    if bias is not None or affine.shift.any():
        new_bias = editor.constant_like(weight, _scaled_bias(layer, bias, affine) + affine.shift)
    if nodes.op(layer) == "MatMul":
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
    weight = nodes.required(conv, 1)
    bias = nodes.operand(conv, 2)
    groups = nodes.attribute(conv, "group", 1)
    affine = _affine(node, x, 1, shape[1] * groups)
    if isinstance(affine, str):
        return Declined(node, affine)
    if reason := _obstacle(affine, weight, bias):
        return Declined(node, reason)
    resolved = windows.windows(conv)
    if affine.shift.any() and (resolved is None or any(windows.pads_attribute(resolved))):
        return Declined(node, "the Conv after it pads with zeros, which a folded shift would not reach")
    grouped = (groups, shape[0] // groups, shape[1], math.prod(shape[2:]))
    if reason := _loss_before_conv(np.asarray(values.array(weight)).reshape(grouped), affine):
        return Declined(node, reason)
    scale = affine.scale.reshape(groups, 1, -1, 1)
    shift = affine.shift.reshape(groups, 1, -1, 1)

    def build(editor: Editor) -> ir.Value:
        new_weight = weight
        new_bias = bias
        if affine.rescales:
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
    x = nodes.required(gather)
    weight = nodes.required(conv, 1)
    order = values.integers(gather.inputs[1])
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
