"""Each limit that was read from a provider's op builders, on a node just inside it and one just outside."""

import numpy as np
import pytest
from support import quantized
from support.models import IS_OLDEST_RUNTIME, assert_same_outputs, declined, fit, ops, parse

import onnxfit

WEIGHTS = {
    **{"one": 1.0, "minus": -1.0, "slopes": (4, 1, 1), "row": (4,), "k": (4, 4), "table": (48, 4)},
    **{"dense": (4, 4, 3, 3), "halves": (4, 2, 3, 3), "single": (4, 1, 3, 3), "wide": (4, 4, 1, 33)},
    **{"border": [0, 0, 1, 1, 0, 0, 1, 1], "more": [0, 1, 0, 0, 0, 1, 0, 0], "five": [2, 2, 2, 6, 4]},
    "line": [-1],
    **{"stack": (4, 4, 4), "first": [1], "long": [1, 1, 1, 1000], "most": [3840], "taps": (4, 2, 3, 3), "index": 1},
    **{"half_more": np.float32([1, 1, 1.5, 1.5]), "less": np.float32([1, 1, 0.5, 0.75]), "odd": [2, 4, 11, 9]},
}
DILATED = "dilations = [2,1]"
ASYMMETRIC = 'coordinate_transformation_mode = "asymmetric"'
FLOOR = f'nearest_mode = "floor", {ASYMMETRIC}'
POOL = "AveragePool <kernel_shape = [2,2]"
DILATED_POOL = f"MaxPool <kernel_shape = [2,2], {DILATED}>"
FLAT = "r = Reshape (x, $flat)"
SWAP = "t = Transpose <perm = [0,1,3,2]> (x)"
PROBABILITIES = quantized.between("p = Softmax (a)", out="$prob, $u0")
BY_TABLE = 'Einsum <equation = "abij,jk->abik">'
AN_AXIS = "r = Reshape (x, $line)  a = ArgMax (r)  j = Min (a, $first)"
LINEAR = 'Resize <mode = "linear", coordinate_transformation_mode'

# The target, a body that it takes, one that it refuses, and a part of the reason.
CASES = [
    ("nnapi", "y = Clip (x, $zero, $six)", "y = Clip (x, $zero, $one)", "clip only to"),
    ("nnapi", "y = Clip (x, $minus, $one)", "y = Clip (x, $minus)", "clip only to"),
    ("nnapi", f"y = {POOL}> (x)", f"y = {POOL}, count_include_pad = 1> (x)", "count_include_pad"),
    ("nnapi", f"{FLAT}  y = Relu (r)", "r = Reshape (x, $five)  y = Relu (r)", "rank 5"),
    ("nnapi", f"{FLAT}  y = Gemm (r, $k, $row)", f"{FLAT}  y = Gemm (r, $k, $table)", "vector"),
    ("nnapi", f"{SWAP}  y = MatMul (x, t)", "y = MatMul (x, $k)", "same lengths"),
    ("nnapi", f"y = Conv <group = 4, {DILATED}> (x, $single)", f"y = Conv <group = 2, {DILATED}> (x, $halves)", "dil"),
    ("nnapi", f'y = Resize <{FLOOR}> (x, "", $up)', 'y = Resize (x, "", $up)', "mode"),
    ("nnapi", quantized.between("p = Add (a, a)"), quantized.between("p = Add (a, a)", "$s, $i"), "int8"),
    ("nnapi", PROBABILITIES, quantized.between("p = Sigmoid (a)"), "when quantized"),
    ("nnapi", PROBABILITIES, quantized.between("p = Softmax (a)"), "scale 0.0039"),
    ("xnnpack", "y = MatMul (x, $k)", "y = MatMul (x, $stack)", "rank 3"),
    ("qnn", f'{SWAP}  y = Einsum <equation = "abij,abjk->abik"> (x, t)', f"y = {BY_TABLE} (x, $k)", "equation"),
    ("qnn", "y = GlobalMaxPool (x)", "r = Reshape (x, $five)  y = GlobalMaxPool (r)", "rank 5"),
    ("qnn", f'y = Resize <{FLOOR}> (x, "", $up)', f'y = Resize <{ASYMMETRIC}> (x, "", $up)', "it has to be"),
    ("qnn", 'y = Resize (x, "", $up)', f'y = {LINEAR} = "half_pixel_symmetric"> (x, "", $up)', "symmetric"),
    ("tensorrt", "y, i = TopK (x, $first)", "r = Tile (x, $long)  y, i = TopK (r, $most)", "3839 at most"),
    ("tensorrt", "y = Slice (x, $first, $most, $first)", f"{AN_AXIS}  y = Slice (x, $first, $most, j)", "constant"),
    ("coreml", f"y = {POOL}, strides = [4,4], ceil_mode = 1> (x)", f"y = {DILATED_POOL} (x)", "dilations"),
    ("coreml", "j = ArgMax (x)  y = Tile (j, $long)", "j = Cast <to = 11> (x)  y = Tile (j, $long)", "float64"),
    ("coreml", "y = GatherND (x, $first)", "j = ArgMax (x)  y = GatherND (x, j)", "constant"),
    ("nnapi", quantized.between(f"p = {POOL}> (a)"), quantized.between(f"p = {POOL}> (a)", out="$s2, $u"), "same"),
    ("coreml", "y = PRelu (x, $slopes)", "y = PRelu (x, $row)", "[C, 1, 1]"),
    ("coreml", "y = Pad (x, $more)", 'y = Pad <mode = "edge"> (x, $border)', "mode"),
    ("coreml", 'y = Pad <mode = "reflect"> (x, $border)', 'y = Pad <mode = "reflect"> (x, $more)', "mode"),
    ("tensorrt", "y = Cast <to = 2> (x)", "c = Cast <to = 2> (x)  y = Cast <to = 1> (c)", "only in a Cast"),
    ("tensorrt-dla", "y = Concat <axis = -3> (x, x)", "y = Concat <axis = 2> (x, x)", "only on axis 1"),
    ("tensorrt-dla", "y = Conv <strides = [8,8]> (x, $dense)", "y = Conv <strides = [9,1]> (x, $dense)", "8 at most"),
    ("tensorrt-dla", "y = Conv (x, $dense)", "y = Conv <pads = [0,16,0,16]> (x, $wide)", "32 long at most"),
]


