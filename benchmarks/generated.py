"""Models of the kinds that users bring, with seeded random weights, so that a reader can repeat every figure.

Each is written as PyTorch's exporter would write it, with dynamic sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

OPSET = 17


class Net:
    """Builds a graph op by op, on one input named x."""

    def __init__(self, shape: list[int | str]) -> None:
        self.graph = onnx.GraphProto(name="generated")
        self.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
        self.spatial = len(shape) - 2
        self._rng = np.random.default_rng(0)

    def op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"{op_type.lower()}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, data: object, dtype: str = "float32") -> str:
        name = f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data, dtype), name))
        return name

    def weight(self, *shape: int, fan_in: int = 100, around: float = 0) -> str:
        return self.constant(around + self._rng.standard_normal(shape) / math.sqrt(fan_in))

    def conv(self, x: str, inputs: int, outputs: int, size: int = 3, stride: int = 1, dilation: int = 1) -> str:
        taps = self.weight(outputs, inputs, *[size] * self.spatial, fan_in=inputs * size**self.spatial)
        each_axis = {"strides": [stride] * self.spatial, "dilations": [dilation] * self.spatial}
        return self.op(
            "Conv", x, taps, self.weight(outputs), pads=[size // 2 * dilation] * 2 * self.spatial, **each_axis
        )

    def up(self, x: str, inputs: int, outputs: int, size: int, stride: int) -> str:
        taps = self.weight(inputs, outputs, *[size] * self.spatial, fan_in=inputs)
        pads = [(size - stride) // 2] * 2 * self.spatial
        return self.op("ConvTranspose", x, taps, self.weight(outputs), strides=[stride] * self.spatial, pads=pads)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self.op("Add", self.op("MatMul", x, self.weight(inputs, outputs, fan_in=inputs)), self.weight(outputs))

    def doubled(self, x: str, *, bilinear: bool = False) -> str:
        scales = self.constant([1, 1, *[2] * self.spatial])
        if bilinear:
            return self.op("Resize", x, "", scales, mode="linear", coordinate_transformation_mode="align_corners")
        return self.op("Resize", x, "", scales, nearest_mode="floor", coordinate_transformation_mode="asymmetric")

    def model(self, result: str, rank: int) -> onnx.ModelProto:
        self.graph.output.append(helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, [None] * rank))
        return helper.make_model(self.graph, ir_version=8, opset_imports=[helper.make_opsetid("", OPSET)])


def upscaler() -> onnx.ModelProto:
    """Wide PRelus around a narrow middle, and a pixel shuffle."""
    net = Net([1, 1, "height", "width"])
    x = "x"
    for inputs, outputs, size in ((1, 48, 5), (48, 16, 1), (16, 16, 3), (16, 16, 3), (16, 16, 3), (16, 48, 1)):
        x = net.op("PRelu", net.conv(x, inputs, outputs, size), net.weight(outputs, 1, 1, around=0.25))
    return net.model(net.op("DepthToSpace", net.conv(x, 48, 4), blocksize=2, mode="CRD"), 4)


def channel_attention() -> onnx.ModelProto:
    net = Net([1, 3, "height", "width"])
    x = first = net.conv("x", 3, 32)
    for _ in range(3):
        inner = net.conv(net.op("Relu", net.conv(x, 32, 32)), 32, 32)
        squeezed = net.op("Relu", net.conv(net.op("GlobalAveragePool", inner), 32, 8, 1))
        x = net.op("Add", x, net.op("Mul", inner, net.op("Sigmoid", net.conv(squeezed, 8, 32, 1))))
    x = net.op("DepthToSpace", net.conv(net.op("Add", x, first), 32, 128), blocksize=2, mode="CRD")
    return net.model(net.conv(x, 32, 3), 4)


def _unet(shape: list[int | str], widths: tuple[int, ...], *, bilinear: bool = False) -> onnx.ModelProto:
    net = Net(shape)
    halving = [2] * net.spatial

    def block(x: str, inputs: int, outputs: int) -> str:
        return net.op("Relu", net.conv(net.op("Relu", net.conv(x, inputs, outputs)), outputs, outputs))

    skips = [block("x", int(shape[1]), widths[0])]
    for narrow, wide in itertools.pairwise(widths):
        skips.append(block(net.op("MaxPool", skips[-1], kernel_shape=halving, strides=halving), narrow, wide))
    x = skips.pop()
    for narrow, wide in reversed(list(itertools.pairwise(widths))):
        larger, width = (net.doubled(x, bilinear=True), wide) if bilinear else (net.up(x, wide, narrow, 2, 2), narrow)
        x = block(net.op("Concat", skips.pop(), larger, axis=1), narrow + width, narrow)
    return net.model(net.conv(x, widths[0], 2, 1), len(shape))


def style() -> onnx.ModelProto:
    """An InstanceNormalization after every convolution."""
    net = Net([1, 3, "height", "width"])

    def layer(x: str, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> str:
        scale = net.weight(outputs, around=1)
        normal = net.op("InstanceNormalization", net.conv(x, inputs, outputs, size, stride), scale, net.weight(outputs))
        return net.op("Relu", normal)

    x = layer(layer(layer("x", 3, 32, 7), 32, 64, stride=2), 64, 96, stride=2)
    for _ in range(2):
        x = net.op("Add", x, layer(layer(x, 96, 96), 96, 96))
    return net.model(net.conv(layer(net.doubled(layer(net.doubled(x), 96, 64)), 64, 32), 32, 3, 7), 4)


def vocoder() -> onnx.ModelProto:
    net = Net([1, 80, "frames"])
    x = net.conv("x", 80, 128, 7)
    for inputs, outputs, stride in ((128, 64, 8), (64, 32, 8), (32, 16, 4)):
        x = net.up(net.op("LeakyRelu", x, alpha=0.1), inputs, outputs, 2 * stride, stride)
        for size, dilation in ((3, 1), (5, 3), (7, 5)):
            x = net.op("Add", x, net.conv(net.op("LeakyRelu", x, alpha=0.1), outputs, outputs, size, 1, dilation))
    return net.model(net.op("Tanh", net.conv(x, 16, 1, 7)), 3)


def encoder() -> onnx.ModelProto:
    """Three transformer blocks over tokens that are already embedded."""
    net = Net(["batch", "tokens", 256])
    by_head = net.constant([0, 0, 4, 64], "int64")

    def normed(x: str) -> str:
        return net.op("LayerNormalization", x, net.weight(256, around=1), net.weight(256))

    def heads(x: str, perm: list[int]) -> str:
        return net.op("Transpose", net.op("Reshape", net.linear(x, 256, 256), by_head), perm=perm)

    x = "x"
    for _ in range(3):
        n = normed(x)
        scores = net.op("Div", net.op("MatMul", heads(n, [0, 2, 1, 3]), heads(n, [0, 2, 3, 1])), net.constant(8))
        mixed = net.op("MatMul", net.op("Softmax", scores), heads(n, [0, 2, 1, 3]))
        joined = net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1, 3]), net.constant([0, 0, 256], "int64"))
        x = net.op("Add", x, net.linear(joined, 256, 256))
        x = net.op("Add", x, net.linear(net.op("Relu", net.linear(normed(x), 256, 1024)), 1024, 256))
    return net.model(x, 3)


def channels_last() -> onnx.ModelProto:
    """A classifier as Keras exports it: every convolution between two Transposes."""
    net = Net([1, "height", "width", 3])
    x = "x"
    for inputs, outputs, size, stride in (
        (3, 16, 3, 2),
        (16, 64, 1, 1),
        (64, 32, 3, 2),
        (32, 96, 1, 1),
        (96, 64, 3, 2),
    ):
        x = net.conv(net.op("Transpose", x, perm=[0, 3, 1, 2]), inputs, outputs, size, stride)
        x = net.op("Mul", net.op("Transpose", x, perm=[0, 2, 3, 1]), net.weight(outputs, around=1))
        x = net.op("Add", x, net.weight(outputs))
        x = net.op("Mul", x, net.op("HardSigmoid", x, alpha=1 / 6))
    return net.model(net.linear(net.op("ReduceMean", x, axes=[1, 2], keepdims=0), 64, 10), 2)


@dataclass(frozen=True)
class Recipe:
    """`usual` is the input's shape for speed, and `largest` the one that a memory budget is planned for."""

    build: Callable[[], onnx.ModelProto]
    usual: tuple[int, ...]
    largest: tuple[int, ...] | None = None


RECIPES = {
    "upscaler": Recipe(upscaler, (1, 1, 270, 480), (1, 1, 1080, 1920)),
    "channel_attention": Recipe(channel_attention, (1, 3, 128, 128), (1, 3, 360, 640)),
    "unet": Recipe(lambda: _unet([1, 3, "height", "width"], (32, 64, 128)), (1, 3, 128, 128), (1, 3, 768, 512)),
    "unet_bilinear": Recipe(
        lambda: _unet([1, 3, "height", "width"], (32, 64, 128), bilinear=True), (1, 3, 128, 128), (1, 3, 768, 512)
    ),
    "unet_3d": Recipe(
        lambda: _unet([1, 1, "depth", "height", "width"], (8, 16)), (1, 1, 32, 32, 32), (1, 1, 160, 64, 64)
    ),
    "style": Recipe(style, (1, 3, 192, 192), (1, 3, 512, 768)),
    "vocoder": Recipe(vocoder, (1, 80, 200), (1, 80, 1500)),
    "encoder": Recipe(encoder, (1, 512, 256), (1, 2048, 256)),
    "channels_last": Recipe(channels_last, (1, 224, 224, 3)),
}
