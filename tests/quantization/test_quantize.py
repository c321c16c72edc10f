"""--precision int8 and int4 keep their budget on inputs that they have not seen, or refuse."""

import numpy as np
import onnx
import pytest
from support.models import ops, parse, session

import onnxfit
from onnxfit import cli
from onnxfit.errors import UnmetError, UsageError

RNG = np.random.default_rng(0)


def weight(*shape, depth):
    return (RNG.standard_normal(shape) / np.sqrt(depth)).astype(np.float32)


WEIGHTS = {
    **{name: weight(64, 64, 3, 3, depth=576) for name in "abc"},
    **{name: weight(128, 128, 5, depth=640) for name in "st"},
    "bias": weight(64, depth=100),
    "up": weight(256, 512, depth=256),
    "down": weight(512, 256, depth=512),
    "table": weight(500, 256, depth=1),
    "fields": np.float32([300] * 4 + [1] * 60).reshape(64, 1, 1),
}
CONVS = """
    [first] p = Conv<pads=[1,1,1,1]>(x, $a, $bias)
    q = Relu(p)
    [second] r = Conv<pads=[1,1,1,1]>(q, $b)
    u = Add(r, q)
    [third] y = Conv<pads=[1,1,1,1]>(u, $c, $bias)
"""
MLP = "p = MatMul(x, $up) q = Relu(p) y = MatMul(q, $down)"
IMAGE, TOKENS = (1, 64, 12, 10), (1, 64, 256)


def network(body=CONVS, shape=IMAGE, opset=17):
    inputs, outputs = ",".join(map(str, shape)), ",".join("?" * len(shape))
    return parse(f"g(float[{inputs}] x) => (float[{outputs}] y) {{ {body} }}", opset, **WEIGHTS)


