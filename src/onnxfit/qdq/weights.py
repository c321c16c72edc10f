"""Rearranging a weight, also one behind a DQ, so that it stays quantized."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import permutations
from onnxfit.ops.permutations import Perm
from onnxfit.qdq import quantization
from onnxfit.rewrite.editor import Editor


def is_rearrangeable(value: ir.Value | None) -> bool:
    """Blocked and malformed quantizations are not."""
    if (dq := quantization.dq_of(value)) is None:
        return values.is_constant(value) and values.dtype(value) is not ir.DataType.STRING
    return quantization.is_weight(value) and not quantization.block_size(dq) and not quantization.fault(dq)


def channel_axis(value: ir.Value) -> int | None:
    """The axis along which the weight has one scale each, if it has several."""
    dq = quantization.dq_of(value)
    return None if dq is None or quantization.is_per_tensor(dq) else quantization.axis(dq)


def stored(value: ir.Value) -> ir.Value:
    """The initializer that holds the weight."""
    return value if (dq := quantization.dq_of(value)) is None else nodes.required(dq)


def is_shared(value: ir.Value) -> bool:
    """Whether a changed copy would be stored beside the weight, and is large enough to matter."""
    reused = values.use_count(value) > 1 or values.use_count(stored(value)) > 1
    return reused and values.nominal_bytes(stored(value)) > 4096


def rearranged(
    editor: Editor, value: ir.Value, view: Sequence[int], perm: Perm, shape: Sequence[int], axis: int | None
) -> ir.Value:
    """`value.reshape(view).transpose(perm).reshape(shape)`; `axis` is where `channel_axis` ends up."""
    data = editor.derived([stored(value)], lambda w: w.reshape(view).transpose(perm), shape)
    if (dq := quantization.dq_of(value)) is None:
        return data
    changed = {} if axis is None else {"axis": axis}
    return editor.copy(dq, [data, *dq.inputs[1:]], **changed).outputs[0]


def transposed(editor: Editor, value: ir.Value, perm: Perm) -> ir.Value:
    """A lower-rank broadcast operand is first padded with 1s on the left."""
    shape = values.known_shape(value)
    added = len(perm) - len(shape)
    axis = channel_axis(value)
    view = (1,) * added + shape
    moved = None if axis is None else perm.index(axis + added)
    return rearranged(editor, value, view, perm, permutations.permuted(view, perm), moved)


def sliced(editor: Editor, value: ir.Value, axis: int, part: range) -> ir.Value:
    """With its per-channel scales and zero points."""

    def take(source: ir.Value, along: int) -> ir.Value:
        shape = list(values.known_shape(source))
        shape[along] = len(part)
        return editor.derived([source], lambda w: np.take(w, part, along), shape)

    data = take(stored(value), axis)
    if (dq := quantization.dq_of(value)) is None:
        return data
    rest = [take(v, 0) if v is not None and channel_axis(value) == axis else v for v in dq.inputs[1:]]
    return editor.copy(dq, [data, *rest]).outputs[0]
