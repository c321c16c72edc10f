import numpy as np
import onnx
import pytest
from support.models import declined, draw, fit, ops, run
from support.quantized import CONV, MATRIX, between, model, pair

import onnxfit

SHAPES = pytest.mark.parametrize("shape", [(2, 4, 6, 4), (4, 4, 4, 4)], ids=["distinct", "equal"])
RAW = "q = QuantizeLinear (x, $s, {0})  t = {1}  y = DequantizeLinear (t, $s, {0})"
GEMM = "r = Reshape (x, $flat)  " + between(
    f"{MATRIX}  c = DequantizeLinear <axis = 0> ($b, $bs)  p = Gemm (a, k, c)"
).replace("(x, $s", "(r, $s")
OTHER = pair("x", "o", "$s2, $u")

EXACT = [
    ("dq-q-pairs", between("p = Identity (a)"), "Q DQ"),
    ("redundant-activations", f"r = Relu (x)  {pair('r', 'y', '$s, $u0')}", "Q DQ"),
    ("redundant-activations", f"r = Clip (x, $zero, $ten)  {pair('r', 'y', '$s, $u0')}", "Q DQ"),
    ("fold-q", f"{pair('$f', 'k')}  y = Conv (x, k)", "DQ Conv"),
    ("fold-dq", f"{MATRIX}  y = MatMul (x, k)", "MatMul"),
    ("unique-dq", between("p = Mul (a, a)"), "Q DQ DQ Mul Q DQ"),
    ("fill-zero-points", pair("x", "y", "$s"), "Q DQ"),
    ("propagate-qdq", f"t = Transpose (x)  {pair('t', 'y')}", "Q DQ Transpose Q DQ"),
    (
        "propagate-qdq",
        f"{pair('x', 'a', '$s, $i')}  y = MaxPool <kernel_shape = [2,2]> (a)",
        "Q DQ MaxPool Q DQ",
    ),
    ("wrap-integer-ops", RAW.format("$i", "Concat <axis = 1> (q, q)"), "Q DQ DQ Concat Q DQ"),
    ("wrap-integer-ops", RAW.format("$u", 'Resize (q, "", $up)'), "Q DQ Resize Q DQ"),
    ("drop-qdq", between("p = MaxPool <kernel_shape = [2,2]> (a)"), "Q MaxPool DQ"),
    ("drop-qdq", between("p = Relu (a)", "$s, $i"), "Q Clip DQ"),
    ("drop-qdq", f"{pair('x', 'a')}  y = ArgMin <axis = 1> (a)", "Q ArgMin"),
    ("uint8-weights", between(CONV), "Q DQ DQ DQ Conv Q DQ"),
]
ROUNDING = [
    ("fuse-qlinear", between(CONV), "QLinearConv"),
    ("fuse-qlinear", between(f"{MATRIX}  p = MatMul (a, k)"), "QLinearMatMul"),
    ("fuse-microsoft", GEMM, "QGemm"),
    ("fuse-microsoft", between(f"{OTHER}  p = Add (a, o)"), "QLinearAdd"),
    ("fuse-microsoft", between(f"{OTHER}  p = Mul (a, o)"), "QLinearMul"),
    ("fuse-microsoft", between(f"{OTHER}  p = Concat <axis = 1> (a, o)"), "QLinearConcat"),
    ("fuse-microsoft", between(f"{OTHER}  g = Greater (x, $zero)  p = Where (g, a, o)"), "QLinearWhere"),
    ("fuse-microsoft", between("p = AveragePool <kernel_shape = [2,2]> (a)"), "QLinearAveragePool"),
    ("fuse-microsoft", between("p = GlobalAveragePool (a)"), "QLinearGlobalAveragePool"),
    ("fuse-microsoft", between("p = LeakyRelu <alpha = 0.3> (a)"), "QLinearLeakyRelu"),
    ("fuse-microsoft", between("p = Sigmoid (a)"), "QLinearSigmoid"),
    ("fuse-microsoft", between("p = Softmax (a)", out="$prob, $u0"), "QLinearSoftmax"),
    ("fuse-microsoft", f"{pair('x', 'a')}  {MATRIX}  y = MatMul (a, k)", "MatMulIntegerToFloat"),
]
DECLINES = [
    ("dq-q-pairs", between("p = Identity (a)", "$bad, $u"), "negative"),
    ("redundant-activations", f"r = Relu (x)  {pair('r', 'y')}", "clips more"),
    ("redundant-activations", f"r = Clip (x, $zero, $six)  {pair('r', 'y', '$s, $u0')}", "clips more"),
    ("fold-q", f"{pair('$f', 'k', '$bad, $u')}  y = Conv (x, k)", "negative"),
    ("fold-dq", "y = DequantizeLinear <axis = 1> ($m, $ws)", "graph output"),
    ("fill-zero-points", pair("x", "y", "$bad"), "negative"),
    ("unique-dq", between("p = Exp (a)"), ""),
    ("propagate-qdq", "t = Transpose <perm = [0,1,3,2]> (x)  " + pair("t", "y", "$ws"), "per-tensor"),
    ("wrap-integer-ops", RAW.format("$u", 'Resize <mode = "linear"> (q, "", $up)'), "nearest"),
    ("drop-qdq", between('p = Resize <mode = "linear"> (a, "", $up)'), "nearest"),
    ("drop-qdq", f"{pair('x', 'a', '$bad, $u')}  y = ArgMax (a)", "negative"),
    ("uint8-activations", between("p = Exp (a)", "$bad, $i"), "negative"),
    ("uint8-weights", between(CONV, "$s, $i"), "not uint8"),
    ("fuse-qlinear", between(CONV.replace("<axis = 0> ($w", "<axis = 1> ($w")), "per output channel"),
    ("fuse-qlinear", between(CONV.replace("$bs", "$ws")), "bias scale"),
    ("fuse-microsoft", GEMM.replace("Gemm", "Gemm <alpha = 2.0>"), "alpha = 1"),
    ("q-dq-pairs", "q = QuantizeLinear (x, $s, $u)  y = DequantizeLinear (q, $s2, $u)", "same"),
    ("merge-unequal-pairs", between("p = Identity (a)", out="$s, $i"), "one 8- or 16-bit type"),
    ("quantize-weights", between("p = Conv (a, $f, $large)"), "overflow"),
]


