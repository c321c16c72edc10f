"""Any dynamic length can be 0 or 1, unless the original already fails on that."""

import itertools

import numpy as np
import pytest
from support.models import declined, draw, fit, ops, parse, session

LENGTHS = "s = Shape (x)  n = Gather (s, $i0)  t = Gather (s, $i1)"
WEIGHTS = {
    "i0": [0],
    "i1": [1],
    "one": [1],
    "two": [2],
    "four": [4],
    "eight": [8],
    "any": [-1],
    "join": [0, -1],
    "pads": [0, 0, 1, 0, 0, 1],
    "matrix": (4, 4),
    "bias": (4,),
    "taps": (4, 4, 3),
    "points": (4, 4, 1),
}


def fit_for_all_lengths(text, **options):
    """Also compares the two models wherever the original runs with each length at 0, 1 or 3."""
    model = parse(text, **WEIGHTS)
    result = fit(model, lengths={"N": 2, "T": 5}, **options)
    original = session(model)
    optimized = session(result.model)
    for batch, steps in itertools.product((0, 1, 3), repeat=2):
        feeds = draw(model, lengths={"N": batch, "T": steps})
        try:
            wanted = original.run(None, feeds)
        except Exception:  # the runtime's exceptions share no base class
            continue
        for want, got in zip(wanted, optimized.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, equal_nan=False, strict=True)
    return result


@pytest.mark.parametrize(
    ("rank", "operand", "written"),
    [
        (2, "n, m", "Flatten"),
        (2, "k, $eight", "Reshape"),
        (3, "n, t, $eight", "Reshape"),
        (3, "n, $any, $four", "Reshape"),
        (5, "n, $one, t, $two, $four", "Unsqueeze"),
    ],
)
def test_a_computed_shape_becomes_one_node_that_takes_empty_tensors(rank, operand, written):
    text = f"""g (float[N,T,2,4] x) => (float[{",".join("?" * rank)}] y) {{
        {LENGTHS}  u = Mul (t, $two)  m = Mul (u, $four)  k = Mul (n, t)
        p = Concat <axis = 0> ({operand})  y = Reshape <allowzero = {int("any" not in operand)}> (x, p) }}"""
    assert ops(fit_for_all_lengths(text)) == [written]


JOINED = LENGTHS + "  u = Mul (t, $two)  p = Concat <axis = 0> (n, u, $four)  y = Reshape (x, p)"


def test_minus_one_is_not_written_beside_a_batch_that_may_be_empty():
    result = fit_for_all_lengths(f"g (float[N,T,2,4] x) => (float[N,?,4] y) {{ {JOINED} }}")
    assert "may be 0" in declined(result, "fold-shapes")


@pytest.mark.parametrize(("outputs", "folds"), [(", float[N,?] z", True), ("", False)])
def test_minus_one_is_written_if_a_node_that_always_runs_needs_the_batch(outputs, folds):
    text = f"g (float[N,T,2,4] x) => (float[N,?,4] y {outputs}) {{ {JOINED}  z = Reshape (x, $join) }}"
    assert ("Shape" not in ops(fit_for_all_lengths(text))) == folds


def test_a_reshape_that_allows_zero_says_nothing_about_the_batch():
    text = f"""g (float[N,T,2,4] x) => (float[N,?,4] y, float[N,T,8] z) {{ {JOINED}
        q = Concat <axis = 0> (n, t, $any)  z = Reshape <allowzero = 1> (x, q) }}"""
    assert "Shape" in ops(fit_for_all_lengths(text))


def test_a_branch_says_nothing_about_the_lengths_that_a_model_takes():
    text = f"""g (float[N,T,2,4] x) => (float[N,?,4] y, float[?,?] z) {{ {JOINED}  c = Greater (n, $i0)
        z = If (c) <then_branch = a () => (float[?,?] v) {{ v = Reshape (x, $join) }},
                    else_branch = b () => (float[?,?] w) {{ w = Flatten (x) }}> }}"""
    assert "Shape" in ops(fit_for_all_lengths(text))


def test_a_zero_that_copies_another_axis_is_kept():
    text = f"""g (float[N,T,4] x) => (float[?,?] y) {{
        {LENGTHS}  k = Mul (n, t)  p = Concat <axis = 0> (k, $any)  y = Reshape (x, p) }}"""
    assert "another axis" in declined(fit_for_all_lengths(text), "fold-shapes")


@pytest.mark.parametrize(("before", "pads_left"), [("Relu (x)", 1), ("Conv <pads = [1, 1]> (x, $taps)", 0)])
def test_a_pad_joins_a_pool_only_if_the_image_is_never_empty(before, pads_left):
    text = f"""g (float[N,4,T] x) => (float[N,4,?] y) {{
        a = {before}  p = Pad (a, $pads)  y = AveragePool <kernel_shape = [2]> (p) }}"""
    assert ops(fit_for_all_lengths(text)).count("Pad") == pads_left


@pytest.mark.parametrize("layer", ["MatMul (t, $matrix)", "LayerNormalization (t, $bias, $bias)"])
@pytest.mark.parametrize("target", ["generic", "cpu"])
def test_no_conv_is_written_for_a_sequence_that_may_be_empty(layer, target):
    text = f"""g (float[N,4,T] x) => (float[N,4,T] y) {{
        t = Transpose <perm = [0, 2, 1]> (x)  m = {layer}  y = Transpose <perm = [0, 2, 1]> (m) }}"""
    assert "Conv" not in ops(fit_for_all_lengths(text, target=target))


def test_a_computed_shape_is_not_reordered_so_that_its_zero_copies_another_axis():
    text = """g (float[N,2,4,T] x) => (float[?,?,?] y) {
        a = Transpose <perm = [0, 3, 1, 2]> (x)  s = Shape (a)  n = Gather (s, $i0)  t = Gather (s, $i1)
        p = Concat <axis = 0> (n, t, $eight)  r = Reshape (a, p)  y = Transpose <perm = [0, 2, 1]> (r) }"""
    fit_for_all_lengths(text, only=["transpose-cut"])


@pytest.mark.parametrize("layer", ["Conv (t, $points)", "MaxPool <kernel_shape = [1]> (t)", "GlobalMaxPool (t)"])
@pytest.mark.parametrize("target", ["generic", "cpu"])
def test_a_batch_that_may_be_empty_does_not_become_an_axis_of_the_image(layer, target):
    text = f"""g (float[3,4,N] x) => (float[?,4,N] y) {{
        t = Transpose <perm = [2, 1, 0]> (x)  m = {layer}  y = Transpose <perm = [2, 1, 0]> (m) }}"""
    fit_for_all_lengths(text, target=target)
