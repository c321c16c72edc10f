"""Asks a compiler about single ops, type by type, and shows where a profile is wrong. Each probe_*.py uses this.

A type with a `q` in front means inside a QDQ group.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

import onnxfit
from onnxfit import limits
from onnxfit.runtime.base import Allowance, Assignment, RunError
from onnxfit.runtime.child import Child
from onnxfit.runtime.compilers import COMPILERS, Provider

Ask = Callable[[Sequence[bytes]], Iterable[Assignment | RunError]]

PLAIN_TYPES = ("float32", "float16", "int32", "int64", "uint8", "int8", "bool")
TYPES = (*PLAIN_TYPES, "quint8", "qint8", "quint16", "qint16")

_UNARY = """Abs Acos Asin Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Hardmax Identity IsInf
IsNaN LeakyRelu Log LogSoftmax LpNormalization Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softmax
Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Flatten GlobalAveragePool GlobalMaxPool Transpose ArgMax ArgMin"""
_BINARY = """Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Xor"""
_REDUCE = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

# x[dims] is an input, w[dims] a weight, b[dims] a bias, k[dims] a boolean input and n[dims] an index input.
# i{...} and f{...} are int64 and float constants, and s{...} is a scalar of the probed type.
CASES = [
    *(f"{op} (x[1,4,6,8])" for op in _UNARY.split()),
    *(f"{op} (x[1,4,6,8], x[1,4,6,8])" for op in _BINARY.split()),
    *(f"Reduce{op} (x[1,4,6,8], i{{2,3}})" for op in _REDUCE.split()),
    *(f"Reduce{op} (x[1,4,6,8], i{{{axis}}})" for op in ("Mean", "Max", "Sum", "L2") for axis in (1, 3)),
    "Pow (x[1,4,6,8], s{2})",
    "Trilu (x[6,8])",
    "Add (x[1,2,2,2,3], x[1,2,2,2,3])",
    "Add (x[2,2,2,2,2,3], x[2,2,2,2,2,3])",
    "Sum (x[1,4,6,8], x[1,4,6,8], x[1,4,6,8])",
    "ArgMax <axis=1, keepdims=0> (x[1,48,17])",
    "ArgMax <axis=1, select_last_index=1> (x[1,4,6,8])",
    "AveragePool <kernel_shape=[2,2]> (x[1,4,6,8])",
    "AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (x[1,4,6,8])",
    "AveragePool <kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1> (x[1,4,6,8])",
    "AveragePool <kernel_shape=[2,2], dilations=[2,2]> (x[1,4,6,8])",
    "AveragePool <kernel_shape=[2,2,2]> (x[1,4,6,6,8])",
    "BatchNormalization (x[1,4,6,8], w[4], b[4], w[4], w[4])",
    "Cast <to=1> (x[1,4,6,8])",
    "Cast <to=6> (x[1,4,6,8])",
    "Cast <to=7> (x[1,4,6,8])",
    "Clip (x[1,4,6,8], s{1}, s{3})",
    "Concat <axis=1> (x[1,4,6,8], x[1,4,6,8])",
    "Conv (x[1,4,6,8], w[8,4,3,3], b[8])",
    "Conv (x[1,4,8], w[8,4,3], b[8])",
    "Conv (x[1,4,6,6,8], w[8,4,3,3,3], b[8])",
    "Conv <group=4, dilations=[2,2]> (x[1,4,6,8], w[4,1,3,3])",
    "ConvTranspose <strides=[2,2]> (x[1,4,6,8], w[4,8,2,2], b[8])",
    "ConvTranspose <dilations=[2,2]> (x[1,4,6,8], w[4,8,2,2])",
    "CumSum (x[1,4,6,8], i{3})",
    "DepthToSpace <blocksize=2> (x[1,4,6,8])",
    'Einsum <equation="bij,bjk->bik"> (x[2,4,6], x[2,6,8])',
    "Expand (x[1,4,1,8], i{1,4,6,8})",
    "Gather <axis=1> (x[1,4,6,8], i{0,2})",
    "Gather (x[6,8], n[3])",
    "GatherElements <axis=1> (x[6,8], n[6,2])",
    "GatherND (x[1,4,6,8], n[5,3])",
    "Gemm (x[2,6], w[6,8], b[8])",
    "Gemm <transA=1, transB=1> (x[6,2], w[8,6], b[8])",
    "Gemm <alpha=2.0> (x[2,6], w[6,8])",
    "GridSample (x[1,4,6,8], x[1,3,3,2])",
    "GroupNormalization <num_groups=2> (x[1,4,6,8], w[4], b[4])",
    "InstanceNormalization (x[1,4,6,8], w[4], b[4])",
    "LRN <size=3> (x[1,4,6,8])",
    "LayerNormalization (x[1,4,8], w[8], b[8])",
    "LayerNormalization <axis=-1, epsilon=0.001> (x[1,4,8], w[8], b[8])",
    "LayerNormalization <axis=1> (x[1,4,8], w[4,8])",
    "MatMul (x[1,4,6], w[6,8])",
    "MatMul (x[1,2,4,6], x[1,2,6,8])",
    "MaxPool <kernel_shape=[2,2]> (x[1,4,6,8])",
    "MaxPool <kernel_shape=[2,2], dilations=[2,2]> (x[1,4,6,8])",
    "MaxPool <kernel_shape=[2,2,2]> (x[1,4,6,6,8])",
    "PRelu (x[1,4,6,8], w[4,1,1])",
    "Pad (x[1,4,6,8], i{0,0,1,1,0,0,1,1})",
    "Pad (x[1,4,6,8], i{0,1,0,0,0,3,0,0})",
    "Pad (x[1,4,6,8], i{1,0,0,0,0,0,0,0})",
    'Pad <mode="edge"> (x[1,4,6,8], i{0,0,1,1,0,0,1,1})',
    'Pad <mode="reflect"> (x[1,4,6,8], i{0,0,1,1,0,0,1,1})',
    'Pad <mode="wrap"> (x[1,4,6,8], i{0,0,1,1,0,0,1,1})',
    "Reshape (x[1,4,6,8], i{4,48})",
    "Reshape <allowzero=1> (x[1,4,6,8], i{4,48})",
    "Reshape (x[1,4,6,8], i{2,2,2,3,2,4})",
    'Resize <nearest_mode="floor", coordinate_transformation_mode="asymmetric"> (x[1,4,6,8], "", f{1,1,2,2})',
    'Resize (x[1,4,6,8], "", f{1,1,2,2})',
    'Resize <mode="linear"> (x[1,4,6,8], "", f{1,1,2,2})',
    'Resize <mode="cubic"> (x[1,4,6,8], "", f{1,1,2,2})',
    "ScatterElements <axis=1> (x[6,8], n[6,2], x[6,2])",
    "ScatterND (x[6,8], n[2,1], x[2,8])",
    "Slice (x[1,4,6,8], i{1}, i{4}, i{2})",
    "Softmax <axis=1> (x[1,4,6,8])",
    "SpaceToDepth <blocksize=2> (x[1,4,6,8])",
    "Split <axis=1, num_outputs=2> (x[1,4,6,8])",
    "Squeeze (x[1,4,6,8], i{0})",
    "Tile (x[1,4,6,8], i{1,1,2,1})",
    "TopK (x[1,4,6,8], i{3})",
    "Transpose <perm=[0,2,4,1,3]> (x[2,3,2,3,4])",
    "Transpose <perm=[0,2,4,1,5,3]> (x[2,3,2,3,4,2])",
    "Unsqueeze (x[4,6,8], i{0})",
    "Where (k[1,4,6,8], x[1,4,6,8], x[1,4,6,8])",
]

_OPERAND = re.compile(r"\b([xwbkn])\[([\d,]+)\]|\b([ifs])\{([\d,]+)\}")


def build(case: str, kind: str, opset: int) -> onnx.ModelProto | None:
    """The case as a model whose probed node is named `probe`. None if the op does not exist for the type."""
    quantized = kind.startswith("q")
    stored = np.dtype(kind.removeprefix("q"))
    real = np.dtype(np.float32) if quantized else stored
    helper = onnx.helper
    graph = onnx.GraphProto(name="probe")

    def constant(array: np.ndarray) -> str:
        graph.initializer.append(onnx.numpy_helper.from_array(array, f"c{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def convert(op: str, name: str, dtype: np.dtype, scale: float) -> str:
        operands = [name, constant(np.array(scale, np.float32)), constant(np.zeros((), dtype))]
        graph.node.append(helper.make_node(op, operands, [f"{name}_{op}"]))
        return f"{name}_{op}"

    def operand(match: re.Match[str]) -> str:
        role = match[1] or match[3]
        numbers = [int(number) for number in (match[2] or match[4]).split(",")]
        if role in "ifs":
            return constant(
                np.array(numbers[0] if role == "s" else numbers, {"i": "int64", "f": "float32"}.get(role, real))
            )
        narrow_weight = np.dtype("int8" if stored.kind == "i" else "uint8")
        dtype = {"k": np.dtype(bool), "n": np.dtype("int64")}.get(role, stored)
        dtype = {"w": narrow_weight, "b": np.dtype("int32")}.get(role, dtype) if quantized else dtype
        if role in "wb":
            name = constant(np.ones(numbers, dtype))
        else:
            name = f"x{len(graph.input)}"
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), numbers))
        wrapped = quantized and role in "xwb"
        return convert("DequantizeLinear", name, dtype, 2.0 ** (-16 if role == "b" else -8)) if wrapped else name

    outputs = ["y", "z"] if case.startswith(("Split", "TopK")) else ["y"]
    graph.node.append(onnx.parser.parse_node(f"[probe] {', '.join(outputs)} = {_OPERAND.sub(operand, case)}"))
    model = helper.make_model(graph, ir_version=9 if opset < 21 else 10, opset_imports=[helper.make_opsetid("", opset)])
    try:
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None
    for info in (info for info in inferred.graph.value_info if info.name in outputs):
        if quantized and info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            info.name = convert("QuantizeLinear", info.name, stored, 2.0**-8)
            info.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(stored)
        graph.output.append(info)
    model.graph.CopyFrom(graph)
    return model if len(graph.output) == len(outputs) else None


def in_one_child(compiler: str) -> Ask:
    """For a provider beside onnxfit. A fresh child for each of so many probes would take too long."""
    provider = COMPILERS[compiler]
    assert isinstance(provider, Provider)

    def ask(models: Sequence[bytes]) -> Iterator[Assignment | RunError]:
        with Child() as child:
            for model in models:
                try:
                    yield child.call(provider.function, model, allowance=Allowance(limits.COMPILE_SECONDS))
                except RunError as error:
                    yield error

    return ask


@dataclass(frozen=True)
class Probe:
    case: str
    kind: str
    model: onnx.ModelProto


def probe(target: str, ask: Ask, ops: Sequence[str], types: Sequence[str] = TYPES, opset: int = 21) -> None:
    """Prints the answers for these ops, or for all."""
    probes = [
        Probe(case, kind, model)
        for case in CASES
        for kind in types
        if (not ops or case.split()[0] in ops) and (model := build(case, kind, opset)) is not None
    ]
    answers = zip(probes, ask([each.model.SerializeToString() for each in probes]))
    agreed = 0
    for case, group in itertools.groupby(answers, lambda pair: pair[0].case):
        kinds: dict[str, list[str]] = {"takes": [], "refuses": [], "THE PROFILE IS WRONG FOR": []}
        for each, answer in group:
            taken = isinstance(answer, Assignment) and not answer.ops_on_cpu
            kinds["takes" if taken else "refuses"].append(each.kind)
            if taken == (not onnxfit.partition(each.model, target=target).report.refused):
                agreed += 1
            else:
                kinds["THE PROFILE IS WRONG FOR"].append(each.kind)
        print(case, *(f"    {label}: {' '.join(found)}" for label, found in kinds.items() if found), sep="\n")
    print(f"The profile agrees with the compiler on {agreed} of {len(probes)} probes.")