def refused(model, target):
    return onnxfit.partition(model, target=target).report.refused


@pytest.mark.parametrize(("target", "inside", "outside", "reason"), CASES)
def test_a_limit_parts_what_is_taken_from_what_is_refused(target, inside, outside, reason):
    assert refused(quantized.model(inside, **WEIGHTS), target) == []
    assert reason in refused(quantized.model(outside, **WEIGHTS), target)[0].reason


@pytest.mark.parametrize(("target", "inside"), [case[:2] for case in CASES])
def test_optimizing_keeps_it_taken(target, inside):
    assert refused(fit(quantized.model(inside, **WEIGHTS), target=target).model, target) == []


def test_a_mistake_in_an_alternative_is_named(tmp_path):
    profile = tmp_path / "mine.toml"
    profile.write_text("format_version = 1\nops.Conv.any_of = [{ max_attributes = { stride = 2 } }]")
    with pytest.raises(onnxfit.UsageError, match=r"ops\.Conv\.any_of.*strides"):
        refused(quantized.model("y = Relu (x)"), profile)


def test_hard_swish_reaches_nnapi_through_relu6():
    result = fit(quantized.model("y = HardSwish (x)"), target="nnapi")
    assert "Clip" in ops(result)
    assert result.report.placement.refused == []


def test_int8_activations_move_to_uint8_for_nnapi():
    result = fit(quantized.model(quantized.between(quantized.CONV, "$s, $i")), target="nnapi")
    assert result.report.placement.refused == []


@pytest.mark.parametrize("zero", [-32768, -5, 0, 32767])
def test_int16_activations_move_to_uint16_for_qnn(zero):
    result = fit(quantized.model(quantized.between("p = Tanh (a)", "$s, $z"), z=np.int16(zero)), target="qnn")
    zeros = [tensor for tensor in result.model.graph.initializer if tensor.data_type != 1]
    assert [np.frombuffer(tensor.raw_data, np.uint16).item() for tensor in zeros] == [zero + 32768]


