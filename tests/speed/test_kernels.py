"""Convs that are written as other Convs."""

import numpy as np
import pytest
from support.models import assert_same_outputs, declined, fit, ops, parse


def fired(result, name):
    return any(record.name == name and record.applied for record in result.report.passes)


@pytest.mark.parametrize("size", ["90,200", "h,w"])
@pytest.mark.parametrize(
    ("weight", "attributes"),
    [
        ((3, 16, 9, 9), "pads=[4,4,4,4]"),
        ((3, 32, 3, 3), 'auto_pad="SAME_LOWER"'),
        ((1, 33, 3, 3), "pads=[1,0,2,1]"),
        ((8, 8, 3, 39), "pads=[1,19,1,19]"),
        ((2, 32, 5, 7), "pads=[3,2,1,0], dilations=[2,3]"),
        ((1, 32, 7, 8), "pads=[3,3,3,3], strides=[2,2]"),
        ((1, 1, 1, 55), "strides=[1,2]"),
    ],
)
def test_few_outputs_take_their_taps_as_channels(weight, attributes, size):
    result = fit(
        f"g (float[2,{weight[1]},{size}] x) => (float[2,{weight[0]},?,?] y) {{ y = Conv<{attributes}>(x, $w, $b) }}",
        weights={"w": weight, "b": weight[:1]},
        lengths={"h": 13, "w": 58},
        target="cpu",
    )
    assert ops(result) == ["Conv"] * 3 or (size == "h,w" and weight[1] == 1)


@pytest.mark.parametrize("weight", [(16, 16, 9, 9), (3, 64, 1, 1), (3, 3, 3, 3)])
def test_a_conv_that_fills_its_vectors_or_is_small_stays(weight):
    text = f"g (float[1,{weight[1]},64,64] x) => (float[1,{weight[0]},?,?] y) {{ y = Conv(x, $w) }}"
    assert ops(fit(text, weights={"w": weight}, target="cpu")) == ["Conv"]


def upscaler(mode, size, kernel, pads, outputs=3):
    return fit(
        f"""g (float[1,4,h,w] x) => (float[1,{outputs},?,?] y) {{
            a = Conv(x, $w)
            s = DepthToSpace<blocksize={size}, mode="{mode}">(a)
            p = PRelu(s, $slope)
            y = Conv<pads={pads}>(p, $v, $b) }}""",
        weights={"w": (16 * size**2, 4, 1, 1), "slope": (16, 1, 1), "v": (outputs, 16, *kernel), "b": (outputs,)},
        lengths={"h": 3, "w": 4},
        target="cpu",
    )


@pytest.mark.parametrize("mode", ["CRD", "DCR"])
@pytest.mark.parametrize(("size", "kernel", "pads"), [(2, (3, 3), [1, 1, 1, 1]), (3, (2, 5), [0, 3, 1, 1])])
def test_the_last_conv_moves_above_the_shuffle(mode, size, kernel, pads):
    assert ops(upscaler(mode, size, kernel, pads))[-1] == "DepthToSpace"


def test_a_conv_that_shrinks_or_is_wide_stays_below_the_shuffle():
    assert "keep the size" in declined(upscaler("CRD", 2, (3, 3), [0, 0, 0, 0]), "conv-before-shuffle")
    assert "longer" in declined(upscaler("CRD", 2, (3, 3), [1, 1, 1, 1], outputs=32), "conv-before-shuffle")


VOCODER = """g (float[n,16,LENGTH] x, float[n,1,LENGTH] mask) => (float[n,16,LENGTH] y, float[n,16,LENGTH] c) {
    a = LeakyRelu<alpha=0.1>(x)
    b = Conv<pads=[9,9], dilations=[3]>(a, $w, $bias)
    c = Add(x, b)
    d = PRelu(c, $slope)
    e = Conv<pads=[10,0]>(d, $v)
    f = Conv<auto_pad="SAME_UPPER">(e, $u)
    g = Conv<pads=[5,5]>(f, $s)
    h = Add(g, c)
    y = Mul(h, mask) }"""
VOCODER_WEIGHTS = {"w": (16, 16, 7), "bias": (16,), "slope": (16, 1), **dict.fromkeys("vus", (16, 16, 11))}


@pytest.mark.parametrize("opset", [9, 11, 21])
def test_narrow_1d_convs_become_2d_and_are_folded(opset):
    text = VOCODER.replace("LENGTH", "8001").replace("[n", "[1")
    result = fit(text, opset, weights=VOCODER_WEIGHTS, target="cpu")
    assert fired(result, "lift-1d")
    assert fired(result, "fold-rows") == (opset > 9)


@pytest.mark.parametrize("opset", [11, 21])
def test_folded_rows_are_right_at_every_length(opset):
    text = """g (float[n,16,t] z) => (float[n,16,?] y) {
        x = Resize(z, $region, $factors)
        a = Conv<pads=[90,90], dilations=[30]>(x, $w)
        b = Relu(a)
        c = Conv<pads=[0,20], dilations=[2]>(b, $v)
        d = Relu(c)
        e = Conv<pads=[5,5]>(d, $u)
        y = Add(e, x) }"""
    weights = {**VOCODER_WEIGHTS, "region": np.float32([]), "factors": np.float32([1, 1, 101])}
    model = parse(text, opset, **weights)
    result = fit(model, target="cpu")
    assert fired(result, "fold-rows")
    for length in (1, 2, 3, 4, 5, 8, 30):
        assert_same_outputs(model, result.model, lengths={"t": length})


def test_one_row_can_be_asked_for():
    text = VOCODER.replace("LENGTH", "8001").replace("[n", "[1")
    result = fit(text, weights=VOCODER_WEIGHTS, target="cpu", options={"fold-rows": {"rows": 1}})
    assert "Slice" not in ops(result)


def test_wide_or_short_1d_convs_stay():
    short = fit(VOCODER.replace("LENGTH", "50").replace("[n", "[1"), weights=VOCODER_WEIGHTS, target="cpu")
    assert not fired(short, "lift-1d")
    text = "g (float[1,256,999] x) => (float[1,256,997] y) { y = Conv(x, $w) }"
    assert ops(fit(text, weights={"w": (256, 256, 3)}, target="cpu")) == ["Conv"]


@pytest.mark.parametrize(("shape", "is_spelled"), [("n,3,h,w", True), ("1,64,64,64", True), ("1,900,8", False)])
def test_a_softmax_over_channels_is_spelled_out(shape, is_spelled):
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ a = Mul(x, $large)  y = Softmax<axis=1>(a) }}"
    assert ("Softmax" not in ops(fit(text, weights={"large": 100.0}, target="cpu"))) == is_spelled


@pytest.mark.parametrize(("height", "width"), [(32, 32), (24, 40)])
def test_pointwise_layers_on_a_flattened_image_join_its_convs(height, width):
    result = fit(
        f"""g (float[1,16,{height * width}] x) => (float[1,16,{height * width}] y) {{
            a = Conv(x, $w)
            image = Reshape(a, $square)
            d = Conv<group=64, pads=[1,1,1,1]>(image, $depthwise)
            f = Reshape(d, $flat)
            p = PRelu(f, $slope)
            y = Conv(p, $v) }}""",
        weights={
            "w": (64, 16, 1),
            "square": np.array([1, 64, height, width]),
            "depthwise": (64, 1, 3, 3),
            "flat": np.array([1, 64, -1]),
            "slope": (64, 1),
            "v": (16, 64, 1),
        },
        target="cpu",
    )
    assert "Reshape" == ops(result)[0] == ops(result)[-1]
    assert ops(result).count("Reshape") == 2
