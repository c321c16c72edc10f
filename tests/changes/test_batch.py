"""Each sample of a new batch gets what it got alone."""

import numpy as np
import onnx
import pytest
from support.models import draw, ops, parse, run

import onnxfit
from onnxfit.changes.batch.following import Follower


def ints(*numbers):
    return np.array(numbers, np.int64)


WEIGHTS = {
    "w": (4, 3, 1, 1),
    "m": (4, 4),
    "mask": (4, 4, 4),
    "token": (1, 1, 4),
    "table": (1, 4, 4),
    "lstm_w": (1, 8, 4),
    "lstm_r": (1, 8, 2),
    "flat": ints(1, -1),
    "grid": ints(1, 2, 2, 2, 2, 4),
    "windows": ints(4, 4, 4),
    "tokens": ints(1, 16, 4),
    "heads": ints(3, 2, 2),
    "merged": ints(3, 4),
    "sizes": ints(1, 3, 7, 9),
    "zero": ints(0),
    "starts": ints(0, 1),
    "ends": ints(1, 3),
    "wide": ints(1, 3, 4),
    "points": np.array([[[0, 2], [0, 0]]], np.int64),
    "first": np.int64(0),
}

MODELS = {
    "classifier": "g(float[1,3,4,5] x) => (float[1,80] y) { c = Conv(x, $w) y = Reshape(c, $flat) }",
    "equal lengths": "g(float[1,3,3,3] x) => (float[1,36] y) { c = Conv(x, $w) y = Flatten(c) }",
    "windows with a mask": """g(float[1,4,4,4] x) => (float[1,16,4] y) {
        a = Reshape(x, $grid) b = Transpose<perm=[0,1,3,2,4,5]>(a) c = Reshape(b, $windows)
        t = Transpose<perm=[0,2,1]>(c) s = MatMul(c, t) k = Add(s, $mask) p = Softmax(k) o = MatMul(p, c) y = Reshape(o, $tokens) }""",
    "class token": "g(float[1,3,4] x) => (float[1,4,4] y) { c = Concat<axis=1>($token, x) y = Add(c, $table) }",
    "sequence first": """g(float[1,3,4] x) => (float[3,4] y) {
        t = Transpose<perm=[1,0,2]>(x) h = Reshape(t, $heads) s = Softmax(h) r = Reshape(s, $merged) y = MatMul(r, $m) }""",
    "resize by sizes": 'g(float[1,3,4,5] x) => (float[1,3,7,9] y) { y = Resize<mode="linear">(x, , , $sizes) }',
    "slice of every axis": "g(float[1,4] x) => (float[1,2] y) { y = Slice(x, $starts, $ends) }",
    "expand": "g(float[1,1,4] x) => (float[1,3,4] y) { y = Expand(x, $wide) }",
    "squeezed batch": "g(float[1,3,4] x) => (float[1,3,4] y) { s = Squeeze(x, $zero) p = Softmax<axis=0>(s) y = Unsqueeze(p, $zero) }",
    "indexed batch": "g(float[1,3,4] x) => (float[3,4] y) { s = Gather(x, $first) y = MatMul(s, $m) }",
    "mean over the batch": "g(float[1,3,4] x) => (float[1,3,4] y) { a = ReduceMean(x, $zero) y = Add(x, a) }",
    "pair stacked on the batch": "g(float[1,3,2,2] a, float[1,3,2,2] b) => (float[2,4,2,2] y) { c = Concat<axis=0>(a, b) y = Conv(c, $w) }",
    "constant points": "g(float[1,3] x) => (float[1,2] y) { y = GatherND(x, $points) }",
    "shape as data": "g(float[1,3] x) => (float[1,3] y) { n = Size(x) f = Cast<to=1>(n) y = Div(x, f) }",
}  # fmt: skip


def assert_each_sample_alone(model, result, count=3, axis=0):
    onnx.checker.check_model(result.model, full_check=True)
    samples = [draw(model, seed, {"h": 4}) for seed in range(count)]
    feeds = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
    for got, *alone in zip(run(result.model, feeds), *(run(model, sample) for sample in samples)):
        np.testing.assert_allclose(got, np.concatenate(list(map(np.atleast_1d, alone)), axis), atol=1e-5)


