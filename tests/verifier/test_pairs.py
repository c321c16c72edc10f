"""Pairs of models that have to be told apart, or not. `«a|b»` is `a` in the first model and `b` in the second."""

import re

import numpy as np
import pytest
from support.models import parse

import onnxfit

ROW = "g (float[1,16] x) => (float[1,16] y)"
IMAGE = "g (float[N,3,H,W] x) => (float[N,3,H,W] y)"
WEIGHTS = {
    "zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "six": 6.0, "far": 1e4, "farther": 1e5, "fill": -1e9,
    "tiny": 1e-7, "step": 0.02, "eps": 1e-5, "smaller": 1e-6, "k": 640.0, "n": 64.0, "most": 0.999,
    "z": np.uint8(128), "z2": np.uint8(129), "i0": [0], "i1": [1], "i2": [2], "last": [-1], "end": [2**62],
    "s0": 0, "s1": 1, "s3": 3, "sizes": [4, 4], "square": [32, 32], "axes12": [1, 2], "ten": [10], "big": 100_000,
    "keep": np.arange(16) < 2, "order": [0, 1, 2], "reverse": [2, 1, 0], "rows": [0, -1, 4], "fixed": [1, -1, 4],
    "seam": np.float32(np.arange(128) != 70).reshape(128, 1), "ones": np.ones((128, 1), np.float32),
    "line": np.int64(np.arange(64) == 30).reshape(64, 1), "none": np.zeros((64, 1), np.int64),
    "table": (50, 64), "w1": (64, 256), "w2": (256, 64), "w": (16, 16), "bias": (16,), "kernel": (8, 3, 3, 3),
    "patch": (3, 3, 14, 14), "boxes": (1, 50, 4), "wide": (4, 512, 3, 3), "parts": [200, 312],
}  # fmt: skip


def models(text, opset=17):
    sides = (re.sub(r"«([^|]*)\|([^»]*)»", rf"\{side}", text) for side in (1, 2))
    return [parse(side, opset, **WEIGHTS) for side in sides]


def branch(name, body, shape="1,16"):
    return f"{name} () => (float[{shape}] {name}_out) {{ {name}_out = {body} }}"


def choice(condition, then, otherwise, shape="1,16", tag=""):
    then, otherwise = branch(f"t{tag}", then, shape), branch(f"e{tag}", otherwise, shape)
    return f"If ({condition}) < then_branch = {then}, else_branch = {otherwise} >"


QDQ = "q = QuantizeLinear (x, $step, $z)  d = DequantizeLinear (q, $step, $z)"
NEVER = "m = ReduceMax < keepdims = 0 > (x)  c = Greater (m, $far)"
CACHE = """g (float[b,1,s,4] q, float[b,1,p,4] past, int64[b,t] mask) => (float[b,1,s,4] y) {
    keys = Concat < axis = 2 > (past, q)  kt = Transpose < perm = [0,1,3,2] > (keys)  scores = MatMul (q, kt)
    real = Cast < to = 1 > (mask)  bias = Unsqueeze (real, $axes12)"""

