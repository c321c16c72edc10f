"""The constant that is added to a product, which exporters pad with any number of axes of length 1."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfit.graph import values
from onnxfit.rewrite.editor import Editor


def is_bias(constant: ir.Value, product: ir.Value) -> bool:
    """Whether the constant has one element for each position of the product's last axis, and adds no axis."""
    shape = values.static_shape(constant)
    known = values.dims(product)
    return bool(shape and known and len(shape) <= len(known) and math.prod(shape) == shape[-1] == known[-1])


def as_vector(editor: Editor, bias: ir.Value) -> ir.Value:
    shape = values.known_shape(bias)
    return bias if len(shape) == 1 else editor.derived([bias], lambda held: held.reshape(-1), shape[-1:])
