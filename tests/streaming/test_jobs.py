"""Streaming as a step of a job: its options, its report, its verification, and what it is combined with."""

import json

import numpy as np
import onnx
import pytest
from support.models import ops, parse, session
from support.streams import assert_streams, streamed

import onnxfit
from onnxfit import cli


def vocoder(given="float[b,4,t] x", result="float[b,1,u] y", opset=17):
    body = """a = Conv<pads = [2, 2]>(x, $w1) r = LeakyRelu(a) up = ConvTranspose<strides = [2], pads = [1, 1]>(r, $w2)
              s = Relu(up) c = Conv<pads = [1, 1]>(s, $w3) sum = Add(up, c) y = Conv(sum, $w4)"""
    return parse(
        f"g({given}) => ({result}) {{ {body} }}", opset, w1=(8, 4, 5), w2=(8, 4, 4), w3=(4, 4, 3), w4=(1, 4, 1)
    )


def conditioned():
    """`pitch` has two frames for each of `x`, and `speaker` has none."""
    text = """g(float[1,2,t] x, float[1,1,p] pitch, float[1,2,1] speaker) => (float[1,2,u] y, float[1,2,v] slow) {
        up = ConvTranspose<strides = [2], pads = [1, 1]>(x, $w) a = Add(up, pitch) y = Mul(a, speaker)
        slow = MaxPool<kernel_shape = [4], strides = [4]>(y) }"""
    return parse(text, 17, w=(2, 2, 4))


