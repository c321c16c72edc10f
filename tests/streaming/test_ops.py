"""Each kind of op streams with the least delay, or is refused with its cause."""

import numpy as np
import pytest
from support.models import ops, parse
from support.streams import assert_streams, delay, record, streamed

import onnxfit

END = 2**62
WEIGHTS = {
    "w": (2, 2, 3),
    "w1": (2, 2, 1),
    "w4": (2, 2, 4),
    "b": (2,),
    "gates": (1, 6, 2),
    "both": (2, 6, 2),
    "table": (1, 2, 200),
    "words": (5, 2),
    "window": (8,),
    "rows": (1, 2, 6),
    "silence": np.zeros((1, 2, 2), np.float32),
    "two": np.int64(2),
    "one": np.int64(1),
    "zero": np.int64(0),
    "four": 4.0,
}


def model(body, given="float[1,2,t] x", result="float[1,2,u] y"):
    """`$i1_m2` is the list [1, -2], and `$f1_2` the floats [1, 2]."""
    weights = dict(WEIGHTS, end=np.array([END]))
    for word in body.replace(",", " ").replace(")", " ").replace("(", " ").split():
        if word[:2] in ("$i", "$f") and word[2] in "m0123456789":
            numbers = [float(number) for number in word[2:].replace("m", "-").split("_")]
            weights[word[1:]] = np.array(numbers, np.int64 if word[1] == "i" else np.float32)
    return parse(f"g({given}) => ({result}) {{ {body} }}", 19, **weights)


LENGTH = "s = Shape(x) n = Gather(s, $two) n1 = Unsqueeze(n, $i0)"
STEPS = "p = Transpose<perm = [2, 0, 1]>(x)"
BACK = "q = Squeeze(h, $i1) y = Transpose<perm = [1, 2, 0]>(q)"

STREAMS = {
    "centred": ("y = Conv<pads = [1, 1]>(x, $w)", 1),
    "same": ('y = Conv<auto_pad = "SAME_UPPER">(x, $w4)', 2),
    "causal pads": ("y = Conv<pads = [4, 0], dilations = [2]>(x, $w)", 0),
    "causal Pad": ("p = Pad(x, $i0_0_2_0_0_0) y = Conv(p, $w)", 0),
    "causal Concat": ("p = Concat<axis = 2>($silence, x) y = Conv(p, $w)", 0),
    "causal Pad in another layout": (
        "t = Transpose<perm = [0, 2, 1]>(x) p = Pad(t, $i0_2_0_0_0_0) r = Transpose<perm = [0, 2, 1]>(p) y = Conv(r, $w)",
        0,
    ),
    "one Pad for all layers": (
        "p = Pad(x, $i0_0_12_0_0_0) a = Conv(p, $w, $b) r = Sigmoid(a) c = Conv<dilations = [5]>(r, $w, $b)"
        f" {LENGTH} m = Neg(n1) k = Slice(a, m, $end, $i2) y = Add(c, k)",
        0,
    ),
    "causal by a crop": ("c = Conv<pads = [2, 2]>(x, $w) r = Relu(c) y = Slice(r, $i0, $im2, $i2)", 0),
    "crop to a length": (f"{LENGTH} c = Conv<pads = [2, 2]>(x, $w) y = Slice(c, $i0, n1, $i2)", 0),
    "mirror": ('p = Pad<mode = "reflect">(x, $i0_0_1_0_0_1) y = Conv(p, $w)', 1),
    "causal mirror": ('r = Resize(x, , $f1_1_4) p = Pad<mode = "reflect">(r, $i0_0_2_0_0_0) y = Conv(p, $w)', 0),
    "branches": ("a = Conv<pads = [3, 3], dilations = [3]>(x, $w) c = Conv<pads = [1, 1]>(x, $w) y = Sum(a, c, x)", 3),
    "transposed": ("y = ConvTranspose<strides = [2], pads = [1, 1]>(x, $w4)", 1),
    "filtered upsampling": (
        'p = Pad<mode = "edge">(x, $i0_0_2_0_0_2) u = ConvTranspose<strides = [2]>(p, $w4) y = Slice(u, $i5, $im5, $i2)',
        1,
    ),
    "nearest": ("y = Resize(x, , $f1_1_3)", 0),
    "to a size": (f"{LENGTH} m = Mul(n1, $i2) z = Concat<axis = 0>($i1_2, m) y = Resize(x, , , z)", 0),
    "channel norm": (f"{STEPS} l = LayerNormalization(p, $b) y = Transpose<perm = [1, 2, 0]>(l)", 0),
    "gru": (f"{STEPS} h = GRU<hidden_size = 2>(p, $gates, $gates) {BACK}", 0),
    "running mean": (
        f"{LENGTH} m = Add(n, $one) r = Range($one, m, $one) k = Cast<to = 1>(r) c = CumSum(x, $two) y = Div(c, k)",
        0,
    ),
    "positions": (f"{LENGTH} e = Slice($table, $i0, n1, $i2) y = Add(x, e)", 0),
    "ones": ("s = Shape(x) o = ConstantOfShape<value = float[1] {1}>(s) c = Conv<pads = [1, 1]>(o, $w) y = Mul(x, c)", 1),
    "padded to whole frames": (
        f"{LENGTH} f = Cast<to = 1>(n1) d = Div(f, $four) c = Ceil(d) k = Cast<to = 7>(c) m = Mul(k, $i4) e = Sub(m, n1)"
        " z = Concat<axis = 0>($i0_0_0_0_0, e) p = Pad(x, z) y = Conv<strides = [4]>(p, $w4)",
        0,
    ),
}  # fmt: skip


