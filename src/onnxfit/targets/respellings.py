"""Gives an op that a target lists, but refuses as it is written, attributes and operands that it takes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import parameters, since, windows
from onnxfit.ops.parameters import Span
from onnxfit.qdq import quantization, weights
from onnxfit.rewrite import build, resampling
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, Rule, Selection
from onnxfit.rewrite.terms import Term

_COUNT_PADDING = "count_include_pad"
_COORDINATES = "coordinate_transformation_mode"


def _is_refused(node: ir.Node, context: Context) -> bool:
    """For its attributes or operands, where the target takes the op on such a tensor."""
    return context.target.takes(nodes.op(node), nodes.required(node)) and context.target.refusal(node) is not None


def _recounted_pool(node: ir.Node, context: Context) -> Decision:
    """Counting the padding or not changes each average by a factor that depends only on its position."""
    counts_padding = 1 - nodes.attribute(node, _COUNT_PADDING, 0)
    refusal = context.target.refusal(node)
    if refusal is None or not refusal.startswith(_COUNT_PADDING):
        return None
    if not context.target.allows("AveragePool", _COUNT_PADDING, counts_padding):
        return None
    x = nodes.required(node)
    before = values.static_shape(x)
    after = values.static_shape(node.outputs[0])
    resolved = windows.windows(node)
    kernel = windows.kernel_shape(node)
    if before is None or after is None or resolved is None or kernel is None or nodes.attribute(node, "ceil_mode"):
        return Declined(node, "its shape is not static, or it rounds up")
    strides = nodes.attribute(node, "strides", [1] * len(kernel))
    dilations = nodes.attribute(node, "dilations", [1] * len(kernel))
    pads = windows.pads_attribute(resolved)
    inside = np.ones((1, 1))  # the share of each window that lies in the image
    for axis, size in enumerate(kernel):
        taps = np.arange(after[2 + axis])[:, None] * strides[axis] + np.arange(size) * dilations[axis] - pads[axis]
        inside = np.multiply.outer(inside, ((taps >= 0) & (taps < before[2 + axis])).mean(1))
    is_padded = bool((inside != 1).any())
    if is_padded and (quantization.dq_of(x) or not inside.all() or not context.can_write("Mul")):
        return Declined(node, "it is quantized, or a window lies wholly in the padding")

    def write(editor: Editor) -> ir.Value:
        pooled = editor.copy(node, [x], **{_COUNT_PADDING: counts_padding}).outputs[0]
        factors = 1 / inside if counts_padding else inside
        return editor.op("Mul", pooled, editor.constant_like(x, factors)) if is_padded else pooled

    return Selection.replacing(node, write)


def _dilated(node: ir.Node, context: Context) -> Decision:
    """Dilation is the same as zeros between the taps."""
    dilations = nodes.attribute(node, "dilations", [1])
    weight = nodes.required(node, 1)
    if all(context.target.allows("ConvTranspose", "dilations", step) for step in dilations):
        return None
    shape = values.static_shape(weight)
    dq = quantization.dq_of(weight)
    if shape is None or not context.target.takes("ConvTranspose", nodes.required(node)):
        return None
    channels = weights.channel_axis(weight)  # None for one scale
    if not weights.is_rearrangeable(weight) or channels not in (None, 0, 1):
        return Declined(node, "its weight is not a constant")
    kernel = [(size - 1) * step + 1 for size, step in zip(shape[2:], dilations)]
    zero = None if dq is None else values.array(nodes.operand(dq, 2))
    background = 0 if zero is None else quantization.spread(zero, shape, 0 if channels is None else channels, 0)

    def spread_out(taps: Array) -> Array:
        result = np.broadcast_to(background, (*shape[:2], *kernel)).astype(taps.dtype)
        result[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = taps
        return result

    def build_spread(editor: Editor) -> ir.Value:
        spread = editor.derived([weights.stored(weight)], spread_out, (*shape[:2], *kernel))
        if dq is not None:
            spread = editor.copy(dq, [spread, *dq.inputs[1:]]).outputs[0]
        operands = [node.inputs[0], spread, *node.inputs[2:]]
        return editor.copy(node, operands, dilations=None, kernel_shape=kernel).outputs[0]

    return Selection.replacing(node, build_spread)


def _cropped(node: ir.Node, context: Context) -> Decision:
    """A ConvTranspose's pads crop its result, and its output_padding crops less. A Slice can do the uneven part."""
    resolved = windows.windows(node)
    if resolved is None or not _is_refused(node, context) or quantization.dq_of(node.inputs[0]):
        return None
    extra = [windows.per_axis(node, "output_padding", axis, 0) for axis in range(len(resolved))]
    crops = [(window.pad_before, window.pad_after - more) for window, more in zip(resolved, extra)]
    even = min(map(min, crops))
    if windows.auto_pad(node) in ("NOTSET", "VALID") and not any(extra) and even == max(map(max, crops)):
        return None
    if even < 0 or not context.target.takes("Slice", node.outputs[0]):
        return Declined(node, "it adds rows that no tap reaches, or the target would not take a Slice either")
    spans = {
        axis: Span(before - even, even - after or parameters.TO_THE_END)
        for axis, (before, after) in enumerate(crops, 2)
        if before != even or after != even
    }

    def write(editor: Editor) -> ir.Value:
        whole = editor.copy(node, node.inputs, pads=[even] * 2 * len(crops), output_padding=None, auto_pad=None)
        return build.slice_(editor, whole.outputs[0], spans)

    return Selection.replacing(node, write)