def signal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_the_command_writes_a_stream_that_verify_follows(tmp_path, capsys):
    source, out = str(tmp_path / "in.onnx"), str(tmp_path / "out.onnx")
    onnx.save(vocoder(), source)
    assert cli.run(["optimize", source, out, "--stream", "x=-1", "--chunk", "8", "--target", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["verification"]["status"] == "verified"
    assert report["streaming"] == {
        "input_frames": {"x": 8},
        "output_frames": {"y": 16},
        "delays": {"y": 6},
        "states": 5,
        "state_bytes": 2 * 8 + 4 * (4 * 4 + 8 * 1 + 4 * 2),
    }
    live = session(out)
    assert [(x.name, x.shape) for x in live.get_inputs()[:2]] == [("x", [1, 4, 8]), ("chunk_frames", [1])]
    assert [f"next_{x.name}" for x in live.get_inputs()[2:]] == [y.name for y in live.get_outputs()[1:]]
    assert onnxfit.verify(source, out)
    assert onnxfit.verify(out, source)


def test_verify_sees_a_stream_that_loses_its_state_or_misses_the_end():
    for victim, stand_in in (("next_state_4", "state_4"), ("next_state_1", "state_1")):
        broken = streamed(vocoder(), 4).model
        writer = next(node for node in broken.graph.node if victim in node.output)
        writer.input[0] = stand_in
        assert onnxfit.verify(vocoder(), broken).report.status == "differs"


@pytest.mark.parametrize(
    "options",
    [
        {"rename": {"x": "mel", "y": "audio"}, "stream": {"mel": 2}},
        {"input_layout": "nlc", "current_layout": "ncl", "stream": 1},
        {"batch": 2},
        {"inputs": "up"},
        {"precision": "float16"},
        {"target": "qnn", "compiler": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_goes_with_other_changes(options):
    result = streamed(vocoder(), 4, **{"verify": True, "only": None, "latency": False, **options})
    assert result.report.verification.status == "verified"
    assert result.report.placement is None or result.report.placement.node_share == 1
    assert onnxfit.verify(vocoder(), result.model)


@pytest.mark.parametrize("target", ["cpu", "qnn"])
def test_a_model_is_quantized_on_whole_signals_and_then_streamed(target):
    body = "a = Conv<pads = [1, 1]>(x, $w) r = Relu(a) y = Conv<pads = [2, 0]>(r, $v)"
    original = parse(f"g(float[1,64,t] x) => (float[1,64,u] y) {{ {body} }}", w=(64, 64, 3), v=(64, 64, 3))
    data = {"x": signal(8, 64, 200)}
    options = {"precision": "int8", "data": data, "target": target, "compiler": False, "latency": False}
    result = streamed(original, 16, **options, verify=True, only=None)
    assert result.report.verification.status == "verified"
    assert result.report.quantized.quantized_layers == 2
    assert result.report.malformed == []
    assert result.report.placement is None or result.report.placement.multiply_add_share == 1
    assert onnxfit.verify(original, result.model, data=data)


def test_a_model_of_one_fixed_length_streams_at_any():
    result = streamed(vocoder("float[1,4,20] x", "float[1,1,40] y"), 4)
    assert_streams(vocoder("float[1,4,t] x"), result, [3, 33])


def test_a_quantized_layer_stays_in_its_group():
    text = """g(float[1,2,t] x) => (float[1,2,u] y) {
        q = QuantizeLinear(x, $s, $z) d = DequantizeLinear(q, $s, $z) w = DequantizeLinear($k, $s, $z0)
        c = Conv<pads = [1, 1]>(d, w) r = QuantizeLinear(c, $s, $z) y = DequantizeLinear(r, $s, $z) }"""
    weights = np.arange(-6, 6, dtype=np.int8).reshape(2, 2, 3)
    original = parse(text, 17, s=0.0625, z=np.uint8(100), z0=np.int8(0), k=weights)
    result = streamed(original, 4)
    assert ops(result)[: ops(result).index("Conv")].count("Q") > 1
    assert result.report.malformed == []
    assert_streams(original, result, [1, 9])


def test_inputs_and_outputs_run_at_their_own_rates():
    result = streamed(conditioned(), 4, stream=2, verify=True, latency=False)
    assert result.report.verification.status == "verified"
    assert result.report.streaming.input_frames == {"x": 4, "pitch": 8}
    assert result.report.streaming.output_frames == {"y": 8, "slow": 2}
    assert result.report.streaming.delays == {"y": 1, "slow": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": 2, "chunk": 5}, "multiple of 2; use --chunk 4 or 6"),
        ({"stream": 2, "chunk": 0}, "whole number of frames"),
        ({"stream": 2, "chunk": 2**22}, "past the limit"),
        ({"chunk": 4}, "--chunk needs --stream"),
        ({"stream": "time"}, "not an axis"),
        ({"stream": 3}, "no axis 3"),
        ({"stream": {"pich": 2}}, "pitch"),
        ({"stream": {"x": 2}}, "input 'pitch' .* name it in --stream too"),
        ({"stream": 2, "memory_budget": "1MiB"}, "set by --chunk"),
        ({"stream": 2, "rename": {"speaker": "state_0"}}, "needs the name 'state_0'"),
    ],
)
def test_a_request_that_cannot_be_met_says_what_to_do(options, message):
    with pytest.raises(onnxfit.UsageError, match=message):
        onnxfit.optimize(conditioned(), verify=False, **options)


def test_a_stream_is_not_streamed_again():
    with pytest.raises(onnxfit.UsageError, match="streamed already"):
        streamed(streamed(vocoder()).model)


@pytest.mark.parametrize(
    "asked",
    [
        {"rename": {"x": "audio"}},
        {"output_type": "float16"},
        {"input_type": "float16"},
        {"input_layout": {"x": "nhwc"}, "current_layout": "nchw"},
        {"outputs": ["y"]},
        {"batch": 2},
    ],
    ids=lambda asked: next(iter(asked)),
)
def test_the_ends_of_a_stream_stay_as_its_record_says(asked):
    with pytest.raises(onnxfit.UsageError, match="along with --stream"):
        onnxfit.optimize(streamed(vocoder()).model, **asked)


def test_a_stream_is_fitted_to_another_target():
    original = vocoder("float[1,4,t] x", "float[1,1,u] y")
    assert_streams(original, onnxfit.optimize(streamed(original).model, target="cpu", opset=21), [5, 12])


def test_the_state_stays_bounded_however_long_the_signal_is():
    result = streamed(vocoder(), 4)
    live = session(result.model)
    kinds = {"tensor(int64)": np.int64, "tensor(float)": np.float32}
    states = {x.name: np.zeros(x.shape, kinds[x.type]) for x in live.get_inputs()[2:]}
    for _ in range(200):
        _, *carried = live.run(None, {"x": signal(1, 4, 4), "chunk_frames": np.array([4]), **states})
        states = dict(zip(states, carried))
    assert max(state.max() for state in states.values() if state.dtype == np.int64) <= 2
