"""How TensorFlow and PaddlePaddle spell norms, dense layers and residual gates."""

import numpy as np
import pytest
from support.models import declined, fit, ops

WEIGHTS = {
    **{"w": (1, 4, 1, 1), "b": (1, 4, 1, 1), "k": (4, 4, 1, 1), "c": (4,), "m": (4, 4), "epsilon": 1e-3},
    **{"rows": np.int64([-1, 4]), "channels": np.int64([1]), "image": np.int64([2, 3]), "width": np.int64([3])},
}
SHAPES = pytest.mark.parametrize("shape", [[2, 4, 3, 5], [4, 4, 4, 4]], ids=["distinct", "equal"])


def fitted(body, shape, **options):
    turned = np.int64([shape[0], *shape[2:], 4])
    text = f"g (float{shape} x) => (float[a,b,c,d] y) {{ {body} }}"
    return fit(text, 18, weights={**WEIGHTS, "turned": turned, "other": turned[[1, 0, 2, 3]]}, **options)


def norm(mean_axes, variance_axes):
    return f"""u = ReduceMean (x, {mean_axes})  d = Sub (x, u)  q = Mul (d, d)  v = ReduceMean (q, {variance_axes})
        e = Add (v, $epsilon)  s = Sqrt (e)  r = Reciprocal (s)  f = Mul (r, $w)
        t = Mul (u, f)  h = Sub ($b, t)  p = Mul (x, f)  y = Add (p, h)"""


@SHAPES
def test_a_norm_over_the_channels_gets_its_weights_last(shape):
    assert ops(fitted(norm("$channels", "$channels"), shape))[-3:] == ["Div", "Mul", "Add"]


@pytest.mark.parametrize("axes", [("$image", "$image"), ("$channels", "$width")], ids=["instance norm", "no norm"])
def test_other_statistics_keep_their_order(axes):
    assert "Reciprocal" in ops(fitted(norm(*axes), [2, 4, 3, 5]))


DENSE = "t = Transpose <perm = [0,2,3,1]> (x)  f = Reshape (t, $rows)  p = MatMul (f, $m)"


@SHAPES
@pytest.mark.parametrize("target", ["generic", "cpu"])
def test_a_flattened_dense_layer_becomes_a_conv(shape, target):
    body = f"{DENSE}  r = Reshape (p, $turned)  y = Transpose <perm = [0,3,1,2]> (r)"
    assert ops(fitted(body, shape, target=target)) == ["Conv"]


def test_a_product_that_gets_other_axes_stays_flat():
    assert ops(fitted(f"{DENSE}  y = Reshape (p, $other)", [2, 4, 3, 5], only="idioms")).count("Reshape") == 2


GATE = "p = GlobalAveragePool (x)  z = Conv (p, $k, $c)"


@SHAPES
@pytest.mark.parametrize(("gate", "rest"), [("HardSigmoid", ["Clip", "Mul"]), ("Sigmoid", ["Sigmoid", "Add", "Mul"])])
def test_a_residual_joins_its_gate(gate, rest, shape):
    assert ops(fitted(f"{GATE}  g = {gate} (z)  s = Mul (g, x)  y = Add (x, s)", shape))[2:] == rest


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("g = Sigmoid (x)", "not known to be smaller"),
        ("p = GlobalAveragePool (x)  o = Conv (p, $k)  r = Relu (o)  z = Conv (r, $k)  g = HardSigmoid (z)", "shared"),
    ],
)
def test_a_gate_that_gains_nothing_stays(body, reason):
    assert reason in declined(fitted(f"{body}  s = Mul (g, x)  y = Add (x, s)", [2, 4, 3, 5]), "factor-gates")
