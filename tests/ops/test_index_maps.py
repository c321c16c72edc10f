"""Holds each index map against the runtime: its shapes, its work, its local axes and its other layouts."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.models import fit, ops, parse, run

import onnxfit
from onnxfit.graph import values
from onnxfit.ops.reach import POINTWISE
from onnxfit.splitting.locality import local_axes

RNG = np.random.default_rng(0)
SCALE, ZERO = np.float32(0.05), np.uint8(120)


def f(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def u(*shape):
    return RNG.integers(0, 128, shape, np.uint8)


def q(*shape):
    return [u(*shape), SCALE, ZERO]


def case(op, inputs, work, local, outputs=1, **attributes):
    """`local` lists the output's axes along which a part of the inputs gives that part of the result."""
    return pytest.param(op, inputs, work, local, outputs, attributes, id=op.rpartition(":")[2])


MS = "com.microsoft:"
CASES = [
    case("MatMul", [f(2, 3, 4, 5), f(3, 5, 6)], 720, [0, 1, 2, 3]),
    case("MatMul", [f(4, 4, 4), f(4, 4, 4)], 256, [0, 1, 2]),
    case("MatMul", [f(2, 3, 4), f(4)], 24, [0, 1]),
    case("Gemm", [f(4, 2), f(3, 4), f(3)], 24, [0, 1], transA=1, transB=1),
    case("Einsum", [f(2, 3, 4, 5), f(2, 3, 6, 5)], 720, [0, 1, 2, 3], equation="bhqd,bhkd->bhqk"),
    case("Einsum", [f(2, 3, 4), f(4, 5)], 120, [0, 1, 2], equation="...i, ij"),
    case("GroupNormalization", [f(2, 4, 3, 5), f(4), f(4)], 0, [0], num_groups=2),
    case("RMSNormalization", [f(2, 3, 4), f(4)], 0, [0, 1]),
    case("MeanVarianceNormalization", [f(2, 3, 4, 5)], 0, [1]),
    case("LayerNormalization", [f(2, 3, 4), f(3, 4)], 0, [0], outputs=3, axis=1),
    case("Attention", [f(2, 4, 3, 8), f(2, 2, 5, 8), f(2, 2, 5, 6), f(3, 5)], 1680, [0, 2]),
    case("Attention", [f(2, 3, 16), f(2, 3, 8), f(2, 3, 8)], 576, [0], q_num_heads=4, kv_num_heads=2, is_causal=1),
    case("RotaryEmbedding", [f(2, 3, 4, 8), f(2, 4, 4), f(2, 4, 4)], 0, [0, 1, 2]),
    case("RotaryEmbedding", [f(2, 4, 8), f(9, 2), f(9, 2), np.arange(8).reshape(2, 4)], 0, [0, 1], num_heads=2),
    case("ConvInteger", [u(2, 3, 5, 6), u(4, 3, 3, 3)], 2592, [0]),
    case("ConvTranspose", [f(2, 4, 3), f(4, 3, 2)], 144, [0], group=2, strides=[2]),
    case("MatMulInteger", [u(2, 3, 4), u(4, 5), ZERO], 120, [0, 1]),
    case("QLinearMatMul", [*q(3, 4), *q(4, 5), SCALE, ZERO], 60, [0]),
    case("QLinearConv", [*q(2, 3, 4, 4), *q(5, 3, 1, 1), SCALE, ZERO], 480, [0, 2, 3]),
    case("GatherND", [f(4, 5, 3), np.array([[0, 1], [3, 2]])], 0, [0, 1]),
    case("GatherElements", [f(2, 3, 4), u(2, 3, 5).astype(np.int64) % 4], 0, [0, 1, 2], axis=-1),
    case("GatherElements", [f(4, 4, 4), u(4, 4, 4).astype(np.int64) % 4], 0, [0, 1, 2], axis=1),
    case("GatherElements", [f(5, 3, 4), u(2, 3, 4).astype(np.int64) % 3], 0, [1, 2], axis=1),
    case("MatMul", [f(4), f(3, 4, 5)], 60, [0, 1]),
    case("GRU", [f(5, 2, 3), f(1, 12, 3), f(1, 12, 4), None, None, f(1, 2, 4)], 840, [2], hidden_size=4),
    case("LSTM", [f(4, 4, 4), f(2, 16, 4), f(2, 16, 4)], 4096, [], 3, hidden_size=4, direction="bidirectional"),
    case("GridSample", [f(2, 3, 4, 5), f(2, 6, 7, 2)], 0, [0]),
    case("Col2Im", [f(2, 4, 4), np.int64([3, 3]), np.int64([2, 2])], 0, [0]),
    case("OneHot", [np.int64([[0, 2, 1], [1, 1, 0]]), np.int64(4), np.float32([0, 1])], 0, [0, 2], axis=1),
    case("ScatterElements", [f(2, 3, 4), np.zeros((2, 2, 1), np.int64), f(2, 2, 1)], 0, [0], axis=-1),
    case("Trilu", [f(3, 3, 3)], 0, [0]),
    case("Dropout", [f(2, 3)], 0, [0, 1]),
    case(MS + "MatMulNBits", [f(2, 3, 32), u(5, 2, 8), f(5, 2)], 960, [0, 1], K=32, N=5, bits=4, block_size=16),
    case(MS + "MultiHeadAttention", [f(2, 3, 8), f(2, 5, 8), f(2, 5, 12)], 600, [0, 1], num_heads=2),
    case(
        MS + "GroupQueryAttention",
        [f(1, 3, 32), f(1, 3, 16), f(1, 3, 16), None, None, np.int32([2]), np.int32(3)],
        576,
        [],
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
    ),
    case(MS + "SkipLayerNormalization", [f(2, 3, 4), f(2, 3, 4), f(4)], 0, [0, 1]),
    case(MS + "FusedConv", [f(2, 3, 5, 5), f(4, 3, 3, 3), f(4)], 1944, [0, 1], activation="Relu"),
    case(MS + "FusedMatMul", [f(2, 4, 3), f(2, 5, 4)], 120, [0, 1, 2], transA=1, transB=1),
    case(MS + "DynamicQuantizeMatMul", [f(2, 3, 4), u(4, 5), SCALE], 120, []),
    case(MS + "QGemm", [*q(3, 4), *q(4, 5)], 60, [0]),
    case(MS + "QLinearAdd", [*q(2, 3), *q(3), SCALE, ZERO], 0, [0, 1]),
    case(MS + "QLinearWhere", [u(2, 3) > 64, *q(2, 3), *q(2, 3), SCALE, ZERO], 0, [0, 1]),
    case(MS + "QLinearSoftmax", [*q(2, 3, 4), np.float32(1 / 256), np.uint8(0)], 0, [0, 2], axis=1, opset=13),
    case(MS + "QLinearConcat", [SCALE, ZERO, *q(2, 3), *q(2, 4)], 0, [0], axis=1),
    case(MS + "QLinearAveragePool", [*q(2, 3, 6, 6), SCALE, ZERO], 0, [0], kernel_shape=[2, 2], strides=[2, 2]),
    case(MS + "QLinearGlobalAveragePool", [*q(2, 3, 4, 4), SCALE, ZERO], 0, [0, 1]),
]


