"""Operators that behave alike, by the keys of `nodes.op`."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.graph import nodes, values


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


QUANTIZE = _ops("QuantizeLinear com.microsoft:QuantizeLinear")
DEQUANTIZE = _ops("DequantizeLinear com.microsoft:DequantizeLinear")
QDQ = QUANTIZE | DEQUANTIZE

# One output element per element of input 0; any other input is a parameter.
UNARY = _ops("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu Erf Exp Floor
    Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
    com.microsoft:Gelu com.microsoft:QuickGelu
""")
COMPARISON = _ops("Equal Greater GreaterOrEqual Less LessOrEqual")
BROADCASTING = COMPARISON | _ops("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor
""")
ELEMENTWISE = UNARY | BROADCASTING
COMMUTATIVE = _ops("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Mul Or Xor")

REDUCE = _ops("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare
""")
ARG_REDUCE = _ops("ArgMax ArgMin")
SOFTMAX = _ops("Softmax LogSoftmax Hardmax")
POOL = _ops("AveragePool MaxPool LpPool")
GLOBAL_POOL = _ops("GlobalAveragePool GlobalMaxPool GlobalLpPool")
CONVOLUTION = _ops("Conv ConvInteger QLinearConv com.microsoft:FusedConv")
RESIZE = _ops("Resize Upsample")

# The elements keep their order; only the dims change.
RESHAPING = _ops("Reshape Flatten Squeeze Unsqueeze")
# Every element of every output is a copy of an element of input 0, chosen by its position.
MOVING = RESHAPING | _ops("""
    DepthToSpace Expand Gather GatherElements GatherND Identity Slice SpaceToDepth Split Tile Transpose
""")

RANDOM = _ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")

FLOATS = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE})


def is_random(node: ir.Node) -> bool:
    if nodes.op(node) == "Dropout":
        training = nodes.operand(node, 2)
        return training is not None and values.scalar(training) != 0
    return nodes.op(node) in RANDOM


def is_pure(node: ir.Node) -> bool:
    """Whether the same inputs are known to give the same outputs."""
    if (not node.version and nodes.op(node) not in QDQ) or is_random(node):
        return False
    return all(is_pure(inner) for body in nodes.bodies(node) for inner in body)