FRAME = "t = Transpose <perm = [0,3,1,2]> (x)  r = Reshape (t, $flat)  c = Cast <to = 1> (r)  y = Softmax (c)"


@pytest.mark.parametrize("shape", [(2, 5, 6, 4), (4, 4, 4, 4)])
@pytest.mark.parametrize("target", ["tensorrt", "qnn", "webgpu"])
def test_a_frame_is_cast_before_the_moves_that_are_refused_in_uint8(target, shape):
    model = quantized.model(FRAME, shape, kind="uint8")
    assert refused(model, target)[0].fix == "cast-first"
    result = fit(model, target=target)
    assert ops(result)[0] == "Cast"
    assert result.report.placement.refused == []


def test_a_frame_stays_uint8_where_its_moves_are_taken():
    model = quantized.model(FRAME, kind="uint8")
    assert ops(fit(model, enable="cast-first")) == ops(model)


LEFT_BY_RKNN = [
    "y = Mish (x)",
    "y = AveragePool <kernel_shape = [3,2], pads = [1,0,2,1], strides = [2,1]> (x)",
    "r = Relu (x)  y = Min (r, x, $one)",
    "y = ReduceMax (x, $image)",
    "y = SpaceToDepth <blocksize = 2> (x)",
    "y = LayerNormalization (x, $row)",
]


@pytest.mark.parametrize("shape", [(2, 3, 6, 4), (4, 4, 4, 4)])
@pytest.mark.parametrize("body", LEFT_BY_RKNN)
def test_what_rknn_leaves_on_the_cpu_is_repaired(body, shape):
    opset = 18 if IS_OLDEST_RUNTIME else 19  # where it averages wrongly over uneven pads
    model = quantized.model(body, shape, opset, image=[2, 3], **WEIGHTS)
    assert refused(model, "rknn")[0].fix in ("decompose", "state-attributes")
    assert fit(model, target="rknn").report.placement.refused == []


def test_a_maximum_over_the_channels_is_no_pool():
    result = fit(quantized.model("y = ReduceMax (x, $second)", opset=19, second=[1]), target="rknn")
    assert ops(result) == ["ReduceMax"]


@pytest.mark.parametrize(("pads", "expected"), [("0,0,0,0", ["AveragePool"]), ("1,0,0,1", ["AveragePool", "Mul"])])
def test_a_pool_that_counts_its_padding_reaches_nnapi(pads, expected):
    result = fit(quantized.model(f"y = {POOL}, pads = [{pads}], count_include_pad = 1> (x)"), target="nnapi")
    assert (ops(result), result.report.placement.refused) == (expected, [])


def test_a_pool_that_rounds_up_is_not_recounted():
    model = quantized.model(f"y = {POOL}, pads = [1,1,0,0], strides = [2,2], ceil_mode = 1> (x)", opset=19)
    assert ops(fit(model, target="rknn")) == ["AveragePool"]


RESPELLED = [
    ("coreml", 'y = Resize (x, "", $up)', ["Resize"]),
    ("nnapi", 'y = Resize (x, "", $up)', ["Resize"]),
    ("coreml", f'y = {LINEAR} = "asymmetric"> (x, "", $up)', ["Resize"]),
    ("coreml", f'y = {LINEAR} = "half_pixel"> (x, "", $half_more)', ["Resize"]),
    ("xnnpack", f'y = {LINEAR} = "half_pixel"> (x, "", $less)', ["Resize"]),
    ("coreml", 'y = Resize (x, "", $half_more)', ["Gather"]),
    ("qnn", f'y = Resize <{ASYMMETRIC}> (x, "", $up)', ["Gather"]),
    ("qnn", f'y = Resize <{ASYMMETRIC}> (x, "", $half_more)', ["Gather"]),
    ("rknn", f'y = {LINEAR} = "align_corners"> (x, "", $up)', ["Gather", "Mul", "Add"]),
    ("rknn", f'y = {LINEAR} = "half_pixel"> (x, "", "", $odd)', ["Gather", "Mul", "Add"]),
    ("coreml", "y = ConvTranspose <strides = [2,2], pads = [1,0,2,1]> (x, $taps)", ["ConvTranspose", "Slice"]),
    ("coreml", "y = ConvTranspose <strides = [2,2], pads = [1,1,1,1], output_padding = [1,1]> (x, $taps)", ["ConvTranspose", "Slice"]),
    ("coreml", "y = MatMul (x, $row)", ["MatMul", "Squeeze"]),
    ("coreml", f"{FLAT}  e = Exp (r)  y = Gemm (r, $k, e)", ["Reshape", "Exp", "MatMul", "Add"]),
]  # fmt: skip


