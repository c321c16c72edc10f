import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.models import fit, ops, parse

WEIGHTS = {
    **dict.fromkeys(("gain", "shift"), (6,)),
    **{"zero": 0.0, "one": 1.0, "two": 2.0, "half": 0.5, "six": 6.0, "five": 5.0, "epsilon": 1e-3},
    **{"last": [-1], "middle": [1], "others": [0, 2, 3], "rows": [1, -1, 6, 1], "back": [-1, 6, 6]},
    "root_half": 0.5**0.5,
}


def model(body, opset, **changed):
    """MEAN(x) is the mean over the last axis. Two lengths are equal, which would hide a wrong axis."""
    mean = r"ReduceMean(\1, $last)" if opset >= 18 else r"ReduceMean<axes=[-1]>(\1)"
    text = f"g (float[n,6,6] x) => (float[n,6,6] y) {{ {re.sub(r'MEAN[(](.*?)[)]', mean, body)} }}"
    return parse(text, opset, **{**WEIGHTS, **changed})


def as_stock_session_runs(result, tmp_path):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    ort.InferenceSession(result.model.SerializeToString(), options)
    return ops(onnx.load(tmp_path / "run.onnx"))


ROOT = "m = MEAN(s) e = Add(m, $epsilon) r = Sqrt(e)"
RMS = [
    f"s = Pow(x, $two) {ROOT} i = Reciprocal(r) u = Mul(x, i) y = Mul($gain, u)",
    f"s = Pow(x, $two) {ROOT} i = Div($one, r) u = Mul(x, i) y = Mul(u, $gain)",
    f"s = Mul(x, x) {ROOT} i = Reciprocal(r) f = Mul(i, $gain) y = Mul(x, f)",
    f"s = Pow(x, $two) {ROOT} u = Div(x, r) y = Mul($gain, u)",
]
SPREAD = f"mean = MEAN(x) c = Sub(x, mean) s = Mul(c, c) {ROOT} i = Reciprocal(r) f = Mul(i, $gain)"
DISTRIBUTED = "a = Mul(x, f) b = Mul(mean, f) d = Sub($shift, b) y = Add(a, d)"
CORRECTED = "v = MEAN(s) o = MEAN(c) oo = Mul(o, o) less = Sub(v, oo) m = Max(less, $zero)"
BATCH_NORM = """rows4 = Reshape(x, $rows) count = Shape<start=1, end=2>(rows4) ones = Expand($one, count) zeros = Expand($zero, count)
    mean = ReduceMean<axes=[0,2,3]>(rows4) c = Sub(rows4, mean) total = ReduceSumSquare<axes=[0,2,3], keepdims=0>(c)
    v = Div(total, $six) flat = Squeeze(mean, $others) n4 = BatchNormalization<epsilon=0.01>(rows4, ones, zeros, flat, v)
    u = Reshape(n4, $back) g = Mul(u, $gain) y = Add(g, $shift)"""
LAYER_NORMS = [
    f"{SPREAD} {DISTRIBUTED}",
    f"{SPREAD} {DISTRIBUTED}".replace("MEAN", "GlobalAveragePool"),
    f"{SPREAD} {DISTRIBUTED}".replace("m = MEAN(s)", CORRECTED),
    f"{SPREAD} a = Mul(x, f) less = Neg(mean) b = Mul(less, f) d = Add(b, $shift) y = Add(a, d)",
    f"{SPREAD} a = Mul(c, f) y = Add(a, $shift)",
    BATCH_NORM,
]


@pytest.mark.parametrize("body", RMS)
def test_rms_normalization(body, tmp_path):
    assert ops(fit(model(body, 23))) == ["RMSNormalization"]
    assert as_stock_session_runs(fit(model(body, 17)), tmp_path) == ["SimplifiedLayerNormalization"]