DIFFER = {
    "scores beside boxes": """g (float[1,8,100] x) => (float[1,8,100] y) { b, c = Split < axis = 1 > (x, $sizes)
        box = Mul (b, $k)  l = Sub (c, $six)  p = Sigmoid (l)  s = Mul (p, «$one|$half»)  y = Concat < axis = 1 > (box, s) }""",
    "scores beside boxes, one detection": """g (float[1,8] x) => (float[1,8] y) { b, c = Split < axis = 1 > (x, $sizes)
        box = Mul (b, $k)  l = Sigmoid (c)  s = Mul (l, «$one|$half»)  y = Concat < axis = 1 > (box, s) }""",
    "a few logits among fills": ROW + "{ l = «Identity|Neg» (x)  y = Where ($keep, l, $fill) }",
    "a tiny output": ROW + "{ l = «Identity|Neg» (x)  y = Mul (l, $tiny) }",
    "a small error": ROW + "{ y = Mul (x, «$one|$most») }",
    "past a knee": ROW + "{ y = Clip (x, $zero, «$six|$far») }",
    "an epsilon": ROW + "{ s = Mul (x, x)  e = Add (s, «$eps|$smaller»)  r = Sqrt (e)  y = Div (x, r) }",
    "a negated byte output": "g (float[1,999] x) => (uint8[1,999] y) { l = «Identity|Neg» (x)  y = QuantizeLinear (l, $half, $z) }",
    "a zero point": ROW + "{ q = QuantizeLinear (x, $step, $z)  y = DequantizeLinear (q, $step, «$z|$z2») }",
    "a quantized seam": f"""g (float[1,3,128,32] x) => (float[1,3,128,32] y) {{ {QDQ}  m = Mul (d, «$ones|$seam»)
        r = QuantizeLinear (m, $step, $z)  y = DequantizeLinear (r, $step, $z) }}""",
    "a seam in labels": f"""g (float[1,5,64,64] x) => (int64[1,64,64] y) {{ {QDQ}
        a = ArgMax < axis = 1, keepdims = 0 > (d)  y = Add (a, «$none|$line») }}""",
    "an image that is called a mask": "g (float[1,3,8,8] masked) => (float[1,3,8,8] y) { y = Gather < axis = 1 > (masked, «$order|$reverse») }",
    "an overridable input": "g (float[1,16] x, float one) => (float[1,16] y) { y = «Mul|Div» (x, $one) }",
    "a batch that is mixed": "g (float[N,16] x) => (float[N,16] y) { m = ReduceMean < axes = [«1|0,1»] > (x)  y = Sub (x, m) }",
    "a batch that is lost": "g (float[«N|1»,16] x) => (float[N,16] y) { y = Relu (x) }",
    "a batch, where only one size fits": """g (float[N,1,H,W] x) => (float[N,1,32,32] y) { p = ConstantOfShape ($square)
        r = Add (x, p)  m = ReduceMean < axes = [«1|0,1»,2,3] > (r)  y = Sub (r, m) }""",
    "a batch, where a stride has to divide": IMAGE + """{ c = Conv < strides = [14,14] > (x, $patch)
        u = ConvTranspose < strides = [14,14] > (c, $patch)  r = Add (u, x)  m = ReduceMean < axes = [«1|0,1»] > (r)  y = Sub (r, m) }""",
    "odd sizes": IMAGE + "{ y = MaxPool < kernel_shape = [2,2], strides = [2,2], ceil_mode = «0|1» > (x) }",
    "a length of 1": "g (float[1,n,16] x) => (float[n,16] y) { y = Squeeze (x«, $i0|») }",
    "a length of 0": "g (float[n,2,2] x) => (float[n,1,4] y) { «f = Flatten (x)  y = Unsqueeze (f, $i1)|y = Reshape (x, $rows)» }",
    "a mask over a cache": CACHE + " m = «Add (scores, bias)|Identity (scores)»  p = Softmax (m)  y = MatMul (p, keys) }",
    "a cache of another length than the sequence": """g (float[?,?,4] x, float[?,?,4] k, float[?,?,4] v, float[?,?] am) => (float[?,?,4] y) {
        ks = Concat < axis = 1 > (k, x)  vs = Concat < axis = 1 > (v, x)  kt = Transpose < perm = [0,2,1] > (ks)  s = MatMul (x, kt)
        u = Unsqueeze (am, $i1)  m = Add (s, u)  o = MatMul (m, vs)  l = Shape < start = 1, end = 2 > («k|x»)  f = Cast < to = 1 > (l)  y = Mul (o, f) }""",
    "a switch": f"g (float[1,16] x, bool on) => (float[1,16] y) {{ y = {choice('on', 'Abs (x)', '«Relu|Neg» (x)')} }}",
    "a mode": f"g (float[1,16] x, int64 mode) => (float[1,16] y) {{ c = Equal (mode, $big)  y = {choice('c', '«Abs|Neg» (x)', 'Relu (x)')} }}",
    "negative integers": "g (int64[16] x) => (int64[16] y) { y = Mod < fmod = «0|1» > (x, $s3) }",
    "beside a random output": "g (float[16] x) => (float[16] r, float[16] y) { r = RandomNormalLike (x)  y = «Abs|Neg» (x) }",
    "beside a chaotic output": """g (float[64] x) => (float[64] r, float[64] y) { a = Mul (x, $far)  b = Mul (a, $farther)
        r = Sin (b)  y = «Abs|Neg» (x) }""",
    "before an unknown op": ROW + "{ a = «Abs|Neg» (x)  y = vendor.Warp (a) }",
    "after an unknown op": ROW + "{ a = vendor.Warp (x)  y = «Abs|Neg» (a) }",
    "inside a sequence": "g (float[4,4] x) => (seq(float[4,4]) y) { a = «Abs|Neg» (x)  y = SequenceConstruct (x, a) }",
}  # fmt: skip

