import numpy as np
import pytest
from support.models import fit, ops


def slopes(low, high):
    return np.linspace(low, high, 16, dtype=np.float32)[:, None]


@pytest.mark.parametrize(
    ("slope", "expected"),
    [
        (np.float32([3]), ["LeakyRelu"]),
        (slopes(-3, 1), ["Mul", "Max"]),
        (slopes(0, 2), ["PRelu"]),
    ],
)
def test_a_prelu_that_cannot_be_blocked_gets_a_faster_plain_form(slope, expected):
    text = "g (float[1,16,999] x) => (float[1,16,999] y) { y = PRelu(x, $slope) }"
    assert ops(fit(text, weights={"slope": slope}, target="cpu")) == expected


@pytest.mark.parametrize(("channels", "stored"), [(1, [90, 1]), (3, [90, 3]), (16, [16])])
def test_a_constant_is_repeated_along_a_short_last_axis(channels, stored):
    text = f"g (float[n,80,90,{channels}] x) => (float[n,80,90,{channels}] y) {{ y = Sub(x, $mean) }}"
    (mean,) = fit(text, weights={"mean": (channels,)}, target="cpu").model.graph.initializer
    assert mean.dims == stored
