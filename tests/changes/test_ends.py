"""Cutting at inner tensors, and the forms of frames that go in and come out."""

import numpy as np
import pytest
from support.models import draw, ops, parse, run

import onnxfit
from onnxfit.rewrite.lengths import Lengths

WEIGHTS = {"w": (3, 3, 1, 1), "v": (3, 3, 3, 3), "same": np.eye(3, dtype=np.float32)[..., None, None], "k": (2, 4, 1)}
CHAIN = """g(float[n,3,h,w] x) => (float[n,3,h,w] y) {
    a = Conv(x, $same) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, $v) f = Flatten(c) p = Softmax(f) s = Shape(x) y = Reshape(p, s) }"""
SHOWN = "g(float[1,3,4,6] x) => (float[1,3,4,6] y) { y = Conv(x, $same) }"


def test_the_two_parts_of_a_cut_are_the_model():
    model = parse(CHAIN, **WEIGHTS)
    feeds = draw(model)
    (between,) = run(onnxfit.optimize(model, outputs="b").model, feeds)
    tail = onnxfit.optimize(model, inputs="b")
    assert [value.name for value in tail.model.graph.input] == ["b"]
    assert tail.report.verification.status == "verified"
    np.testing.assert_allclose(run(tail.model, {"b": between})[0], run(model, feeds)[0], atol=1e-6)


def test_a_wrong_length_after_the_cut_is_seen(monkeypatch):
    monkeypatch.setattr(Lengths, "vector", lambda self, _: self._editor.integers([1, 3, 1, -1]))
    with pytest.raises(onnxfit.UnmetError, match=r"change of inputs would be wrong.*output 'y'"):
        onnxfit.optimize(parse(CHAIN, **WEIGHTS), inputs="b")


def test_a_middle_part_takes_a_shape_of_its_own():
    result = onnxfit.optimize(parse(CHAIN, **WEIGHTS), inputs="b", outputs="c", input_shape={"b": "1,3,4,5"})
    assert ops(result) == ["Conv"]
    assert [d.dim_value for d in result.model.graph.output[0].type.tensor_type.shape.dim] == [1, 3, 4, 5]


def test_an_input_that_is_still_needed_stays():
    result = onnxfit.optimize(parse("g(float[2] x) => (float[2] y) { a = Exp(x) y = Add(a, x) }"), inputs="a")
    assert [value.name for value in result.model.graph.input] == ["a", "x"]
    assert "still takes 'x'" in " ".join(result.report.notes)


@pytest.mark.parametrize(("names", "cause"), [("bb", "did you mean 'b'"), ("y", "is an output"), ("f,p", "'f' cannot")])
def test_a_wrong_cut_is_named(names, cause):
    with pytest.raises(onnxfit.UsageError, match=cause):
        onnxfit.optimize(parse(CHAIN, **WEIGHTS), inputs=names)


def test_an_image_comes_out_as_bytes_for_a_canvas():
    result = onnxfit.optimize(parse(SHOWN, **WEIGHTS), output_format="rgba", output_range="-1,1", output_layout="nhwc")
    assert result.report.verification.status == "verified"
    x = np.zeros((1, 3, 4, 6), np.float32)
    x[0, :, 0, 0] = (-3, 0.5, 1.2)
    (frame,) = run(result.model, {"x": x})
    assert (frame.dtype, frame.shape) == (np.uint8, (1, 4, 6, 4))
    assert frame[0, 0, 0].tolist() == [0, 191, 255, 255]


def test_labels_become_bytes_only_if_they_fit():
    text = "g(float[1,CLASSES,2] x) => (int64[1,1,2] y) { y = ArgMax<axis=1>(x) }"
    model = parse(text.replace("CLASSES", "256"))
    feeds = draw(model)
    (labels,) = run(onnxfit.optimize(model, output_type="uint8").model, feeds)
    np.testing.assert_array_equal(labels, run(model, feeds)[0].astype(np.uint8), strict=True)
    with pytest.raises(onnxfit.UnmetError, match="cannot be proven to fit uint8"):
        onnxfit.optimize(parse(text.replace("CLASSES", "257")), output_type="uint8")