@pytest.mark.parametrize("shape", [(2, 4, 6, 4), (2, 4, 4, 4)])
@pytest.mark.parametrize(("target", "body", "expected"), RESPELLED)
def test_a_refused_form_is_respelled(target, body, expected, shape):
    model = quantized.model(body, shape, 19, **WEIGHTS)
    assert refused(model, target)[0].fix == "decompose"
    result = fit(model, target=target)
    assert (list(dict.fromkeys(ops(result))), result.report.placement.refused) == (expected, [])


@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("coreml", "y = ConvTranspose <strides = [2,2], output_padding = [1,1]> (x, $taps)"),
        ("rknn", 'y = Resize <mode = "cubic"> (x, "", "", $odd)'),
    ],
)
def test_a_form_without_an_equivalent_stays(target, body):
    model = quantized.model(body, opset=19, **WEIGHTS)
    assert ops(fit(model, target=target)) == ops(model)


@pytest.mark.parametrize(
    ("opset", "body", "is_repaired"),
    [
        (13, 'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)', False),
        (13, "a, y = Split <axis = 0> (x)", False),
        (13, "y = Slice (x, $first, $most, $first)", False),
        (11, "y = Softmax <axis = 3> (x)", False),
        (13, "g = Gather <axis = 1> (x, $index)  y = Mul (x, g)", True),
    ],
)
def test_core_ml_takes_these_only_with_fixed_lengths(opset, body, is_repaired):
    model = parse(f"g (float[n,4,6,4] x) => (float[a,b,c,d] y) {{ {body} }}", opset, **WEIGHTS)
    assert len(refused(model, "coreml")) == 1
    assert onnxfit.partition(model, target="coreml", input_shape="4,4,6,4").report.refused == []
    if is_repaired:
        result = onnxfit.optimize(model, target="coreml", verify=False)
        assert result.report.placement.refused == []
        assert_same_outputs(model, result.model, lengths={"n": 4})


@pytest.mark.parametrize("resize", [f"Resize <{FLOOR}>", f'{LINEAR} = "half_pixel">'])
def test_core_ml_scales_only_an_image_of_fixed_size(resize):
    def placed(shape):
        text = f'g (float[{shape}] x) => (float[a,b,c,d] y) {{ y = {resize} (x, "", $up) }}'
        return onnxfit.partition(parse(text, 19, up=np.float32([1, 1, 2, 2])), target="coreml").report

    assert placed("n,4,6,4").refused == []
    report = placed("1,4,h,4")
    assert (report.refused_by_cause, report.verdict_if_static) == ({"dynamic shape": 1}, "YES")


def test_a_resize_in_a_quantized_group_is_not_taken_apart():
    body = f"""q = QuantizeLinear (x, $s, $u)  a = DequantizeLinear (q, $s, $u)
        r = {LINEAR} = "half_pixel"> (a, "", "", $odd)  p = QuantizeLinear (r, $s, $u)  y = DequantizeLinear (p, $s, $u)"""
    model = quantized.model(body, opset=19, **WEIGHTS)
    result = fit(model, target="rknn", only="decompose")
    assert "Resize" in ops(result)
    assert "only a float Resize" in declined(result, "decompose")


def test_bytes_reach_rknn_through_a_dequantization():
    model = quantized.model(FRAME, opset=19, kind="uint8")
    assert onnxfit.partition(model, target="rknn").report.verdict == "NO"
    result = fit(model, target="rknn")
    assert (ops(result)[0], result.report.placement.refused, result.report.placement.verdict) == ("DQ", [], "YES")


def test_bytes_that_would_stop_rknn_are_refused():
    with pytest.raises(onnxfit.UnmetError, match="output 'y' is uint8, which stops the compiler"):
        onnxfit.optimize(quantized.model("y = Cast <to = 2> (x)", opset=19), target="rknn", verify=False)
