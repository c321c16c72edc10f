"""Turns groups into the ops that have integer kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph import nodes, normalize, values
from onnxfit.ops import since
from onnxfit.qdq import quantization, weights
from onnxfit.qdq.constants import output_channel_axis
from onnxfit.qdq.groups import Group
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import (
    Context,
    Decision,
    Declined,
    Exactness,
    NodeOptimizer,
    Rule,
    Selection,
    Stage,
)

_WEIGHTED = ("Conv", "MatMul", "Gemm")
_UNARY = ("AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu", "Softmax")


class FuseQLinear(NodeOptimizer):
    """Writes Conv and MatMul groups as QLinearConv and QLinearMatMul."""

    name = "fuse-qlinear"
    exactness = Exactness.ROUNDING
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        return dict.fromkeys(("Conv", "MatMul"), partial(_fuse, _standard_op))


class FuseMicrosoft(NodeOptimizer):
    """Writes other groups as ONNX Runtime's com.microsoft integer ops, which only it runs."""

    name = "fuse-microsoft"
    exactness = Exactness.ROUNDING
    stage = Stage.LOWERING
    default = False

    def rules(self) -> Mapping[str, Rule]:
        fuse = partial(_fuse, _microsoft_op)
        return {
            **dict.fromkeys((*_UNARY, "Add", "Mul", "Concat", "Where", "Gemm"), fuse),
            "MatMul": lambda node, context: fuse(node, context) or _four_bit_matmul(node),
        }


def _standard_op(group: Group) -> str | None:
    return f"QLinear{group.target.op_type}" if group.qs else None


def _microsoft_op(group: Group) -> str | None:
    op = group.target.op_type
    if op == "MatMul":
        return None if group.qs else "com.microsoft:MatMulIntegerToFloat"
    return "com.microsoft:QGemm" if op == "Gemm" else f"com.microsoft:QLinear{op}"


def _fuse(choose: Callable[[Group], str | None], node: ir.Node, context: Context) -> Decision:
    if (group := context.target.groups.group(node)) is None or (fused := choose(group)) is None:
        return None
    if reason := obstacle(group):
        return Declined(node, reason)
    if not context.target.lists(fused):
        return Declined(node, f"the target does not take {fused}")

    def apply(editor: Editor) -> None:
        last = group.qs[0] if group.qs else node
        editor.replace_node(last, _write(editor.before(last), group, fused))

    return Selection((node, *group.nodes), apply)


def obstacle(group: Group) -> str | None:
    """Why an integer kernel would not compute what the group does."""
    node = group.target
    weight, bias = (group.dq_at(1), group.dq_at(2)) if node.op_type in _WEIGHTED else (None, None)
    for member in (*group.dqs, *group.qs):
        if reason := quantization.fault(member):
            return reason
        if values.dtype(member.inputs[1]) is not ir.DataType.FLOAT or not quantization.has_constant_parameters(member):
            return "integer kernels need constant float32 scales"
        if member is not bias and quantization.integer_type(member) not in quantization.EIGHT_BIT:
            return "integer kernels are 8-bit only"
        if member not in (weight, bias) and quantization.grid(member) is None:
            return "its activations are not quantized per tensor"
    if weight is not None and not quantization.is_per_tensor(weight):
        if quantization.block_size(weight) or quantization.axis(weight) != output_channel_axis(node):
            return "its weight is quantized neither per tensor nor per output channel"
        if node.op_type == "MatMul" and values.rank(weight.inputs[0]) != 2:
            return "a batched weight has to be quantized per tensor"
        zeros = values.array(nodes.operand(weight, 2))
        if node.op_type == "Conv" and zeros is not None and len(np.unique(zeros)) > 1:
            return "QLinearConv kernels need one zero point for all channels"
    if node.op_type == "AveragePool" and set(nodes.attribute(node, "dilations", [1])) != {1}:
        return "the integer kernel has no dilation"
    if node.op_type == "AveragePool" and nodes.attribute(node, "ceil_mode"):
        return "the integer kernel counts overhanging windows differently"
    if node.op_type == "Softmax" and (on := quantization.grid(group.qs[0])) and abs(1 / on.scale - 256) > 1.001:
        return "the integer kernel needs an output scale of 1/256"
    if bias is not None and nodes.attribute(node, "alpha", 1.0) != 1:
        return "a quantized bias needs alpha = 1"
    return bias_fault(group)


