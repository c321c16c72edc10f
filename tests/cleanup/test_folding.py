import numpy as np
import pytest
from support.models import declined, fit, ops, parse

import onnxfit


def test_constants_fold_by_numpy_and_by_the_runtime():
    text = "g (float[3,2] x) => (float[3,2] y) { t = Transpose ($w)  e = Exp (t)  y = Add (x, e) }"
    assert ops(fit(text, weights={"w": (2, 3)})) == ["Add"]


def test_a_fold_that_would_grow_the_model_is_declined():
    text = "g (float[300,300] x) => (float[300,300] y) { e = Expand ($w, $s)  y = MatMul (x, e) }"
    result = fit(text, weights={"w": (1, 300), "s": [300, 300]})
    assert ops(result) == ["Expand", "MatMul"]
    assert "would grow" in declined(result, "fold-constants")


def test_a_weight_that_is_cut_into_parts_folds():
    text = """g (float[1,64] x) => (float[1,32] y) {
        a = Slice ($w, $zero, $half, $one)  b = Slice ($w, $half, $end, $one)
        p = MatMul (x, a)  q = MatMul (x, b)  y = Mul (p, q) }"""
    assert ops(fit(text, weights={"w": (64, 64), "zero": [0], "half": [32], "end": [64], "one": [1]})) == [
        "MatMul",
        "MatMul",
        "Mul",
    ]


def test_random_ops_are_neither_folded_nor_merged():
    model = parse(
        "g () => (float[3] y) { a = RandomUniformLike ($w)  b = RandomUniformLike ($w)  y = Sub (a, b) }",
        w=(3,),
    )
    result = onnxfit.optimize(model)
    assert ops(result) == ["RandomUniformLike", "RandomUniformLike", "Sub"]
    assert "random" in declined(result, "fold-constants")


def test_an_integer_division_by_zero_is_never_computed():
    result = onnxfit.optimize(parse("g () => (int64[1] y) { y = Div ($a, $b) }", a=[4], b=[0]), verify=False)
    assert ops(result) == ["Div"]


@pytest.mark.parametrize(
    ("pads", "left"),
    [([0, 3, 0, -2], ["Pad", "Add"]), ([-2, 0, 3, 0], ["Pad", "Add"]), ([0, 3, 0, -1], ["Add"])],
)
def test_a_pad_that_crops_a_whole_axis_is_never_computed(pads, left):
    model = parse("g (float[1] x) => (float[a,b] y) { p = Pad ($w, $pads)  y = Add (p, x) }", w=(2, 2), pads=pads)
    assert ops(onnxfit.optimize(model, verify=False)) == left


@pytest.mark.parametrize("shape", [(4, 3), (3, 3)])
def test_a_quantized_weight_is_transposed_and_stays_quantized(shape):
    text = f"""g (float[2,3] x) => (float[2,{shape[0]}] y) {{
        d = DequantizeLinear <axis = 0> ($w, $s)  t = Transpose (d)  y = MatMul (x, t) }}"""
    weights = {
        "w": np.arange(np.prod(shape), dtype=np.int8).reshape(shape),
        "s": np.arange(1, shape[0] + 1, dtype=np.float32),
    }
    assert ops(fit(text, weights=weights)) == ["DQ", "MatMul"]


SHAPE_CHAIN = """g (float[{}] x) => (float[a,b,c] y) {{
    s = Shape (x)  front = Slice (s, $zero, $two)  target = Concat <axis = 0> (front, $rest)  y = Reshape (x, target) }}"""


@pytest.mark.parametrize(("dims", "left"), [("N,3,4,5", 1), ("N,3,H,W", 1), ("N,C,H,W", 1)])
def test_partly_dynamic_shapes_fold_where_a_constant_can_say_it(dims, left):
    assert len(ops(fit(SHAPE_CHAIN.format(dims), weights={"zero": [0], "two": [2], "rest": [-1]}))) == left


def test_axes_with_one_name_are_not_assumed_equal():
    text = "g (float[n] a, float[n] b) => (bool[1] y) { s = Shape (a)  t = Shape (b)  y = Equal (s, t) }"
    assert ops(fit(text)) == ["Shape", "Shape", "Equal"]


def test_a_length_is_never_minus_one():
    text = """g (float[1,3] a, float[n,3] b) => (float[n,3] y) {
        s = Shape (b)  e = Equal (s, $minus)  t = Where (e, $ones, s)  y = Expand (a, t) }"""
    assert ops(fit(text, weights={"minus": [-1, -1], "ones": [1, 1]})) == ["Shape", "Expand"]
