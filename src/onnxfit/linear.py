"""One view of Conv, ConvTranspose, Gemm and MatMul: a weight and a bias that act on the channels of a tensor.

Each op stores its weight in its own order. The view reads and writes all of them in Conv's order, which is
[outputs, inputs of one group, *kernel]. Looking at a layer reads no weight. `mapped`, `sliced`, `as_conv` and
`as_matmul` leave a weight on disk until the model is saved, and the last three keep a quantized weight behind its DQ.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import windows
from onnxfit.qdq import quantization, weights
from onnxfit.qdq.constants import output_channel_axis
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import infer

OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class AffineMap:
    """`matrix @ x + bias`, in float64."""

    matrix: Array
    bias: Array

    def after(self, first: AffineMap) -> AffineMap:
        return AffineMap(self.matrix @ first.matrix, self.matrix @ first.bias + self.bias)


@dataclass(frozen=True)
class LinearLayer:
    """`shape` is that of the stored weight, and `axis` is where the result has its channels."""

    node: ir.Node
    shape: tuple[int, ...]
    axis: int
    bias: ir.Value | None
    result: ir.Value

    @staticmethod
    def of(node: ir.Node | None) -> LinearLayer | None:
        """The weight needs a fixed shape. It may be quantized, shared, or computed."""
        if node is None or nodes.op(node) not in OPS or not infer.is_sound(node):
            return None
        shape = values.static_shape(node.inputs[1])
        rank = values.rank(node.outputs[0])
        is_product = nodes.op(node) in ("Gemm", "MatMul")
        if shape is None or not rank or len(shape) != (2 if is_product else rank):
            return None
        return LinearLayer(node, shape, rank - 1 if is_product else 1, nodes.operand(node, 2), node.outputs[0])

    @staticmethod
    def ending_in(node: ir.Node | None) -> LinearLayer | None:
        """As `of`, and also for the Add of a MatMul's bias."""
        if node is None or nodes.op(node) != "Add" or (pair := patterns.with_constant(node)) is None:
            return LinearLayer.of(node)
        layer = LinearLayer.of(patterns.sole_source(pair.variable))
        if layer is None or layer.op != "MatMul" or not patterns.keeps_shape(*pair):
            return None
        return replace(layer, bias=pair.constant, result=node.outputs[0])

    # Operands and sizes

    @property
    def op(self) -> str:
        return nodes.op(self.node)

    @property
    def x(self) -> ir.Value:
        return nodes.required(self.node)

    @property
    def weight(self) -> ir.Value:
        return nodes.required(self.node, 1)

    @property
    def output_axis(self) -> int:
        """Where the stored weight has its output channels. The input channels are on the other of the first two."""
        return output_channel_axis(self.node)

    @property
    def group(self) -> int:
        return int(nodes.attribute(self.node, "group", 1))

    @property
    def inputs(self) -> int:
        return self.shape[0] if self.output_axis else self.shape[1] * self.group

    @property
    def outputs(self) -> int:
        return self.shape[1] * self.group if self.output_axis else self.shape[0]

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.shape[2:]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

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

    # What a rewrite has to know

    @property
    def is_pointwise(self) -> bool:
        return not self.kernel or windows.is_pointwise(self.node)

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.group == self.inputs == self.outputs

    @property
    def transposes_input(self) -> bool:
        """Only then does the input have its channels elsewhere than on `axis`."""
        return bool(nodes.attribute(self.node, "transA"))

    @property
    def is_shared(self) -> bool:
        """Whether a changed weight would be stored beside this one."""
        return weights.is_shared(self.weight)

    @property
    def is_plain(self) -> bool:
        """Whether it is in float32 with constant weights. One that reads a DQ may yet be run in integers."""
        is_float = values.dtype(self.x) is ir.DataType.FLOAT and not quantization.dq_of(self.x)
        return is_float and all(values.is_constant(v) and values.nominal_bytes(v) for v in nodes.present(self.node)[1:])

    @property
    def is_rearrangeable(self) -> bool:
        """Whether the weight can take another order: it is stored once, and any scales are for its outputs."""
        if not weights.is_rearrangeable(self.weight) or self.is_shared:
            return False
        return weights.channel_axis(self.weight) in (None, self.output_axis)

    @property
    def has_channel_bias(self) -> bool:
        """Whether the bias, if there is one, is the same at every position."""
        shape = () if self.bias is None else values.static_shape(self.bias)
        return shape is not None and set(shape[:-1]) <= {1} and shape[-1:] in ((), (1,), (self.outputs,))

    # Reading constant weights

    def grouped(self) -> Array:
        """The stored numbers, as [groups, outputs of one group, inputs of one group, taps]. Nothing is copied."""
        return _grouped(values.known_array(self.weight), self.group, self.output_axis)

    def weight_array(self) -> Array:
        """In Conv's order, and without Gemm's alpha."""
        return self.grouped().reshape(self.outputs, -1, *self.kernel)

    def bias_array(self) -> Array:
        """In float64, times Gemm's beta. It has an element for each output, or the shape of a wider bias."""
        held = 0.0 if self.bias is None else values.known_array(self.bias).astype(np.float64)
        return np.asarray(np.zeros(self.outputs) + held * nodes.attribute(self.node, "beta", 1.0))

    def affine_map(self) -> AffineMap:
        """The matrix has a column for each input channel and tap."""
        matrix = self.weight_array().reshape(self.outputs, -1).astype(np.float64)
        return AffineMap(matrix * nodes.attribute(self.node, "alpha", 1.0), self.bias_array().reshape(-1))

    # Writing

    def mapped(self, editor: Editor, change: Callable[[Array], Array]) -> ir.Value:
        """A constant weight whose `grouped` view is `change` of this one's."""
        view = partial(_grouped, group=self.group, output_axis=self.output_axis)
        order = (0, 2, 1, 3) if self.output_axis else (0, 1, 2, 3)
        return editor.derived([self.weight], lambda stored: change(view(stored)).transpose(order))

    def sliced(self, editor: Editor, *, inputs: range | None = None, outputs: range | None = None) -> ir.Value:
        """The weight of an ungrouped layer for some of its input or output channels."""
        weight = self.weight if inputs is None else weights.sliced(editor, self.weight, 1 - self.output_axis, inputs)
        return weight if outputs is None else weights.sliced(editor, weight, self.output_axis, outputs)

    def write(self, editor: Editor, x: ir.Value, weight: ir.Value, bias: ir.Value | None, **changed: Any) -> ir.Value:
        """This op on other operands. The weight is in the op's own order, and the bias includes Gemm's beta."""
        if self.op != "MatMul":
            return editor.copy(self.node, [x, weight, bias], beta=None, **changed).outputs[0]
        product = editor.copy(self.node, [x, weight]).outputs[0]
        return product if bias is None else editor.op("Add", product, bias)

    def rewritten(self, editor: Editor, x: ir.Value, weight: Array, bias: Array | None, **changed: Any) -> ir.Value:
        """This Conv, Gemm or MatMul with other float32 numbers. The weight is in Conv's order, and includes alpha."""
        if self.kernel:
            changed["kernel_shape"] = list(weight.shape[2:])
        if "pads" in changed:
            changed["auto_pad"] = None
        stored = _float32(editor, weight.T if self.output_axis else weight)
        is_needed = bias is not None and (self.op == "Gemm" or bias.any())  # old opsets require Gemm's
        return self.write(editor, x, stored, _float32(editor, bias) if is_needed else None, alpha=None, **changed)

    def computing(self, editor: Editor, x: ir.Value, function: AffineMap) -> ir.Value:
        """An ungrouped layer of this kind and with this kernel."""
        weight = function.matrix.reshape(len(function.matrix), -1, *self.kernel)
        return self.rewritten(editor, x, weight, function.bias)

    def as_conv(self, editor: Editor, x: ir.Value, bias: ir.Value | None) -> ir.Value:
        """A rearrangeable MatMul or Gemm as a 1x1 Conv, for an `x` that has its channels first."""
        kernel = [1] * (len(values.known_dims(x)) - 2)
        return editor.op("Conv", x, self._matrix(editor, 0, kernel), bias, kernel_shape=kernel)

    def as_matmul(self, editor: Editor, x: ir.Value) -> ir.Value:
        """A rearrangeable, ungrouped 1x1 Conv as a MatMul, for an `x` that has its channels last."""
        product = editor.op("MatMul", x, self._matrix(editor, 1, []))
        return product if self.bias is None else editor.op("Add", product, self.bias)

    def _matrix(self, editor: Editor, output_axis: int, kernel: list[int]) -> ir.Value:
        order = (0, 1) if output_axis == self.output_axis else (1, 0)
        scales_axis = None if weights.channel_axis(self.weight) is None else output_axis
        shape = [*(self.shape[axis] for axis in order), *kernel]
        return weights.rearranged(editor, self.weight, self.shape[:2], order, shape, scales_axis)


