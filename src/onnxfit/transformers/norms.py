"""Normalizations as exporters spell them out."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.rewrite import build, formulas, patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.matching import Match, OneOf, Op, Pattern, Scalar, Where
from onnxfit.rewrite.normalizations import OVER_RMS, RMS, inverse, mean, root, square
from onnxfit.rewrite.optimizer import Context, Decision, NodeOptimizer, Rule, Selection
from onnxfit.rewrite.terms import Term

_WEIGHT = Where(lambda value: values.rank(value) == 1).named("weight")
_RMS_NORM = OneOf(Op("Mul", OVER_RMS, _WEIGHT), Op("Mul", "x", Op("Mul", inverse(RMS), _WEIGHT)))

_CENTRED = Op("Sub", "x", mean("x", shared=True).named("mean"), shared=True).named("centred")

# tf.nn.moments subtracts the square of the centred tensor's mean, which is zero but for rounding.
_OFFSET_SQUARED = Op("Mul", mean("centred").named("offset"), "offset")
_CORRECTED_VARIANCE = Op("Max", Op("Sub", mean(square("centred")).named("variance"), _OFFSET_SQUARED), 0)

# TensorFlow computes x * factor + (bias - mean * factor), where factor is weight / spread. The axes can be any,
# since tf2onnx moves the whole pattern to channels-first.
_ANY_CENTRED = Op("Sub", "x", mean("x", shared=True, any_axes=True).named("mean"), shared=True).named("centred")
_SQUARED = OneOf(Op("Pow", _ANY_CENTRED, 2), Op("Mul", _ANY_CENTRED, "centred"))
_INVERSE_SPREAD = inverse(root(mean(_SQUARED, any_axes=True).named("variance")))
_FACTOR = OneOf(Op("Mul", _INVERSE_SPREAD, "weight"), _INVERSE_SPREAD).named("factor")
_SCALED_MEAN = Op("Mul", "mean", "factor")
_MINUS_SCALED_MEAN = OneOf(Op("Mul", Op("Neg", "mean"), "factor"), Op("Neg", _SCALED_MEAN))
_SHIFT = OneOf(Op("Sub", "bias", _SCALED_MEAN), Op("Add", _MINUS_SCALED_MEAN, "bias"), _MINUS_SCALED_MEAN)
_LAYER_NORM = OneOf(
    Op("Add", Op("Mul", "x", _FACTOR), _SHIFT),
    Op("Sub", Op("Mul", "x", _FACTOR), _SCALED_MEAN),
    Op("Mul", "centred", _FACTOR),
)


def _is_over_samples(node: ir.Node) -> bool:
    return parameters.reduced_axes(node) == [0, 2, 3]


def _is_rows(value: ir.Value) -> bool:
    known = values.dims(value)
    return known is not None and len(known) == 4 and known[0] == known[3] == 1 and isinstance(known[2], int)


def _filled(number: float) -> Pattern:
    spread = Op("Expand", Where(lambda value: patterns.is_filled_with(value, number)), ..., shared=True)
    return OneOf(spread, Where(lambda value: patterns.is_filled_with(value, number)))


# Keras 2 runs a BatchNormalization in training mode on [1, rows, length, 1], whose channels are the rows.
_ROW_MEAN = Op("ReduceMean", "x", ..., keepdims=1, where=_is_over_samples).named("mean")
_ROW_SQUARES = Op("ReduceSumSquare", Op("Sub", "x", "mean"), ..., keepdims=0, where=_is_over_samples)
_BATCH_NORM_OF_ROWS = Op(
    "BatchNormalization",
    Where(_is_rows).named("x"),
    _filled(1),
    _filled(0),
    OneOf(Op("Squeeze", _ROW_MEAN, ...), Op("Reshape", _ROW_MEAN, ...)),
    Op("Div", _ROW_SQUARES, Scalar().named("length")),
    where=parameters.is_inference_batch_norm,
)
_DEFAULT_EPSILON = 1e-5


class RespellNorms(NodeOptimizer):
    """Puts RMSNormalization back together, and spells TensorFlow's normalizations as runtimes recognise them."""

    name = "respell-norms"

    def rules(self) -> Mapping[str, Rule]:
        return {
            "Mul": lambda node, context: _layer_norm(node, context) or _rms_norm(node, context) or _division(node),
            "Add": _layer_norm,
            "Sub": _layer_norm,
            "Max": _variance,
            "BatchNormalization": _batch_norm_of_rows,
        }


def _is_float32(found: Match) -> bool:
    return values.dtype(found["x"]) is ir.DataType.FLOAT


