import numpy as np
import pytest
from support.models import declined, fit, ops

TWICE = np.float32([1, 1, 2, 2])


def multiply_adds(result):
    return result.report.after.multiply_adds / result.report.before.multiply_adds


@pytest.mark.parametrize("middle", [8, 12])
def test_a_pointwise_conv_merges_into_the_conv_before(middle):
    result = fit(
        """g (float[n,8,h,w] x) => (float[n,8,?,?] y) {
            a = Conv<pads=[1,0,1,2], strides=[2,1]>(x, $w, $b)
            y = Conv(a, $v, $c) }""",
        weights={"w": (middle, 8, 3, 3), "b": (middle,), "v": (8, middle, 1, 1), "c": (8,)},
    )
    assert ops(result) == ["Conv"]


def test_a_bottleneck_stays():
    result = fit(
        "g (float[5,32] x) => (float[5,32] y) { a = MatMul(x, $w)  y = MatMul(a, $v) }",
        weights={"w": (32, 4), "v": (4, 32)},
    )
    assert ops(result) == ["MatMul", "MatMul"]


def test_gemms_merge_with_their_factors():
    result = fit(
        """g (float[n,6] x) => (float[n,5] y) {
            a = Gemm<transB=1, alpha=0.5, beta=2.0>(x, $w, $b)
            y = Gemm<alpha=3.0, beta=-1.0>(a, $v, $c) }""",
        weights={"w": (7, 6), "b": (1, 7), "v": (7, 5), "c": (1,)},
    )
    assert ops(result) == ["Gemm"]


def test_a_layer_whose_output_has_another_reader_stays():
    result = fit(
        "g (float[5,8] x) => (float[5,8] a, float[5,8] y) { a = MatMul(x, $w)  y = MatMul(a, $v) }",
        weights={"w": (8, 8), "v": (8, 8)},
    )
    assert ops(result) == ["MatMul", "MatMul"]


def test_layers_along_different_axes_stay():
    result = fit(
        "g (float[1,8,8,8] x) => (float[1,8,8,8] y) { a = MatMul(x, $w)  y = Conv(a, $v) }",
        weights={"w": (8, 8), "v": (8, 8, 1, 1)},
    )
    assert ops(result) == ["MatMul", "Conv"]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("size", ["$twice", ", $size"])
def test_a_pointwise_conv_moves_above_a_resize(mode, size):
    result = fit(
        f"""g (float[1,16,5,6] x) => (float[1,3,10,12] y) {{
            a = Resize<mode="{mode}">(x, , {size})
            y = Conv(a, $w, $b) }}""",
        weights={"w": (3, 16, 1, 1), "b": (3,), "twice": TWICE, "size": np.array([1, 16, 10, 12])},
    )
    assert ops(result) == ["Conv", "Resize"]


def test_sizes_that_are_computed_get_the_new_channels():
    result = fit(
        """g (float[1,16,h,w] x) => (float[1,3,?,?] y) {
            s = Shape(x)
            size = Mul(s, $factors)
            a = Resize<mode="linear">(x, , , size)
            y = Conv(a, $w) }""",
        weights={"w": (3, 16, 1, 1), "factors": np.array([1, 1, 3, 2])},
    )
    assert multiply_adds(result) == pytest.approx(1 / 6)


@pytest.mark.parametrize(
    "resize",
    [
        "Resize(x, , $half)",
        'Resize<coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=3.0>(x, $region, $twice)',
    ],
)
def test_a_conv_stays_below_a_resize_that_shrinks_or_extrapolates(resize):
    result = fit(
        f"g (float[1,16,6,6] x) => (float[1,3,?,?] y) {{ a = {resize}  y = Conv(a, $w, $b) }}",
        weights={
            "w": (3, 16, 1, 1),
            "b": (3,),
            "twice": TWICE,
            "half": 1 / TWICE,
            "region": np.float32([0, 0, -1, -1, 1, 1, 2, 2]),
        },
    )
    assert ops(result) == ["Resize", "Conv"]


@pytest.mark.parametrize("outputs", [32, 24])
def test_a_head_is_split_and_merged_with_the_layers_of_each_scale(outputs):
    result = fit(
        f"""g (float[n,12,8] tokens, float[n,5,6,8] fine, float[n,7,6,8] other) => (float[n,{outputs},6,8] y) {{
            p = MatMul(tokens, $w)
            q = Add(p, $b)
            t = Transpose<perm=[0,2,1]>(q)
            image = Reshape(t, $shape)
            up = Resize<mode="linear">(image, , $twice)
            c = Conv(fine, $v)
            all = Concat<axis=1>(other, up, c, fine)
            y = Conv(all, $u, $d) }}""",
        weights={
            "w": (8, 32),
            "b": (32,),
            "shape": np.array([0, 32, 3, 4]),
            "twice": TWICE,
            "v": (32, 5, 1, 1),
            "u": (outputs, 76, 1, 1),
            "d": (outputs,),
        },
    )
    assert multiply_adds(result) < 0.25


def test_a_split_that_saves_little_is_declined():
    result = fit(
        """g (float[1,1,3,3] x, float[1,64,6,6] z) => (float[1,8,6,6] y) {
            c = Conv(x, $v)
            up = Resize(c, , $twice)
            all = Concat<axis=1>(up, z)
            y = Conv(all, $w) }""",
        weights={"v": (6, 1, 1, 1), "w": (8, 70, 1, 1), "twice": TWICE},
    )
    assert "too little" in declined(result, "merge-linear")