@pytest.mark.parametrize("size", [3, "n"])
@pytest.mark.parametrize("name", MODELS)
def test_each_sample_gets_what_it_got_alone(name, size):
    model = parse(MODELS[name], **WEIGHTS)
    result = onnxfit.optimize(model, batch=size, verify=False)
    assert "Loop" not in ops(result)
    assert_each_sample_alone(model, result)


@pytest.mark.parametrize("size", [3, "n"])
def test_an_op_that_takes_one_sample_runs_in_a_loop(size):
    model = parse("g(float[1,3,4] x) => (float[1,3,4] y, float top) { top = ReduceMax<keepdims=0>(x) y = Div(x, top) }")
    result = onnxfit.optimize(model, batch=size)
    assert result.report.verification.status == "verified"
    assert "ReduceMax 'top'" in " ".join(result.report.notes)
    assert_each_sample_alone(model, result)


def test_a_branch_is_taken_for_each_sample():
    model = parse("""g(float[1,1] x) => (float[1,1] y) { z = Constant<value_float=0.2>() c = Greater(x, z)
        y = If(c) <then_branch = a() => (float[1,1] p) { p = Neg(x) }, else_branch = b() => (float[1,1] q) { q = Exp(x) }> }""")
    assert_each_sample_alone(model, onnxfit.optimize(model, batch="n"))


def test_an_output_keeps_a_batch_axis_of_its_own():
    text = """g(float[1,3,4] x) => (float[3,1,1,2] y) { t = Transpose<perm=[1,0,2]>(x) y = LSTM<hidden_size=2>(t, $lstm_w, $lstm_r) }"""
    model = parse(text, **WEIGHTS)
    result = onnxfit.optimize(model, batch=3)
    assert result.report.verification.status == "verified"
    assert_each_sample_alone(model, result, axis=2)


def test_other_lengths_may_be_dynamic():
    model = parse("g(float[1,3,h,5] x) => (float[1,n] y) { c = Conv(x, $w) y = Reshape(c, $flat) }", **WEIGHTS)
    assert_each_sample_alone(model, onnxfit.optimize(model, batch="b"))


def test_a_model_exported_with_several_samples():
    text = "g(float[2,3,4] x) => (float[2,16] y) { c = Concat<axis=1>($token, x) y = Reshape(c, $flat) }"
    token = np.arange(4, dtype=np.float32).reshape(1, 1, 4)
    result = onnxfit.optimize(parse(text, token=token.repeat(2, 0), flat=ints(2, 16)), batch=3)
    assert result.report.verification.status == "verified"
    assert_each_sample_alone(parse(text.replace("[2,", "[1,"), token=token, flat=ints(1, 16)), result)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g(float[2,3] x) => (float[2,3] y) { y = Softmax<axis=0>(x) }", "Softmax 'y' mixes the samples"),
        ("g(float[4,4] x) => (float[4,4] y) { y = Add(x, $m) }", "Add 'y' reads 'm', which may differ"),
        ("g(float[1,3] x) => (int64[2,n] y) { y = NonZero(x) }", "NonZero 'y' gives a shape that may differ"),
    ],
)
def test_a_refusal_names_the_node(text, cause):
    with pytest.raises(onnxfit.UnmetError, match=cause):
        onnxfit.optimize(parse(text, **WEIGHTS), batch=3)


def test_a_dynamic_batch_is_pinned_in_every_input():
    model = parse("g(float[b,3] x, float[2,b,3] state) => (float[2,b,3] y) { y = Add(x, state) }")
    graph = onnxfit.optimize(model, batch=5).model.graph
    shapes = [[d.dim_value for d in value.type.tensor_type.shape.dim] for value in (*graph.input, *graph.output)]
    assert shapes == [[5, 3], [2, 5, 3], [2, 5, 3]]


