"""Q and DQ nodes on constants."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit import limits
from onnxfit.errors import unknown_name
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families
from onnxfit.qdq import quantization, weights
from onnxfit.qdq.quantization import Grid
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import (
    Context,
    Decision,
    Declined,
    Exactness,
    NodeOptimizer,
    Rule,
    Selection,
    Stage,
)


class FoldQ(NodeOptimizer):
    """Stores a weight that a Q quantizes on every run as integers."""

    name = "fold-q"

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.QUANTIZE, _constant_q)


def _constant_q(q: ir.Node, _: Context) -> Decision:
    if not all(map(values.is_constant, nodes.present(q))):
        return None
    if reason := quantization.fault(q):
        return Declined(q, reason)
    kind = quantization.integer_type(q)
    plain = {values.dtype(value) for value in q.inputs[:2]} == {ir.DataType.FLOAT}
    if kind not in quantization.NARROW or not plain or nodes.attribute(q, "precision"):
        return Declined(q, "only float32 to integers of up to 16 bits is computed offline")
    assert kind is not None
    spread = _spreader(q)

    def compute(x: Array, scale: Array, zero: Array | None = None) -> Array:
        steps = np.rint(x / spread(scale))
        offset = 0 if zero is None else spread(zero.astype(np.float32))
        return np.asarray(np.clip(steps + offset, kind.min, kind.max), np.int32)

    return Selection.replacing(q, lambda editor: editor.derived(nodes.present(q), compute, dtype=kind))


def _spreader(node: ir.Node) -> Callable[[Array], Array]:
    """Shapes a scale or a zero point to broadcast against the node's constant. It holds no reference to the graph."""
    shape = values.known_shape(node.inputs[0])
    along = quantization.axis(node)
    if along is None:  # there is one scale, and no axis to lay it along
        return lambda parameter: parameter.reshape(())
    return partial(quantization.spread, shape=shape, along=along, block=quantization.block_size(node))


@dataclass(frozen=True)
class ConstantFoldingDq(NodeOptimizer):
    """Replaces each DQ of a constant by a float weight. `types` limits it to some integer types."""

    name = "fold-dq"
    stage = Stage.LOWERING
    default = False
    conflicts = ("quantize-weights",)

    types: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in self.types:
            if name.upper() not in ir.DataType.__members__:
                raise unknown_name("element type", name, map(str.lower, ir.DataType.__members__))

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.DEQUANTIZE, self._constant_dq)

    def _constant_dq(self, dq: ir.Node, _: Context) -> Decision:
        result = dq.outputs[0]
        kind = quantization.integer_type(dq)
        if not quantization.is_weight(result) or kind is None:
            return None
        if self.types and kind.name not in map(str.upper, self.types):
            return None
        if result.is_graph_output():
            return Declined(dq, "it is a graph output")
        if values.nominal_bytes(result) > limits.MAX_FOLDED_BYTES or quantization.fault(dq):
            return Declined(dq, quantization.fault(dq) or "the result is past the limit for a folded tensor")
        spread = _spreader(dq)
        wide = np.int64 if kind.is_integer() else np.float32

        def compute(x: Array, scale: Array, zero: Array | None = None) -> Array:
            offset = 0 if zero is None else spread(zero.astype(wide))
            steps = (x.astype(wide) - offset).astype(np.float32)
            return np.asarray(steps * spread(scale.astype(np.float32)))

        return Selection.replacing(dq, lambda e: e.derived(nodes.present(dq), compute, dtype=values.dtype(result)))


class QuantizeWeights(NodeOptimizer):
    """Quantizes the float weight and bias of a Conv, ConvTranspose or Gemm that sits between a DQ and a Q."""

    name = "quantize-weights"
    exactness = Exactness.LOSSY
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), _float_weights)


def output_channel_axis(node: ir.Node) -> int:
    """Of the weight."""
    if nodes.op(node) == "MatMul":
        return len(values.known_dims(node.inputs[1])) - 1
    return int(nodes.op(node) == "ConvTranspose" or (nodes.op(node) == "Gemm" and not nodes.attribute(node, "transB")))


def _float_weights(node: ir.Node, _: Context) -> Decision:
    weight = nodes.required(node, 1)
    bias = nodes.operand(node, 2)
    on = quantization.sound_grid(quantization.dq_of(node.inputs[0]))
    reader = values.sole_reader(node.outputs[0])
    while reader is not None and nodes.op(reader) in ("Relu", "Clip"):
        reader = values.sole_reader(reader.outputs[0])
    if on is None or not quantization.is_q(reader):
        return None
    real_weight = values.array(weight)
    real_bias = values.array(bias)
    if real_weight is None and real_bias is None:
        return None
    new_grid = None
    if real_weight is not None:
        low = min(float(real_weight.min()), 0.0)
        high = max(float(real_weight.max()), 0.0)
        if not np.isfinite(high - low):
            return Declined(node, "its weight holds NaN or infinity")
        step = float(np.float32((high - low) / 255)) or 1.0
        new_grid = Grid(step, round(-128 - low / step), ir.DataType.INT8, ir.DataType.FLOAT)
        weight_scale: Array | None = np.array(step, np.float32)
    else:
        dq = quantization.dq_of(weight)
        usable = (
            dq
            and weights.is_rearrangeable(weight)
            and weights.channel_axis(weight) in (None, output_channel_axis(node))
        )
        weight_scale = values.array(dq.inputs[1]) if dq and usable else None
    if weight_scale is None:
        return Declined(node, "its weight is quantized neither per tensor nor per output channel")
    bias_scale = (np.float32(on.scale) * weight_scale).reshape(-1 if weight_scale.size > 1 else ())
    steps = None
    if real_bias is not None:
        if real_bias.ndim != 1 or bias_scale.size not in (1, real_bias.size):
            return Declined(node, "its bias is not a vector with one element per scale")
        with np.errstate(all="ignore"):
            steps = np.rint(real_bias.astype(np.float64) / bias_scale)
        if not (np.abs(steps) < 2**31).all():
            return Declined(node, "its bias would overflow int32")

    def apply(editor: Editor) -> None:
        editor.before(node)
        if new_grid is not None and real_weight is not None:
            stored = np.clip(np.rint(real_weight / new_grid.scale) + new_grid.zero, -128, 127)
            editor.set_input(node, 1, quantization.dequantize(editor, editor.constant(stored, np.int8), new_grid))
        if steps is not None:
            operands = editor.constant(steps, np.int32), editor.constant(bias_scale)
            zero = editor.constant(np.zeros(bias_scale.shape, np.int32))
            axis = 0 if bias_scale.ndim else None
            editor.set_input(node, 2, editor.op("DequantizeLinear", *operands, zero, axis=axis))

    return Selection((node,), apply)
