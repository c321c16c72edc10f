"""How time and memory grow with the model.

    python benchmarks/scale.py [--weights]

Times `optimize` on graphs of 2,000 and 20,000 nodes. With --weights, also optimizes and verifies a
2.4 GB model with external data, which needs 8 GB of free disk.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

Add = Callable[..., str]
SHAPE = [1, 8, 8, 4]


def layout_block(add: Add, x: str) -> str:
    inner = add("Conv", add("Transpose", x, perm=[0, 3, 1, 2]), np.full((4, 4, 3, 3), 0.01, np.float32), pads=[1] * 4)
    return add("Add", add("Relu", add("Mul", add("Transpose", inner, perm=[0, 2, 3, 1]), np.float32([1, 2, 3, 4]))), x)


def shape_block(add: Add, x: str) -> str:
    swapped = add("Reshape", x, add("Gather", add("Shape", x), np.int64([0, 3, 1, 2])))
    return add("Sin", add("Transpose", swapped, perm=[0, 2, 3, 1]))


def elementwise_block(add: Add, x: str) -> str:
    return add("Transpose", add("Tanh", add("Transpose", add("Sin", x), perm=[0, 3, 1, 2])), perm=[0, 2, 3, 1])


def quantized_block(add: Add, x: str) -> str:
    grid = np.float32(0.05), np.int8(-3)
    moved = add("Transpose", add("QuantizeLinear", add("Sigmoid", x), *grid), perm=[0, 2, 1, 3])
    return add("DequantizeLinear", moved, *grid)


def chain(block: Callable[[Add, str], str], count: int) -> onnx.ModelProto:
    graph, x = onnx.GraphProto(name="chain"), "x"

    def add(op: str, *operands: str | np.ndarray, **attributes: object) -> str:
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                graph.initializer.append(
                    onnx.numpy_helper.from_array(np.asarray(operand), f"w{len(graph.initializer)}")
                )
            names.append(operand if isinstance(operand, str) else graph.initializer[-1].name)
        graph.node.append(helper.make_node(op, names, [f"t{len(graph.node)}"], **attributes))
        return graph.node[-1].output[0]

    while len(graph.node) < count:
        x = block(add, x)
    graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, SHAPE))
    graph.output.append(helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, SHAPE))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def write_large(folder: Path, layers: int = 36, width: int = 4096) -> Path:
    """Every weight is rewritten: each is transposed and takes a scale."""
    graph, x, rng = onnx.GraphProto(name="large"), "x", np.random.default_rng(0)
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.5), "half"))
    with open(folder / "large.data", "wb") as file:
        for layer in range(layers):
            tensor = graph.initializer.add(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=[width, width])
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "large.data", "offset": file.tell(), "length": 4 * width**2}.items():
                tensor.external_data.add(key=key, value=str(value))
            ((rng.random((width, width), np.float32) - 0.5) / 10).tofile(file)
            steps = [("Transpose", [f"w{layer}"]), ("MatMul", [x, f"Transpose{layer}"])]
            for op, inputs in (*steps, ("Mul", [f"MatMul{layer}", "half"]), ("Tanh", [f"Mul{layer}"])):
                graph.node.append(helper.make_node(op, inputs, [x := f"{op}{layer}"]))
    graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, width]))
    graph.output.append(helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, width]))
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), folder / "large.onnx"
    )
    return folder / "large.onnx"


def cost(*arguments: str | Path) -> tuple[float, int]:
    """CPU seconds and peak MB of one onnxfit process."""
    child = subprocess.Popen(
        [sys.executable, "-m", "onnxfit", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"onnxfit {arguments[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 // 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", action="store_true")
    with_weights = parser.parse_args().weights
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "in.onnx"), Path(scratch, "out.onnx")
        if with_weights:  # first, since a child's peak starts from this process's own
            large = write_large(Path(scratch))
            print("2.4 GB, unverified: {:.0f} s, {} MB".format(*cost("optimize", large, result, "--no-verify")))
            print("2.4 GB, verify: {:.0f} s, {} MB".format(*cost("verify", large, result)))
        for block, target in (
            (layout_block, "generic"),
            (shape_block, "generic"),
            (elementwise_block, "generic"),
            (quantized_block, "cpu"),
            (quantized_block, "qnn"),
        ):
            seconds = []
            for count in (4, 2_000, 20_000):
                onnx.save(chain(block, count), source)
                seconds.append(cost("optimize", source, result, "--no-verify", "--target", target)[0])
            start, small, big = seconds
            growth = f"x{big / small:.1f}, or x{(big - start) / (small - start):.1f} without start-up"
            print(f"{block.__name__}, {target}: {small:.1f} s to {big:.1f} s, {growth}", flush=True)


if __name__ == "__main__":
    main()