def input_shapes(result):
    return [[d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in result.model.graph.input]


HOLD_A_BATCH = {
    "reshape": "g(float[N,4,4,4] x) => (float[N,16,4] y) { y = Reshape(x, $tokens) }",
    "reshape that takes any batch": "g(float[N,3,4] x) => (float[N,12] y) { f = Reshape(x, $flat) y = Softmax(f) }",
    "class token": "g(float[N,3,4] x) => (float[N,4,4] y) { y = Concat<axis=1>($token, x) }",
    "resize": "g(float[N,3,4,5] x) => (float[N,3,7,9] y) { y = Resize(x, , , $sizes) }",
    "squeeze": "g(float[N,3,4] x) => (float[N,3,4] y) { s = Squeeze(x, $zero) y = Unsqueeze(s, $zero) }",
    "first sample": "g(float[N,3,4] x) => (float[N,3,4] y) { s = Gather(x, $first) y = Unsqueeze(s, $zero) }",
}


@pytest.mark.parametrize("size", [3, "n"])
@pytest.mark.parametrize("name", HOLD_A_BATCH)
def test_a_declared_batch_is_not_trusted_against_the_constants(name, size):
    result = onnxfit.optimize(parse(HOLD_A_BATCH[name], **WEIGHTS), batch=size, verify=False)
    assert_each_sample_alone(parse(HOLD_A_BATCH[name].replace("[N", "[1"), **WEIGHTS), result)


def test_a_batch_that_is_folded_away_and_restored_is_only_renamed():
    text = "g(float[N,3] x) => (float[N,3] y) { f = Reshape(x, $flat) p = Softmax(f) s = Shape(x) y = Reshape(p, s) }"
    result = onnxfit.optimize(parse(text, **WEIGHTS), batch="b", verify=False)
    assert result.report.changes == [onnxfit.Change("batch", "the dynamic batch is now b")]


@pytest.mark.parametrize(
    ("inputs", "body", "pinned"),
    [
        ("float[batch,seq] x, float[seq] p", "y = Add(x, p)", [[5, "seq"], ["seq"]]),
        ("float[a,b] x, float[c] p", "y = Add(x, p)", [[5, "b"], ["c"]]),
        ("float[a,b] x, float[c,d] p", "y = Add(x, p)", [[5, "b"], [5, "d"]]),
        ("float[a,4] x, float[boxes,4] p", "y = Gemm<transB=1>(x, p)", [[5, 4], ["boxes", 4]]),
        ("float[seq,batch] x", "y = Relu(x)", [["seq", 5]]),
        ("float[a,b,4] x", "h = LSTM<hidden_size=2>(x, $lstm_w, $lstm_r) y = Flatten(h)", [["a", 5, 4]]),
    ],
)
def test_only_the_batch_is_pinned(inputs, body, pinned):
    model = parse(f"g({inputs}) => (float[?,?] y) {{ {body} }}", **WEIGHTS)
    assert input_shapes(onnxfit.optimize(model, batch=5, verify=False)) == pinned


def test_data_for_one_sample_serves_the_batch():
    model = parse(MODELS["classifier"], **WEIGHTS)
    report = onnxfit.optimize(model, batch=3, data=draw(model)).report
    assert report.verification.status == "verified"
    assert report.changes == [onnxfit.Change("batch", "from 1 to 3")]


@pytest.mark.parametrize("with_data", [False, True])
def test_mixed_samples_are_seen(monkeypatch, with_data):
    def carry_blindly(follower, node):
        follower._hold(node.outputs[0], node.outputs[0], follower.held[node.inputs[0]].place)

    monkeypatch.setattr(Follower, "_follow", carry_blindly)
    model = parse("g(float[1,3] x) => (float[1,3] y) { a = ReduceMean(x) y = Add(x, a) }")
    with pytest.raises(onnxfit.UnmetError, match="change of batch would be wrong"):
        onnxfit.optimize(model, batch=3, data=draw(model) if with_data else None)


def test_random_indices_into_the_batch_stay_random():
    text = """g(float[1,3] x) => (float[1] y) {
        r = RandomUniform<shape=[1,2]>() i = Cast<to=7>(r) y = GatherND(x, i) }"""
    assert "RandomUniform" in ops(onnxfit.optimize(parse(text), batch=2, verify=False, only=[]))


@pytest.mark.parametrize("size", [3, "n"])
@pytest.mark.parametrize("opset", [7, 9, 10])
def test_a_loop_of_an_old_opset_carries_a_state(opset, size):
    text = "g(float[1,3,4] x) => (float[1,3,4] y, float top) { top = ReduceMax<keepdims=0>(x) y = Div(x, top) }"
    model = parse(text, opset)
    result = onnxfit.optimize(model, batch=size)
    assert result.report.verification.status == "verified"
    assert_each_sample_alone(model, result)


@pytest.mark.parametrize("size", [3, "n"])
def test_a_constant_is_repeated_in_an_opset_without_expand(size):
    model = parse("g(float[1,3] x) => (float[1,5] y) { y = Concat<axis=1>(x, $token) }", 7, token=(1, 2))
    assert_each_sample_alone(model, onnxfit.optimize(model, batch=size))
