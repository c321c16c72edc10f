"""One view of Conv, MatMul and Gemm: a matrix and a bias that act along one axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.ops import windows
from onnxfit.qdq import weights
from onnxfit.rewrite import patterns
from onnxfit.rewrite.editor import Editor
from onnxfit.speed import convolution
from onnxfit.speed.convolution import CHANNEL_AXIS, Convolution

OPS = ("Conv", "MatMul", "Gemm")


@dataclass(frozen=True)
class Linear:
    """`matrix @ x + bias`, in float64."""

    matrix: Array
    bias: Array

    def after(self, first: Linear) -> Linear:
        return Linear(self.matrix @ first.matrix, self.matrix @ first.bias + self.bias)

    def rows(self, kept: range) -> Linear:
        return Linear(self.matrix[kept], self.bias[kept])


@dataclass(frozen=True)
class Layer:
    """`depth` is how many numbers each output reads: the input channels times the kernel's taps."""

    node: ir.Node
    bias: ir.Value | None
    axis: int
    outputs: int
    depth: int

    @staticmethod
    def of(node: ir.Node | None) -> Layer | None:
        """Not for a layer with a shared weight, since a changed copy would be stored beside it."""
        if node is None or nodes.op(node) not in OPS or not convolution.has_plain_weights(node):
            return None
        if weights.is_shared(nodes.required(node, 1)):
            return None
        bias = nodes.operand(node, 2)
        if (conv := Convolution.of(node)) is not None:
            return Layer(node, bias, CHANNEL_AXIS, conv.outputs, conv.inputs * conv.taps) if conv.group == 1 else None
        shape = values.static_shape(node.inputs[1])
        rank = values.rank(node.outputs[0])
        if shape is None or len(shape) != 2 or not rank or nodes.attribute(node, "transA"):
            return None
        depth, outputs = shape[::-1] if nodes.attribute(node, "transB") else shape
        return Layer(node, bias, rank - 1, outputs, depth) if bias is None or _is_row(bias, outputs) else None

    @staticmethod
    def ending_in(node: ir.Node) -> Layer | None:
        """As `of`, and also for the Add of a MatMul's bias."""
        if nodes.op(node) != "Add" or (pair := patterns.with_constant(node)) is None:
            return Layer.of(node)
        product, bias = pair
        layer = Layer.of(convolution.sole_source(product))
        if layer is None or nodes.op(layer.node) != "MatMul" or not patterns.keeps_shape(product, bias):
            return None
        return Layer(layer.node, bias, layer.axis, layer.outputs, layer.depth) if _is_row(bias, layer.outputs) else None

    @property
    def x(self) -> ir.Value:
        return nodes.required(self.node)

    @property
    def is_pointwise(self) -> bool:
        return nodes.op(self.node) != "Conv" or windows.is_pointwise(self.node)

    def acts_on(self, value: ir.Value, axis: int) -> bool:
        """Whether a pointwise layer of this kind could be put on that axis of the value."""
        return axis == self.axis and values.rank(value) == values.rank(self.x)

    def linear(self) -> Linear:
        weight = convolution.constant(nodes.required(self.node, 1)).astype(np.float64)
        matrix = weight.reshape(self.outputs, -1) if self._stores_rows else weight.T
        bias = np.zeros(self.outputs)
        if self.bias is not None:
            bias += convolution.constant(self.bias).reshape(-1)
        return Linear(matrix * nodes.attribute(self.node, "alpha", 1.0), bias * nodes.attribute(self.node, "beta", 1.0))

    def write(self, editor: Editor, x: ir.Value, linear: Linear) -> ir.Value:
        """A layer of this kind and with this kernel."""
        if (conv := Convolution.of(self.node)) is not None:
            return conv.rewritten(editor, x, linear.matrix.reshape(len(linear.matrix), -1, *conv.kernel), linear.bias)
        matrix = linear.matrix if self._stores_rows else linear.matrix.T
        weight = editor.constant(np.ascontiguousarray(matrix, np.float32))
        if nodes.op(self.node) == "Gemm":
            bias = editor.constant(linear.bias, np.float32)
            return editor.copy(self.node, [x, weight, bias], alpha=None, beta=None).outputs[0]
        product = editor.copy(self.node, [x, weight]).outputs[0]
        return editor.op("Add", product, editor.constant(linear.bias, np.float32)) if linear.bias.any() else product

    @property
    def _stores_rows(self) -> bool:
        return nodes.op(self.node) == "Conv" or bool(nodes.attribute(self.node, "transB"))


def _is_row(bias: ir.Value, outputs: int) -> bool:
    shape = values.static_shape(bias)
    return shape is not None and set(shape[:-1]) <= {1} and shape[-1:] in ((), (1,), (outputs,))
