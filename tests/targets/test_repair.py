import importlib.util

import numpy as np
import pytest
from support import quantized
from support.models import declined, fit, ops, parse

import onnxfit
from onnxfit.runtime.compilers import COMPILERS
from onnxfit.targets.decompositions import RECIPES

WEIGHTS = {"axes": [1, 3], "c": (4,), "g": (4, 4), "first": [0], "k": (4, 2, 2, 3)}
CALLS = {
    **{op: f"{op} (x)" for op in RECIPES},
    **{op: f"{op} <keepdims = 0> (p, $axes)" for op in RECIPES if op.startswith("Reduce")},
    **{op: f"{op} (x, p, x)" for op in ("Sum", "Mean")},
    "Celu": "Celu <alpha = 2.0> (x)",
    "Gemm": "Gemm <alpha = 2.0, beta = 3.0, transB = 1> (f, $g, $c)",
    "LayerNormalization": "LayerNormalization (x, $c, $c)",
    "PRelu": "PRelu (x, $c)",
    "Squeeze": "Squeeze (r, $first)",
    "Unsqueeze": "Unsqueeze (x, $first)",
}
PREPARED = "p = Exp (x)  f = Flatten <axis = 3> (x)  r = ReduceMax (x, $first)"


def profile(tmp_path, *without):
    path = tmp_path / "small.toml"
    path.write_text(
        f'format_version = 1\nextends = "generic"\nwithout_ops = {list(without)}\n[[optimizers]]\nname = "decompose"'
    )
    return path


@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (4, 4, 4, 4)], ids=["distinct", "equal"])
@pytest.mark.parametrize("op", CALLS)
def test_a_refused_op_is_decomposed(op, shape, tmp_path):
    model = quantized.model(f"{PREPARED}  y = {CALLS[op]}", shape, 24 if op == "Swish" else 21, **WEIGHTS)
    result = fit(model, target=profile(tmp_path, op), skip="idioms")
    assert op not in ops(result)
    assert result.report.placement.refused == []


def test_nothing_is_decomposed_into_ops_that_are_refused_too(tmp_path):
    result = fit(quantized.model("y = Softsign (x)"), target=profile(tmp_path, "Softsign", "Abs"))
    assert (ops(result), "Abs" in declined(result, "decompose")) == (["Softsign"], True)


DILATED = "k = DequantizeLinear ($taps, $s, $u)  p = ConvTranspose <dilations = [2,3]> (a, k)"
REPAIRABLE = {
    "dilated ConvTranspose": "y = ConvTranspose <dilations = [2,3]> (x, $k)",
    "quantized dilated ConvTranspose": quantized.between(DILATED),
    "rank 6 Transpose": "r = Reshape (x, $six)  t = Transpose <perm = [1,3,5,0,2,4]> (r)  y = Reshape (t, $flat)",
    "unused indices": "y, i = MaxPool <kernel_shape = [2,2]> (x)",
    "Einsum": 'e = Exp (x)  y = Einsum <equation = "bchw,bqhw->bqc"> (x, e)',
    "quantized Einsum": quantized.between('p = Einsum <equation = "bchw,bqhw->bqc"> (a, a)'),
    "ReduceL1": "y = ReduceL1 (x, $axes)",
    "Softsign": "y = Softsign (x)",
    "int8 HardSigmoid": quantized.between("p = HardSigmoid (a)", "$s, $i"),
    "raw integers": "q = QuantizeLinear (x, $s, $i)  c = Concat <axis = 1> (q, q)  y = DequantizeLinear (c, $s, $i)",
}


def repairable(name):
    taps = np.arange(100, 148, dtype="uint8").reshape(4, 2, 2, 3)
    return quantized.model(REPAIRABLE[name], **WEIGHTS, six=[2, 2, 2, 3, 2, 4], taps=taps)


@pytest.mark.parametrize("name", REPAIRABLE)
def test_repair_leaves_nothing_on_the_cpu(name):
    model = repairable(name)
    assert onnxfit.partition(model, target="qnn").report.refused
    placement = fit(model, target="qnn").report.placement
    assert (len(placement.partitions), placement.refused) == (1, [])


def test_a_transpose_with_dynamic_dims_keeps_its_rank():
    text = "g (float[n,2,3,2,3,2] x) => (float[2,2,2,n,3,3] y) { y = Transpose <perm = [1,3,5,0,2,4]> (x) }"
    assert "not static" in declined(fit(text, target="coreml"), "lower-transpose-rank")


@pytest.mark.skipif(
    not importlib.util.find_spec("onnxruntime_qnn"), reason="onnxruntime-qnn has no build for this platform"
)
@pytest.mark.parametrize("name", REPAIRABLE)
def test_qualcomms_compiler_agrees(name):
    repaired = onnxfit.optimize(repairable(name), target="qnn").model
    assignment = COMPILERS["qnn-htp"].assign(repaired.SerializeToString())
    assert (assignment.partitions, assignment.ops_on_cpu) == (1, [])
    check = onnxfit.partition(repaired, target="qnn", check=True).report.check
    assert (check.partitions, check.differences) == (1, [])


@pytest.mark.parametrize("op", ["Softplus", "Mish"])
def test_a_decomposed_softplus_keeps_its_tail(op, tmp_path):
    profile = tmp_path / "plain.toml"
    profile.write_text('format_version = 1\ntakes_unlisted_ops = true\nwithout_ops = ["Softplus", "Mish"]\n')
    model = parse(f"g (float[1,3,4,4] x) => (float[1,3,4,4] y) {{ y = {op} (x) }}")
    result = onnxfit.optimize(model, target=profile, enable="decompose")
    assert result.report.rolled_back == []
    assert "Log" in ops(result)
