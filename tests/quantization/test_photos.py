"""A folder of photos feeds a model that takes bytes, and is refused where their scale would be a guess."""

import numpy as np
import pytest
from PIL import Image
from support.models import parse

import onnxfit
from onnxfit import samples
from onnxfit.errors import UsageError
from onnxfit.samples.reading import Data

BGRA = {"input_type": "uint8", "input_format": "rgba", "bgr": True}


def model_taking(kind):
    return parse(f"g({kind} x) => ({kind} y) {{ y = Identity(x) }}")


def read(folder, kind, **asked):
    model = model_taking(kind)
    if asked:
        model = onnxfit.optimize(model, **asked).model
    return samples.for_model(Data(folder), onnxfit.load(model))[0]["x"]


@pytest.fixture
def banner(tmp_path):
    """Orange in the middle, and blue at both ends."""
    photo = Image.new("RGB", (120, 20), (0, 0, 255))
    photo.paste((250, 100, 0), (20, 0, 100, 20))
    photo.save(tmp_path / "a photo.PNG")
    (tmp_path / "labels.txt").write_text("orange")
    return tmp_path


@pytest.mark.parametrize(
    ("kind", "asked", "shape", "axis", "pixel"),
    [
        ("uint8[1,3,6,8]", {}, (1, 3, 6, 8), 1, [250, 100, 0]),
        ("float[n,6,8,3]", {**BGRA, "current_layout": "nhwc"}, (1, 6, 8, 4), 3, [0, 100, 250, 255]),
        ("uint8[2,1,6,8]", {}, (2, 1, 6, 8), 1, [133]),
    ],
)
def test_the_centre_of_a_photo_is_read_in_the_form_of_the_input(banner, kind, asked, shape, axis, pixel):
    frames = read(banner, kind, **asked)
    assert frames.shape == shape
    assert (np.moveaxis(frames, axis, -1) == pixel).all()


@pytest.mark.parametrize(
    ("asked", "red"),
    [
        ({"input_format": "nv12"}, (81, 90, 240)),
        ({"input_format": "nv21", "yuv_matrix": "bt709", "bgr": True}, (63, 240, 102)),
    ],
)
def test_a_photo_becomes_the_yuv_frame_that_the_model_records(tmp_path, asked, red):
    Image.new("RGB", (30, 20), (255, 0, 0)).save(tmp_path / "red.png")
    frames = read(tmp_path, "float[1,3,6,8]", current_layout="nchw", frame_size="16x12", **asked)
    assert frames.shape == (1, 18, 16)
    assert (frames[0, :12] == red[0]).all()
    assert (frames[0, 12:].reshape(-1, 2) == red[1:]).all()


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    Image.new("RGB", (30, 20)).save(tmp_path / "phone.jpg", exif=exif)
    assert read(tmp_path, "uint8[1,3,h,w]").shape == (1, 3, 30, 20)


@pytest.mark.parametrize(("kind", "message"), [("float[1,3,6,8]", "--input-type uint8"), ("uint8[1,9,8]", "no batch")])
def test_an_input_that_is_no_frame_is_refused(banner, kind, message):
    with pytest.raises(UsageError, match=message):
        read(banner, kind)


def test_a_damaged_photo_is_named(tmp_path):
    (tmp_path / "broken.jpg").write_text("no photo")
    with pytest.raises(UsageError, match=r"cannot read .*broken\.jpg"):
        read(tmp_path, "uint8[1,3,6,8]")


@pytest.mark.parametrize("frames", [{"input_type": "uint8"}, {"input_format": "nv12", "rename": {"x": "frame"}}])
def test_photos_calibrate_a_model_through_the_frame_flags(tmp_path, frames):
    rng = np.random.default_rng(0)
    for index in range(8):
        Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).save(tmp_path / f"{index}.png")
    body = "p = Conv(x, $a) q = Relu(p) y = Conv(q, $b)"
    model = parse(f"g(float[1,3,16,16] x) => (float[1,128,14,14] y) {{ {body} }}", a=(128, 3, 1, 1), b=(128, 128, 3, 3))
    result = onnxfit.optimize(model, precision="int8", data=tmp_path, mean=128, std=64, **frames)
    assert result.report.quantized.quantized_layers
    assert result.report.verification.status == "verified"
    assert onnxfit.verify(model, result.model, data=tmp_path)
