import numpy as np
import onnx_ir as ir
import pytest
from support import quantized
from support.models import declined, fit, ops, parse, run

import onnxfit
from onnxfit.pipeline import advice
from onnxfit.report import Finding

MASKED = """g (float[2,5] x, bool[2,5] keep) => (float[2,5] y) {
    [mask] m = Where (keep, x, $fill)  c = Min (m, $bound)  y = Softmax (c) }"""


def masked(fill):
    return parse(MASKED, fill=fill, bound=3e38)


def test_a_fill_that_float16_cannot_hold_is_named_with_its_repair():
    (warning,) = onnxfit.partition(masked(-3.4e38), target="qnn").report.warnings
    assert (warning.node, warning.fix) == ("mask", "clamp-fills")
    assert "-3.4e+38" in warning.reason
    assert fit(masked(-3.4e38), target="qnn", enable="clamp-fills").report.placement.warnings == []


@pytest.mark.parametrize(("fill", "target"), [(-np.inf, "qnn"), (-1e4, "qnn"), (-3.4e38, "webgpu")])
def test_a_fill_that_the_device_holds_gets_no_warning(fill, target):
    assert onnxfit.partition(masked(fill), target=target).report.warnings == []


def test_a_clamped_fill_has_the_size_that_is_asked_for():
    model = parse("g (float[3] x) => (float[3] y) { y = Add (x, $c) }", c=np.float32([-1e30, 7, 1e9]))
    result = onnxfit.optimize(model, enable="clamp-fills", options={"clamp-fills": {"limit": 100}})
    assert run(result.model, {"x": np.zeros(3, np.float32)})[0].tolist() == [-100, 7, 100]


def test_no_advice_names_a_pass_that_already_ran():
    model = parse("g (uint8[2,3,4] x) => (uint8[4,3,2] y) { y = Transpose (x) }")
    assert [finding.fix for finding in onnxfit.partition(model, target="qnn").report.refused] == ["wrap-integer-ops"]
    (finding,) = fit(model, target="qnn").report.placement.refused
    assert "source model" in finding.fix


def test_no_advice_asks_to_pin_shapes_that_are_pinned():
    model = parse("g (float[4] x) => (float[1,n] y) { k = NonZero (x)  c = Cast <to = 1> (k)  y = Relu (c) }")
    assert all("pin" not in finding.fix for finding in onnxfit.partition(model, target="qnn").report.refused)


def test_a_node_that_onnxfit_made_is_reported_as_the_users_own():
    model = parse("g (float[N,2,3,4] x) => (float[N,2,3,4] y) { [mine] y = Conv (x, $w) }", w=(2, 2, 1, 1))
    result = onnxfit.optimize(model, target="qnn", input_layout="nhwc", verify=False)
    refused = result.report.placement.refused
    assert [(finding.node, finding.op) for finding in refused] == [("mine", "Conv")] * 2
    assert "now needs a Transpose" in refused[0].reason


def test_an_opset_that_the_target_lacks_is_a_warning_until_it_is_lowered():
    model = quantized.model("y = Gelu (x)")
    assert "opset 21" in onnxfit.partition(model, target="rknn").report.warnings[0].reason
    result = fit(model, target="rknn")
    assert result.model.opset_import[0].version == 19
    assert result.report.placement.warnings == result.report.placement.refused == []


@pytest.mark.parametrize("read", ["$s, $u", "$s2, $u0"])
def test_rounding_in_float_keeps_a_qdq_model_on_webgpu(read):
    model = quantized.model(f"r = Mul (x, $ten)  q = QuantizeLinear (r, $s, $u)  y = DequantizeLinear (q, {read})")
    before = onnxfit.partition(model, target="webgpu").report
    assert [finding.fix for finding in before.refused] == ["round-in-float"]
    assert before.figures == {"kernels": 2, "host_copies": 2}
    result = fit(model, target="webgpu", enable="round-in-float")
    assert not {"Q", "DQ"} & set(ops(result))
    assert result.report.placement.figures["host_copies"] == 0


def test_rounding_in_float_moves_only_halves_and_only_by_one_step():
    model = quantized.model(quantized.pair("x", "y"), (5,))
    x = np.float32([0.5, 1.5, -0.49, 400, -400]) / 32
    result = onnxfit.optimize(model, enable="round-in-float")
    assert (32 * run(result.model, {"x": x})[0]).tolist() == [1, 2, 0, 135, -120]
    assert (32 * run(model, {"x": x})[0]).tolist() == [0, 2, 0, 135, -120]


def test_rounding_in_float_declines_scales_for_each_channel():
    model = quantized.model("q = QuantizeLinear (x, $ws)  y = DequantizeLinear (q, $ws)")
    assert "whole tensor" in declined(fit(model, enable="round-in-float"), "round-in-float")


def test_a_mask_that_is_too_large_to_store_is_not_held_against_the_target():
    text = "g (float[400,400] x) => (float[400,400] y) { d = Sub ($a, $b)  m = Cast <to = 1> (d)  y = Add (x, m) }"
    result = fit(text, weights={"a": np.arange(400)[:, None], "b": np.arange(400)}, target="webgpu")
    assert "Sub" in ops(result)
    assert result.report.placement.refused == []


def test_the_users_node_is_found_behind_many_diamonds():
    diamonds = " ".join(f"l{i} = Neg (v{i})  r{i} = Abs (v{i})  v{i + 1} = Add (l{i}, r{i})" for i in range(8))
    graph = ir.from_proto(parse(f"g (float[2] x) => (float[2] v8) {{ v0 = Sin (x)  {diamonds} }}")).graph
    past = advice.Past(writers={"v8": advice.SourceNode("mine", "Gelu")})
    finding = advice._in_users_terms(Finding("made", "Sin", "it is refused"), graph[0], past)
    assert (finding.node, finding.op) == ("mine", "Gelu")


@pytest.mark.parametrize("op", ["Mul", "Div"])
def test_a_factor_that_the_device_cannot_hold_is_refused(op):
    model = parse(f"g (float[2,3] x) => (float[2,3] y) {{ [scale] y = {op} (x, $c) }}", c=1e6)
    with pytest.raises(onnxfit.UnmetError, match="'scale' would be wrong"):
        onnxfit.optimize(model, target="qnn", verify=False)
    assert fit(model, target="webgpu").report.placement.warnings == []