def single_node(op, inputs, outputs, attributes):
    domain, _, op_type = op.rpartition(":")
    names = ["" if array is None else f"in{index}" for index, array in enumerate(inputs)]
    node = helper.make_node(op_type, names, [f"out{index}" for index in range(outputs)], domain=domain, **attributes)
    graph = onnx.GraphProto(name="one", node=[node], output=[onnx.ValueInfoProto(name=name) for name in node.output])
    graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in zip(names, inputs) if name)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return onnx.ModelProto(ir_version=10, graph=graph, opset_import=opsets)


@pytest.mark.parametrize(("op", "inputs", "work", "local", "outputs", "attributes"), CASES)
def test_index_map_agrees_with_the_runtime(op, inputs, work, local, outputs, attributes):
    model = single_node(op, inputs, outputs, attributes)
    wanted = run(model, {})
    (node,) = onnxfit.load(model).graph
    assert values.static_shape(node.outputs[0]) == wanted[0].shape
    for value, array in zip(node.outputs, wanted):
        assert values.dtype(value).numpy() == array.dtype
        assert values.static_shape(value) in (array.shape, None)
    assert onnxfit.inspect(model, run=False).report.summary.multiply_adds == work
    found = local_axes(node)
    pointwise = {axis: cut for axis, cut in found.items() if cut.reach == POINTWISE}
    assert list(pointwise) == local
    for axis, cut in pointwise.items():
        last_row = [np.take(a, [-1], cut.inputs[i]) if i in cut.inputs else a for i, a in enumerate(inputs)]
        for got, whole in zip(run(single_node(op, last_row, outputs, attributes), {}), wanted):
            np.testing.assert_allclose(got, np.take(whole, [-1], axis), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (4, 4, 4, 4)])
@pytest.mark.parametrize(
    ("call", "movable"),
    [
        ("MatMul(a, b)", {(1, 0, 2, 3)}),
        ('Einsum<equation = "bhqd,bhdk->bhqk">(a, b)', {(1, 0, 2, 3)}),
        ("RMSNormalization(a, $scale)", {p for p in itertools.permutations(range(4)) if p[3] == 3}),
        ("Attention(a, a, a)", set()),
    ],
)
def test_transposes_cancel_through_an_op_only_where_its_map_allows(call, movable, shape):
    for perm in [(1, 0, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)]:
        back = np.argsort(perm).tolist()
        given = [shape[axis] for axis in back]
        other = [(*shape[:2], shape[3], shape[3])[axis] for axis in back]
        text = f"""g (float{given} x, float{other} z) => (float{given} y) {{
            a = Transpose<perm = {list(perm)}>(x)
            b = Transpose<perm = {list(perm)}>(z)
            c = {call}
            y = Transpose<perm = {back}>(c)
        }}"""
        result = fit(text, 23, weights={"scale": (shape[3],)})
        assert ("Transpose" not in ops(result)) == (perm in movable)


def test_a_layout_is_followed_through_any_described_op():
    model = parse(
        """g (float[1, 6, 7, 3] x) => (float[1, 4, 6, 7] y) {
            normal = RMSNormalization(x, $scale)
            turned = Einsum<equation = "nhwc->nchw">(normal)
            y = com.microsoft.FusedConv<activation = "Relu">(turned, $w)
        }""",
        23,
        scale=(3,),
        w=(4, 3, 1, 1),
    )
    assert onnxfit.inspect(model).report.inputs[0].layout == "nhwc"
