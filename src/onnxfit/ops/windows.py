"""How convolutions and pools read along each spatial axis."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim


@dataclass(frozen=True)
class Window:
    """One axis of a sliding window. `size` includes the gaps that dilation leaves."""

    size: int
    stride: int
    pad_before: int
    pad_after: int

    def output_length(self, length: Dim, ceil: bool = False) -> Dim:
        slack = self.stride - 1 if ceil else 0
        return (length + (self.pad_before + self.pad_after - self.size + slack)) // self.stride + 1

    def may_not_fit(self, length: Dim) -> bool:
        """Whether a dynamic length may be too short for one window, and still give a pool a row.

        ONNX's inference and ONNX Runtime round a pool's length towards zero. So its first window may overhang
        the padded input by less than a stride, where a convolution fails. No pool takes a length of 0.
        """
        too_short = self.size - self.pad_before - self.pad_after - 1
        return self.stride > 1 and too_short > 0 and not symbolic.never_zero(self.output_length(length))

    def pooled_length(self, length: Dim) -> Dim:
        """Of a pool that rounds down."""
        fitting = self.output_length(length)
        if not self.may_not_fit(length):
            return fitting
        overhanging = symbolic.minimum(self.output_length(length, ceil=True), 1)
        always_has_a_row = self.output_length(1, ceil=True) == 1 or symbolic.never_zero(overhanging)
        return symbolic.maximum(fitting, 1 if always_has_a_row else overhanging)

    def starts_outside(self, position: int, length: int) -> bool:
        return position * self.stride >= length + self.pad_before

    def rows_read(self, written: range) -> range:
        start = written.start * self.stride - self.pad_before
        return range(start, start + (len(written) - 1) * self.stride + self.size)


def is_pool(node: ir.Node) -> bool:
    return node.op_type.endswith("Pool")


def is_transposed(node: ir.Node) -> bool:
    return node.op_type == "ConvTranspose"


def weight_position(node: ir.Node) -> int:
    """In the QLinear ops a scale and a zero point follow each operand."""
    return 3 if node.op_type.startswith("QLinear") else 1


def weight_of(node: ir.Node) -> ir.Value:
    return nodes.required(node, weight_position(node))


def kernel_shape(node: ir.Node) -> tuple[int, ...] | None:
    if (kernel := nodes.attribute(node, "kernel_shape")) is not None:
        return tuple(kernel)
    weight = values.static_shape(weight_of(node))
    return None if weight is None else weight[2:]


def auto_pad(node: ir.Node) -> str:
    return str(nodes.attribute(node, "auto_pad") or "NOTSET")


def per_axis(node: ir.Node, name: str, index: int, default: int) -> int:
    """One spatial axis's entry in an attribute such as `strides`."""
    listed = nodes.attribute(node, name)
    return int(listed[index]) if listed else default


def windows(node: ir.Node) -> list[Window] | None:
    """With `auto_pad` resolved. For ConvTranspose the window slides over the output."""
    if (kernel := kernel_shape(node)) is None:
        return None
    resolved = [window for window in axis_windows(node) if window is not None]
    return resolved if len(resolved) == len(kernel) else None


def axis_windows(node: ir.Node) -> list[Window | None]:
    """For a node whose kernel is known. None stands for an axis whose padding is not."""
    kernel = kernel_shape(node)
    assert kernel is not None
    known = values.dims(node.inputs[0])
    return [_window(node, index, kernel, None if known is None else known[2 + index]) for index in range(len(kernel))]


def widest_window(node: ir.Node, index: int) -> Window | None:
    """SAME pads by the remainder of the length by the stride. This window covers those of every remainder."""
    kernel = kernel_shape(node)
    assert kernel is not None
    stride = per_axis(node, "strides", index, 1)
    each = [window for length in range(stride) if (window := _window(node, index, kernel, stride + length))]
    if len(each) < stride:
        return None
    before = max(window.pad_before for window in each)
    size = before + max(window.size - window.pad_before for window in each)
    return Window(size, stride, before, size - 1 - before)


def _window(node: ir.Node, index: int, kernel: tuple[int, ...], length: Dim | None) -> Window | None:
    mode = auto_pad(node)
    stride = per_axis(node, "strides", index, 1)
    size = (kernel[index] - 1) * per_axis(node, "dilations", index, 1) + 1
    if is_transposed(node) and nodes.attribute(node, "output_shape") is not None:
        return None
    if mode == "NOTSET":
        return Window(size, stride, per_axis(node, "pads", index, 0), per_axis(node, "pads", index + len(kernel), 0))
    if not mode.startswith("SAME"):
        return Window(size, stride, 0, 0)
    if is_pool(node) and set(nodes.attribute(node, "dilations", [1])) != {1}:
        return None  # runtimes disagree on whether the padding allows for dilation
    if is_transposed(node):
        total = size + per_axis(node, "output_padding", index, 0) - stride
    elif isinstance(length, int):
        total = size - (length % stride or stride)
    elif stride == 1:
        total = size - 1
    else:
        return None
    if total < 0 and (is_pool(node) or is_transposed(node)):
        return None  # runtimes disagree on whether negative padding crops
    total = max(total, 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return Window(size, stride, before, total - before)


def pads_attribute(resolved: list[Window]) -> list[int]:
    return [window.pad_before for window in resolved] + [window.pad_after for window in resolved]


def is_pointwise(node: ir.Node) -> bool:
    """Whether a convolution reads exactly the position that it writes."""
    resolved = windows(node)
    return resolved is not None and all(window == Window(1, 1, 0, 0) for window in resolved)
