import numpy as np
import pytest
from support.models import declined, fit, ops

BLOCK = """g (float[n,t,64] x) => (float[OUT] y) {
    a = MatMul(x, $w)
    b = Add(a, $bias)
    c = Relu(b)
    d = MatMul(c, $v)
    e = Add(d, x)
    f = LayerNormalization(e, $gain)
    y = TAKE }"""
WEIGHTS = {"w": (64, 96), "bias": (96,), "v": (96, 64), "gain": (64,)}


def work(result):
    return result.report.after.multiply_adds / result.report.before.multiply_adds


@pytest.mark.parametrize("index", [0, -1, 1, -2])
@pytest.mark.parametrize("is_vector", [False, True])
def test_only_the_token_that_is_gathered_is_computed(index, is_vector):
    text = BLOCK.replace("OUT", "n,1,64" if is_vector else "n,64").replace("TAKE", "Gather<axis=1>(f, $index)")
    result = fit(text, weights={**WEIGHTS, "index": np.array([index] if is_vector else index)})
    assert work(result) < 0.1


def test_an_axis_that_a_norm_needs_whole_is_not_narrowed():
    text = BLOCK.replace("OUT", "n,t").replace("TAKE", "Gather<axis=2>(f, $index)")
    assert work(fit(text, weights={**WEIGHTS, "index": np.array(3)})) == 1


def test_a_tensor_with_another_reader_is_computed_whole():
    text = BLOCK.replace("OUT] y", "n,64] y, float[n,t,96] c").replace("TAKE", "Gather<axis=1>(f, $index)")
    assert 0.5 <= work(fit(text, weights={**WEIGHTS, "index": np.array(0)})) < 0.6


@pytest.mark.parametrize(("start", "end", "step"), [(2, 6, 1), (15, -100, -4), (-4, 99, 1)])
def test_only_the_channels_that_are_sliced_are_computed(start, end, step):
    result = fit(
        """g (float[1,16,16,16] x) => (float[1,4,15,16] y) {
            a = Conv<pads=[1,1,1,1]>(x, $w, $b)
            p = PRelu(a, $slope)
            y = Slice(p, $starts, $ends, $axes, $steps) }""",
        weights={
            "w": (16, 16, 3, 3),
            "b": (16,),
            "slope": (16, 1, 1),
            "starts": np.array([1, start]),
            "ends": np.array([16, end]),
            "axes": np.array([2, 1]),
            "steps": np.array([1, step]),
        },
    )
    assert work(result) == 0.25


def split(sizes):
    return fit(
        f"""g (float[1,32,h,w] x) => (float[1,{sizes[0]},h,w] y, float[1,{sizes[1]},h,w] z) {{
            a = Conv(x, $w, $b)
            s = Sigmoid(a)
            m = Mul(a, s)
            y, z = Split<axis=1>(m, $sizes) }}""",
        weights={"w": (sum(sizes), 32, 1, 1), "b": (sum(sizes),), "sizes": np.array(sizes)},
        target="cpu",
    )


@pytest.mark.parametrize("sizes", [(32, 32), (16, 48)])
def test_each_part_of_a_split_gets_its_own_conv(sizes):
    assert ops(split(sizes)) == ["Conv", "Sigmoid", "Mul"] * 2


def test_a_split_into_parts_of_a_block_stays():
    assert "fill" in declined(split((3, 5)), "split-conv-outputs")


def siblings(second, combine, shape, outputs):
    return fit(
        f"""g (float[n,4,h,w] x) => (float[n,{outputs},?,?] y) {{
            a = Conv<pads=[2,2,2,2], dilations=[2,2]>(x, $w, $b)
            c = Conv<{second}>(x, $v)
            {combine} }}""",
        weights={"w": (4, 4, 3, 3), "b": (4,), "v": shape},
    )


@pytest.mark.parametrize(
    ("second", "shape", "convs"),
    [
        ("dilations=[2,2]", (4, 4, 1, 1), 1),
        ("dilations=[2,2], pads=[0,2,2,2]", (4, 4, 2, 3), 1),
        ("dilations=[2,2], pads=[1,1,1,1]", (4, 4, 2, 2), 2),
        ("dilations=[2,2], pads=[0,4,0,4]", (4, 4, 1, 5), 2),
        ("pads=[1,1,1,1]", (4, 4, 3, 3), 2),
        ("dilations=[2,2]", (1, 4, 1, 1), 2),
    ],
)
def test_added_siblings_merge_if_one_kernel_lies_in_the_other(second, shape, convs):
    assert ops(siblings(second, "y = Add(c, a)", shape, 4)).count("Conv") == convs


def test_joined_siblings_merge_if_their_windows_agree():
    same = "pads=[2,2,2,2], dilations=[2,2]"
    rectified = "p = Relu(a)  q = Relu(c)  y = Concat<axis=1>(q, p)"
    assert ops(siblings(same, "y = Concat<axis=1>(a, c)", (5, 4, 3, 3), 9)) == ["Conv"]
    assert ops(siblings(same, rectified, (5, 4, 3, 3), 9)) == ["Conv", "Relu"]
    assert "differ" in declined(siblings("dilations=[2,2]", rectified, (5, 4, 1, 1), 9), "merge-siblings")
