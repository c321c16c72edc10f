"""Writes a small channels-last image model, as a converter from TensorFlow would.

    python examples/make_model.py model.onnx [--int8] [--dynamic]

Every convolution sits between two Transposes, and the weights are seeded noise. With --int8 the
model is quantized in QDQ form, and with --dynamic it takes any height and width.
"""

from __future__ import annotations

import argparse

import numpy as np
import onnx
from onnx import helper

SIDE = 512
WIDTH = 24


class Converter:
    def __init__(self, int8: bool) -> None:
        self.graph = onnx.GraphProto(name="example")
        self._int8, self._rng = int8, np.random.default_rng(0)

    def op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"{op_type.lower()}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, data: object, dtype: str = "float32") -> str:
        name = f"weight_{len(self.graph.initializer)}"
        self.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data, dtype), name))
        return name

    def snapped(self, x: str) -> str:
        if not self._int8:
            return x
        grid = self.constant(1 / 32), self.constant(0, "int8")
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid), *grid)

    def conv(self, x: str, inputs: int, outputs: int, size: int, stride: int = 1) -> str:
        taps = self._rng.standard_normal((outputs, inputs, size, size)) / (size * inputs**0.5)
        if self._int8:
            stored = self.constant(np.clip(np.rint(taps * 128), -63, 63), "int8")
            weight = self.op("DequantizeLinear", stored, self.constant(1 / 128), self.constant(0, "int8"))
        else:
            weight = self.constant(taps)
        x = self.snapped(self.op("Transpose", x, perm=[0, 3, 1, 2]))
        x = self.snapped(self.op("Conv", x, weight, pads=[size // 2] * 4, strides=[stride] * 2))
        x = self.op("Transpose", x, perm=[0, 2, 3, 1])
        if self._int8:
            return x
        x = self.op("Mul", x, self.constant(self._rng.uniform(0.8, 1.2, outputs)))
        return self.op("Add", x, self.constant(self._rng.uniform(-0.1, 0.1, outputs)))


def build(int8: bool = False, dynamic: bool = False) -> onnx.ModelProto:
    c = Converter(int8)
    x = c.op("Relu", c.conv("image", 3, WIDTH, 3))
    for _ in range(2):
        inner = c.op("Relu", c.conv(x, WIDTH, WIDTH, 3))
        x = c.op("Add", x, c.conv(inner, WIDTH, WIDTH, 1))
    c.op("Sigmoid", c.conv(x, WIDTH, 1, 3, stride=2))
    c.graph.node[-1].output[0] = "heatmap"
    image = ["height", "width"] if dynamic else [SIDE, SIDE]
    heatmap = ["rows", "columns"] if dynamic else [SIDE // 2, SIDE // 2]
    c.graph.input.append(helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", *image, 3]))
    c.graph.output.append(helper.make_tensor_value_info("heatmap", onnx.TensorProto.FLOAT, ["batch", *heatmap, 1]))
    return helper.make_model(c.graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    arguments = parser.parse_args()
    onnx.save(build(arguments.int8, arguments.dynamic), arguments.output)
