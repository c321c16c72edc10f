"""An attention op tells the lengths of a cache whose axes are all symbolic."""

import pytest
from support.models import parse

import onnxfit

CACHES = "float[b,heads,cached,width] past_key, float[b,heads,cached,width] past_value"
OUTPUTS = "float[b,s,?] y, float[b,?,?,?] key, float[b,?,?,?] value"
GROUPED = """
    n = ReduceSum<keepdims=0>(attention_mask, $axis)  last = Sub(n, $one)  lengths = Cast<to=6>(last)
    shape = Shape(attention_mask)  t = Gather(shape, $one)  total = Cast<to=6>(t)
    y, key, value = com.microsoft.GroupQueryAttention<num_heads={}, kv_num_heads={}>(
        q, {}, past_key, past_value, lengths, total)"""


@pytest.mark.parametrize(
    "attention",
    [
        GROUPED.format(1, 1, "x, x"),
        GROUPED.format(4, 1, ", "),
        "y, key, value = com.microsoft.MultiHeadAttention<num_heads=3>(q, x, x, , , , past_key, past_value)",
    ],
    ids=["grouped", "packed", "multi-head"],
)
def test_a_cache_with_a_symbolic_head_size_is_drawn(attention):
    inputs = f"float[b,s,48] x, int64[b,total] attention_mask, {CACHES}"
    model = parse(f"g ({inputs}) => ({OUTPUTS}) {{ q = Identity(x)  {attention} }}", axis=[1], one=1)
    assert onnxfit.optimize(model).report.verification.status == "verified"


def test_a_mask_that_is_only_gathered_from_spans_the_cache_in_the_first_draw():
    """As optimum exports it. The batch of the cache follows from two inputs, which says nothing of the mask."""
    inputs = "float[b,s] x, float[b,s] positions, float[b,past] past_key, float[b,total] attention_mask"
    body = """new = Add(x, positions)  key = Concat<axis=1>(past_key, new)  shape = Shape(key)  count = Gather(shape, $one)
        places = Range($zero, count, $one)  kept = Gather<axis=1>(attention_mask, places)  y = Mul(key, kept)"""
    model = parse(f"g ({inputs}) => (float[b,?] y) {{ {body} }}", zero=0, one=1)
    shapes = onnxfit.optimize(model).report.latency.setting.shapes
    assert shapes["attention_mask"][1] == shapes["past_key"][1] + shapes["x"][1]