def _over_rms(editor: Editor, x: ir.Value, epsilon: float) -> ir.Value:
    """PyTorch's spelling, the only one that a stock session of ONNX Runtime fuses."""
    mean_square = build.reduce(editor, "ReduceMean", editor.op("Pow", x, editor.constant_like(x, 2)), [-1])
    return editor.op("Div", x, editor.op("Sqrt", editor.op("Add", mean_square, editor.constant_like(x, epsilon))))


def _normalized(editor: Editor, x: ir.Value, epsilon: float) -> ir.Value:
    return _over_rms(editor, editor.op("Sub", x, build.reduce(editor, "ReduceMean", x, [-1])), epsilon)


def _with_weights(editor: Editor, x: ir.Value, found: Match) -> ir.Value:
    for op, name in (("Mul", "weight"), ("Add", "bias")):
        if (operand := found.get(name)) is not None:
            x = editor.op(op, x, operand)
    return x


def _rms_norm(node: ir.Node, context: Context) -> Decision:
    if (found := _RMS_NORM.match(node)) is None or not _is_float32(found):
        return None
    x = found["x"]
    epsilon = float(found.number("epsilon"))
    is_layer_norm = (centring := x.producer()) is not None and _CENTRED.match(centring) is not None
    has_row_weight = values.dims(found["weight"]) == values.nominal_shape(x)[-1:]
    if has_row_weight and not is_layer_norm and context.can_write("RMSNormalization"):
        return Selection.replacing(node, lambda e: e.op("RMSNormalization", x, found["weight"], epsilon=epsilon))
    if x not in node.inputs or not context.can_write("Pow", "Div"):  # the weight is applied last already
        return None
    return Selection.replacing(node, lambda editor: _with_weights(editor, _over_rms(editor, x, epsilon), found))


def _division(node: ir.Node) -> Decision:
    if (found := OVER_RMS.match(node)) is None or not _is_float32(found):
        return None
    return Selection.replacing(node, lambda editor: _over_rms(editor, found["x"], found.number("epsilon")))


def _variance(node: ir.Node, _: Context) -> Decision:
    if (found := _CORRECTED_VARIANCE.match(node)) is None:
        return None
    centring = found["centred"].producer()
    if centring is None or _CENTRED.match(centring) is None or values.dtype(found["centred"]) is not ir.DataType.FLOAT:
        return None
    return Selection.bypassing(node, found["variance"])


def _layer_norm(node: ir.Node, _: Context) -> Decision:
    if (found := _LAYER_NORM.match(node)) is None or not _is_float32(found):
        return None
    x = found["x"]
    epsilon = found.number("epsilon")
    axes = parameters.reduced_axes(found.node("mean"))
    if not axes or axes != parameters.reduced_axes(found.node("variance")):
        return None
    if axes == [len(values.known_dims(x)) - 1] and values.rank(found.get("weight")) in (None, 1):
        return Selection.replacing(node, lambda e: _with_weights(e, _normalized(e, x, epsilon), found))
    if values.dims(found["factor"]) != values.dims(x) or not values.is_constant(found.get("weight")):
        return None  # where the factor is small, as in an instance norm, TensorFlow's order does less work
    return Selection.replacing(
        node, lambda e: _with_weights(e, formulas.normalized(Term(e, x), axes, epsilon).result.value, found)
    )


def _batch_norm_of_rows(node: ir.Node, _: Context) -> Decision:
    if (found := _BATCH_NORM_OF_ROWS.match(node)) is None or not _is_float32(found):
        return None
    x = found["x"]
    if found.number("length") != values.nominal_shape(x)[2]:
        return None
    epsilon = nodes.attribute(node, "epsilon", _DEFAULT_EPSILON)
    # The rows were reshaped from a tensor that ends in them, whose shape the weights that follow expect.
    reshape = nodes.source(x, "Reshape")
    source = None if reshape is None else nodes.required(reshape)
    known = values.dims(source)
    restoring = values.sole_reader(node.outputs[0])
    is_round_trip = (
        restoring is not None and nodes.op(restoring) == "Reshape" and values.dims(restoring.outputs[0]) == known
    )
    if source is not None and restoring is not None and is_round_trip and known and known[-1] == found.number("length"):
        return Selection.replacing(restoring, lambda editor: _normalized(editor, source, epsilon))
    return Selection.replacing(
        node, lambda e: build.unsqueeze(e, _normalized(e, build.squeeze(e, x, [3]), epsilon), [3])
    )