def drawn(shape=IMAGE, count=8, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x": rng.uniform(-1, 1, shape).astype(np.float32)} for _ in range(count)]


def quantized(model, data=None, **options):
    options = {"target": "cpu", "precision": "int8", "latency": False} | options
    result = onnxfit.optimize(model, data=data or drawn(), **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert not result.report.rolled_back
    return result


def error(model, result, unseen, *, stock=True):
    sessions = session(model), session(result.model, stock)
    want, got = (np.concatenate([each.run(None, feeds)[0] for feeds in unseen]) for each in sessions)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def forms(result):
    return {layer: group.form for group in result.report.quantized.groups for layer in group.layers}


@pytest.mark.parametrize("target", ["cpu", "generic", "qnn", "nnapi", "xnnpack", "tensorrt"])
def test_convolutions_keep_the_default_budget_on_unseen_inputs(target):
    result = quantized(network(), target=target)
    assert result.report.quantized.quantized_layers == 3
    assert result.report.verification.status == "verified"
    assert 0 < error(network(), result, drawn(seed=1), stock=target in ("cpu", "generic")) < 0.05
    assert result.report.after.weight_bytes < 0.3 * result.report.before.weight_bytes
    if target in ("qnn", "nnapi", "tensorrt"):
        assert len(result.report.placement.partitions) == 1


def test_a_stock_session_runs_every_convolution_in_integers(tmp_path):
    from onnxfit.runtime import isolated

    isolated.write_as_run(quantized(network()).model.SerializeToString(), tmp_path / "run.onnx")
    assert [op for op in ops(onnx.load(tmp_path / "run.onnx")) if "Conv" in op] == ["QLinearConv"] * 3


def test_no_two_neighbouring_weights_can_saturate_a_kernel_without_vnni():
    arrays = map(onnx.numpy_helper.to_array, quantized(network()).model.graph.initializer)
    kernels = [array for array in arrays if array.ndim == 4]
    assert [kernel.dtype for kernel in kernels] == [np.int8] * 3
    for kernel in kernels:
        assert np.abs(kernel).max() > 64
        assert np.abs(kernel.transpose(0, 2, 3, 1).reshape(-1, 2).sum(1)).max() <= 128


def test_the_same_input_gives_the_same_bytes():
    first, second = (quantized(network(), verify=False).model.SerializeToString() for _ in range(2))
    assert first == second


def test_a_budget_that_no_layer_fits_leaves_the_float_model():
    result = quantized(network(), max_error="0.01%")
    assert "Q" not in ops(result)
    assert {group.reason for group in result.report.quantized.groups} == {"its error does not fit the budget"}


def test_an_npu_gets_16_bits_where_8_lose_too_much():
    result = quantized(network(), target="qnn", max_error="1.5%")
    assert "uint16" in forms(result).values()
    assert "float" not in forms(result).values()
    assert error(network(), result, drawn(seed=1), stock=False) < 0.015


@pytest.mark.parametrize(("body", "shape"), [(CONVS, IMAGE), (MLP, TOKENS)], ids=["convolutions", "products"])
def test_an_npu_gets_16_bit_weights_before_a_float_layer(body, shape):
    model, data = network(body, shape), drawn(shape)
    least = error(model, quantized(model, data, target="qnn", max_error="1.1%"), data, stock=False)
    result = quantized(model, data, target="qnn", max_error=least)
    assert set(forms(result).values()) == {"uint16", "uint16-int16"}
    assert ops(result).count("Q") == {CONVS: 5, MLP: 3}[body]
    assert len(result.report.placement.partitions) == 1
    assert error(model, result, drawn(shape, seed=1), stock=False) < least


@pytest.mark.parametrize(("budget", "after"), [("10%", "uint8"), ("1.2%", "float")])
def test_no_op_is_left_between_a_dq_and_a_q_of_a_type_that_the_npu_refuses(budget, after):
    model = network("[first] p = Conv(x, $a) q = LRN<size=3>(p) [second] y = Conv(q, $b)")
    result = quantized(model, target="qnn", max_error=budget, compiler=False)
    assert forms(result)["first"] != "float"
    assert forms(result)["second"] == after
    assert result.report.placement.refused == []


def test_layers_that_would_not_be_faster_stay_float():
    model = parse("g(float[1,3,32,32] x) => (float[1,4,32,32] y) { y = Conv(x, $w) }", w=(4, 3, 1, 1))
    result = quantized(model, drawn((1, 3, 32, 32)))
    assert "Q" not in ops(result)
    assert [group.reason for group in result.report.quantized.groups] == ["it would not be faster"]


def test_small_fields_of_an_output_are_judged_apart_from_large_ones():
    body = CONVS.replace("y = Conv", "z = Conv") + "w = Sigmoid(z) y = Mul(w, $fields)"
    assert [part.name for part in quantized(network(body)).report.quantized.parts] == ["y[:, 0:4]", "y[:, 4:64]"]


def test_keep_float_takes_names_and_patterns():
    assert forms(quantized(network(), keep_float="fir*")) == {"first": "float", "second": "uint8", "third": "uint8"}


@pytest.mark.parametrize(("target", "op"), [("cpu", "MatMulInteger"), ("generic", "Q")])
def test_matrix_products_take_the_form_of_the_target(target, op):
    model = network(MLP, ("batch", "length", 256))
    result = quantized(model, drawn(TOKENS), target=target)
    assert op in ops(result)
    assert error(model, result, drawn((3, 7, 256), seed=1)) < 0.05
    for shape in ((0, 5, 256), (2, 0, 256)):
        assert session(result.model, True).run(None, drawn(shape)[0])[0].shape == shape


@pytest.mark.parametrize("target", ["cpu", "generic"])
def test_int4_shrinks_a_language_model_with_a_tied_table(target):
    body = "x = Gather($table, ids) p = MatMul(x, $up) q = Relu(p) r = MatMul(q, $down) t = Transpose($table) "
    model = parse(f"g(int64[1,n] ids) => (float[1,n,500] y) {{ {body} y = MatMul(r, t) }}", 17, **WEIGHTS)
    data = [{"ids": ids} for ids in np.random.default_rng(0).integers(0, 500, (12, 1, 64))]
    result = quantized(model, data[:8], target=target, precision="int4")
    assert any(form.endswith("4") for form in forms(result).values())
    assert error(model, result, data[8:]) < 0.12
    assert result.report.after.weight_bytes < 0.3 * result.report.before.weight_bytes


def test_a_quantized_model_streams():
    body = "p = Conv<pads=[4,0]>(x, $s) q = Relu(p) y = Conv<pads=[2,2]>(q, $t)"
    result = quantized(network(body, (1, 128, "time")), drawn((1, 128, 64)), stream={"x": 2}, chunk=16)
    assert result.report.quantized.quantized_layers == 2
    assert result.report.streaming.states
    assert result.report.verification.status == "verified"


def test_a_memory_budget_is_kept_by_the_quantized_model():
    shape = (1, 64, 48, 48)
    result = quantized(network(shape=shape), drawn(shape), memory_budget="min")
    assert result.report.quantized.quantized_layers == 3
    assert error(network(shape=shape), result, drawn(shape, 2, seed=1)) < 0.05


def with_nan():
    data = drawn()
    data[3]["x"][0, 0, 0, 0] = np.nan
    return data


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs real inputs"),
        ({"data": drawn(count=3)}, "at least 8 different samples, and --data has 3"),
        ({"data": drawn(count=1) * 20}, "--data has 1"),
        ({"data": with_nan()}, "sample 4 of --data holds NaN"),
        ({"keep_float": "secnod"}, "second"),
        ({"keep_float": "first", "precision": None}, "needs --precision"),
        ({"target": "webgpu"}, "has no int8 form"),
        ({"opset": 11}, "needs opset 13"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        onnxfit.optimize(network(), **{"precision": "int8", "data": drawn()} | options)


def test_a_model_is_not_quantized_twice():
    with pytest.raises(UsageError, match="quantized already"):
        quantized(quantized(network(), verify=False).model)


@pytest.mark.parametrize(
    ("body", "precision", "message"),
    [("y = Relu(x)", "int8", "no convolution or matrix product"), (CONVS, "int4", "use int8 for convolutions")],
)
def test_a_model_with_nothing_to_quantize_is_refused(body, precision, message):
    with pytest.raises(UnmetError, match=message):
        quantized(network(body), precision=precision)


def test_the_command_reports_and_verify_follows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "in.onnx")
    np.savez("data.npz", x=np.concatenate([feeds["x"] for feeds in drawn()]))
    flags = ["--data", "data.npz", "--precision", "INT8", "--keep-float", "first", "--report", "page.html"]
    assert cli.run(["optimize", "in.onnx", "out.onnx", *flags]) == 0
    assert "2 of 3 layers went to int8" in " ".join(capsys.readouterr().out.split())
    page = (tmp_path / "page.html").read_text()
    assert page.count('<circle class="integer"') == 2
    assert "--keep-float names it" in page
    assert cli.run(["verify", "in.onnx", "out.onnx", "--data", "data.npz"]) == 0
