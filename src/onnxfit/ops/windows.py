"""How convolutions and pools read along each spatial axis."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim
from onnxfit.ops import families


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

    def starts_outside(self, position: int, length: int) -> bool:
        return position * self.stride >= length + self.pad_before

    def rows_read(self, written: range) -> range:
        start = written.start * self.stride - self.pad_before
        return range(start, start + (len(written) - 1) * self.stride + self.size)


def weight_of(node: ir.Node) -> ir.Value:
    return nodes.required(node, 3 if nodes.op(node) == "QLinearConv" else 1)


def kernel_shape(node: ir.Node) -> tuple[int, ...] | None:
    if (kernel := nodes.attribute(node, "kernel_shape")) is not None:
        return tuple(kernel)
    weight = values.static_shape(weight_of(node))
    return None if weight is None else weight[2:]


def auto_pad(node: ir.Node) -> str:
    return str(nodes.attribute(node, "auto_pad") or "NOTSET")


def windows(node: ir.Node) -> list[Window] | None:
    """With `auto_pad` resolved. For ConvTranspose the window slides over the output."""
    if (kernel := kernel_shape(node)) is None:
        return None
    count, mode = len(kernel), auto_pad(node)
    strides = nodes.attribute(node, "strides") or [1] * count
    dilations = nodes.attribute(node, "dilations") or [1] * count
    pads = (mode == "NOTSET" and nodes.attribute(node, "pads")) or [0] * 2 * count
    sizes = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    transposed = nodes.op(node) == "ConvTranspose"
    if transposed and nodes.attribute(node, "output_shape") is not None:
        return None
    if not mode.startswith("SAME"):
        return [Window(sizes[i], strides[i], pads[i], pads[i + count]) for i in range(count)]
    if nodes.op(node) in families.POOL and set(dilations) != {1}:
        return None  # runtimes disagree on whether the padding allows for dilation
    lengths = (values.dims(node.inputs[0]) or (None,) * (count + 2))[2:]
    extras = nodes.attribute(node, "output_padding") or [0] * count
    result = []
    for size, stride, length, extra in zip(sizes, strides, lengths, extras):
        if transposed:
            total = size + extra - stride
        elif stride == 1 or isinstance(length, int):
            total = size - (length % stride or stride) if isinstance(length, int) else size - 1
        else:
            return None
        if total < 0 and nodes.op(node) not in families.CONVOLUTION:
            return None  # runtimes disagree on whether negative padding crops
        total = max(total, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        result.append(Window(size, stride, before, total - before))
    return result


def pads_attribute(resolved: list[Window]) -> list[int]:
    return [window.pad_before for window in resolved] + [window.pad_after for window in resolved]


def is_pointwise(node: ir.Node) -> bool:
    """Whether a convolution reads exactly the position that it writes."""
    resolved = windows(node)
    return resolved is not None and all(window == Window(1, 1, 0, 0) for window in resolved)
