"""The comparisons that the other tests rest on have to be able to fail."""

import pytest
from support.models import assert_same_outputs, draw, parse
from support.random_graphs import assert_close

RIGHT = "y = Abs(x)"
NOT_A_NUMBER = "d = Sub(x, x) y = Div(d, d)"
PARTLY_NOT_A_NUMBER = "r = Sqrt(x) y = Mul(r, r)"


def model(body):
    return parse(f"g(float[4,8] x) => (float[4,8] y) {{ {body} }}")


def close(original, result):
    assert_close(original, result, draw(original))


@pytest.mark.parametrize("oracle", [assert_same_outputs, close])
@pytest.mark.parametrize(
    ("original", "result"),
    [(RIGHT, NOT_A_NUMBER), (RIGHT, PARTLY_NOT_A_NUMBER), (NOT_A_NUMBER, NOT_A_NUMBER), (RIGHT, "y = Relu(x)")],
)
def test_an_oracle_refuses_nan_and_wrong_numbers(oracle, original, result):
    oracle(model(RIGHT), model(RIGHT))
    with pytest.raises(AssertionError):
        oracle(model(original), model(result))
