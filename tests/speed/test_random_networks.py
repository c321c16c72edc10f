"""Random convolutional networks, made of the ops that the speed passes rewrite."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.empty import assert_takes_the_same_empty_inputs
from support.models import fit

SEEDS = range(int(os.environ.get("ONNXFIT_NETWORKS", 30)))
WIDTHS = [1, 3, 4, 6, 8, 12, 16, 16, 20, 24, 32, 32, 42]


class Network:
    """Tensors are (name, channels, scale); those of one scale have the same size."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick([11, 13, 17, 21])
        self.axes = self.pick([1, 2, 2, 2])
        self.nodes = []
        self.weights = []
        self.tensors = [("x", self.pick(WIDTHS), 1)]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def floats(self, *shape, scale=1.0):
        return self.constant(np.float32(self.rng.standard_normal(shape) * scale))

    def op(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x, inputs, outputs, group=1):
        kernel = [self.pick([1, 1, 3, 4, 5])] * self.axes
        dilation = self.pick([1, 1, 2])
        reach = (kernel[0] - 1) * dilation
        pads = [reach // 2] * self.axes + [reach - reach // 2] * self.axes
        weight = self.floats(outputs, inputs // group, *kernel, scale=(inputs // group * np.prod(kernel)) ** -0.5)
        return self.op(
            "Conv", x, weight, self.floats(outputs), pads=pads, dilations=[dilation] * self.axes, group=group
        )

    def grow(self):
        x, channels, scale = self.tensors[-1] if self.rng.random() < 0.85 else self.pick(self.tensors)
        other, its_channels, _ = self.pick([tensor for tensor in self.tensors if tensor[2] == scale])
        each = self.pick([(channels, *[1] * self.axes), (channels, *[1] * self.axes), (1,)])
        width = self.pick(WIDTHS)
        kinds = ["conv"] * 5 + ["depthwise", "unary", "prelu", "affine", "join", "concat", "pad", "slice", "mean", "up"]
        match self.pick(kinds):
            case "conv":
                made = self.conv(x, channels, width), width, scale
            case "depthwise":
                made = self.conv(x, channels, channels, channels), channels, scale
            case "unary":
                made = self.op(self.pick(["Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid"]), x), channels, scale
            case "prelu":
                made = self.op("PRelu", x, self.floats(*each)), channels, scale
            case "affine":
                operands = [x, self.floats(*each)][:: self.pick([1, -1])]
                made = self.op(self.pick(["Add", "Sub", "Mul"]), *operands), channels, scale
            case "join":
                other = other if its_channels in (1, channels) else self.conv(other, its_channels, channels)
                made = self.op(self.pick(["Add", "Add", "Sub", "Mul"]), x, other), channels, scale
            case "concat":
                made = self.op("Concat", x, other, axis=1), channels + its_channels, scale
            case "pad":
                before = self.pick([0, 0, 2])
                pads = [0, before, *[0] * self.axes, 0, width, *[0] * self.axes]
                made = self.op("Pad", x, self.constant(pads)), before + channels + width, scale
            case "slice":
                bounds = map(self.constant, ([channels // 2], [channels], [1]))
                made = self.op("Slice", x, *bounds), channels - channels // 2, scale
            case "mean" if self.opset < 18:
                made = self.op("Sub", x, self.op("ReduceMean", x, axes=[1])), channels, scale
            case "up" if scale == 1 and self.axes == 2 and channels % 4 == 0 and self.pick([True, False]):
                made = self.op("DepthToSpace", x, blocksize=2, mode=self.pick(["CRD", "DCR"])), channels // 4, 2
            case "up" if scale == 1 and self.axes == 2:
                factors = self.constant(np.float32([1, 1, 2, 2]))
                mode = self.pick(["nearest", "linear"])
                made = self.op("Resize", x, self.constant(np.float32([])), factors, mode=mode), channels, 2
            case _:
                return
        self.tensors.append(made)

    def model(self):
        while len(self.tensors) < 14:
            self.grow()
        size = self.pick([[9000], ["t"]] if self.axes == 1 else [[32, 32], [24, 40], ["h", "w"]])
        x = helper.make_tensor_value_info("x", 1, [self.pick([1, 1, "n"]), self.tensors[0][1], *size])
        names = dict.fromkeys([self.tensors[-1][0], self.pick(self.tensors[1:])[0]][: self.pick([1, 1, 2])])
        outputs = [helper.make_tensor_value_info(name, 1, [None] * (2 + self.axes)) for name in names]
        graph = helper.make_graph(self.nodes, "g", [x], outputs, self.weights)
        return helper.make_model(graph, opset_imports=[onnx.OperatorSetIdProto(version=self.opset)], ir_version=10)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network_keeps_its_outputs(seed):
    model = Network(seed).model()
    result = fit(model, target="cpu", lengths={"h": 7, "w": 9, "t": 33})
    assert_takes_the_same_empty_inputs(model, result.model)
