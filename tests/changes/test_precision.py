"""float16 keeps in float32 what would not survive, and int32 is used only where it is proven to fit."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support.models import assert_same_outputs, declined, draw, fit, ops, parse, run

import onnxfit
from onnxfit.changes.precision import running

WEIGHTS = {
    "w": (32, 32),
    "v": (32, 32),
    "big": 1e4,
    "epsilon": 1e-12,
    "fill": float(np.finfo(np.float32).min),
    "zero": 0.0,
    "last": np.int64([-1]),
    "steps": np.float32([1, 0.1] * 16),
    "many": np.int64([1, 128]),
}


def model_of(body, inputs="float[4,32] x"):
    return parse(f"g({inputs}) => (float[a,b] y) {{ {body} }}", **WEIGHTS)


def halved(model, **options):
    result = onnxfit.optimize(model, precision="float16", **options)
    onnx.checker.check_model(result.model, full_check=True)
    for seed in range(2):
        ((want,), (got,)) = (run(each, draw(model, seed)) for each in (model, result.model))
        assert got.dtype == np.float32
        assert np.linalg.norm(got - want) <= 0.02 * np.linalg.norm(want)
    return result


def in_float32(result):
    """The ops, other than Cast, that write float32."""
    graph = onnx.shape_inference.infer_shapes(result.model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return [n.op_type for n in graph.node if n.op_type != "Cast" and types[n.output[0]] == TensorProto.FLOAT]


def test_weights_are_halved_and_the_ends_keep_their_types():
    result = halved(model_of("a = MatMul(x, $w) b = Relu(a) y = MatMul(b, $v)"))
    assert ops(result) == ["Cast", "MatMul", "Relu", "MatMul", "Cast"]
    assert {weight.name: weight.data_type for weight in result.model.graph.initializer} == dict.fromkeys(
        "wv", TensorProto.FLOAT16
    )
    assert 0 < result.report.verification.worst_error <= result.report.changes[0].error < 0.02


def test_what_overflows_stays_in_float32():
    result = halved(
        model_of("a = MatMul(x, $w) b = Mul(a, $big) c = Mul(b, b) d = Log(c) y = MatMul(d, $v)"), skip="fold-affine"
    )
    assert in_float32(result) == ["Mul", "Mul", "Log"]


def test_a_small_epsilon_still_guards():
    result = halved(model_of("a = MatMul(x, $w) s = Abs(a) e = Add(s, $epsilon) n = Div(a, e) y = MatMul(n, $v)"))
    assert {"Add", "Div"} <= set(in_float32(result))
    assert np.isfinite(run(result.model, {"x": np.zeros((4, 32), np.float32)})[0]).all()


def test_a_mask_fill_is_brought_into_range():
    body = "a = MatMul(x, $w) k = Less(x, $zero) m = Where(k, $fill, a) p = Softmax(m) y = MatMul(p, $v)"
    result = halved(model_of(body))
    assert in_float32(result) == []
    assert all(np.isfinite(onnx.numpy_helper.to_array(weight)).all() for weight in result.model.graph.initializer)


def test_the_cut_casts_the_small_tensor_after_a_long_sum():
    body = "a = MatMul(x, $w) t = Tile(a, $many) r = Relu(t) s = ReduceSum(r, $last) q = Sqrt(s) y = Mul(q, a)"
    result = halved(model_of(body))
    assert {"Tile", "Relu", "ReduceSum"} <= set(in_float32(result))


def test_positions_stay_in_float32():
    body = "f = Cast<to=1>(at) g = Mul(f, $steps) c = Cos(g) a = MatMul(x, $w) b = Mul(a, c) y = MatMul(b, $v)"
    assert in_float32(halved(model_of(body, "float[4,32] x, int64[4,1] at"))) == ["Mul", "Cos"]


def test_a_node_that_loses_too_much_is_found_by_running():
    body = "a = MatMul(x, $w) t = Tanh(a) b = Add(t, $shift) c = Sin(b) y = MatMul(c, $v)"
    result = halved(parse(f"g(float[4,32] x) => (float[4,32] y) {{ {body} }}", shift=3000.0, **WEIGHTS))
    assert {"Add", "Sin"} <= set(in_float32(result))


def test_past_the_bound_it_fails():
    body = " ".join(f"t{n + 1} = MatMul(r{n}, $w) r{n + 1} = Tanh(t{n + 1})" for n in range(12))
    with pytest.raises(onnxfit.UnmetError, match=r"changes output 'y' by .* past the bound of 0\.01%"):
        onnxfit.optimize(model_of(f"{body} y = Neg(r12)", "float[4,32] r0"), precision="float16", max_error="0.01%")


def test_the_measured_error_includes_overflow_that_the_runtime_hides():
    text = "g(float[2] x) => (float[2] y) { h = Cast<to=10>(x) e = Exp(h) l = Log(e) y = Cast<to=1>(l) }"
    feeds = {"x": np.float32([1, 20])}
    assert running.loss(onnxfit.load(parse(text)), [feeds], [{"y": feeds["x"]}]).error == np.inf


def test_the_ends_change_when_asked_and_float32_comes_back():
    model = model_of("a = MatMul(x, $w) b = Relu(a) y = MatMul(b, $v)")
    half = onnxfit.optimize(model, precision="fp16", input_type="float16", output_type="float16").model
    assert ops(half) == ["MatMul", "Relu", "MatMul"]
    inside = onnxfit.optimize(half, precision="float32")
    assert ops(inside) == ["Cast", "MatMul", "Relu", "MatMul", "Cast"]
    assert_same_outputs(half, inside.model)
    whole = onnxfit.optimize(half, precision="float32", input_type="float32", output_type="float32")
    assert ops(whole) == ["MatMul", "Relu", "MatMul"]
    assert_same_outputs(model, whole.model, step=0.1)


def test_a_loop_body_is_halved_too():
    body = """n = Constant<value_int=2>() go = Constant<value=bool {1}>() y = Loop(n, go, x) <body = b(int64 i, bool c, float[4,32] h) => (bool d, float[4,32] o) {
        d = Identity(c) a = MatMul(h, $w) o = Tanh(a) }>"""
    assert ops(halved(model_of(body))) == ["Loop", "Cast", "Identity", "MatMul", "Tanh", "Cast"]


def test_a_quantized_model_is_refused():
    with pytest.raises(onnxfit.UnmetError, match="QuantizeLinear 'q' quantizes"):
        onnxfit.optimize(model_of("q = QuantizeLinear(x, $big) y = DequantizeLinear(q, $big)"), precision="float16")


def wide_ops(result):
    graph = onnx.shape_inference.infer_shapes(result.model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return [node.op_type for node in graph.node if types[node.output[0]] == TensorProto.INT64]


LABELS = "g(float[3,5] x) => (float[3,1,2] y) { i = ArgMax<axis=1>(x) j = Mul(i, $factor) k = Mod(j, $rows) y = Gather($table, k) }"


def test_int32_is_used_where_the_range_is_proven():
    weights = {"factor": np.int64(7), "rows": np.int64(4), "table": (4, 2)}
    assert wide_ops(fit(LABELS, weights=weights, enable="int32")) == ["ArgMax"]


def test_int32_declines_what_may_not_fit():
    weights = {"factor": np.int64(2**30 + 1), "rows": np.int64(3), "table": (4, 2)}
    result = fit(LABELS, weights=weights, enable="int32")
    assert wide_ops(result) == ["ArgMax", "Mul", "Mod"]
    assert "not proven" in declined(result, "int32")


def test_int32_ends_leave_no_int64():
    text = "g(int64[2,3] ids) => (int64[2,3] y) { y = Max(ids, $low) }"
    result = onnxfit.optimize(parse(text, low=np.int64(1)), enable="int32", input_type="int32", output_type="int32")
    assert ops(result) == ["Max"]
    with pytest.raises(onnxfit.UnmetError, match="'y' cannot be proven to fit int32"):
        onnxfit.optimize(parse(text, low=np.int64(1)), output_type="int32")


def test_a_clip_keeps_all_that_float16_holds_above_a_huge_lower_bound():
    result = halved(model_of("a = MatMul(x, $w)  c = Clip(a, $fill, $big)  y = MatMul(c, $v)"), only=[])
    (clip,) = (node for node in result.model.graph.node if node.op_type == "Clip")
    (lower,) = (tensor for tensor in result.model.graph.initializer if tensor.name == clip.input[1])
    assert onnx.numpy_helper.to_array(lower) == np.finfo(np.float16).min
