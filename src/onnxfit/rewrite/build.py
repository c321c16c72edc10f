"""Writes the ops whose spelling depends on the opset."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import values
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops import permutations, since
from onnxfit.ops.parameters import Span
from onnxfit.rewrite.editor import Editor

# What the operand of a Reshape means by these.
_COPY = 0
_SOLVE = -1


def reshape_operand(before: Dims | None, after: Sequence[Dim | None]) -> list[int] | None:
    """A constant `shape` that takes a tensor from one shape to the other, if there is one.

    None in `after` is a length that is not known. -1 cannot be solved beside a length of 0, so it is
    combined with copied lengths only if they are never 0.
    """
    if 0 in after:
        return None
    operand = []
    copied = []
    for axis, length in enumerate(after):
        if isinstance(length, int):
            operand.append(length)
        elif before is not None and before[axis : axis + 1] == (length,):
            operand.append(_COPY)
            copied.append(before[axis])
        else:
            operand.append(_SOLVE)
    solved = operand.count(_SOLVE)
    return operand if not solved or (solved == 1 and all(map(symbolic.never_zero, copied))) else None


def can_reshape(before: Dims | None, after: Dims) -> bool:
    """Whether one node with constant operands does it, for empty tensors too."""
    return before == after or _reshaper(before, after) is not None


def reshape(editor: Editor, x: ir.Value, after: Sequence[Dim]) -> ir.Value:
    """The caller has checked `can_reshape`."""
    if values.dims(x) == tuple(after):
        return x
    write = _reshaper(values.dims(x), tuple(after))
    assert write is not None
    return write(editor, x)


def _reshaper(before: Dims | None, after: Dims) -> Callable[[Editor, ir.Value], ir.Value] | None:
    if (operand := reshape_operand(before, after)) is not None:
        return lambda editor, x: editor.op("Reshape", x, editor.integers(operand))
    if before is None:
        return None
    if (added := _added_unit_axes(before, after)) is not None:
        return lambda editor, x: unsqueeze(editor, x, added)
    if (dropped := _added_unit_axes(after, before)) is not None:
        return lambda editor, x: squeeze(editor, x, dropped)
    matrices = [(symbolic.product(before[:axis]), symbolic.product(before[axis:])) for axis in range(len(before))]
    if after in matrices:
        return lambda editor, x: editor.op("Flatten", x, axis=matrices.index(after))
    return None


def _added_unit_axes(narrow: Dims, wide: Dims) -> list[int] | None:
    """The axes of `wide` without which it is `narrow`, if they all have length 1."""
    added: list[int] = []
    for axis, length in enumerate(wide):
        if narrow[axis - len(added) :][:1] != (length,):
            added.append(axis)
    fits = len(wide) - len(added) == len(narrow) and all(wide[axis] == 1 for axis in added)
    return added if fits else None


def cast(editor: Editor, x: ir.Value, kind: ir.DataType) -> ir.Value:
    """`x` itself if it has that type."""
    return x if values.dtype(x) is kind else editor.op("Cast", x, to=int(kind))


def transpose(editor: Editor, x: ir.Value, perm: Sequence[int]) -> ir.Value:
    return x if permutations.is_identity(perm) else editor.op("Transpose", x, perm=tuple(perm))


def unsqueeze(editor: Editor, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    return _with_axes(editor, "Unsqueeze", x, axes, since.AXES_INPUT) if axes else x


def squeeze(editor: Editor, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    return _with_axes(editor, "Squeeze", x, axes, since.AXES_INPUT) if axes else x


def reduce(editor: Editor, op: str, x: ir.Value, axes: Sequence[int], keepdims: int = 1) -> ir.Value:
    first_opset = since.AXES_INPUT if op == "ReduceSum" else since.REDUCE_AXES_INPUT
    return _with_axes(editor, op, x, axes, first_opset, keepdims=keepdims)


def _with_axes(
    editor: Editor, op: str, x: ir.Value, axes: Sequence[int], first_opset: int, **attributes: Any
) -> ir.Value:
    """The axes are an input from `first_opset` on."""
    if editor.opset >= first_opset:
        return editor.op(op, x, editor.integers(axes), **attributes)
    return editor.op(op, x, axes=list(axes), **attributes)


def slice_(editor: Editor, x: ir.Value, spans: Mapping[int, Span]) -> ir.Value:
    if not spans:
        return x
    starts = [span.start for span in spans.values()]
    ends = [span.end for span in spans.values()]
    steps = [span.step for span in spans.values()]
    if editor.opset < since.SLICE_INPUTS:
        assert set(steps) == {1}
        return editor.op("Slice", x, starts=starts, ends=ends, axes=list(spans))
    stride = None if set(steps) == {1} else editor.integers(steps)
    return editor.op("Slice", x, editor.integers(starts), editor.integers(ends), editor.integers(spans), stride)


def pad(
    editor: Editor,
    x: ir.Value,
    widths: Sequence[tuple[int, int]],
    fill: ir.Value | None = None,
    **attributes: Any,
) -> ir.Value:
    pads = [before for before, _ in widths] + [after for _, after in widths]
    if editor.opset >= since.PAD_INPUTS:
        return editor.op("Pad", x, editor.integers(pads), fill, **attributes)
    if fill is not None:
        number = values.scalar(fill)
        assert number is not None
        attributes["value"] = float(number)
    return editor.op("Pad", x, pads=pads, **attributes)


def clip(editor: Editor, x: ir.Value, low: float, high: float) -> ir.Value:
    if editor.opset < since.CLIP_INPUTS:
        return editor.op("Clip", x, min=float(low), max=float(high))
    return editor.op("Clip", x, *(None if math.isinf(b) else editor.constant_like(x, b) for b in (low, high)))


def concat(editor: Editor, parts: Sequence[ir.Value], axis: int) -> ir.Value:
    return parts[0] if len(parts) == 1 else editor.op("Concat", *parts, axis=axis)


def resize(editor: Editor, like: ir.Node, x: ir.Value, scales: Sequence[float]) -> ir.Value:
    """A Resize or Upsample with the modes of `like`, by factors on every axis."""
    if "scales" in like.attributes:
        return editor.copy(like, [x], scales=[float(scale) for scale in scales]).outputs[0]
    factors = editor.constant(scales, np.float32)
    if like.op_type == "Upsample" or editor.opset < since.RESIZE_MODES:
        return editor.copy(like, [x, factors]).outputs[0]
    region = editor.constant([], np.float32) if editor.opset < since.RESIZE_WITHOUT_REGION else None
    return editor.copy(like, [x, region, factors], axes=None).outputs[0]


def split(editor: Editor, x: ir.Value, axis: int, sizes: Sequence[int]) -> Sequence[ir.Value]:
    if editor.opset < since.SPLIT_INPUT:
        return editor.node("Split", [x], {"axis": axis, "split": list(sizes)}, len(sizes)).outputs
    return editor.node("Split", [x, editor.integers(sizes)], {"axis": axis}, len(sizes)).outputs