def bias_fault(group: Group) -> str | None:
    """Integer kernels add the bias's integers to the accumulator, whatever its DQ says."""
    x, weight, bias = (group.dq_at(index) for index in range(3))
    if x is None or weight is None or bias is None or group.target.op_type not in ("Conv", "ConvTranspose", "Gemm"):
        return None
    x_scale, w_scale, b_scale = (values.array(dq.inputs[1]) for dq in (x, weight, bias))
    if x_scale is None or w_scale is None or b_scale is None or x_scale.size != 1:
        return None
    if (zero := values.array(nodes.operand(bias, 2))) is not None and zero.any():
        return "its bias has a zero point other than 0"
    if 1 not in (w_scale.size, b_scale.size) and w_scale.size != b_scale.size:
        return None
    # Quantizers round this product in either float32 or float64.
    expected = x_scale.item() * w_scale.astype(np.float64).reshape(-1)
    if not np.allclose(b_scale.reshape(-1), expected, rtol=1e-6, atol=0):
        return "its bias scale is not the input scale times the weight scale"
    return None


def _write(editor: Editor, group: Group, fused: str) -> ir.Value:
    node = group.target

    def parts(member: ir.Node) -> list[ir.Value | None]:
        return [member.inputs[0], member.inputs[1], quantization.zero_point(editor, member)]

    operands = [value for dq in group.dqs[: 2 if node.op_type in _WEIGHTED else None] for value in parts(dq)]
    output = parts(group.qs[0])[1:] if group.qs else []
    bias = dq.inputs[0] if (dq := group.dq_at(2)) and node.op_type in _WEIGHTED else None
    attributes: dict[str, object] = dict(node.attributes)
    if node.op_type == "Conv":
        inputs = [*operands, *output, bias]
    elif node.op_type == "Gemm":
        inputs = [*operands, bias, *output]
        attributes.pop("beta", None)
    elif node.op_type == "Concat":
        inputs = [*output, *operands]
    elif node.op_type == "Where":
        inputs = [node.inputs[0], *operands, *output]
    elif not group.qs:
        inputs = [operands[index] for index in (0, 3, 1, 4, 2, 5)]
    else:
        inputs = [*operands, *output]
    if node.op_type == "AveragePool":
        attributes.pop("dilations", None)
    if node.op_type == "Softmax" and (schema := normalize.schema("Softmax", editor.opset)):
        attributes["opset"] = schema.since_version
        attributes.setdefault("axis", -1 if editor.opset >= since.SOFTMAX_ON_ONE_AXIS else 1)
    return _described(
        editor, editor.node(fused, inputs, attributes).outputs[0], like=(group.qs or [node])[0].outputs[0]
    )


def _described(editor: Editor, value: ir.Value, like: ir.Value) -> ir.Value:
    """Inference in other tools has no rule for com.microsoft ops and goes by what is declared."""
    known = values.dims(like)
    shape = None if known is None else ir.Shape([dim if isinstance(dim, int) else None for dim in known])
    editor.declare(value, like.type, shape)
    return value


def _four_bit_matmul(node: ir.Node) -> Decision:
    a = nodes.required(node, 0)
    b = nodes.required(node, 1)
    dq = quantization.dq_of(b)
    if dq is None or (kind := quantization.integer_type(dq)) not in quantization.FOUR_BIT or quantization.dq_of(a):
        return None
    shape = values.static_shape(b)
    block = quantization.block_size(dq)
    if (
        not quantization.is_weight(b)
        or shape is None
        or len(shape) != 2
        or quantization.axis(dq) != 0
        or quantization.fault(dq)
    ):
        return Declined(node, quantization.fault(dq) or "its weight is not a constant matrix blocked on axis 0")
    if block < 16 or block & (block - 1) or block > 256:
        return Declined(node, "its block size is not a power of 2 from 16 to 256")
    if values.dtype(dq.inputs[1]) not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or weights.is_shared(b):
        return Declined(node, "its weight is shared, or its scales are neither float32 nor float16")
    depth, width = shape
    offset = 8 if kind is ir.DataType.INT4 else 0
    blocks = -(-depth // block)

    def packed(editor: Editor, source: ir.Value, length: int, result: tuple[int, ...]) -> ir.Value:
        def pack(matrix: np.ndarray) -> np.ndarray:
            columns = np.pad(matrix.astype(np.int16).T + offset, ((0, 0), (0, length - len(matrix))))
            return np.asarray(columns[:, ::2] | columns[:, 1::2] << 4)

        return editor.derived([source], pack, result, ir.DataType.UINT8)

    def write(editor: Editor) -> ir.Value:
        data = packed(editor, nodes.required(dq), blocks * block, (width, blocks, block // 2))
        scales = editor.derived([nodes.required(dq, 1)], np.transpose, (width, blocks))
        pairs = -(-blocks // 2)
        zeros = packed(editor, quantization.zero_point(editor, dq), 2 * pairs, (width, pairs))
        fused = editor.op(
            "com.microsoft:MatMulNBits", a, data, scales, zeros, K=depth, N=width, bits=4, block_size=block
        )
        return _described(editor, fused, like=node.outputs[0])

    return Selection.replacing(node, write)