def plain_conv(node: ir.Node | None) -> LinearLayer | None:
    """A float32 Conv with constant weights."""
    layer = LinearLayer.of(node) if node is not None and nodes.op(node) == "Conv" else None
    return layer if layer is not None and layer.is_plain and values.rank(layer.x) == len(layer.shape) else None


def dense(node: ir.Node | None) -> LinearLayer | None:
    """The layer that ends in the node, if it is one `AffineMap` that can be replaced without storing it twice."""
    layer = LinearLayer.ending_in(node)
    if layer is None or layer.op == "ConvTranspose" or layer.group != 1 or layer.transposes_input:
        return None
    return layer if layer.is_plain and layer.has_channel_bias and not layer.is_shared else None


def write_conv(editor: Editor, x: ir.Value, weight: Array, bias: Array | None = None, **attributes: Any) -> ir.Value:
    """A new float32 Conv."""
    operands = [_float32(editor, weight), _float32(editor, bias) if bias is not None and bias.any() else None]
    return editor.op("Conv", x, *operands, kernel_shape=list(weight.shape[2:]), **attributes)


def scaled(editor: Editor, x: ir.Value, scale: Array | float = 1.0, shift: Array | float = 0.0) -> ir.Value:
    """A depthwise 1x1 Conv, for a fixed number of channels. A runtime fuses an Add or an activation after it."""
    channels = values.known_dims(x)[1]
    assert isinstance(channels, int)
    ones = np.ones(channels)
    return write_conv(editor, x, (ones * scale).reshape(-1, 1, 1, 1), ones * shift, group=len(ones))


def _grouped(stored: Array, group: int, output_axis: int) -> Array:
    split = stored.reshape(group, len(stored) // group, stored.shape[1], math.prod(stored.shape[2:]))
    return split.swapaxes(1, 2) if output_axis else split


def _float32(editor: Editor, array: Array | None) -> ir.Value:
    return editor.constant(np.ascontiguousarray(array, np.float32))
