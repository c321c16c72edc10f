"""Attention as the exporters write it, and a comparison on inputs that a test chooses."""

import numpy as np
import onnx

import onnxfit
from support.models import IS_OLDEST_RUNTIME, parse, run, session

LOWEST = float(np.finfo(np.float32).min)
GUARD = "nan = IsNaN(p) w = Where(nan, $zero, p)"
PLAIN = "w = Identity(p)"


def weights(heads=2, width=4, **others):
    hidden = heads * width
    return {
        **dict.fromkeys(("wq", "wk", "wv"), (hidden, hidden)),
        **dict.fromkeys(("gain", "shift"), (hidden,)),
        "parted": [0, 0, heads, width],
        "joined": [0, 0, hidden],
        "root": float(width**-0.25),
        "zero": 0.0,
        "one": 1.0,
        "lowest": LOWEST,
        "minus_infinity": -np.inf,
        "last": [-1],
        "axis_1": [1],
        "axes_1_2": [1, 2],
        **others,
    }


def self_attention(masking="m = Identity(s)", guard=PLAIN, inputs="", *, normalized=True, opset=20, **options):
    """`masking` makes m from the scores s, and `guard` makes w from the Softmax p."""
    held = weights(**options)
    hidden = held["joined"][-1]
    text = f"""g (float[b,t,{hidden}] x {inputs}) => (float[b,t,{hidden}] y) {{
        n = {"LayerNormalization(x, $gain, $shift)" if normalized else "Identity(x)"}
        q0 = MatMul(n, $wq) q1 = Reshape(q0, $parted) q2 = Transpose<perm=[0,2,1,3]>(q1) q = Mul(q2, $root)
        k0 = MatMul(n, $wk) k1 = Reshape(k0, $parted) k2 = Transpose<perm=[0,2,3,1]>(k1) k = Mul(k2, $root)
        v0 = MatMul(n, $wv) v1 = Reshape(v0, $parted) v = Transpose<perm=[0,2,1,3]>(v1)
        s = MatMul(q, k)
        {masking}
        p = Softmax<axis=3>(m)
        {guard}
        o = MatMul(w, v) o1 = Transpose<perm=[0,2,1,3]>(o) y = Reshape(o1, $joined)
    }}"""
    return parse(text, opset, **held)


# x's first feature decides which tokens are kept, so the mask has x's lengths.
PADDING = """first = Gather<axis=2>(x, $index) kept0 = Greater(first, $zero) kept = Unsqueeze(kept0, $axes_1_2)"""
CAUSAL = """shape = Shape<start=2>(s) full = Expand($one, shape) low = Trilu<upper=0>(full) causal = Cast<to=9>(low)"""


def tokens(batch, count, hidden=8):
    """The first sample is all padding, and the second starts with a run of it."""
    x = np.random.default_rng(0).standard_normal((batch, count, hidden)).astype(np.float32)
    x[:1, :, 0] = -1
    x[1:2, : 3 * count // 4, 0] = -1
    return {"x": x}


SIZES = [tokens(*size) for size in ((3, 5), (2, 2), (4, 4), (1, 1), (2, 1), (0, 3), (2, 0))]


def optimized(model, cases=SIZES, **options):
    """Checks validity, a second run, and equal outputs with NaN in the same places, as written and on a stock session."""
    result = onnxfit.optimize(model, verify=False, **options)
    assert result.report.rolled_back == []
    onnx.checker.check_model(result.model, full_check=True)
    assert onnxfit.optimize(result.model, verify=False, **options).model == result.model
    if IS_OLDEST_RUNTIME:  # its fused attention ends the process on an empty input
        cases = [feeds for feeds in cases if all(array.size for array in feeds.values())]
    for running in (session(result.model), session(result.model, stock=True)):
        for feeds in cases:
            for want, got in zip(run(model, feeds), running.run(None, feeds), strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, equal_nan=True, strict=True)
    return result
