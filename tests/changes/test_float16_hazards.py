"""What float16 cannot hold at real sizes and ranges stays in float32, although no drawn input shows the harm."""

import numpy as np
import onnx
import pytest
from support.models import draw, ops, parse, run

import onnxfit
from onnxfit import observing
from onnxfit.changes.precision import growth, halving, hazards, probing
from onnxfit.changes.precision.hazards import Hazard, Magnitudes
from onnxfit.verifier import ranges

WEIGHTS = {
    "w": np.random.default_rng(1).uniform(-0.5, 0.5, (8, 8)).astype(np.float32),
    "k": (2, 2, 1, 1),
    "taps": np.ones((8, 1, 3), np.float32),
    "table": (3000, 8),
    "rows": np.int64([1]),
    "one": np.int64(1),
    "many": np.int64(4096),
    "two": 2.0,
    "zero": 0.0,
    "unit": 1.0,
    "fill": -1e9,
}


def loaded(inputs, body):
    model = parse(f"g({inputs}) => (float y) {{ {body} }}", **WEIGHTS)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model, observing.copy_of(onnxfit.load(model))


def kept(inputs, body, *, extremes=False):
    """The hazard of each node that stays in float32, by its output."""
    proto, editor = loaded(inputs, body)
    model = editor.model
    samples = [draw(proto)]
    others = ranges.extremes(model.graph, samples) if extremes else []
    seen = (Magnitudes.over(probing.magnitudes(model, feeds)) for feeds in (samples, others))
    return {node.outputs[0].name: why for node, why in hazards.find(model.graph, *seen, clamp_masks=True).items()}


@pytest.mark.parametrize(
    ("body", "degree"),
    [
        ("y = ReduceSum(x, $rows)", 1),
        ("y = ReduceMean(x, $rows)", 0),
        ("y = ReduceL2(x, $rows)", 0.5),
        ("s = CumSum(x, $one) y = Pow(s, $two)", 2),
        ("s = CumSum(x, $one) y = Tanh(s)", 0),
        ("y = MatMul(x, $w)", 0),
        ('y = Einsum<equation="bti,btj->bij">(x, x)', 1),
        ("s = ReduceSum(x, $rows) d = Shape(x) n = Gather(d, $one) f = Cast<to=1>(n) y = Div(s, f)", 0),
        ("t = Transpose<perm=[0,2,1]>(x) p = Softmax(t) y = MatMul(p, x)", 0),
        ("p = Softmax(x) t = Transpose<perm=[0,2,1]>(p) y = MatMul(t, x)", 1),
    ],
)
def test_the_degree_of_growth_with_a_dynamic_length(body, degree):
    graph = loaded("float[1,T,8] x", body)[1].model.graph
    assert growth.of(graph).degree(graph.outputs[0]) == degree


LINEAR_ATTENTION = """a = MatMul(x, $w) k = Relu(a) t = Transpose<perm=[0,2,1]>(k) kv = MatMul(t, x) n = MatMul(k, kv)
    s = ReduceSum(k, $rows) e = Add(s, $unit) r = Div(n, e) y = MatMul(r, $w)"""


def test_a_sum_over_a_dynamic_axis_stays_until_it_is_divided():
    assert set(kept("float[1,T,8] x", LINEAR_ATTENTION)) == {"kv", "n", "s", "e", "r"}
    assert kept("float[1,5,8] x", LINEAR_ATTENTION) == {}


def test_attention_over_a_dynamic_length_is_halved():
    body = "t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)"
    assert kept("float[1,T,8] x", body) == {}


@pytest.mark.parametrize(
    ("size", "found"), [("h,w", {"p": Hazard.LONG_SUM}), ("64,64", {"p": Hazard.LONG_SUM}), ("7,7", {})]
)
def test_a_mean_of_many_pixels_stays(size, found):
    assert kept(f"float[1,2,{size}] x", "c = Conv(x, $k) p = GlobalAveragePool(c) y = Mul(c, p)") == found


def test_a_summed_phase_keeps_the_layers_before_it():
    body = "a = MatMul(x, $w) p = Sigmoid(a) c = CumSum(p, $one) s = Sin(c) y = MatMul(s, $w)"
    assert set(kept("float[1,T,8] x", body)) == {"a", "p", "c", "s"}


def test_the_angle_of_an_input_stays_and_that_of_a_layer_does_not():
    assert set(kept("float[1,8] x", "a = Mul(x, $two) s = Cos(a) y = MatMul(s, $w)")) == {"a", "s"}
    assert kept("float[1,8] x", "a = MatMul(x, $w) s = Sin(a) y = MatMul(s, $w)") == {}


def test_coordinates_and_ids_stay():
    warp = "c = Conv(x, $k) f = Transpose<perm=[0,2,3,1]>(c) g = Add(f, base) o = GridSample(c, g) y = Conv(o, $k)"
    assert kept("float[1,2,3,4] x, float[1,3,4,2] base", warp) == dict.fromkeys("fgo", Hazard.ADDRESS)
    lookup = "a = Abs(x) i = Cast<to=7>(a) e = Gather($table, i) y = MatMul(e, $w)"
    assert kept("float[4] x", lookup) == dict.fromkeys("ai", Hazard.ADDRESS)


def test_a_branch_that_no_trial_took_stays():
    body = """n = Size(x) c = Greater(n, $many) y = If(c) <then_branch = t() => (float[1,T,8] p) { p = MatMul(x, $w) },
        else_branch = e() => (float[1,T,8] q) { q = MatMul(x, $w) }>"""
    assert kept("float[1,T,8] x", body) == {"p": Hazard.UNTRIED}


