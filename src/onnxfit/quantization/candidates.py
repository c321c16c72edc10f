"""Decides which forms each layer could take, and says why a layer can take none."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.linear import LinearLayer
from onnxfit.ops import families, parameters
from onnxfit.qdq import integers
from onnxfit.quantization import forms, units
from onnxfit.quantization.forms import Form
from onnxfit.quantization.units import Unit

# The ops beside layers that ONNX Runtime's CPU provider has integer kernels for.
CPU_KERNELS = families.RESHAPING | {
    *("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "Relu", "Split", "Slice", "Transpose", "Resize"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
}


_INTEGER_OPS = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention", "Bnb4")


def is_quantized(node: ir.Node) -> bool:
    return any(word in node.op_type for word in _INTEGER_OPS)


def ladder(unit: Unit, offered: Sequence[Form], on_cpu: bool) -> list[Form] | str:
    """The forms for a layer or a table, from the fastest to the most precise. A text says why there is none."""
    if unit.is_table:
        is_known = values.rank(unit.node.inputs[1]) is not None and _is_finite(unit.inputs[0])
        return [Form.TABLE] if Form.TABLE in offered and is_known else "the target has no quantized form of a table"
    layer = unit.layer
    assert layer is not None
    if reason := _obstacle(layer):
        return reason
    if any(forms.weight_bits(form) == 4 for form in offered):
        blocks = [form for form in offered if form in forms.BLOCK_BITS]
        return "int4 is for matrix products; use int8 for convolutions" if layer.kernel else blocks
    if on_cpu and layer.op == "ConvTranspose":
        return "the CPU has no integer kernel for it"
    if not layer.kernel and not set(forms.DYNAMIC).isdisjoint(offered):
        return [form for form in offered if form in (*forms.DYNAMIC, Form.NBITS8)]
    if units.stored_weight(layer) is not layer.weight:
        return "its weight is shared with a table"
    return [form for form in offered if form in forms.STATIC] or "the target has no int8 form of it"


def _obstacle(layer: LinearLayer) -> str | None:
    if not units.is_float(layer.x) or values.is_constant(layer.x):
        return "its input is not a float32 activation; --precision float32 converts a float16 model"
    if layer.bias is not None and not (values.is_constant(layer.bias) and layer.has_channel_bias):
        return "its bias is not a constant for each channel"
    if layer.transposes_input or nodes.attribute(layer.node, "alpha", 1.0) != 1:
        return "it transposes its input or scales its product"
    if layer.op == "ConvTranspose" and layer.group > 1:
        return "a grouped ConvTranspose has no axis for its output channels' scales"
    if values.rank(layer.x) is None or 0 in layer.shape:
        return "its input's rank is not known, or it is empty"
    if not all(map(_is_finite, filter(None, (units.stored_weight(layer), layer.bias)))):
        return "its weights hold NaN or infinity"
    return None


def _is_finite(constant: ir.Value) -> bool:
    return bool(np.isfinite(values.known_array(constant)).all())


def can_follow(unit: Unit, ops: Collection[str]) -> bool:
    """Whether an op that is no layer could run on the integers of the layers around it."""
    node = unit.node
    if unit.layer is not None or unit.op not in ops or 0 not in unit.inputs:
        return False
    if len(unit.outputs) != len(nodes.results(node)):
        return False
    if unit.op == "Pad":
        return parameters.pad_fill(node) == 0
    if unit.op in families.RESIZE:
        return integers.why_not_a_move(node) is None or ops is not CPU_KERNELS
    return True
