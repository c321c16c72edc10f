"""Folding may reorder arithmetic, but may not overflow, underflow, cancel, trap or exhaust the memory."""

import numpy as np
import pytest
from support.models import declined, draw, fit, ops, parse, run

import onnxfit
from onnxfit.pipeline import preparation

TYPES = {"float": np.float32, "float16": np.float16}
AFTER = {
    "MatMul": ("2,2", (2, 2), "m = MatMul (x, $w)  y = Mul (m, $s)"),
    "Gemm": ("2,2", (2, 2), "m = Gemm <transB = 1> (x, $w)  y = Mul (m, $s)"),
    "Conv": ("1,2,3", (2, 2, 1), "m = Conv (x, $w)  y = Mul (m, $s)"),
    "before Conv": ("1,2,3", (2, 2, 1), "m = Mul (x, $s)  y = Conv (m, $w)"),
}


def optimized(text, **weights):
    result = onnxfit.optimize(parse(text, **weights), verify=False)
    assert result.report.rolled_back == []
    return result


@pytest.mark.parametrize("layer", AFTER)
@pytest.mark.parametrize(
    ("kind", "weight", "scale", "reason"),
    [
        ("float16", 2000, 48, "overflow"),
        ("float16", 1e-3, 0.02, "underflow"),
        ("float16", 0.5, 300, None),
        ("float", 1e35, 1e5, "overflow"),
        ("float", 1e-25, 1e-20, "underflow"),
        ("float", 1e-25, 1e20, None),
    ],
)
def test_a_scale_is_folded_only_if_the_weights_stay_in_range(layer, kind, weight, scale, reason):
    dims, shape, body = AFTER[layer]
    text = f"g ({kind}[{dims}] x) => ({kind}[{dims}] y) {{ {body} }}"
    result = optimized(text, w=np.full(shape, weight, TYPES[kind]), s=np.asarray(scale, TYPES[kind]))
    assert ("Mul" in ops(result)) == (reason is not None)
    assert reason is None or reason in declined(result, "fold-affine")


def test_a_dead_channel_does_not_stop_a_float32_fold():
    text = "g (float[2,2] x) => (float[2,2] y) { m = MatMul (x, $w)  y = Mul (m, $s) }"
    assert ops(fit(text, weights={"w": (2, 2), "s": np.float32([1e-39, 2])})) == ["MatMul"]


@pytest.mark.parametrize(("mean", "weight", "folds"), [(124.0, 0.3, True), (101325.0, 0.3, False), (0.5, 1e6, False)])
def test_a_shift_before_a_conv_is_folded_only_if_little_cancels(mean, weight, folds):
    text = "g (float[1,1,8] x) => (float[1,1,6] y) { d = Sub (x, $m)  y = Conv (d, $w) }"
    result = fit(text, weights={"m": mean, "w": np.float32([[[1.1, 3.2, -1.3]]]) * weight})
    assert (ops(result) == ["Conv"]) == folds


@pytest.mark.parametrize(
    ("tail", "big"),
    [
        ("a = Add (m, $big)  y = Sub (a, $big)", 12582912.0),  # rounds to whole numbers
        ("a = Sub (m, $big)  y = Mul (a, $s)", 101325.0),
    ],
)
def test_a_large_bias_keeps_its_rounding(tail, big):
    text = f"g (float[1,1,64] x) => (float[1,1,64] y) {{ m = Conv (x, $w)  {tail} }}"
    model = parse(text, w=np.float32([[[1]]]), big=big, s=0.37)
    feeds = {"x": draw(model)["x"] + np.float32(big if "Mul" in tail else 0)}
    np.testing.assert_allclose(run(fit(model).model, feeds), run(model, feeds), atol=1e-6)


def test_a_float16_run_is_folded_with_one_rounding():
    text = "g (float16[2] x) => (float16[2] y) { a = Mul ($c, $c)  b = Add (a, $c)  r = Div (b, $c)  y = Max (x, r) }"
    model = parse(text, c=np.float16([300, 1000]))
    result = fit(model)
    assert ops(result) == ["Max"]
    np.testing.assert_array_equal(run(result.model, {"x": np.zeros(2, np.float16)}), [[301, 1001]])


@pytest.mark.parametrize("op", ["Div", "Mod"])
@pytest.mark.parametrize("kind", [np.int32, np.int64])
@pytest.mark.parametrize("divisor", [0, -1])
def test_an_integer_division_that_traps_is_not_computed(op, kind, divisor):
    name = kind.__name__
    text = f"g ({name}[100] x) => ({name}[100] y) {{ d = {op} ($a, $b)  y = Add (x, d) }}"
    result = optimized(text, a=np.full(100, np.iinfo(kind).min, kind), b=np.asarray(divisor, kind))
    assert ops(result) == [op, "Add"]


HUGE = {
    "zero": 0.0,
    "unit": 1.0,
    "many": 4e9,
    "endless": float("inf"),
    "low": np.int32(-(2**31)),
    "high": np.int32(2**31 - 1),
    "step": np.int32(1),
    "count": np.int64(4e9),
    "signal": (1, 4, 1),
    "image": (1, 1, 3, 3),
    "scales": np.float32([1, 1, 20000.7, 20000.7]),
    "indices": np.zeros((1, 1, 3, 3), np.int64),
    "size": [1, 1, 60000, 60000],
    "pair": (2,),
}


@pytest.mark.parametrize(
    "call",
    [
        "Range ($zero, $many, $unit)",
        "Range ($zero, $endless, $unit)",
        "Range ($low, $high, $step)",
        "DFT ($signal, $count)",
        "HannWindow ($count)",
        "OneHot ($size, $count, $pair)",
        "Resize ($image, , $scales)",
        "MaxUnpool <kernel_shape = [2, 2]> ($image, $indices, $size)",
    ],
)
def test_a_huge_result_is_refused_before_it_is_computed(call, monkeypatch):
    asked = []
    monkeypatch.setattr(preparation, "evaluate", asked.append)
    body = f"r = {call}  s = ReduceMax <keepdims = 0> (r)  f = Cast <to = 1> (s)  y = Add (x, f)"
    result = optimized(f"g (float[2] x) => (float[2] y) {{ {body} }}", **HUGE)
    assert asked == []
    assert declined(result, "fold-constants")


@pytest.mark.parametrize("call", ["Range ($zero, $few, $unit)", "NonZero ($image)", "DFT ($signal)"])
def test_a_small_result_of_unknown_size_is_still_folded(call):
    body = f"r = {call}  s = ReduceMax <keepdims = 0> (r)  f = Cast <to = 1> (s)  y = Add (x, f)"
    assert ops(fit(f"g (float[2] x) => (float[2] y) {{ {body} }}", weights={**HUGE, "few": 5.0})) == ["Add"]
