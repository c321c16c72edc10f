"""Reads and writes the float32 Convs with constant weights that this package rewrites."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import families, windows
from onnxfit.qdq import weights
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import infer

CHANNEL_AXIS = 1
HEIGHT_AXIS = 2
WIDTH_AXIS = 3


@dataclass(frozen=True)
class Convolution:
    """Decisions need only these fields. The weights are read when a rewrite is made."""

    node: ir.Node
    x: ir.Value
    inputs: int
    outputs: int
    group: int
    kernel: tuple[int, ...]

    @staticmethod
    def of(node: ir.Node | None) -> Convolution | None:
        if node is None or nodes.op(node) != "Conv" or not has_plain_weights(node):
            return None
        shape = values.static_shape(node.inputs[1])
        if shape is None or values.rank(node.inputs[0]) != len(shape):
            return None
        group = nodes.attribute(node, "group", 1)
        return Convolution(node, nodes.required(node), shape[1] * group, shape[0], group, shape[2:])

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.group == self.inputs == self.outputs

    @property
    def is_shared(self) -> bool:
        return weights.is_shared(nodes.required(self.node, 1))

    @property
    def strides(self) -> list[int]:
        return [windows.per_axis(self.node, "strides", axis, 1) for axis in range(len(self.kernel))]

    @property
    def dilations(self) -> list[int]:
        return [windows.per_axis(self.node, "dilations", axis, 1) for axis in range(len(self.kernel))]

    @property
    def pads(self) -> list[int] | None:
        """None if they depend on a dynamic length."""
        resolved = windows.windows(self.node)
        return None if resolved is None else windows.pads_attribute(resolved)

    def weight(self) -> Array:
        return constant(nodes.required(self.node, 1))

    def bias(self) -> Array:
        held = nodes.operand(self.node, 2)
        return np.zeros(self.outputs, np.float32) if held is None else constant(held)

    def rewritten(self, editor: Editor, x: ir.Value, weight: Array, bias: Array | None, **changed: Any) -> ir.Value:
        """This layer with other weights."""
        if "pads" in changed:
            changed["auto_pad"] = None
        operands = [x, *_stored(editor, weight, bias)]
        return editor.copy(self.node, operands, kernel_shape=list(weight.shape[2:]), **changed).outputs[0]


def has_plain_weights(node: ir.Node) -> bool:
    """Whether a layer is in float32 with constant weights. One behind a DQ may yet be run in integers."""
    x, *stored = nodes.present(node)
    if not infer.is_sound(node) or not is_float(x) or nodes.source(x, *families.DEQUANTIZE):
        return False
    return all(values.is_constant(value) and values.nominal_bytes(value) for value in stored)


def is_float(value: ir.Value) -> bool:
    return values.dtype(value) is ir.DataType.FLOAT


def constant(value: ir.Value) -> Array:
    held = values.array(value)
    assert held is not None
    return held


def write(editor: Editor, x: ir.Value, weight: Array, bias: Array | None = None, **attributes: Any) -> ir.Value:
    return editor.op("Conv", x, *_stored(editor, weight, bias), kernel_shape=list(weight.shape[2:]), **attributes)


def _stored(editor: Editor, weight: Array, bias: Array | None) -> list[ir.Value]:
    arrays = [weight] if bias is None or not bias.any() else [weight, bias]
    return [editor.constant(np.ascontiguousarray(array, np.float32)) for array in arrays]


def length(value: ir.Value | None, axis: int = CHANNEL_AXIS) -> int | None:
    """A fixed length; by default the number of channels."""
    known = values.dims(value)
    found = None if known is None or axis >= len(known) else known[axis]
    return found if isinstance(found, int) and found > 0 else None


def elements(value: ir.Value) -> int:
    """With a stand-in for each dynamic length."""
    return math.prod(values.nominal_shape(value))


def positions(value: ir.Value, axis: int = CHANNEL_AXIS) -> int:
    """The elements in each channel."""
    return elements(value) // max(1, values.nominal_shape(value)[axis])


def sole_source(value: ir.Value) -> ir.Node | None:
    """The writer of a value that has one reader, if the two are in the same part of a split."""
    reader = values.sole_reader(value)
    writer = value.producer()
    if reader is None or writer is None or not infer.is_sound(writer):
        return None
    return writer if tags.part(reader) == tags.part(writer) else None


def spatial_lengths(value: ir.Value) -> list[int]:
    """With a stand-in for each dynamic one."""
    return list(values.nominal_shape(value)[CHANNEL_AXIS + 1 :])