@SHAPES
@pytest.mark.parametrize(("name", "body", "expected"), EXACT)
def test_an_exact_rewrite_fires(name, body, expected, shape):
    result = fit(model(body, shape), enable=name)
    assert ops(result) == expected.split()
    assert any(record.name == name and record.applied for record in result.report.passes)


@SHAPES
@pytest.mark.parametrize(("name", "body", "fused"), ROUNDING)
def test_a_fusion_stays_within_one_step(name, body, fused, shape):
    assert fused in ops(fit(model(body, shape), step=1 / 32, enable=name))


@pytest.mark.parametrize(("name", "body", "reason"), DECLINES)
def test_it_declines(name, body, reason):
    result = fit(model(body, large=np.float32([1e9] * 4)), only=[name, "no-ops"])
    assert not any(record.name == name and record.applied for record in result.report.passes)
    assert reason in declined(result, name)


@pytest.mark.parametrize(
    ("name", "body", "expected", "within"),
    [
        ("q-dq-pairs", f"{pair('x', 'a')}  y = Relu (a)", "Relu", 1 / 32),
        ("merge-unequal-pairs", between("p = Identity (a)", "$s2, $u", out="$s, $u"), "Q DQ", 1 / 16),
        ("quantize-weights", between("p = Conv (a, $f, $fb)"), "Q DQ DQ DQ Conv Q DQ", 1 / 8),
    ],
)
def test_a_lossy_rewrite_runs_only_when_named(name, body, expected, within):
    original = model(body)
    assert name not in [record.name for record in fit(original, target="cpu").report.passes]
    result = onnxfit.optimize(original, enable=name)
    assert (ops(result), result.report.rolled_back) == (expected.split(), [])
    np.testing.assert_allclose(run(result.model, draw(original)), run(original, draw(original)), atol=within)


def zero_point_types(result, op):
    stored = {tensor.name: tensor.data_type for tensor in result.model.graph.initializer}
    return [stored[node.input[2]] for node in result.model.graph.node if node.op_type == op]


def test_int8_activations_become_uint8_through_data_movement():
    body = f"q = QuantizeLinear (x, $s, $i)  t = Transpose <perm = [0,3,2,1]> (q)  a = DequantizeLinear (t, $s, $i)  {CONV}  {pair('p', 'y', '$s, $i')}"
    result = fit(model(body), target="cpu")
    assert zero_point_types(result, "QuantizeLinear") == [onnx.TensorProto.UINT8] * 2


def test_int8_inputs_and_outputs_keep_their_type():
    result = fit(
        model(f"a = DequantizeLinear (x, $s, $i)  {CONV}  y = QuantizeLinear (p, $s, $i)", kind="int8"),
        target="cpu",
    )
    assert zero_point_types(result, "QuantizeLinear") == [onnx.TensorProto.UINT8] * 2 + [onnx.TensorProto.INT8]


@pytest.mark.parametrize("kind", [onnx.TensorProto.INT4, onnx.TensorProto.UINT4])
def test_a_blocked_four_bit_matmul_fuses_and_folds(kind):
    pytest.importorskip("onnx", minversion="1.19", reason="it has no NumPy type for four bits")
    stored = np.random.default_rng(0).integers(0, 8, (48, 5)).astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
    body = "k = DequantizeLinear <axis = 0, block_size = 16> ($packed, $scales)  y = MatMul (x, k)"
    original = model(
        body,
        (2, 48),
        packed=stored,
        scales=np.random.default_rng(0).uniform(0.1, 1, (3, 5)).astype(np.float32),
    )
    assert ops(fit(original, enable="fuse-microsoft")) == ["MatMulNBits"]
    assert ops(fit(original, enable="fold-dq")) == ["MatMul"]


def test_inspect_warns_when_a_stock_session_changes_the_answer():
    """A stock session merges two Q/DQ pairs, and so loses the coarse rounding of the first."""
    report = onnxfit.inspect(model(between("p = Identity (a)", "$one, $u", out="$s, $u"), one=1.0)).report
    assert report.quantization.stock_session_error > 0.05
    assert any("disagrees" in warning for warning in report.warnings)
