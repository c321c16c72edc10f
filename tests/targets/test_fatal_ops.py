"""Nodes that Qualcomm's provider claims and then drops, so that no session can be created."""

import numpy as np
import pytest
from support import quantized
from support.models import declined, fit, ops, parse

import onnxfit
from onnxfit.runtime.base import Assignment
from onnxfit.runtime.compilers import Provider

LINEAR = 'Resize <mode = "linear"> (x, "", $up)'
NEAREST = 'Resize (x, "", $up)'
TO_SPACE = "DepthToSpace <blocksize = 2> (x)"
MOVES = [NEAREST, "MaxPool <kernel_shape = [2,2]> (x)", TO_SPACE]
UNASKED = {"target": "qnn", "compiler": False}


def model(step, kind="uint8", shape="1,4,6,8", opset=21):
    text = f"""g ({kind}[{shape}] x) => (float[?,?,?,?] y) {{
        [step] m = {step}  c = Cast <to = 1> (m)  r = Relu (c)  s = Sqrt (r)  t = Tanh (s)  y = Exp (t) }}"""
    return parse(text, opset, up=np.float32([1, 1, 2, 2]), across=np.float32([1, 2, 2, 1]))


@pytest.mark.parametrize("shape", ["1,4,6,8", "4,4,4,4"], ids=["distinct", "equal"])
@pytest.mark.parametrize("kind", ["uint8", "int8"])
@pytest.mark.parametrize("step", MOVES)
def test_an_op_that_moves_plain_bytes_becomes_a_group(step, kind, shape):
    original = model(step, kind, shape)
    if (step, kind) == (TO_SPACE, "int8"):
        result = onnxfit.optimize(original, verify=False, **UNASKED)  # ONNX Runtime cannot run the original
    else:
        result = fit(original, **UNASKED)
    assert onnxfit.partition(original, **UNASKED).report.verdict == "NO"
    assert ops(result)[:3] == ["DQ", step.split()[0], "Q"]
    assert result.report.placement.warnings == []


@pytest.mark.parametrize(("step", "kind"), [(LINEAR, "uint8"), (LINEAR, "int8"), (TO_SPACE, "int32")])
def test_a_node_without_an_exact_repair_is_refused(step, kind):
    report = onnxfit.partition(model(step, kind), **UNASKED).report
    assert (report.verdict, [warning.node for warning in report.warnings]) == ("NO", ["step"])
    with pytest.raises(onnxfit.UnmetError, match=rf"'step' stops the compiler of qnn: .* {kind}.*--outputs"):
        onnxfit.optimize(model(step, kind), **UNASKED)


def test_labels_are_resized_by_gathers():
    assert ops(fit(model(NEAREST, "int32"), **UNASKED))[:2] == ["Gather", "Gather"]


def test_sampling_a_volume_in_float_is_refused():
    volume = parse("g (float[1,2,3,4,5] x, float[1,2,2,2,3] at) => (float[1,2,2,2,2] y) { y = GridSample (x, at) }")
    with pytest.raises(onnxfit.UnmetError, match=r"GridSample .* stops the compiler"):
        onnxfit.optimize(volume, verify=False, **UNASKED)


def test_a_group_of_a_refused_type_is_refused():
    sixteen_bits = quantized.model(quantized.between("p = LRN <size = 3> (a)", "$s, $wide"), wide=np.uint16(9))
    with pytest.raises(onnxfit.UnmetError, match=r"LRN .* stops the compiler of qnn: .* quantized to uint16"):
        onnxfit.optimize(sixteen_bits, **UNASKED)


def test_a_group_normalization_is_fatal_only_with_quantized_weights():
    def warnings(body):
        original = quantized.model(quantized.between(body), gain=np.uint8([1, 2, 3, 4]), real=(4,))
        return [warning.op for warning in onnxfit.partition(original, **UNASKED).report.warnings]

    norm = "p = GroupNormalization <num_groups = 2>"
    assert warnings(f"{norm} (a, $real, $real)") == []
    assert warnings(f"g = DequantizeLinear ($gain, $s, $u)  {norm} (a, g, g)") == ["GroupNormalization"]


@pytest.mark.parametrize(
    "original",
    [
        model(LINEAR, shape="N,4,6,8"),
        model('Resize <mode = "linear"> (x, "", $across)'),
        model("MaxPool <kernel_shape = [2,2], dilations = [2,2]> (x)"),
    ],
    ids=["dynamic", "channels last", "dilated"],
)
def test_a_node_that_is_refused_for_more_than_its_type_goes_to_the_cpu_as_it_is(original):
    result = fit(original, **UNASKED)
    assert "DQ" not in ops(result)
    assert result.report.placement.refused[0].node == "step"
    assert result.report.placement.warnings == []


def test_bytes_are_not_wrapped_in_an_opset_without_quantization():
    old = model(TO_SPACE, "int8", opset=9)
    with pytest.raises(onnxfit.UnmetError, match="DepthToSpace 'step' stops the compiler"):
        onnxfit.optimize(old, verify=False, **UNASKED)


def test_a_compiler_that_takes_the_model_has_the_last_word(monkeypatch):
    monkeypatch.setattr(Provider, "is_at_hand", lambda _: True)
    monkeypatch.setattr(Provider, "assign", lambda *_: Assignment(1, {"step": True}, []))
    result = onnxfit.optimize(model(LINEAR), target="qnn")
    assert result.report.placement.verdict == "YES"
    assert "only a nearest Resize" in declined(result, "wrap-integer-ops")


def test_a_profile_can_take_the_refusal_back(tmp_path):
    profile = tmp_path / "newer.toml"
    profile.write_text('format_version = 1\nextends = "qnn"\nfatal_ops = []\n')
    assert fit(model(LINEAR), target=profile, compiler=False).report.placement.verdict == "YES"