NAMED = {
    "a branch": ROW + f"{{ {NEVER}  y = {choice('c', '«Abs|Neg» (x)', 'Relu (x)')} }}",
    "a condition": ROW + f"{{ m = ReduceMax < keepdims = 0 > (x)  c = Greater (m, «$far|$farther»)  y = {choice('c', 'Abs (x)', 'Relu (x)')} }}",
    "an inner branch": ROW + f"{{ {NEVER}  o = Not (c)  y = {choice('o', choice('c', '«Abs|Neg» (x)', 'Relu (x)', tag='i'), 'Relu (x)')} }}",
    "a dropped branch": ROW + f"{{ {NEVER}  y = «{choice('c', 'Abs (x)', 'Relu (x)')}|Relu (x)» }}",
    "an added branch": ROW + f"{{ {NEVER}  y = «Relu (x)|{choice('c', 'Abs (x)', 'Relu (x)')}» }}",
    "a loop that never runs": ROW + f"""{{ {NEVER}  y = Loop ($s3, c, x) < body = b (int64 i, bool go, float[1,16] v) => (bool on, float[1,16] u)
        {{ on = Identity (go)  u = «Abs|Neg» (v) }} > }}""",
    "zeros": ROW + "{ a = Sub (x, $far)  r = Relu (a)  y = Mul (r, «$one|$two») }",
    "a bias behind zeros": ROW + "{ a = Sub (x, $far)  r = Relu (a)  m = Mul (r, «$one|$two»)  y = Add (m, $bias) }",
    "NaN beside a shape": "g (float[1,16] x) => (float[1,16] y, int64[2] s) { a = Sub (x, $far)  l = Log (a)  y = «Abs|Neg» (l)  s = Shape (x) }",
    "no detections": """g (float[1,1,50] x) => (int64[K,3] y) {
        y = NonMaxSuppression < center_point_box = «0|1» > ($boxes, x, $ten, $half, $far) }""",
    "after no detections": """g (float[50] x) => (float[K] y) { c = Greater (x, $far)  f = Compress (x, c)  y = «Abs|Neg» (f) }""",
    "a count of nothing": """g (float[50] x) => (int64 y) { c = Greater (x, «$far|$farther»)  f = NonZero (c)  y = Size (f) }""",
    "under random noise": ROW + "{ r = RandomNormalLike (x)  a = Mul (x, «$step|$zero»)  y = Add (r, a) }",
    "under chaos": ROW + "{ a = Mul (x, $far)  b = Mul (a, $farther)  s = Sin (b)  y = «Mul (s, $half)|Mul (s, $most)» }",
}  # fmt: skip

VERIFIED = {
    "merged layers behind token ids": """g (int64[b,n] ids) => (float[b,n,64] y) { e = Gather ($table, ids)
        «h = MatMul (e, $w1)  y = MatMul (h, $w2)|m = MatMul ($w1, $w2)  y = MatMul (e, m)» }""",
    "a sharp softmax behind token ids": """g (int64[b,n] ids) => (float[b,n,64] y) { e = Gather ($table, ids)
        «h = MatMul (e, $w1)  l = MatMul (h, $w2)|m = MatMul ($w1, $w2)  l = MatMul (e, m)»  y = Softmax (l) }""",
    "a Conv split by input channels": """g (float[1,512,8,8] x) => (float[1,4,6,6] y) { «y = Conv (x, $wide)|a, b = Split < axis = 1 > (x, $parts)
        u, v = Split < axis = 1 > ($wide, $parts)  c = Conv (a, u)  d = Conv (b, v)  y = Add (c, d)» }""",
    "a mean of means": """g (float[1,2,1024,1024] x) => (float[1,2,1,1] y) { a = Add (x, $six)
        «y = GlobalAveragePool (a)|r = ReduceMean < axes = [2] > (a)  y = ReduceMean < axes = [3] > (r)» }""",
    "Sigmoid through Tanh": ROW + "{ «y = Sigmoid (x)|h = Mul (x, $half)  t = Tanh (h)  m = Mul (t, $half)  y = Add (m, $half)» }",
    "a softmax that overflows": ROW + "{ «e = Exp (x)  s = ReduceSum (e, $i1)  y = Div (e, s)|y = Softmax (x)» }",
    "flipped roundings": """g (float[512,64] x) => (float[512,256] y) { «h = MatMul (x, $w1)  l = MatMul (h, $w2)|m = MatMul ($w1, $w2)  l = MatMul (x, m)»
        s = Mul (l, $step)  q = QuantizeLinear (s, $step, $z)  d = DequantizeLinear (q, $step, $z)  y = MatMul (d, $w1) }""",
    "near ties": """g (float[4096,64] x) => (int64[4096,10] y) { «h = MatMul (x, $w1)  l = MatMul (h, $w2)|m = MatMul ($w1, $w2)  l = MatMul (x, m)»
        v, y = TopK (l, $ten) }""",
    "half precision": """g (float16[8,64] x) => (float16[8,64] y) { k = Cast < to = 10 > ($step)  s = Sin (x)
        «a = Add (x, s)  y = Mul (a, k)|a = Mul (x, k)  b = Mul (s, k)  y = Add (a, b)» }""",
    "a branch that is written alike": ROW + f"{{ {NEVER}  a = «Add (x, x)|Mul (x, $two)»  y = {choice('c', 'Abs (a)', 'Relu (x)')} }}",
    "a branch that agrees when forced": ROW + f"{{ {NEVER}  y = {choice('c', '«Add (x, x)|Mul (x, $two)»', 'Relu (x)')} }}",
    "before and after no detections": """g (float[50] x) => (float[K] y) { a = «Add (x, x)|Mul (x, $two)»  c = Greater (a, $far)
        f = Compress (a, c)  y = «Add (f, f)|Mul (f, $two)» }""",
    "around a random op": ROW + "{ a = «Add (x, x)|Mul (x, $two)»  r = RandomNormalLike (a)  s = Add (r, a)  y = «Add (s, s)|Mul (s, $two)» }",
    "a first class that always wins": """g (float[1,128,8] x) => (int64[1,8] y) { s = Sigmoid (x)  m = Mul (s, $seam)  g = Neg (m)
        «y = ArgMax < axis = 1, keepdims = 0 > (g)|t = Transpose < perm = [0,2,1] > (g)  y = ArgMax < axis = 2, keepdims = 0 > (t)» }""",
}  # fmt: skip


