"""A model with its sizes folded in takes another size, and gives what its dynamic original gives."""

import numpy as np
import onnx
import pytest
from support.models import assert_same_outputs, parse

import onnxfit


def ints(*numbers):
    return np.array(numbers, np.int64)


def exported(text, h, w):
    """As an exporter writes it for this size."""
    weights = {
        "k": (4, 3, 3, 3),
        "m": (3, 3),
        "tokens": ints(1, 3, h * w),
        "image": ints(1, 3, h, w),
        "double": ints(1, 3, 2 * h, 2 * w),
        "blocks": ints(1, 3, h // 2, 2, w // 2, 2),
        "rows": ints(1, -1, 3),
        "starts": ints(1, 1),
        "ends": ints(h - 1, w - 1),
        "axes": ints(2, 3),
        "ones": np.ones((1, 1, h, w), np.float32),
        "parts": ints(h - 2, 2),
        "count": np.float32(h * w),
        "fewer": np.float32(h * w - 1),
        "share": np.float32([1 / (3 * h * w)]),
        "factors": np.float32([1, 1, h, w]),
        "fixed": ints(1, 3, 11, 13),
    }
    same = [max(3 - (length % 2 or 2), 0) for length in (h, w)]
    text = text.replace("SAME", str([*(n // 2 for n in same), *(n - n // 2 for n in same)]))
    rank = text.count(",", 0, text.index("]")) + 1
    body = text[text.index("]") + 1 :].replace("KERNEL", f"[{h},{w}]")
    return parse(f"g(float[1,3,{h},{w}] x) => (float[{','.join('abcdef'[:rank])}] y) {{ {body} }}", **weights)


MODELS = {
    "tokens and back": "[,,,] a = Reshape(x, $tokens) t = Transpose<perm=[0,2,1]>(a) p = MatMul(t, $m) u = Transpose<perm=[0,2,1]>(p) s = Softmax(u) y = Reshape(s, $image)",
    "rows of a detector": "[,,] t = Transpose<perm=[0,2,3,1]>(x) y = Reshape(t, $rows)",
    "blocks": "[,,,,,] b = Reshape(x, $blocks) y = Transpose<perm=[0,1,3,5,2,4]>(b)",
    "upsampling": '[,,,] y = Resize<mode="linear">(x, , , $double)',
    "resize to a skip": '[,,,] p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) r = Resize<mode="linear">(p, , , $image) y = Add(r, x)',
    "resize from a global pool": "[,,,] p = GlobalAveragePool(x) r = Resize(p, , , $image) y = Concat<axis=1>(r, x)",
    "resize to a fixed size": '[,,,] y = Resize<mode="linear">(x, , , $fixed)',
    "crop": "[,,,] y = Slice(x, $starts, $ends, $axes)",
    "roll": "[,,,] a, b = Split<axis=2>(x, $parts) y = Concat<axis=2>(b, a)",
    "pool over the image": "[,,,] y = AveragePool<kernel_shape=KERNEL>(x)",
    "resize from a pool over the image": "[,,,] p = MaxPool<kernel_shape=KERNEL>(x) r = Resize(p, , , $image) y = Add(r, x)",
    "factors from a global pool": "[,,,] p = GlobalAveragePool(x) r = Resize(p, , $factors) y = Concat<axis=1>(r, x)",
    "same padding": "[,,,] y = Conv<strides=[2,2], pads=SAME>(x, $k)",
    "plane of ones": "[,,,] y = Concat<axis=1>(x, $ones)",
    "expanded mean": "[,,,] p = GlobalAveragePool(x) e = Expand(p, $image) y = Concat<axis=1>(e, x)",
    "mean as a sum": "[,,,] s = ReduceSum(x, $axes) y = Div(s, $count)",
    "unbiased variance": "[,,,] q = Mul(x, x) m = ReduceMean(q, $axes) t = Mul(m, $count) y = Div(t, $fewer)",
    "gram matrix": "[,,] a = Reshape(x, $tokens) t = Transpose<perm=[0,2,1]>(a) g = MatMul(a, t) y = Mul(g, $share)",
    "computed shape": "[,,,] s = Shape(x) f = Flatten(x) p = Softmax(f) y = Reshape(p, s)",
}  # fmt: skip


@pytest.mark.parametrize("old", [(8, 8), (8, 12)])
@pytest.mark.parametrize("name", MODELS)
def test_it_is_as_if_exported_at_the_new_size(name, old):
    new = (14, 6) if name == "blocks" else (15, 6)
    result = onnxfit.optimize(exported(MODELS[name], *old), resize_input=(1, 3, *new), verify=False)
    onnx.checker.check_model(result.model, full_check=True)
    assert_same_outputs(exported(MODELS[name], *new), result.model)


@pytest.mark.parametrize("name", MODELS)
def test_a_fixed_size_becomes_dynamic(name):
    result = onnxfit.optimize(exported(MODELS[name], 8, 12), resize_input="1,3,h,w", verify=False)
    onnx.checker.check_model(result.model, full_check=True)
    assert shapes(result)[0] == [1, 3, "h", "w"]
    for size in [(8, 12), (14, 6) if name == "blocks" else (15, 6)]:
        assert_same_outputs(exported(MODELS[name], *size), result.model)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("size", ["9", "n"])
def test_a_factor_that_was_a_ratio_of_sizes_follows_them(size, opset):
    text = """g(float[1,1,1,13] x) => (float[1,1,1,13] y) { p = MaxPool<kernel_shape=[1,1], strides=[1,2]>(x)
        y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(p, $none, $ratio) }"""
    none = np.float32([])
    model = parse(text, opset, none=none, ratio=np.float32([1, 1, 1, 13 / 7]))
    result = onnxfit.optimize(model, resize_input=f"1,1,1,{size}", verify=False)
    again = parse(text.replace("13", "9").replace("$ratio", "$none, $sizes"), opset, none=none, sizes=ints(1, 1, 1, 9))
    assert_same_outputs(again, result.model)


def pooled(size, kernel, name=""):
    model = parse(
        f"g(float[1,1,{size[0]},{size[1]}] x) => (float[1,1,?,?] y) {{ y = AveragePool<kernel_shape={kernel}, strides={kernel}>(x) }}"
    )
    model.graph.node[0].name = name
    return model


@pytest.mark.parametrize(
    ("old", "kernel", "name", "new_kernel"),
    [
        ((32, 32), [16, 16], "", [24, 48]),
        ((24, 36), [4, 6], "", [8, 16]),
        ((24, 24), [4, 4], "adaptive_avg_pool2d", [8, 16]),
        ((4, 4), [2, 2], "", [2, 2]),
        ((32, 32), [4, 4], "", [4, 4]),
        ((16, 32), [8, 8], "", [8, 8]),
    ],
)
def test_an_adaptive_pool_keeps_its_bins_and_another_its_kernel(old, kernel, name, new_kernel):
    result = onnxfit.optimize(pooled(old, kernel, name), resize_input="1,1,48,96", verify=False)
    assert_same_outputs(pooled((48, 96), new_kernel), result.model)


@pytest.mark.parametrize(
    ("kernel", "size", "cause"),
    [(4, "48,48", "may pool by 4 or to 6 bins"), (12, "47,48", "pools to 2 bins"), (12, "h,w", "pools to 2 bins")],
)
def test_a_pool_is_refused_where_its_new_kernel_is_not_known(kernel, size, cause):
    with pytest.raises(onnxfit.UnmetError, match=cause):
        onnxfit.optimize(pooled((24, 24), [kernel] * 2), resize_input=f"1,1,{size}", verify=False)


@pytest.mark.parametrize("number", [256.0, 1 / 40, 19.5, 1 / (40 * 256)])
def test_a_number_that_may_be_the_size_is_refused(number):
    model = parse("g(float[1,1,40,256] x) => (float[1,1,40,256] y) { s = Sigmoid(x) y = Mul(s, $n) }", n=number)
    with pytest.raises(onnxfit.UnmetError, match=r"Mul 'y' holds .* may come from the old size"):
        onnxfit.optimize(model, resize_input="1,1,8,8", verify=False)


def test_a_position_that_is_divided_by_a_width_is_refused():
    text = "g(float[1,1,6,5] x) => (int64[1,1] y) { f = Flatten(x) i = ArgMax<axis=1>(f) y = Div(i, $n) }"
    with pytest.raises(onnxfit.UnmetError, match="Div 'y' holds 5"):
        onnxfit.optimize(parse(text, n=np.int64(5)), resize_input="1,1,8,8", verify=False)


def test_the_levels_of_a_byte_are_no_size():
    text = "g(float[1,1,256,256] x) => (float[1,1,256,256] y) { a = Div(x, $all) s = Sigmoid(a) y = Mul(s, $top) }"
    result = onnxfit.optimize(parse(text, all=256.0, top=255.0), resize_input="1,1,8,8", verify=False)
    assert_same_outputs(parse(text.replace("256", "8"), all=256.0, top=255.0), result.model)


def test_what_was_assumed_is_named_as_unchecked():
    found = onnxfit.optimize(exported(MODELS["upsampling"], 8, 8), resize_input="1,3,4,6").report.verification
    assert found.status == "unverified"
    assert found.unchecked[0] == "that Resize 'y' resizes by a fixed factor"


def test_a_model_that_holds_no_size_is_verified():
    result = onnxfit.optimize(exported("[,,,] y = Conv(x, $k)", 8, 8), resize_input="?,3,4,6", batch=2)
    assert result.report.verification.status == "verified"
    assert [d.dim_value for d in result.model.graph.output[0].type.tensor_type.shape.dim] == [2, 4, 2, 4]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Add(x, $table)", r"Add 'y' reads 'table' \[1, 3, 4, 4\], which is tied"),
        ("f = Flatten(x) y = Gemm(f, $dense)", r"Gemm 'y' reads 'dense' \[48, 2\], which is tied"),
        ("y = Reshape(x, $blocks)", "Reshape 'y' needs a multiple of 2 where it now gets 5"),
        (
            "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) u = Resize(p, , $twice) y = Concat<axis=1>(u, x)",
            "Concat 'y' gets the lengths",
        ),
        ("y = vendor.Warp(x)", "Warp 'y' is an op that onnxfit does not know"),
    ],
)
def test_a_refusal_names_what_is_tied_to_the_size(body, cause):
    weights = {
        "table": (1, 3, 4, 4),
        "dense": (48, 2),
        "blocks": ints(1, 3, 2, 2, 4),
        "twice": np.float32([1, 1, 2, 2]),
    }
    model = parse(f"g(float[1,3,4,4] x) => (float[] y) {{ {body} }}", **weights)
    with pytest.raises(onnxfit.UnmetError, match=cause):
        onnxfit.optimize(model, resize_input="1,3,5,6")
    if "tied" in cause:
        with pytest.raises(onnxfit.UnmetError, match=cause):
            onnxfit.optimize(model, resize_input="1,3,h,w")


TEXT = "g(int64[batch,seq] ids, float[batch,seq] mask) => (float[batch,seq] y) { f = Cast<to=1>(ids) y = Mul(f, mask) }"


def shapes(result):
    graph = result.model.graph
    return [[d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in (*graph.input, *graph.output)]


def test_a_named_length_is_pinned_in_every_input():
    assert shapes(onnxfit.optimize(parse(TEXT), dim={"seq": 7})) == [["batch", 7]] * 3


@pytest.mark.parametrize("shape", ["?,7", "-1,7", "batch,7", (None, 7), "?x7"])
def test_an_input_shape_can_leave_an_axis_dynamic(shape):
    assert shapes(onnxfit.optimize(parse(TEXT), input_shape={"ids": shape}, verify=False))[0] == ["batch", 7]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dim": {"sequence": 7}}, "did you mean 'seq'"),
        ({"dim": {"seq": "many"}}, "does not pin a length"),
        ({"resize_input": "1,7"}, "say which input"),
        ({"batch": 0}, "is not a batch"),
        ({"opset": 8}, "from 9 to"),
        ({"precision": "int3"}, "float16, float32, int8 or int4"),
        ({"max_error": "5%"}, "is the bound for a lossy --precision"),
    ],
)
def test_a_wrong_option_says_what_to_write(options, cause):
    with pytest.raises(onnxfit.UsageError, match=cause):
        onnxfit.optimize(parse(TEXT), **options)


def test_the_flags_point_to_each_other():
    model = exported("[,,,] y = Relu(x)", 8, 8)
    with pytest.raises(onnxfit.UsageError, match="--resize-input changes a fixed one"):
        onnxfit.optimize(model, input_shape="1,3,4,4")
    with pytest.raises(onnxfit.UsageError, match="--batch 4"):
        onnxfit.optimize(model, resize_input="4,3,4,4")


def test_a_misfit_behind_a_long_chain_is_refused():
    chain = " ".join(f"v{index + 1} = Sin(v{index})" for index in range(1200))
    model = parse(f"g(float[1,4] x, float[1,4] v0) => (float[1,4] y) {{ {chain} y = Add(x, v1200) }}")
    with pytest.raises(onnxfit.UnmetError, match="lengths 6 and 4"):
        onnxfit.optimize(model, resize_input={"x": (1, 6)}, verify=False)


def test_a_uniform_constant_grows_in_an_opset_without_expand():
    text = "g(float[1,2,4] x) => (float[1,3,4] y) { y = Concat<axis=1>(x, $ones) }"
    result = onnxfit.optimize(parse(text, 7, ones=np.ones((1, 1, 4), np.float32)), resize_input="1,2,6")
    wider = parse(text.replace("4]", "6]"), 7, ones=np.ones((1, 1, 6), np.float32))
    assert_same_outputs(wider, result.model)
