"""Writes matrix products and embedding tables in the forms that need no calibrated grid."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops.parameters import Span
from onnxfit.quantization import forms
from onnxfit.quantization.forms import Form, Plan
from onnxfit.quantization.rounding import Rounded
from onnxfit.quantization.units import Unit
from onnxfit.quantization.weights import Weights, block_size
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.terms import Term

_T = ir.DataType
_SMALLEST_ROW = 1e-20


def write(editor: Editor, members: Sequence[Unit], plan: Plan, weights: Weights) -> None:
    inputs: dict[tuple[ir.Value, Form], tuple[Sequence[ir.Value], Term | None]] = {}
    for unit in members:
        if (form := plan.get(unit.node)) is None or form in forms.STATIC:
            continue
        editor.before(unit.node)
        rounded = weights.rounded(unit, form)
        x = Term(editor, nodes.required(unit.node))
        if form is Form.TABLE:
            result = _looked_up(editor, unit, rounded)
        elif form in forms.DYNAMIC:
            if (key := (unit.inputs[0], form)) not in inputs:
                inputs[key] = _dynamic_input(x, weights.grids.smoothing(unit.inputs[0]), form)
            result = _dynamic_product(editor, *inputs[key], rounded)
        elif form in (Form.NBITS4, Form.NBITS8):
            result = _matmul_nbits(x, rounded, form)
        else:
            result = x @ _dequantized_blocks(editor, rounded, form)
        if unit.layer is not None and unit.layer.bias is not None:
            result += unit.layer.bias_array().astype(np.float32)
        editor.replace(unit.node.outputs[0], result.value)


def _dynamic_input(x: Term, smoothing: Array, form: Form) -> tuple[Sequence[ir.Value], Term | None]:
    """The outputs of DynamicQuantizeLinear, and what each row was divided by."""
    x *= 1 / smoothing
    rows = None
    if form is Form.DYNAMIC_ROWS:
        rows = x.op("Abs").reduce("ReduceMax", [-1]) + _SMALLEST_ROW
        x /= rows
    return x.editor.node("DynamicQuantizeLinear", [x.value], {}, 3).outputs, rows


def _dynamic_product(editor: Editor, quantized: Sequence[ir.Value], rows: Term | None, rounded: Rounded) -> Term:
    """A stock session fuses these ops into one."""
    integers, scale, zero = quantized
    scales = Term(editor, scale) * rounded.scales.reshape(-1)
    weight = editor.constant(np.ascontiguousarray(rounded.integers[0].T))
    product = Term(editor, editor.op("MatMulInteger", integers, weight, zero)).cast(_T.FLOAT) * scales
    return product if rows is None else product * rows


def _matmul_nbits(x: Term, rounded: Rounded, form: Form) -> Term:
    editor = x.editor
    _, outputs, depth = rounded.integers.shape
    bits = forms.weight_bits(form)
    blocks = _whole_blocks(rounded, form)
    operands = (
        [_packed(blocks), rounded.scales[0], _packed(rounded.zeros[0])] if bits == 4 else [blocks, rounded.scales[0]]
    )
    attributes = {"K": depth, "N": outputs, "bits": bits, "block_size": block_size(form)}
    # Level 4 lets the kernel quantize its input to 8 bits, block by block.
    product = editor.op(
        "com.microsoft:MatMulNBits", x.value, *map(editor.constant, operands), **attributes, accuracy_level=4
    )
    return Term(editor, product)


def _whole_blocks(rounded: Rounded, form: Form) -> Array:
    """[outputs, blocks, block]."""
    integers: Array = rounded.integers[0]
    if missing := -integers.shape[1] % block_size(form):
        integers = np.pad(integers, [(0, 0), (0, missing)])
    return integers.reshape(len(integers), -1, block_size(form))


def _packed(nibbles: Array) -> Array:
    """Two to a byte along the last axis, the first in the low half."""
    even = np.pad(nibbles, [(0, 0)] * (nibbles.ndim - 1) + [(0, nibbles.shape[-1] % 2)])
    return np.asarray(even[..., 0::2] | even[..., 1::2] << 4)


def _dequantized_blocks(editor: Editor, rounded: Rounded, form: Form) -> Term:
    kind = (_T.UINT4 if form is Form.BLOCKS4 else _T.UINT8).numpy()
    integers, zeros = (np.ascontiguousarray(array[0].T).view(kind) for array in (rounded.integers, rounded.zeros))
    operands = map(editor.constant, (integers, np.ascontiguousarray(rounded.scales[0].T), zeros))
    return Term(editor, editor.op("DequantizeLinear", *operands, axis=0, block_size=block_size(form)))


def _looked_up(editor: Editor, unit: Unit, rounded: Rounded) -> Term:
    """The table is stored as 8-bit MatMulNBits stores a weight, so an output layer that is tied to it shares it."""
    indices = nodes.required(unit.node, 1)
    blocks, scales = (
        Term(editor, editor.op("Gather", editor.constant(array), indices))
        for array in (_whole_blocks(rounded, Form.TABLE), rounded.scales[0])
    )
    rank = len(values.known_dims(indices))
    real = (blocks.cast(_T.FLOAT) - float(rounded.zeros.flat[0])) * scales.unsqueeze([rank + 1])
    width = rounded.integers.shape[2]
    padded = width + -width % block_size(Form.TABLE)
    joined = editor.op("Reshape", real.value, editor.integers([0] * rank + [padded]))
    rows = Term(editor, joined if padded == width else build.slice_(editor, joined, {rank: Span(0, width, 1)}))
    return rows if nodes.attribute(unit.node, "axis", 0) in (0, -2) else rows.transpose([rank, *range(rank)])