@pytest.mark.parametrize("name", DIFFER)
def test_a_difference_is_seen(name):
    outcome = onnxfit.verify(*models(DIFFER[name]))
    assert outcome.report.status == "differs", outcome.report.message
    assert not outcome


@pytest.mark.parametrize("name", NAMED)
def test_what_no_input_shows_is_named(name):
    report = onnxfit.verify(*models(NAMED[name])).report
    assert report.status != "verified", report.message
    assert report.status == "differs" or report.unchecked[0] in report.message


@pytest.mark.parametrize("name", VERIFIED)
def test_rounding_is_no_difference(name):
    outcome = onnxfit.verify(*models(VERIFIED[name]))
    assert (outcome.report.status, outcome.report.unchecked) == ("verified", []), outcome.report.message
    assert outcome


@pytest.mark.parametrize("name", [*DIFFER, *NAMED])
def test_no_model_differs_from_itself(name):
    first, _ = models((DIFFER | NAMED)[name])
    report = onnxfit.verify(first, first).report
    assert report.status == ("unverified" if "unknown op" in name else "verified"), report.message


def test_gates_open_at_an_opset_whose_random_ops_the_runtime_lacks():
    assert onnxfit.verify(*models(VERIFIED["before and after no detections"], opset=22))


def test_an_output_that_is_only_rounding_is_neither_blamed_nor_passed():
    text = """g (float[1,64] x) => (float[1,1] y) { a = Mul (x, $k)  m = ReduceMean < axes = [1] > (a)
        «d = Sub (a, m)  y = ReduceMean < axes = [1] > (d)|s = ReduceSum (a)  t = Div (s, $n)  y = Sub (t, m)» }"""
    report = onnxfit.verify(*models(text)).report
    assert report.status == "unverified"
    assert "rounding or chance alone changes it" in report.outputs[0].detail


def test_a_large_error_that_is_only_rounding_is_explained():
    """The widest drawn input leaves nothing but the tails of the Sigmoid, which its kernel rounds coarsely."""
    body = "a = Abs (x)  b = Neg (a)  c = Sub (b, $one)  m = ReduceMin <axes = [1]> (c)  «y = Sigmoid (m)|e = Exp (m)  d = Add (e, $one)  y = Div (e, d)»"
    report = onnxfit.verify(*models(f"g (float[4,64] x) => (float[4,1] y) {{ {body} }}")).report
    assert (report.status, report.worst_error > 0.01) == ("verified", True)
    assert "Rounding explains the worst error, of 'y'" in report.message


def test_given_data_that_shows_nothing_is_no_evidence():
    pair = models(ROW + "{ r = Relu (x)  y = Mul (r, «$one|$two») }")
    report = onnxfit.verify(*pair, data={"x": -np.ones((1, 16))}).report
    assert (report.status, report.unchecked[0]) == ("unverified", "output 'y' (it was constant on every input)")
