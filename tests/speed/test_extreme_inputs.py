"""The cpu passes keep what a model does with infinities and with empty tensors."""

import numpy as np
import pytest
from support.empty import assert_takes_the_same_empty_inputs
from support.models import declined, fit, ops, parse, session

import onnxfit

RNG = np.random.default_rng(0)


def positive(*shape):
    return RNG.uniform(0.1, 1, shape).astype(np.float32)


def slopes(low, high, channels=16):
    return np.linspace(low, high, channels, dtype=np.float32).reshape(-1, 1, 1)


WEIGHTS = {
    "low": -5.0,
    "high": 5.0,
    "two": 2.0,
    "small": 1e-3,
    "zero": 0.0,
    "minus_infinity": -np.inf,
    "same": positive(16, 16, 1, 1),
    "mixed": slopes(-2, 3),
    "flat": slopes(1e-5, 0.5),
    "pads": np.array([0, 0, 0, 0, 0, 16, 0, 0]),
    "few": positive(3, 16, 9, 9),
    "wide": positive(64, 16, 1, 1),
    "wide_slopes": slopes(0.1, 0.5, 64),
    "narrow": positive(4, 64, 1, 1),
    "last": positive(3, 16, 3, 3),
    "odd": positive(42, 16, 1, 1),
    "even": positive(16, 42, 1, 1),
    "factors": np.float32([1, 1, 1.5, 1.5]),
    "whole": np.float32([1, 1, 2, 2]),
    "channels": np.array([1]),
    "plane": np.array([2, 3]),
    "start": np.array([0]),
    "four": np.array([4]),
    "thin": positive(64, 4, 1, 1),
}
SOURCES = {
    "Log": "r = Abs(x)  a = Log(r)",
    "Div": "a = Div($two, x)",
    "Exp": "r = Abs(x)  s = Add(r, $small)  t = Div($two, s)  a = Exp(t)",
    "Where": "e = Equal(x, $zero)  a = Where(e, $minus_infinity, x)",
}


def clipped(source, body):
    """`source` makes `a` infinite where `x` is 0, and `body` takes `a` to `b`."""
    text = f"g (float[1,16,40,40] x) => (float[1,?,?,?] y) {{ {source}  {body}  y = Clip(b, $low, $high) }}"
    model = parse(text, **WEIGHTS)
    result = onnxfit.optimize(model, target="cpu", verify=False)
    x = np.random.default_rng(0).uniform(1, 2, (1, 16, 40, 40)).astype(np.float32)
    x[0, :, 20, 20] = 0
    (want,), (got,) = (session(one, stock=True).run(None, {"x": x}) for one in (model, result.model))
    kept = np.isfinite(want)
    assert kept.mean() > 0.99
    np.testing.assert_allclose(got[kept], want[kept], atol=1e-4)
    return result


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("slope", ["$mixed", "$flat"])
def test_a_blocked_prelu_keeps_an_infinity(source, slope):
    assert "PRelu" not in ops(clipped(SOURCES[source], f"c = Conv(a, $same)  b = PRelu(c, {slope})"))


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("taps-as-channels", "b = Conv<pads=[4,4,4,4]>(a, $few)"),
        ("conv-before-shuffle", "j = Concat<axis=1>(a, a, x, x)  s = DepthToSpace<blocksize=2>(j)  b = Conv<pads=[1,1,1,1]>(s, $last)"),
        ("widen-channels", "c = Conv(a, $odd)  p = MaxPool<kernel_shape=[2,2]>(c)  b = Conv(p, $even)"),
        ("fast-upsampling", 'b = Resize<mode="linear">(a, , $factors)'),
    ],
)  # fmt: skip
def test_no_weight_of_zero_meets_an_infinity(name, body):
    assert "infinity" in declined(clipped(SOURCES["Log"], body), name)


def test_a_prelu_that_reads_an_infinity_is_not_bypassed():
    body = (
        "s = Slice(a, $start, $four, $channels)  c = Conv(s, $thin)  p = PRelu(c, $wide_slopes)  b = Conv(p, $narrow)"
    )
    assert not any(record.name == "bypass-prelu" for record in clipped(SOURCES["Log"], body).report.passes)


def test_a_pad_of_channels_keeps_an_infinity_to_its_channel():
    assert "Pad" in ops(clipped(SOURCES["Log"], "c = Conv(a, $same)  t = Relu(c)  n = Add(c, t)  b = Pad(n, $pads)"))


def test_a_slope_of_zero_is_not_multiplied_by_an_infinite_input():
    text = "g (float[1,16,999] x) => (float[1,16,999] y) { y = PRelu(x, $slope) }"
    assert "infinity" in declined(fit(text, weights={"slope": slopes(0, 1)[:, 0]}, target="cpu"), "fast-elementwise")


@pytest.mark.parametrize(
    "source",
    [
        "r = Mul(x, x)  s = Add(r, $small)  a = Log(s)",
        "r = Clip(x, $small)  s = Sqrt(r)  a = Div(x, s)",
        "e = Equal(x, $zero)  d = Div($two, x)  a = Where(e, $zero, d)",
        "r = Abs(x)  l = Log(r)  a = Clip(l, $low, $high)",
    ],
)
def test_a_guarded_op_makes_no_infinity(source):
    assert ops(clipped(source, "b = Conv<pads=[4,4,4,4]>(a, $few)")).count("Conv") >= 3


@pytest.mark.parametrize(
    "body",
    [
        "y = PRelu(x, $two)",
        "y = PRelu(x, $mixed)",
        "m = ReduceMean(x, $channels)  y = Sub(x, m)",
        'r = Resize<mode="linear">(x, , $whole)  y = Add(r, r)',
        "p = PRelu(x, $mixed)  y = ReduceMean(p, $plane)",
        "p = PRelu(x, $mixed)  y = Pad(p, $pads)",
        "y = Softmax<axis=1>(x)",
        "c = Conv(x, $same)  p = PRelu(c, $mixed)  y = Conv<pads=[4,4,4,4]>(p, $few)",
    ],
)
def test_an_image_may_be_empty(body):
    model = parse(f"g (float[n,16,h,w] x) => (float[?,?,?,?] y) {{ {body} }}", **WEIGHTS)
    assert assert_takes_the_same_empty_inputs(model, fit(model, target="cpu").model)