def test_bgra_frames():
    options = {"input_format": "rgba", "bgr": True, "input_type": "uint8", "input_layout": "nhwc"}
    result = onnxfit.optimize(parse(SHOWN, **WEIGHTS), **options)
    assert result.report.verification.status == "verified"
    (image,) = run(result.model, {"x": np.tile(np.uint8([10, 20, 30, 99]), (1, 4, 6, 1))})
    assert image[0, :, 0, 0].tolist() == [30, 20, 10]


@pytest.mark.parametrize(("frame", "pair"), [("nv12", [90, 240]), ("nv21", [240, 90])])
def test_a_red_block_of_a_planar_frame(frame, pair):
    model = parse(SHOWN, **WEIGHTS)
    result = onnxfit.optimize(model, input_format=frame, std=255)
    assert result.report.verification.status == "verified"
    assert onnxfit.verify(model, result.model).report.status == "verified"
    planes = np.full((1, 6, 6), 128, np.uint8)
    planes[0, :4] = 235
    planes[0, 2:4, 4:6] = 81
    planes[0, 5, 4:6] = pair
    wanted = np.ones((1, 3, 4, 6))
    wanted[0, 1:, 2:4, 4:6] = 0
    np.testing.assert_allclose(run(result.model, {"x": planes})[0], wanted, atol=0.01)


def test_a_planar_frame_needs_a_fixed_size():
    with pytest.raises(onnxfit.UsageError, match="fixed, even height and width"):
        onnxfit.optimize(parse(CHAIN, **WEIGHTS), input_format="nv12")


def test_a_mean_on_the_wrong_scale_is_refused_with_the_right_numbers():
    def fitted(mean, std):
        return onnxfit.optimize(parse(SHOWN, **WEIGHTS), input_type="uint8", mean=mean, std=std, verify=False)

    with pytest.raises(onnxfit.UsageError, match=r"--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375"):
        fitted("0.485,0.456,0.406", "0.229,0.224,0.225")
    assert "Cast" in ops(fitted("127.5", "127.5")) and "Cast" in ops(fitted("0", "1"))


@pytest.mark.parametrize(
    ("last", "frames", "meant"),
    [
        ("t = Sigmoid(c) y = Mul(t, $white)", {}, "0,255"),
        ("t = Sub(c, $half) u = Mul(t, $white) y = Tanh(u)", {}, "-1,1"),
        ("y = Relu(c)", {"input_type": "uint8"}, "0,255"),
        ("y = Neg(c)", {"input_type": "uint8", "mean": 127.5, "std": 127.5}, "-1,1"),
    ],
)
def test_an_image_that_is_not_from_0_to_1_needs_its_range(last, frames, meant):
    model = parse(SHOWN.replace("y = Conv(x, $same)", f"c = Conv(x, $same) {last}"), white=255.0, half=0.5, **WEIGHTS)
    with pytest.raises(onnxfit.UnmetError, match=f"--output-range={meant}"):
        onnxfit.optimize(model, output_type="uint8", **frames)
    assert onnxfit.optimize(model, output_type="uint8", output_range=meant, **frames).report.verification


def test_real_data_shows_the_range_of_an_image():
    model = parse(SHOWN, **WEIGHTS)
    assert onnxfit.optimize(model, output_type="uint8", input_type="uint8", std=255).report.verification
    with pytest.raises(onnxfit.UnmetError, match="--output-range=0,255"):
        onnxfit.optimize(model, output_type="uint8", data={"x": np.arange(72.0).reshape(1, 3, 4, 6)})


@pytest.mark.parametrize(("other", "channels"), [("h", 16), ("state", 3), ("depth", 1)])
def test_only_the_camera_gives_frames(other, channels):
    text = f"g(float[1,3,4,6] x, float[1,{channels},4,6] {other}) => (float[1,3,4,6] y) {{ a = Conv(x, $w) b = Conv({other}, $u) y = Add(a, b) }}"
    model = parse(text, u=(3, channels, 1, 1), **WEIGHTS)

    def types(**named):
        result = onnxfit.optimize(model, input_type="uint8", std=255, **named)
        assert result.report.verification
        return [value.dtype.name for value in result.ir_model.graph.inputs]

    assert types() == types(input_layout="nhwc") == ["UINT8", "FLOAT"]
    assert types(input_layout={"x": "nchw", other: "nchw"}) == ["UINT8", "UINT8"]


