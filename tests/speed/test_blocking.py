"""The spellings are held against what a stock session really runs."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.models import IS_OLDEST_RUNTIME, fit, ops


def as_run(result, tmp_path):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(tmp_path / "as_run.onnx")
    ort.InferenceSession(result.model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    found = ops(onnx.load(options.optimized_model_filepath))
    if "ReorderOutput" not in found:
        pytest.skip("this machine has no blocked layout")
    return found


def between_convs(body, opset=21, channels=16, size="48,40", after=None, options=None, **weights):
    """`body` takes `a` to `b`."""
    return fit(
        f"""g (float[1,3,{size}] x) => (float[1,32,?,?] y) {{
            a = Conv<pads=[1,1,1,1]>(x, $first, $bias)
            {body}
            y = Conv<pads=[1,1,1,1]>(b, $last) }}""",
        opset,
        weights={"first": (channels, 3, 3, 3), "bias": (channels,), "last": (32, after or channels, 3, 3), **weights},
        target="cpu",
        options=options,
    )


def slopes(low, high, channels=16):
    return np.linspace(low, high, channels, dtype=np.float32).reshape(-1, 1, 1)


@pytest.mark.parametrize("opset", [9, 21])
@pytest.mark.parametrize("size", ["48,40", "16,16", "h,w"])
@pytest.mark.parametrize("slope", [slopes(0, 1), slopes(-2, 0.5), slopes(-1, 3), np.float32([0.2])])
def test_prelu_stays_blocked(slope, size, opset, tmp_path):
    result = between_convs("b = PRelu(a, $slope)", opset, size=size, slope=slope)
    assert "PRelu" not in ops(result)
    assert "ReorderInput" not in as_run(result, tmp_path)


@pytest.mark.parametrize("slope", [slopes(0, 100), np.linspace(0, 1, 16, dtype=np.float32)])
def test_a_slope_that_is_steep_or_not_along_channels_stays(slope):
    assert ops(between_convs("b = PRelu(a, $slope)", size="16,16", slope=slope)).count("Conv") == 2


def test_an_op_can_be_kept():
    result = between_convs("b = PRelu(a, $slope)", slope=slopes(0, 1), options={"blocked-cut": {"keep": "PRelu"}})
    assert ops(result).count("Conv") == 2


def test_the_default_target_keeps_prelu():
    text = "g (float[1,16,48,40] x) => (float[1,16,48,40] y) { a = Conv(x, $w)  y = PRelu(a, $slope) }"
    assert ops(fit(text, weights={"w": (16, 16, 1, 1), "slope": slopes(0, 1)})) == ["Conv", "PRelu"]


@pytest.mark.parametrize(
    "body",
    [
        "r = Relu(a)  s = Mul(r, $two)  b = Add(s, $each)",
        "r = Relu(a)  s = Div(r, $each)  b = Sub($two, s)",
        "r = Relu(a)  b = Sub(r, $each)",
        "r = Tanh(a)  b = Sub(r, a)",
        "r = Tanh(a)  s = Add(r, a)  b = LeakyRelu<alpha=0.3>(s)",
        "r = Tanh(a)  s = Add(r, a)  b = Clip(s, , $two)",
        "b = Pow(a, $two)",
        'b = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(a, , $factors)',
        "b = Resize(a, , $factors)",
    ],
)
def test_ops_between_convs_need_no_reorder(body, tmp_path):
    if IS_OLDEST_RUNTIME and "Resize" in body:
        pytest.skip("this runtime has no blocked Resize at the model's opset")
    result = between_convs(body, two=2.0, each=slopes(0.5, 3), factors=np.float32([1, 1, 2, 3]))
    assert "ReorderInput" not in as_run(result, tmp_path)


def test_a_norm_over_channels_reorders_only_single_planes(tmp_path):
    result = between_convs(
        """m = ReduceMean(a, $one)  c = Sub(a, m)  p = Pow(c, $two)  v = ReduceMean(p, $one)
           e = Add(v, $small)  s = Sqrt(e)  b = Div(c, s)""",
        channels=32,
        one=np.array([1]),
        two=2.0,
        small=1e-3,
    )
    assert {"ReduceMean", "Pow", "Sub", "Div"}.isdisjoint(ops(result))
    assert "ReorderInput" not in as_run(result, tmp_path)


@pytest.mark.parametrize("pads", [[0, 0, 0, 0, 0, 16, 0, 0], [0, 10, 0, 0, 0, 6, 0, 0]])
def test_a_pad_of_channels_becomes_a_conv(pads):
    result = between_convs("r = Relu(a)  b = Pad(r, $pads)", after=32, pads=np.array(pads))
    assert "Pad" not in ops(result)


def test_an_op_among_plain_ops_stays():
    text = "g (float[1,16,48,40] x) => (float[1,16,48,40] y) { a = Exp(x)  b = Mul(a, $each)  y = Sin(b) }"
    assert ops(fit(text, weights={"each": slopes(1, 2)}, target="cpu")) == ["Exp", "Mul", "Sin"]


def test_a_spelled_out_gelu_is_still_fused(tmp_path):
    body = "d = Div(a, $root)  e = Erf(d)  p = Add(e, $one)  m = Mul(a, p)  b = Mul(m, $half)"
    result = between_convs(body, 17, root=2**0.5, one=1.0, half=0.5)
    assert "Erf" not in as_run(result, tmp_path)


@pytest.mark.parametrize("channels", [6, 12, 42])
def test_odd_channels_are_widened(channels, tmp_path):
    result = between_convs(
        f"""p = PRelu(a, $slope)  d = Conv<group={channels}, pads=[1,1,1,1]>(p, $depthwise)
            s = Sigmoid(d)  t = Add(s, p)  b = MaxPool<kernel_shape=[2,2]>(t)""",
        channels=channels,
        slope=slopes(0, 1, channels),
        depthwise=(channels, 1, 3, 3),
    )
    assert result.report.after.parameters > result.report.before.parameters
    assert "PRelu" not in as_run(result, tmp_path)


@pytest.mark.parametrize(("activation", "is_gone"), [("Relu", True), ("Sigmoid", False)])
def test_widening_does_the_work_of_a_pad_only_if_it_adds_zeros(activation, is_gone):
    result = between_convs(
        f"r = {activation}(a)  p = Pad(r, $pads)  c = Conv(r, $mix)  b = Add(p, c)",
        channels=42,
        after=46,
        options={"blocked-cut": {"keep": "Pad"}},
        pads=np.array([0, 0, 0, 0, 0, 4, 0, 0]),
        mix=(46, 42, 1, 1),
    )
    assert ("Pad" not in ops(result)) == is_gone


def test_channels_that_leave_the_model_are_not_widened():
    result = fit(
        "g (float[1,3,48,40] x) => (float[1,42,48,40] a, float[1,32,48,40] y) { a = Conv(x, $w)  y = Conv(a, $v) }",
        weights={"w": (42, 3, 1, 1), "v": (32, 42, 1, 1)},
        target="cpu",
    )
    assert result.report.after.parameters == result.report.before.parameters


@pytest.mark.parametrize(("outputs", "is_bypassed"), [(4, True), (256, False)])
def test_a_wide_prelu_between_narrow_convs_is_bypassed(outputs, is_bypassed):
    result = fit(
        f"""g (float[n,1,h,w] x) => (float[n,{outputs},?,?] y) {{
            a = Conv<pads=[2,1,0,2], strides=[1,2]>(x, $w, $b)
            p = PRelu(a, $slope)
            y = Conv(p, $v, $c) }}""",
        weights={"w": (64, 1, 3, 3), "b": (64,), "slope": slopes(-2, 2, 64), "v": (outputs, 64, 1, 1), "c": (outputs,)},
        target="cpu",
    )
    assert ops(result).count("Conv") == (3 if is_bypassed else 4)


def test_a_tiny_slope_keeps_its_digits():
    slope = slopes(1e-6, 1e-5)
    result = fit(
        "g (float[1,16,48,40] x) => (float[1,16,48,40] y) { a = Abs(x)  n = Neg(a)  p = PRelu(n, $slope)  y = Div(p, $slope) }",
        weights={"slope": slope},
        target="cpu",
    )
    assert "PRelu" not in ops(result)


def test_a_run_of_affine_ops_and_a_clip_is_one_conv():
    body = "r = Tanh(a)  s = Mul(r, $each)  t = Add(s, $two)  u = Div(t, $two)  b = Clip(u, , $two)"
    assert ops(between_convs(body, two=2.0, each=slopes(0.5, 3))) == ["Conv", "Tanh", "Conv", "Clip", "Conv"]


def test_hard_swish_in_an_old_opset_is_a_product_with_hard_sigmoid():
    body = "s = Add(a, $three)  c = Clip(s, $zero, $six)  m = Mul(a, c)  b = Div(m, $six)"
    assert ops(between_convs(body, 11, three=3.0, zero=0.0, six=6.0)) == ["Conv", "HardSigmoid", "Mul", "Conv"]


def test_no_conv_is_put_between_a_dq_and_a_q():
    result = fit(
        """g (uint8[1,16,48,40] x) => (uint8[1,16,48,40] y) {
            d = DequantizeLinear(x, $step, $zero)
            p = PRelu(d, $slope)
            y = QuantizeLinear(p, $step, $zero) }""",
        weights={"step": 0.1, "zero": np.uint8(128), "slope": slopes(0, 1)},
        target="cpu",
    )
    assert ops(result) == ["DQ", "PRelu", "Q"]


def test_a_conv_that_only_enters_blocks_can_be_forbidden():
    body = "t = ConvTranspose (a, $w)  b = Concat <axis = 1> (a, t)"
    allowed, forbidden = (
        between_convs(body, after=32, w=(16, 16, 1, 1), options={"blocked-cut": {"enters": enters}})
        for enters in (True, False)
    )
    assert (ops(allowed).count("Conv"), ops(forbidden).count("Conv")) == (3, 2)


def test_a_mean_over_a_large_image_is_pooled_by_rows_first():
    text = """g (float[1,16,300,400] x) => (float[1,16,1,1] y) {
        a = Conv(x, $w, $offset)  m = ReduceMean(a, $plane)  y = Conv(m, $w) }"""
    weights = {"w": (16, 16, 1, 1), "offset": np.full(16, 100, np.float32), "plane": np.array([2, 3])}
    assert ops(fit(text, weights=weights, target="cpu")) == ["Conv", "AveragePool", "GlobalAveragePool", "Conv"]
