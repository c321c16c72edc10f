"""The forms in which a layer can be quantized."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnxfit.errors import unknown_name


class Form(enum.StrEnum):
    """The values are what a target's profile lists under `quantized_forms`."""

    # Static QDQ: int8 weights, and activations of this type on a calibrated grid.
    UINT8 = "uint8"
    INT8 = "int8"
    SYMMETRIC = "int8-symmetric"  # with zero points of 0 and float biases, as TensorRT wants them
    UINT16 = "uint16"
    WIDE = "uint16-int16"  # the weights have 16 bits too
    # int8 weights. Each run finds the grid of the input: one for all of it, or one for each row.
    DYNAMIC = "dynamic"
    DYNAMIC_ROWS = "dynamic-rows"
    # Weights with a scale for each block, in ONNX Runtime's MatMulNBits.
    NBITS4 = "nbits4"
    NBITS8 = "nbits8"
    # The same weights behind a standard DequantizeLinear.
    BLOCKS4 = "blocks4"
    BLOCKS8 = "blocks8"
    # An embedding table in 8 bits, of which only the gathered rows are dequantized.
    TABLE = "table"


FLOAT = "float"  # what reports call no form
ACTIVATION_TYPES = {
    Form.UINT8: ir.DataType.UINT8,
    Form.INT8: ir.DataType.INT8,
    Form.SYMMETRIC: ir.DataType.INT8,
    Form.UINT16: ir.DataType.UINT16,
    Form.WIDE: ir.DataType.UINT16,
}
STATIC = tuple(ACTIVATION_TYPES)  # the widest is last
DYNAMIC = (Form.DYNAMIC, Form.DYNAMIC_ROWS)
BLOCK_BITS = {Form.NBITS4: 4, Form.BLOCKS4: 4, Form.NBITS8: 8, Form.BLOCKS8: 8}

# The nodes that are quantized, and how. All others stay float.
Plan: TypeAlias = Mapping[ir.Node, Form]


def first_opset(form: Form) -> int:
    """Scales for each channel came with opset 13. Blocks, 4 bits and 16 bits came with 21."""
    return 21 if form in (Form.UINT16, Form.WIDE, Form.BLOCKS4, Form.BLOCKS8) else 13


def of_precision(offered: Sequence[str], bits: int) -> list[Form]:
    """Those of a profile's forms that `--precision int8` or `int4` may use. Raises UsageError for an unknown one."""
    for name in offered:
        if name not in set(Form):
            raise unknown_name("quantized form", name, list(map(str, Form)))
    listed = list(map(Form, offered))
    if bits == 4:
        usable = [form for form in listed if form in BLOCK_BITS or form is Form.TABLE]
    else:
        usable = [form for form in listed if form not in BLOCK_BITS or form is Form.NBITS8]
    return usable if any(weight_bits(form) == bits and form is not Form.TABLE for form in usable) else []


def weight_bits(form: Form) -> int:
    return 16 if form is Form.WIDE else BLOCK_BITS.get(form, 8)


def of_activations(form: Form) -> Form:
    """Two static forms that agree in this pass their integers on as they are."""
    return Form.UINT16 if form is Form.WIDE else form