def test_an_unnamed_layout_leaves_a_side_input_alone():
    text = "g(float[1,3,4,6] x, float[1,4,5] sound) => (float[1,3,4,6] y, float[1,2,5] z) { y = Conv(x, $w) z = Conv(sound, $k) }"
    inputs = onnxfit.optimize(parse(text, **WEIGHTS), input_layout="nhwc").model.graph.input
    assert [[d.dim_value for d in v.type.tensor_type.shape.dim] for v in inputs] == [[1, 4, 6, 3], [1, 4, 5]]


@pytest.mark.parametrize(("perm", "layout"), [("0,3,1,2", "nhwc"), ("0,2,1,3", "unknown")])
def test_a_leading_transpose_tells_the_layout(perm, layout):
    model = parse(f"g(float[1,4,6,3] x) => (float[a,b,c,d] y) {{ t = Transpose<perm=[{perm}]>(x) y = Relu(t) }}")
    assert onnxfit.inspect(model).report.inputs[0].layout == layout


@pytest.mark.parametrize("labels", ["5", "1,5"])
def test_only_images_of_bytes_gain_an_alpha_channel(labels):
    text = f"""g(uint8[1,3,4,6] x, uint8[{labels}] k) => (uint8[1,3,4,6] y, uint8[{labels}] z) {{
        y = BitwiseNot(x) z = BitwiseNot(k) }}"""
    model = parse(text)
    result = onnxfit.optimize(model, output_format="rgba")
    image, rest = run(result.model, draw(model))
    assert image.shape == (1, 4, 4, 6)
    assert rest.shape == draw(model)["k"].shape


def test_a_second_cut_gives_a_new_length_a_new_name():
    text = """g(float[length_1] x) => (float[m] y) {
        twice = Concat<axis=0>(x, x) a = Relu(twice) y = Concat<axis=0>(a, x) }"""
    tail = onnxfit.optimize(parse(text), inputs="a", verify=False).model
    assert len({value.type.tensor_type.shape.dim[0].dim_param for value in tail.graph.input}) == 2


def test_a_cut_can_follow_a_local_function():
    model = parse("""g(float[n,4] x) => (float[n,4] y) { a = local.twice(x) b = Relu(a) y = Tanh(b) }
        <domain: "local", opset_import: ["": 21]> twice (u) => (v) { v = Add(u, u) }""")
    assert ops(onnxfit.optimize(model, inputs="a", outputs="b")) == ["Relu"]
    assert ops(onnxfit.optimize(model, outputs="a", verify=False)) == ["Add"]


@pytest.mark.parametrize(("declared", "shape", "rank"), [("2,4", None, 2), ("2,t,4", None, 3), ("2,t,4", "2,5,4", 3)])
def test_a_cut_after_an_if_has_the_rank_that_the_model_is_written_for(declared, shape, rank):
    text = f"""g(float[2,t,4] x) => (float[{declared}] y) {{
        s = Shape<start=1, end=2>(x) c = Equal(s, $one)
        l = If(c) <then_branch = t() => (float[2,4] p) {{ p = Squeeze(x, $one) }},
                   else_branch = e() => (float[2,t,4] q) {{ q = Identity(x) }}>
        r = Relu(l) y = Neg(r) }}"""
    model = parse(text, one=np.int64([1]))
    head = onnxfit.optimize(model, outputs="r", input_shape=shape, verify=False).model
    tail = onnxfit.optimize(model, inputs="r", input_shape=shape and {"x": shape}, verify=False).model
    assert [len(end.type.tensor_type.shape.dim) for end in (head.graph.output[0], tail.graph.input[0])] == [rank] * 2
