"""Frames of another size than the model's, YUV matrices and ranges, and new names."""

import json

import numpy as np
import onnx
import pytest
from support.models import ops, parse, run

import onnxfit
from onnxfit import UsageError

BYTES = {"input_layout": "nhwc", "input_type": "uint8"}
# The kernel for bytes has fixed-point weights, and rounds down.
ROUNDING = 1.3


def shows_its_input(height=8, width=8, opset=21, batch="N"):
    shape = f"float[{batch},3,{height},{width}]"
    return parse(
        f"g ({shape} x) => ({shape} y) {{ y = Conv (x, $w) }}", opset, w=np.eye(3, dtype="f")[:, :, None, None]
    )


def bilinear(picture, height, width):
    """Of rows, columns and channels, with pixel centres at halves."""
    for axis, new in enumerate((height, width)):
        old = picture.shape[axis]
        at = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        picture = np.apply_along_axis(lambda line, at=at: np.interp(at, range(len(line)), line), axis, picture)
    return picture


def frame(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def seen(result, frames):
    assert result.report.verification.status == "verified"
    return run(result.model, {"x": frames})[0][0].transpose(1, 2, 0)


def framing_of(result):
    record = next(entry.value for entry in result.model.metadata_props if entry.key == "onnxfit.interface")
    return json.loads(record)["steps"][-1]["framing"]


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(("width", "height"), [(32, 18), (7, 13), (5, 3), (24, 24)])
def test_a_stretched_frame_is_interpolated_bilinearly(width, height, opset):
    result = onnxfit.optimize(shows_its_input(6, 8, opset), frame_size=(width, height), frame_fit="stretch", **BYTES)
    frames = frame(1, height, width, 3)
    np.testing.assert_allclose(seen(result, frames), bilinear(frames[0], 6, 8), atol=ROUNDING)


def test_bytes_are_resized_before_they_become_floats():
    result = onnxfit.optimize(shows_its_input(), frame_size="32x32", std=255, **BYTES)
    assert ops(result, without=["Transpose"])[:2] == ["Resize", "Cast"]


FORMATS = {
    "channels last": (BYTES, (1, 18, 32, 3)),
    "channels first": ({"input_type": "uint8"}, (1, 3, 18, 32)),
    "rgba": ({**BYTES, "input_format": "rgba"}, (1, 18, 32, 4)),
    "nv12": ({"input_format": "nv12"}, (1, 27, 32)),
}


@pytest.mark.parametrize("fit", ["crop", "letterbox"])
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("target", ["qnn", "rknn", "tensorrt", "webgpu"])
def test_an_accelerator_that_resizes_no_bytes_gets_the_whole_model(target, name, fit):
    model = shows_its_input(batch=1, opset=19)
    asked, shape = FORMATS[name]
    result = onnxfit.optimize(model, target=target, frame_size="32x18", frame_fit=fit, **asked)
    assert onnxfit.partition(result.model, target=target).report.refused == []
    assert framing_of(result)["as_floats"]
    assert onnxfit.verify(model, result.model)
    in_bytes = onnxfit.optimize(model, frame_size="32x18", frame_fit=fit, **asked)
    # A level of luma and one of chroma add up to 3.2 levels of blue.
    allowed = ROUNDING * (3.2 if name == "nv12" else 1)
    np.testing.assert_allclose(seen(result, frame(*shape)), seen(in_bytes, frame(*shape)), atol=allowed)


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_bytes_that_are_resized_as_floats_are_not_rounded(kind):
    text = f"g ({kind}[1,6,8,3] x) => ({kind}[1,6,8,3] y) {{ y = Relu (x) }}"
    asked = {"frame_size": "32x18", "frame_fit": "stretch", "input_type": "uint8", "current_layout": "nhwc"}
    result = onnxfit.optimize(parse(text), target="webgpu", **asked)
    assert result.report.verification.status == "verified"
    frames = frame(1, 18, 32, 3)
    np.testing.assert_allclose(run(result.model, {"x": frames})[0][0], bilinear(frames[0], 6, 8), rtol=1e-3)


@pytest.mark.parametrize("target", ["cpu", "coreml", "xnnpack", "nnapi"])
def test_bytes_stay_bytes_where_the_cpu_would_convert_them(target):
    result = onnxfit.optimize(shows_its_input(batch=1), target=target, frame_size="32x32", **BYTES)
    assert not framing_of(result)["as_floats"]


def test_a_model_that_takes_bytes_itself_has_them_resized_as_they_are():
    model = onnxfit.optimize(shows_its_input(batch=1), **BYTES).model
    result = onnxfit.optimize(model, target="webgpu", frame_size="32x32")
    assert (framing_of(result)["as_floats"], result.report.verification.status) == (False, "verified")


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("size", [(32, 16), (37, 19)], ids=["halves", "odd"])
def test_a_model_that_takes_bytes_itself_gets_a_quantized_resize_where_raw_bytes_are_fatal(layout, size):
    model = onnxfit.optimize(shows_its_input(batch=1), input_type="uint8", input_layout=layout).model
    asked = {"frame_size": size, "frame_fit": "letterbox", "frame_fill": 114}
    result = onnxfit.optimize(model, target="qnn", compiler=False, **asked)
    assert (result.report.placement.verdict, result.report.placement.refused) == ("YES", [])
    assert onnxfit.verify(model, result.model)
    frames = frame(1, *size[::-1], 3)
    got = seen(result, frames if layout == "nhwc" else frames.transpose(0, 3, 1, 2).copy())
    want = np.pad(bilinear(frames[0], 4, 8), [(2, 2), (0, 0), (0, 0)], constant_values=114)
    np.testing.assert_array_equal(got, np.rint(got))
    np.testing.assert_allclose(got, want, atol=0.501)


def test_a_crop_takes_the_middle():
    result = onnxfit.optimize(shows_its_input(), frame_size="32x16", frame_fit="crop", **BYTES)
    frames = frame(1, 16, 32, 3)
    np.testing.assert_allclose(seen(result, frames), bilinear(frames[0, :, 8:24], 8, 8), atol=ROUNDING)
    assert (framing_of(result)["scale"], framing_of(result)["offset"]) == ([0.5, 0.5], [-4, 0])


def test_a_letterbox_has_bars_of_the_fill_before_the_mean_is_taken():
    asked = {"frame_size": " 32 X 16 ", "frame_fit": "LetterBox", "frame_fill": "114", "mean": 100, "std": 2}
    result = onnxfit.optimize(shows_its_input(), **asked, **BYTES)
    frames = frame(1, 16, 32, 3)
    want = np.pad(bilinear(frames[0], 4, 8), [(2, 2), (0, 0), (0, 0)], constant_values=114)
    np.testing.assert_allclose(seen(result, frames), (want - 100) / 2, atol=ROUNDING / 2)
    assert (framing_of(result)["scale"], framing_of(result)["offset"]) == ([0.25, 0.25], [0, 2])


def test_float_frames_keep_their_layout_and_every_digit():
    result = onnxfit.optimize(shows_its_input(), frame_size="12x20", frame_fit="stretch")
    frames = frame(1, 3, 20, 12).astype("f")
    np.testing.assert_allclose(seen(result, frames), bilinear(frames[0].transpose(1, 2, 0), 8, 8), atol=1e-3)


@pytest.mark.parametrize("asked", [{"mean": 0.485, "std": 0.229}, {"frame_size": "20x20"}])
def test_float16_frames_are_prepared_in_the_models_own_precision(asked):
    model = shows_its_input()
    result = onnxfit.optimize(model, input_type="float16", **asked)
    assert result.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    assert ops(result)[0] == "Cast"
    assert onnxfit.verify(model, result.model)


def test_verify_follows_the_frame_and_sees_a_wrong_one():
    model = shows_its_input()
    cropped = onnxfit.optimize(model, frame_size="32x16", frame_fit="crop", **BYTES).model
    assert onnxfit.verify(model, cropped)
    stretched = onnxfit.optimize(model, frame_size="32x16", frame_fit="stretch", **BYTES).model
    onnx.helper.set_model_props(stretched, {entry.key: entry.value for entry in cropped.metadata_props})
    assert onnxfit.verify(model, stretched).report.status == "differs"


@pytest.mark.parametrize("size", [None, "16x12"])
@pytest.mark.parametrize(
    ("matrix", "levels", "red"),
    [
        ("BT.601", "limited", (81, 90, 240)),
        ("bt601", "Full", (76, 85, 255)),
        ("709", "limited", (63, 102, 240)),
        ("Rec. 709", "full", (54, 99, 255)),
    ],
)
def test_red_is_red_in_every_yuv(matrix, levels, red, size):
    asked = {"yuv_matrix": matrix, "yuv_range": levels, "frame_size": size, "frame_fit": size and "crop"}
    result = onnxfit.optimize(shows_its_input(), input_format="nv12", **asked)
    width, height = (16, 12) if size else (8, 8)
    frames = np.concatenate([np.full((1, height, width), red[0]), np.tile(red[1:], (1, height // 2, width // 2))], 1)
    np.testing.assert_allclose(seen(result, frames.astype(np.uint8)), np.tile([255, 0, 0], (8, 8, 1)), atol=1.5)


@pytest.mark.parametrize(
    ("model", "asked", "message"),
    [
        ({}, {"frame_size": "32x16"}, "--frame-fit stretch, crop or letterbox"),
        ({}, {"frame_fit": "crop"}, "needs --frame-size"),
        ({}, {"frame_size": "1080p"}, "it takes WIDTHxHEIGHT"),
        ({}, {"frame_size": "3x32x32"}, "it takes WIDTHxHEIGHT"),
        ({}, {"frame_size": "0x32"}, "from 1 to"),
        ({}, {"frame_size": "99999x99999"}, "from 1 to"),
        ({}, {"frame_size": "32x16", "frame_fit": "letterbox", "frame_fill": 256}, "0..255"),
        ({}, {"frame_size": "15x15", "input_format": "nv12"}, "even width and height"),
        ({}, {"yuv_matrix": "bt709"}, "for --input-format nv12"),
        ({}, {"yuv_matrix": "bt2020", "input_format": "nv12"}, "bt709"),
        ({"height": "H"}, {"frame_size": "32x32"}, "--input-shape"),
        ({"opset": 10}, {"frame_size": "32x32"}, "--opset"),
    ],
)
def test_what_cannot_be_fitted_is_refused(model, asked, message):
    with pytest.raises(UsageError, match=message):
        onnxfit.optimize(shows_its_input(**model), **asked)


TWO = "g (float[N,2] a, float[N,2] b) => (float[N,2] y) { inner = Sub (a, b)  y = Relu (inner) }"


@pytest.mark.parametrize("names", [{"a": "left", "y": "out"}, {"a": "b", "b": "a"}, {"y": "inner"}])
def test_renamed_ends_keep_their_meaning(names):
    model = parse(TWO)
    result = onnxfit.optimize(model, rename=names)
    assert result.model.graph.output[0].name == names.get("y", "y")
    feeds = {names.get("a", "a"): np.full((1, 2), 5, "f"), names.get("b", "b"): np.full((1, 2), 2, "f")}
    assert run(result.model, feeds)[0].tolist() == [[3, 3]]
    assert onnxfit.verify(model, result.model)


@pytest.mark.parametrize(
    ("names", "message"),
    [({"inner": "z"}, "input or output"), ({"a": "b"}, "two inputs or outputs"), ({"a": " "}, "does not rename")],
)
def test_a_rename_that_cannot_be_meant_is_refused(names, message):
    with pytest.raises(UsageError, match=message):
        onnxfit.optimize(parse(TWO), rename=names)


@pytest.mark.parametrize("sample", [{"x": frame(1, 3, 8, 8).astype("f")}, {"frame": frame(1, 8, 8, 3)}])
def test_data_may_have_the_old_form_or_the_new(sample):
    model = shows_its_input()
    result = onnxfit.optimize(model, rename={"x": "frame"}, data=sample, **BYTES)
    assert result.report.verification.status == "verified"
    assert onnxfit.verify(model, result.model, data=sample)


def test_a_stream_takes_the_new_names():
    model = parse("g (float[1,1,T] x) => (float[1,1,T] y) { y = Conv <pads = [2, 0]> (x, $w) }", w=(1, 1, 3))
    result = onnxfit.optimize(model, stream={"x": 2}, chunk=4, rename={"x": "audio"})
    assert (result.model.graph.input[0].name, result.report.verification.status) == ("audio", "verified")