@pytest.mark.parametrize("body", LAYER_NORMS)
def test_tensorflows_layer_normalization(body, tmp_path):
    assert ops(fit(model(body, 17))) == ["LayerNormalization"]
    assert as_stock_session_runs(fit(model(body, 15)), tmp_path) == ["LayerNormalization"]


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        (RMS[0].replace("MEAN(s)", "ReduceMean(s, $middle)"), 23),
        (RMS[0].replace("MEAN(s)", "ReduceMean<keepdims=0>(s, $last)").replace("Pow(x,", "Pow($square,"), 23),
        (LAYER_NORMS[0].replace("MEAN(x)", "ReduceMean<axes=[1]>(x)"), 17),
        (LAYER_NORMS[0].replace("b = Mul(mean, f)", "b = Mul(mean, i)"), 17),
        (BATCH_NORM.replace("$six", "$five"), 17),
        (BATCH_NORM.replace("Expand($one", "Expand($two"), 17),
    ],
)
def test_what_only_looks_like_a_normalization_stays(body, opset):
    result = fit(model(body, opset, square=(6, 6)))
    assert not {"RMSNormalization", "LayerNormalization"} & set(ops(result))


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (RMS[3], "SimplifiedLayerNormalization"),
        (
            f"mean = MEAN(x) c = Sub(x, mean) s = Pow(c, $two) {ROOT} u = Div(c, r) g = Mul(u, $gain) y = Add(g, $shift)",
            "LayerNormalization",
        ),
    ],
)
def test_neutral_weights_stay_for_a_stock_session_to_fuse(body, fused, tmp_path):
    neutral = model(body, 15, gain=np.ones(6, np.float32), shift=np.zeros(6, np.float32))
    assert as_stock_session_runs(fit(neutral), tmp_path) == [fused]


@pytest.mark.parametrize("product", ["h = Mul($half, x) y = Mul(h, gate)", "h = Mul(gate, $half) y = Mul(x, h)"])
def test_tensorflows_gelu(product, tmp_path):
    body = f"s = Mul(x, $root_half) e = Erf(s) gate = Add($one, e) {product}"
    assert ops(fit(model(body, 20))) == ["Gelu"]
    assert as_stock_session_runs(fit(model(body, 15)), tmp_path) == ["Gelu"]


NORMALIZED = "r = Add(a, x) y = LayerNormalization(r, $gain, $shift)"
HIDDEN_SHAPE = "shape = Shape(x) low = Neg(shape) again = Abs(low) u = Relu(x) a = Reshape(u, again)"


@pytest.mark.parametrize(
    ("body", "always", "fuses"),
    [
        (f"a = Relu(x) {NORMALIZED}", False, True),
        (f"a = Relu(x) {NORMALIZED}", True, False),
        (f"{HIDDEN_SHAPE} {NORMALIZED}", False, False),
    ],
)
def test_a_residual_is_fused_only_if_it_was_in_the_original(body, always, fuses, tmp_path):
    result = fit(model(body, 17), target="cpu", options={"residual-sum": {"always": always}})
    assert ("Sum" in ops(result)) is not fuses
    assert ("SkipLayerNormalization" in as_stock_session_runs(result, tmp_path)) is fuses


@pytest.mark.parametrize(("length", "runs_as"), [(64, "Softmax"), (8, "QLinearSoftmax")])
def test_a_quantized_softmax_over_long_rows_stays_in_float(length, runs_as, tmp_path):
    text = f"""g (uint8[600,{length}] x) => (uint8[600,{length}] y) {{
        d = DequantizeLinear(x, $wide, $middle) p = Softmax(d) y = QuantizeLinear(p, $fine, $none) }}"""
    held = {"wide": 0.21, "middle": np.uint8(115), "fine": 1 / 256, "none": np.uint8(0)}
    assert runs_as in as_stock_session_runs(fit(text, weights=held, enable="float-softmax"), tmp_path)


def test_declared_shapes_do_not_bring_in_the_slow_fusion(tmp_path):
    text = f"""g (float[n,6,6] x) => (float[n,6,6] y) {{
        u = Relu(x)  both = Concat<axis=0>(u, x)  n = Shape<end=1>(x)  a = Slice(both, $start, n, $start)  {NORMALIZED} }}"""
    original = parse(text, 17, **WEIGHTS, start=[0])
    assert "SkipLayerNormalization" not in as_stock_session_runs(fit(original), tmp_path)
    original.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, ["n", 6, 6]))
    assert "SkipLayerNormalization" in as_stock_session_runs(fit(original), tmp_path)
