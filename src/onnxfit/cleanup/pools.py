"""Pools whose output shape runtimes and shape inference disagree on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families, since, windows
from onnxfit.ops.parameters import Span
from onnxfit.rewrite import build
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Rule, Selection


class SettleCeilMode(NodeOptimizer):
    """Respells a ceil_mode pool whose last window starts in the padding, so that its inferred shape is right.

    Runtimes drop that window, and before opset 22 shape inference counts it. The wrong shape would
    stop the model from loading as soon as another pass made a later shape constant.
    """

    name = "ceil-mode"

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(families.POOL, lambda node, context: _oversized(node, context) or _dropped_window(node))


def _oversized(node: ir.Node, context: Context) -> Decision:
    """One window that overhangs the whole input is a global pool, and compilers take only that spelling."""
    resolved = windows.windows(node)
    before = values.static_shape(node.inputs[0])
    after = values.static_shape(node.outputs[0])
    if resolved is None or before is None or after is None or set(after[2:]) != {1} or len(nodes.results(node)) > 1:
        return None
    sizes = windows.kernel_shape(node)
    assert sizes is not None
    op = f"Global{node.op_type}"
    plain = all(
        window.size == size and not window.pad_before + window.pad_after for window, size in zip(resolved, sizes)
    )
    if not plain or sizes == before[2:] or any(size < length for size, length in zip(sizes, before[2:])):
        return None
    if op == "GlobalLpPool" or values.dtype(node.inputs[0]) is not ir.DataType.FLOAT or not context.can_write(op):
        return None
    return Selection.replacing(node, lambda editor: editor.op(op, node.inputs[0]))


def _dropped_window(node: ir.Node) -> Decision:
    resolved = windows.windows(node)
    known = values.dims(node.inputs[0])
    if not nodes.attribute(node, "ceil_mode") or nodes.opset(node) >= since.POOL_DROPS_OUTSIDE_WINDOW:
        return None
    if resolved is None or known is None:
        return None
    unread: dict[int, Span] = {}
    trimmed = list(resolved)
    for index, (window, length) in enumerate(zip(resolved, known[2:])):
        count = window.output_length(length, ceil=True)
        if not isinstance(length, int) or not isinstance(count, int):
            continue
        if count > 1 and window.starts_outside(count - 1, length):
            end = window.rows_read(range(count - 1)).stop
            trimmed[index] = replace(window, pad_after=max(0, end - length))
            if end < length:
                unread[2 + index] = Span(0, end)
    if trimmed == resolved and not unread:
        return None
    if unread and len(nodes.results(node)) > 1:
        return Declined(node, "its indices would change if the unread rows were cut off")

    def write(editor: Editor) -> list[ir.Value]:
        x = build.slice_(editor, nodes.required(node), unread)
        return list(editor.copy(node, [x], pads=windows.pads_attribute(trimmed), auto_pad=None).outputs)

    return Selection.replacing(node, write)
