import numpy as np
import pytest
from support.models import ops, parse, run

import onnxfit

PLAIN = "g (float[N,3,H,W] x) => (float[N,4,A,B] y) { y = Conv <pads = PADS> (x, $w) }"
CONVERTED = """g (float[N,6,8,3] x) => (float[N,4,6,4] y) {
    t = Transpose <perm = [0,3,1,2]> (x)  c = Conv (t, $w)  y = Transpose <perm = [0,2,3,1]> (c) }"""


def plain(padded=True):
    return parse(PLAIN.replace("PADS", str([int(padded)] * 4)), w=(4, 3, 3, 3))


def dims(value):
    return [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("body", "layout"),
    [
        ("r = Relu (x)  y = Conv (r, $w)", "nchw"),
        ("t = Transpose <perm = [0,3,1,2]> (x)  y = Conv (t, $w)", "nhwc"),
        (
            "s = Transpose <perm = [0,1,3,2]> (x)  t = Transpose <perm = [0,2,1,3]> (s)  y = Conv (t, $w)",
            "nhwc",
        ),
        (
            "g = Gather <axis = 1> (x, $first)  u = Unsqueeze (g, $one)  c = Concat <axis = 1> (u, u, u)  y = Conv (c, $w)",
            "nchw",
        ),
        ("y = Relu (x)", "unknown"),
        (
            "t = Transpose <perm = [0,3,1,2]> (x)  a = Conv (t, $w)  b = Conv (x, $w)  y = Add (a, b)",
            "conflicting",
        ),
    ],
)
def test_detection(body, layout):
    model = parse(f"g (float[1,3,3,3] x) => (float[1,3,3,3] y) {{ {body} }}", w=(3, 3, 1, 1), first=0, one=[1])
    (found,) = onnxfit.inspect(model).report.inputs
    assert found.layout == layout
    assert found.evidence


def test_a_single_channel_moved_by_a_reshape_is_detected():
    model = parse(
        "g (float[N,6,8,1] x) => (float[N,2,6,8] y) { r = Reshape (x, $s)  y = Conv (r, $w) }",
        s=[-1, 1, 6, 8],
        w=(2, 1, 1, 1),
    )
    assert onnxfit.inspect(model).report.inputs[0].layout == "nhwc"


def test_a_converted_model_asked_for_nchw_loses_its_transposes_and_keeps_its_names():
    model = parse(CONVERTED, w=(4, 3, 3, 3))
    result = onnxfit.optimize(model, input_layout="NCHW", output_layout={"y": "nchw"})
    assert (ops(result), result.report.verification.status) == (["Conv"], "verified")
    assert [(v.name, dims(v)) for v in (*result.model.graph.input, *result.model.graph.output)] == [
        ("x", ["N", 3, 6, 8]),
        ("y", ["N", 4, 4, 6]),
    ]
    assert onnxfit.verify(model, result.model).report.status == "verified"


@pytest.mark.parametrize("spatial", [(7,), (5, 6, 7), (3, 3, 3)])
def test_one_and_three_spatial_axes(spatial):
    sides = ",".join(map(str, spatial))
    model = parse(
        f"g (float[2,3,{sides}] x) => (float[2,3,{sides}] y) {{ y = Conv <group = 3> (x, $w) }}",
        w=(3, 1, *[1] * len(spatial)),
    )
    x = np.random.default_rng(0).standard_normal((2, 3, *spatial)).astype(np.float32)
    result = onnxfit.optimize(model, input_layout="nhwc")
    np.testing.assert_allclose(run(result.model, {"x": np.moveaxis(x, 1, -1).copy()}), run(model, {"x": x}), atol=1e-6)


@pytest.mark.parametrize("bgr", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_camera_frames(padded, bgr):
    options = {
        "input_layout": "nhwc",
        "input_type": "uint8",
        "mean": "124,116,104",
        "std": [58, 57, 59],
        "bgr": bgr,
    }
    result = onnxfit.optimize(plain(padded), **options)
    assert ops(result) == ["Cast", "Transpose", *["Sub"] * padded, "Conv"]
    assert result.report.verification.status == "verified"
    rgb = np.random.default_rng(0).integers(0, 256, (1, 5, 7, 3), np.uint8)
    scaled = ((rgb - np.float32([124, 116, 104])) / np.float32([58, 57, 59])).transpose(0, 3, 1, 2)
    frame = rgb[..., ::-1] if bgr else rgb
    np.testing.assert_allclose(
        run(result.model, {"x": frame.copy()}), run(plain(padded), {"x": scaled.copy()}), atol=1e-4
    )
    assert onnxfit.optimize(result.model, **options).model == result.model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": "1,2"}, "--mean has 2 values, but input 'x' has 3 channels"),
        ({"std": "1,0,1"}, "zero"),
        ({"input_layout": "hwcn"}, "not a layout"),
        ({"input_layout": {"xx": "nhwc"}}, "did you mean 'x'"),
        ({"input_type": "int16"}, "element type"),
    ],
)
def test_a_wrong_request_is_explained(options, message):
    with pytest.raises(onnxfit.UsageError, match=message):
        onnxfit.optimize(plain(), **options)


def test_an_undetectable_layout_names_the_flag_that_states_it():
    model = parse("g (float[1,2,3,4] x) => (float[1,2,3,4] y) { y = Relu (x) }")
    with pytest.raises(onnxfit.UsageError, match="--current-layout x=nchw"):
        onnxfit.optimize(model, input_layout="nhwc")
    result = onnxfit.optimize(model, input_layout="nhwc", output_layout="nhwc", current_layout="nchw")
    assert (ops(result), dims(result.model.graph.input[0])) == (["Relu"], [1, 3, 4, 2])
