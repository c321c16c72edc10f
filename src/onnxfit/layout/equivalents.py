"""Ops that have a different op, or different weights, as their form in the other layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.analysis import cost_models
from onnxfit.analysis.cost_model import FormCosts
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.layout import forms
from onnxfit.layout.forms import Entry, ExtraForm, Form, Handler, Inputs, first
from onnxfit.linear import LinearLayer
from onnxfit.ops import families, parameters, ranks
from onnxfit.ops.permutations import Perm, permuted
from onnxfit.qdq import quantization, weights
from onnxfit.rewrite import build, formulas
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import infer

CONV_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)

# A channels-last accelerator runs these forms as they are, so it need not ask for them.
_NATIVE_WHEN_CHANNELS_LAST = (ExtraForm.BATCH_NORM, ExtraForm.GLOBAL_POOL, ExtraForm.PRELU)


def other_form(entry: Entry) -> Form[Perm] | None:
    """An op with neither a form of its own nor an equivalent is fixed."""
    op = nodes.op(entry.node)
    if not infer.is_sound(entry.node):
        return None
    if op in families.RESIZE:
        return _resize(entry)
    if op == "PRelu" and _moves_slopes_off_channels(entry) and not _is_asked_for(entry, ExtraForm.PRELU):
        return None
    if op == "ReduceMean" and _gains_nothing(entry) and _is_in_layer_norm(entry.node):
        return None
    if op in ("Reshape", "Flatten") and (form := _flatten_into_weights(entry)) is not None:
        return form
    if (form := forms.own_form(entry)) is not None:
        return form
    return _EQUIVALENTS[op](entry) if op in _EQUIVALENTS else None


def _is_asked_for(entry: Entry, form: ExtraForm) -> bool:
    return form in entry.extra_forms or (entry.context.target.channels_last and form in _NATIVE_WHEN_CHANNELS_LAST)


def _gains_nothing(entry: Entry) -> bool:
    """A channels-last accelerator would move a channels-first form straight back, Transposes and all."""
    return entry.context.target.channels_last


def _costs(entry: Entry) -> FormCosts:
    return cost_models.of(entry.context.target).forms


def _layer_cost(entry: Entry) -> float:
    smaller = min(values.nominal_bytes(nodes.required(entry.node)), values.nominal_bytes(entry.node.outputs[0]))
    return _costs(entry).layer * smaller


def _is_in_layer_norm(mean: ir.Node) -> bool:
    """Compilers fuse one that is spelled out, but only over the last axis."""
    rank = values.rank(mean.inputs[0])
    if rank is None or parameters.reduced_axes(mean) != [rank - 1]:
        return False
    centres = any(nodes.op(reader) == "Sub" for reader in mean.outputs[0].consumers())
    return centres or nodes.source(mean.inputs[0], "Pow", "Mul") is not None


def _moves_slopes_off_channels(entry: Entry) -> bool:
    slopes = values.dims(entry.node.inputs[1])
    rank = len(entry.perm)
    if slopes is None or rank < 2 or len(slopes) < rank - 1:
        return False
    return slopes[1 - rank] != 1 and entry.perm[1] != 1


def _product(entry: Entry) -> Form[Perm] | None:
    """A product with a constant matrix is a 1x1 Conv once the last axis is the channel axis."""
    rank = len(entry.perm)
    layer = LinearLayer.of(entry.node)
    if layer is None or not layer.is_rearrangeable or values.rank(layer.x) != rank:
        return None
    if values.dtype(layer.weight) not in CONV_TYPES or not entry.context.can_write("Conv"):
        return None
    if rank == 2:
        return _matrix_as_conv(entry, layer)
    if _gains_nothing(entry) and not _is_asked_for(entry, ExtraForm.IMAGE_CONV):
        return None
    if rank != ranks.PICTURE and not _is_asked_for(entry, ExtraForm.SEQUENCE_CONV):
        return None
    if rank < 2 or entry.perm[1] != layer.axis or rank > ranks.VOLUME or _may_be_empty_image(entry):
        return None
    return forms.same_rank(entry, lambda editor, x: layer.as_conv(editor, first(x), None), cost=_layer_cost(entry))


def _may_be_empty_image(entry: Entry) -> bool:
    """A Conv takes an empty batch, but no other empty axis."""
    known = values.dims(entry.node.inputs[0])
    if known is None or len(known) != len(entry.perm):
        return True
    return not all(symbolic.never_zero(length) for length in permuted(known, entry.perm)[1:])


def _matrix_as_conv(entry: Entry, layer: LinearLayer) -> Form[Perm] | None:
    """Exporters flatten an image to [pixels, channels] for Gemm. Transposed, it is an image of one row."""
    shape = values.static_shape(layer.x)
    if not _is_asked_for(entry, ExtraForm.SEQUENCE_CONV) or _gains_nothing(entry):
        return None
    if nodes.source(layer.x, *families.RESHAPING, *families.ELEMENTWISE) is None:
        return None  # a matrix that was never an image; Gemm's own flags take its Transpose
    if shape is None or not values.is_constant(layer.weight) or layer.transposes_input:
        return None
    if nodes.attribute(layer.node, "alpha", 1.0) != 1 or nodes.attribute(layer.node, "beta", 1.0) != 1:
        return None
    if layer.bias is not None and values.static_shape(layer.bias) != (layer.outputs,):
        return None

    def write(editor: Editor, x: Inputs) -> ir.Value:
        image = build.reshape(editor, first(x), (1, layer.inputs, 1, shape[0]))
        return build.reshape(editor, layer.as_conv(editor, image, layer.bias), (layer.outputs, shape[0]))

    return forms.same_rank(entry, write, cost=2 * _layer_cost(entry))


def _conv(entry: Entry) -> Form[Perm] | None:
    """A 1x1 Conv is a MatMul once the channel axis is last."""
    layer = LinearLayer.of(entry.node)
    if layer is None or entry.perm[-1] != layer.axis or layer.group != 1 or not layer.is_pointwise:
        return None
    if not layer.is_rearrangeable or not entry.context.can_write("MatMul"):
        return None
    if quantization.dq_of(layer.bias):  # the Add would leave the group
        return None
    return forms.same_rank(entry, lambda editor, x: layer.as_matmul(editor, first(x)), cost=_layer_cost(entry))


def _layer_norm(entry: Entry) -> Form[Perm] | None:
    """Over other axes than the last, it has to be spelled out."""
    node = entry.node
    x = nodes.required(node)
    rank = len(entry.perm)
    known = values.dims(x)
    if not _is_asked_for(entry, ExtraForm.LAYER_NORM) or _gains_nothing(entry):
        return None
    if known is None or (axis := parameters.axis_of(node, -1)) is None or len(nodes.results(node)) > 1:
        return None
    if any(values.rank(value) not in range(rank - axis + 1) for value in nodes.present(node)[1:]):
        return None
    if values.dtype(x) is not ir.DataType.FLOAT or quantization.dq_of(x):
        return None
    if not all(isinstance(length, int) for length in known[axis:]):
        return None
    if not entry.context.can_write("Conv", "ReduceMean", "Sqrt", "Div"):
        return None
    if rank == ranks.SEQUENCE and _may_be_empty_image(entry):  # its means become Convs
        return None
    moved = sorted(map(entry.perm.index, range(axis, rank)))

    def write(editor: Editor, x: Inputs) -> ir.Value:
        return formulas.layer_norm(editor, x, moved, parameters.epsilon(node), mean_as_conv=True)

    cost = _costs(entry).layer_norm * values.nominal_bytes(node.outputs[0])
    return forms.same_rank(entry, write, range(len(nodes.present(node))), cost)


def _batch_norm(entry: Entry) -> Form[Perm] | None:
    node = entry.node
    if not _is_asked_for(entry, ExtraForm.BATCH_NORM) or values.dtype(node.inputs[0]) is not ir.DataType.FLOAT:
        return None
    if (affine := parameters.batch_norm_affine(node)) is None:
        return None
    shape = [-1 if axis == 1 else 1 for axis in entry.perm]

    def write(editor: Editor, x: Inputs) -> ir.Value:
        scaled = editor.op("Mul", x[0], editor.constant(affine.scale.reshape(shape), np.float32))
        return editor.op("Add", scaled, editor.constant(affine.shift.reshape(shape), np.float32))

    return forms.same_rank(entry, write, cost=_costs(entry).batch_norm * values.nominal_bytes(node.outputs[0]))


def _global_pool(entry: Entry) -> Form[Perm] | None:
    """With the channels elsewhere, it is a reduction."""
    op = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}[nodes.op(entry.node)]
    axes = [position for position, axis in enumerate(entry.perm) if axis >= 2]
    if not _is_asked_for(entry, ExtraForm.GLOBAL_POOL) or not axes or not entry.context.can_write(op):
        return None
    return forms.same_rank(entry, lambda editor, x: forms.write_reduction(entry.context, editor, op, first(x), axes, 1))


def _resize(entry: Entry) -> Form[Perm] | None:
    """Every runtime resizes the axes after the channels. Elsewhere, a few have a kernel for nearest."""
    node = entry.node
    perm = entry.perm
    if nodes.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if (scales := parameters.resize_scales(node)) is None or len(scales) != len(perm):
        return None
    moved = permuted(scales, perm)
    channels_first = moved[:2] == (1, 1)
    is_nearest = nodes.attribute(node, "mode", "nearest") == "nearest"
    if not is_nearest and values.dtype(node.outputs[0]) not in families.FLOATS:
        return None  # the kernel of each layout rounds integers in its own way
    if not channels_first and not (is_nearest and entry.context.target.resizes_any_axis):
        return None

    def write(editor: Editor, x: Inputs) -> ir.Value:
        if not parameters.resizes_by_size(node):
            return build.resize(editor, node, first(x), moved)
        if (axes := nodes.attribute(node, "axes")) is not None:
            return editor.copy(node, x, axes=[perm.index(axis % len(perm)) for axis in axes]).outputs[0]
        return editor.copy(node, [*x[:3], editor.op("Gather", x[3], editor.integers(perm))]).outputs[0]

    is_slower = scales[:2] == [1, 1] and not channels_first
    cost = _costs(entry).resize * values.nominal_bytes(nodes.required(node)) if is_slower else 0
    return forms.same_rank(entry, write, cost=cost)


def _flatten_into_weights(entry: Entry) -> Form[Perm] | None:
    """Transpose, Flatten, Gemm: the rows of the weight can take the permutation instead."""
    node = entry.node
    perm = entry.perm
    before = values.dims(node.inputs[0])
    after = values.dims(node.outputs[0])
    if entry.input != 0 or before is None or after is None or len(after) != 2 or perm[0] != 0 or before[0] != after[0]:
        return None
    between: list[ir.Node] = []
    reader = values.sole_reader(node.outputs[0])
    while reader is not None and (nodes.op(reader) in families.QDQ and quantization.is_per_tensor(reader)):
        between.append(reader)
        reader = values.sole_reader(reader.outputs[0])
    layer = LinearLayer.of(reader)
    if layer is None or layer.x is not [node, *between][-1].outputs[0] or layer.transposes_input:
        return None
    features = [dim for dim in before[1:] if isinstance(dim, int)]
    if len(features) != len(before) - 1 or math.prod(features) != layer.inputs or not layer.is_rearrangeable:
        return None
    view = [*features, layer.outputs] if layer.output_axis else [layer.outputs, *features]
    order = (*(axis - 1 for axis in perm[1:]), len(features)) if layer.output_axis else perm

    def write(editor: Editor, x: Inputs) -> Sequence[ir.Value]:
        flat = editor.op("Reshape", x[0], editor.integers([-1, layer.inputs]))
        for step in between:
            flat = editor.copy(step, [flat, *step.inputs[1:]]).outputs[0]
        rearranged = weights.rearranged(editor, layer.weight, view, order, layer.shape, None)
        return editor.copy(layer.node, [flat, rearranged, *layer.node.inputs[2:]]).outputs

    return Form({0: perm}, {}, write, replaces=layer.node)


_EQUIVALENTS: dict[str, Handler] = {
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "Gemm": _product,
    "LayerNormalization": _layer_norm,
    "MatMul": _product,
}