def test_what_a_loop_adds_up_stays():
    body = """n = Size(x) y = Loop(n, "", x) <body = b(int64 i, bool c, float[1,T,8] h) => (bool d, float[1,T,8] o) {
        d = Identity(c) a = MatMul(x, $w) o = Add(h, a) }>"""
    assert set(kept("float[1,T,8] x", body)) == {"o", "y"}


def test_without_data_pixels_and_loud_sound_are_allowed_for():
    squares = ("float[1,2,3,4] x", "c = Conv(x, $k) q = Mul(c, c) y = Sqrt(q)")
    assert kept(*squares) == {}
    assert kept(*squares, extremes=True) == dict.fromkeys("qy", Hazard.EXTREMES)
    assert set(kept("float[1,1,16] x", "c = Conv(x, $taps) y = Tanh(c)", extremes=True)) == {"c", "y"}


def test_a_mask_that_the_caller_fills_stays():
    body = "s = MatMul(x, $w) m = Add(s, bias) p = Softmax(m) y = MatMul(p, $w)"
    assert kept("float[4,8] x, float[8] bias", body) == dict.fromkeys("mp", Hazard.MASK)


def test_a_huge_scale_is_no_mask():
    assert set(kept("float[4,8] x", "s = MatMul(x, $w) m = Mul(s, $fill) y = Softmax(m)")) == {"m", "y"}


def test_a_late_sample_counts_as_much_as_the_first():
    _, editor = loaded("float[4,8] x", "a = MatMul(x, $w) q = Mul(a, a) r = Sqrt(q) y = MatMul(r, $w)")
    samples = [{"x": np.full((4, 8), size, np.float32)} for size in (*[1] * 9, 5000)]
    halved = halving.halve(editor, samples, 0.05)
    assert halved.kept[Hazard.OVERFLOW] >= 2
    assert 0 < halved.loss.error < 0.01


MASKED = """g(float[4,8] x, float[1,8] keep) => (float[4,8] y) {
    off = Sub($unit, keep) bias = Mul(off, $fill) s = MatMul(x, $w) t = Add(s, bias) y = Softmax(t) }"""


@pytest.mark.parametrize(("target", "largest"), [("qnn", 30_000), ("rknn", 30_000), ("webgpu", 1e9)])
def test_a_device_that_computes_in_float16_gets_a_fill_that_it_holds(target, largest):
    model = parse(MASKED, 17, **WEIGHTS)
    result = onnxfit.optimize(model, target=target)
    assert result.report.verification.status == "verified"
    assert max(np.abs(onnx.numpy_helper.to_array(w)).max() for w in result.model.graph.initializer) == largest
    feeds = {**draw(model), "keep": np.float32([[1, 0, 1, 1, 0, 0, 1, 0]])}
    np.testing.assert_allclose(run(result.model, feeds)[0], run(model, feeds)[0], atol=1e-6)


def test_a_query_from_which_all_is_hidden_keeps_its_result():
    model = parse(MASKED.replace("float[1,8] keep", "float[4,8] keep"), 17, **WEIGHTS)
    result = onnxfit.optimize(model, target="qnn", verify=False)
    feeds = {**draw(model), "keep": np.tri(4, 8, -1, np.float32)}
    np.testing.assert_allclose(run(result.model, feeds)[0], run(model, feeds)[0], atol=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, $fill)",
        "s = MatMul(x, $w) m = Mul(s, $fill) y = Softmax(m)",
        "e = Equal(x, $fill) m = Where(e, $zero, x) y = Softmax(m)",
    ],
)
def test_a_huge_number_that_is_no_fill_is_not_clamped(body):
    result = onnxfit.optimize(
        parse(f"g(float[4,8] x) => (float[4,8] y) {{ {body} }}", **WEIGHTS), only="clamp-masks", verify=False
    )
    assert -1e9 in [onnx.numpy_helper.to_array(w).min() for w in result.model.graph.initializer]


def narrowed(body, number):
    model = parse(f"g(double[4,8] x) => (double[4,8] y) {{ {body} }}", w=np.float64(WEIGHTS["w"]), c=np.array(number))
    return model, onnxfit.optimize(model, precision="float32")


def test_float64_goes_to_float32_between_the_ends():
    model, result = narrowed("s = MatMul(x, $w) k = Less(s, x) m = Where(k, $c, s) y = Softmax(m)", -1e300)
    assert ops(result) == ["Cast", "MatMul", "Less", "Where", "Softmax", "Cast"]
    assert {weight.data_type for weight in result.model.graph.initializer} == {onnx.TensorProto.FLOAT}
    np.testing.assert_allclose(run(result.model, draw(model))[0], run(model, draw(model))[0], atol=1e-6)
    assert result.report.verification.status == onnxfit.verify(model, result.model).report.status == "verified"


@pytest.mark.parametrize("number", [1e300, 1e-300])
def test_a_constant_that_float32_cannot_hold_is_refused(number):
    with pytest.raises(onnxfit.UnmetError, match="float32 does not hold"):
        narrowed("y = Mul(x, $c)", number)


def test_digits_that_float32_loses_are_refused():
    with pytest.raises(onnxfit.UnmetError, match="nothing was written"):
        narrowed("a = Add(x, $c) y = Sub(a, $c)", 1e9)
