import numpy as np
import pytest
from support.models import parse

import onnxfit
from onnxfit.rewrite.matching import Constant, OneOf, Op, Product, Scalar

WEIGHTS = {"half": 0.5, "two": 2.0, "near": 0.5000001, "deep": np.full([1, 1, 1], 0.5, np.float32), "row": (3,)}


def match(pattern, body, outputs=""):
    model = onnxfit.load(parse(f"g (float[2,3] p, float[2,3] q) => (float[2,3] y {outputs}) {{ {body} }}", **WEIGHTS))
    return pattern.match(model.graph.outputs[0].producer())


@pytest.mark.parametrize(
    ("pattern", "fits", "does_not"),
    [
        (Op("Add", "x", Op("Neg", "x")), "a = Neg (p)  y = Add (a, p)", "a = Neg (p)  y = Add (a, q)"),
        (Op("Sub", "x", Op("Neg", "x")), "a = Neg (p)  y = Sub (p, a)", "a = Neg (p)  y = Sub (a, p)"),
        (Op("Mul", "x", 0.5), "y = Mul ($half, p)", "y = Mul (p, $near)"),
        (Op("Mul", "x", Scalar()), "y = Mul (p, $near)", "y = Mul (p, $deep)"),
        (Op("Mul", "x", Constant()), "y = Mul (p, $row)", "y = Mul (p, q)"),
        (Op("Elu", "x", alpha=1.0), "y = Elu (p)", "y = Elu <alpha = 2.0> (p)"),
        (Op("Clip", "x"), "y = Clip (p)", "y = Clip (p, $half)"),
        (Op("Clip", "x", 0.5, ...), "y = Clip (p, $half, $two)", "y = Clip (p)"),
        (Op("Abs", OneOf(Op("Neg", "x"), Op("Relu", "x"))), "a = Relu (p)  y = Abs (a)", "a = Exp (p)  y = Abs (a)"),
        (Product("x", "z", times=0.5), "a = Div (p, $two)  y = Mul (q, a)", "a = Div ($two, p)  y = Mul (q, a)"),
        (Product("x", "x", times=0.5), "a = Mul (p, p)  y = Mul ($half, a)", "a = Mul (p, p)  y = Div (a, $half)"),
    ],
)
def test_a_pattern_fits_its_kind_and_no_near_miss(pattern, fits, does_not):
    assert match(pattern, fits)["x"].name in ("p", "q")
    assert match(pattern, does_not) is None


def test_what_is_inside_a_match_is_read_only_there_unless_shared():
    body = "a = Neg (p)  y = Mul (a, a)  z = Exp (a)"
    assert match(Op("Mul", Op("Neg", "x").named("a"), "a"), body.partition("z =")[0]).node("a").op_type == "Neg"
    assert match(Op("Mul", Op("Neg", "x").named("a"), "a"), body, ", float[2,3] z") is None
    assert match(Op("Mul", Op("Neg", "x", shared=True).named("a"), "a"), body, ", float[2,3] z") is not None


def test_an_alternative_that_fails_later_leaves_no_captures():
    pattern = Op("Sub", OneOf(Op("Neg", "x").named("negated"), "x"), Op("Abs", "x"))
    found = match(pattern, "a = Neg (p)  b = Abs (a)  y = Sub (a, b)")
    assert found["x"].name == "a"
    assert found.get("negated") is None