@pytest.mark.parametrize(("body", "least"), STREAMS.values(), ids=STREAMS)
def test_it_gives_the_offline_frames_with_the_least_delay(body, least):
    original = model(body)
    result = streamed(original, 4)
    assert delay(result) == least
    assert_streams(original, result, [record(result)["shortest"], 4, 7, 21])


def test_frames_are_taken_from_a_waveform_by_an_stft():
    original = model("y = STFT<onesided = 1>(x, $two, $window)", "float[1,t,1] x", "float[1,u,5,2] y")
    assert_streams(original, streamed(original, 4, stream=1), [8, 9, 21])


def test_a_pad_that_crops_has_to_leave_a_frame():
    original = model("p = Constant<value_ints = [0, 0, 3, 0, 0, -2]>() y = Pad(x, p)")
    result = streamed(original, 4)
    assert record(result)["shortest"] == 3
    assert_streams(original, result, [3, 4, 9])


def test_what_stands_past_the_last_token_is_never_looked_up():
    body = "e = Gather($words, x) c = Transpose<perm = [0, 2, 1]>(e) y = Conv<pads = [1, 1]>(c, $w)"
    original = model(body, "int64[1,t] x")
    assert_streams(original, streamed(original, 4, stream=1), [1, 6])


def test_a_recurrence_over_another_axis_may_run_both_ways():
    body = 'p = Transpose<perm = [1, 0, 2]>(x) y = GRU<hidden_size = 2, direction = "bidirectional">(p, $both, $both)'
    original = model(body, "float[t,3,2] x", "float[3,2,u,2] y")
    result = streamed(original, 4, stream=0)
    assert result.report.streaming.states == 0
    assert_streams(original, result, [1, 9])


def test_an_activation_runs_on_frames_that_are_kept_anyway():
    original = model("r = LeakyRelu(x) c = Conv<pads = [1, 1]>(r, $w) y = Add(x, c)")
    result = streamed(original, 4)
    assert ops(result).count("Concat") == 1
    assert_streams(original, result, [1, 4, 9])


def test_an_activation_that_moves_zero_has_its_own_state():
    original = model("r = Sigmoid(x) c = Conv<pads = [1, 1]>(r, $w) y = Add(x, c)")
    assert_streams(original, streamed(original, 4), [1, 4, 9])


REFUSED = {
    "ReduceMean .* statistic over all time": "m = ReduceMean(x, $i2) y = Sub(x, m)",
    "Softmax .* statistic over all time": "y = Softmax<axis = 2>(x)",
    "InstanceNormalization .* statistic over all time": (
        "s = Shape(x) g = Reshape(x, $i1_1_m1) m = InstanceNormalization(g, $f1, $f0) y = Reshape(m, s)"
    ),
    "GRU .* backwards in time": f'{STEPS} h = GRU<hidden_size = 2, direction = "reverse">(p, $gates, $gates) {BACK}',
    "GRU .* state at the end": f"{STEPS} h, e = GRU<hidden_size = 2>(p, $gates, $gates) y = Add(p, e)",
    "CumSum .* backwards": "y = CumSum<reverse = 1>(x, $two)",
    "MatMul .* full attention": "k = Transpose<perm = [0, 2, 1]>(x) a = MatMul(k, x) y = MatMul(x, a)",
    "Mul .* full attention": "k = Unsqueeze(x, $i3) q = Unsqueeze(x, $i2) a = Mul(k, q) y = ReduceSum<keepdims = 0>(a, $i3)",
    "Slice .* reverses time": "y = Slice(x, $im1, $im99999999999, $i2, $im1)",
    "Slice .* counted from its end": "y = Slice(x, $im3, $end, $i2)",
    "Concat .* one after the other": "y = Concat<axis = 2>(x, x)",
    "Pad .*mode 'wrap'": 'y = Pad<mode = "wrap">(x, $i0_0_1_0_0_1)',
    "Resize .* whole factor": "k = Div($f2_2_3, $f2) y = Resize(x, , k)",
    "Resize .* 'align_corners'": 'y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , $f1_1_2)',
    "Reshape .* not in order": "y = Reshape(x, $i1_1_m1)",
    "Reshape .* length of one signal built in": "y = Reshape(x, $i1_2_6)",
    "Add .* a frame for each position": "y = Add(x, $rows)",
    "Add .* different lengths": "c = Conv<strides = [2]>(x, $w1) y = Add(x, c)",
    "Div .* length of the whole signal": f"{LENGTH} f = Cast<to = 1>(n) y = Div(x, f)",
    "RandomNormalLike .* random": "r = RandomNormalLike(x) y = Add(x, r)",
    "Thing .* cannot follow": "y = vendor.Thing(x)",
    "Conv .* padding that depends on the length": 'y = Conv<auto_pad = "SAME_UPPER", strides = [2]>(x, $w)',
}  # fmt: skip


@pytest.mark.parametrize(("cause", "body"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_names_the_node_and_the_cause(cause, body):
    with pytest.raises(onnxfit.UnmetError, match=f"--stream is not possible: .*{cause}"):
        streamed(model(body, result="float[a,c,u] y"))


def test_a_refusal_names_the_cuts_that_leave_a_part_that_streams():
    original = model("a = Conv(x, $w) m = ReduceMean(a, $i2) d = Sub(a, m) y = Conv(d, $w)")
    with pytest.raises(onnxfit.UnmetError, match=r"add --outputs a\. .* use --inputs d --stream 2$"):
        streamed(original)
    assert delay(streamed(original, outputs="a"), "a") == delay(streamed(original, inputs="d")) == 2