def _resize(node: ir.Node, context: Context) -> Decision:
    """Tries the plainest coordinates, then sizes in the place of scales, and last Gathers."""
    x = nodes.required(node)
    target = context.target
    scales = parameters.resize_scales(node)
    if nodes.opset(node) < since.RESIZE_MODES or scales is None or target.refusal(node) is None:
        return None
    mode = parameters.resize_mode(node)
    is_listed = target.takes("Resize", x)
    repeats = parameters.repeats_pixels(mode) and all(scale.is_integer() for scale in scales)
    if is_listed and repeats and mode.coordinates != "asymmetric" and not nodes.attribute(node, "antialias"):
        plain = {_COORDINATES: "asymmetric", "nearest_mode": "floor"}
        return Selection.replacing(node, lambda editor: editor.copy(node, node.inputs, **plain).outputs)
    if is_listed and (sizes := _equivalent_sizes(node, scales)) is not None:

        def by_sizes(editor: Editor) -> ir.Value:
            unused = editor.constant([], np.float32) if editor.opset < since.RESIZE_WITHOUT_REGION else None
            return editor.copy(node, [x, unused, unused, editor.integers(sizes)], axes=None).outputs[0]

        return Selection.replacing(node, by_sizes)
    is_quantized = target.groups.group(node) is not None
    if not resampling.is_gathers(node) or is_quantized or values.static_shape(x) is None:
        return Declined(node, "only a float Resize of fixed lengths, nearest or linear, is written as Gathers")
    if missing := [op for op in ("Gather", "Mul", "Add") if not target.takes(op, x)]:
        return Declined(node, f"the target would not take its {missing[0]} either")
    return Selection.replacing(node, lambda editor: resampling.as_gathers(Term(editor, x), node).value)


def _equivalent_sizes(node: ir.Node, scales: list[float]) -> tuple[int, ...] | None:
    """Sizes mean the same as scales only if no length is rounded down."""
    before = values.static_shape(node.inputs[0])
    after = values.static_shape(node.outputs[0])
    if before is None or after is None or 0 in before or parameters.resizes_by_size(node):
        return None
    is_same = np.array_equal(np.float32(after) / np.float32(before), np.float32(scales))  # type: ignore[arg-type]
    return after if is_same and resampling.is_stretched(node) else None


def _vector_product(node: ir.Node, context: Context) -> Decision:
    """A vector is a matrix of one row on the left, and of one column on the right."""
    left, right = (values.rank(value) == 1 for value in node.inputs)
    if not (left or right) or not _is_refused(node, context) or any(map(quantization.dq_of, node.inputs)):
        return None
    if not context.can_write("Squeeze", "Unsqueeze") or (rank := values.rank(node.outputs[0])) is None:
        return Declined(node, "its rank is not known, or the target would not take a Squeeze either")

    def write(editor: Editor) -> ir.Value:
        a, b = (Term(editor, value) for value in nodes.present(node))
        last = rank + left + right - 1
        product = a.unsqueeze([0] * left) @ b.unsqueeze([1] * right)
        return product.squeeze([last - 1] * left + [last] * right).value

    return Selection.replacing(node, write)


def _scalar_gather(node: ir.Node, context: Context) -> Decision:
    """A vector of one index keeps the axis, which a Squeeze then drops."""
    index = values.array(node.inputs[1])
    axis = parameters.axis_of(node)
    if index is None or index.ndim or axis is None or not _is_refused(node, context):
        return None
    if quantization.dq_of(node.inputs[0]) or not context.target.takes("Squeeze", nodes.required(node)):
        return Declined(node, "it is quantized, or the target would not take a Squeeze either")
    return Selection.replacing(
        node, lambda editor: Term(editor, nodes.required(node)).gather([index.item()], axis).squeeze([axis]).value
    )


RULES: dict[str, Rule] = {
    "AveragePool": _recounted_pool,
    "ConvTranspose": lambda node, context: _dilated(node, context) or _cropped(node, context),
    "Gather": _scalar_gather,
    "MatMul": _vector_product,
    "Resize": _resize,
}
