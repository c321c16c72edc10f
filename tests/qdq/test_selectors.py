import numpy as np
import pytest
from support.models import parse
from support.quantized import CONV, MATRIX, WEIGHTS, between, pair

import onnxfit
from onnxfit.qdq import Selector, SelectorManager, Switches


def loaded(body, opset=21, **weights):
    return onnxfit.load(
        parse(f"g (float[2,4,6,4] x, bool flag) => (y) {{ {body} }}", opset, **(WEIGHTS | weights))
    ).graph


def writer(graph, name):
    return next(node for node in graph.all_nodes() if node.outputs[0].name == name)


def test_a_conv_with_bias_gives_its_dqs_in_input_order():
    (group,) = SelectorManager().groups(loaded(between(CONV)))
    assert [node.outputs[0].name for node in group.nodes] == ["a", "k", "c", "p", "y_q"]


@pytest.mark.parametrize(
    "body",
    [
        between("p = Reshape (a, $flat)"),
        between("p = MaxPool <kernel_shape = [2,2]> (a)"),
        between("p = Sigmoid (a)", out="$prob, $u0"),
        between("p = Clip (a, $zero, $six)"),
        between(f"{pair('x', 'o', '$s2, $u')}  p = Add (a, o)"),
        between(f"{pair('x', 'o')}  p = Where (flag, a, o)"),
        between(f"{MATRIX}  p = MatMul (a, k)"),
        between("r = Tanh (a)  p = Relu (r)", out="$s, $u0"),
        between("p = Relu (a)", "$s, $wide"),
        between("p = Relu (a)").replace("DequantizeLinear", "com.microsoft.DequantizeLinear"),
        f"{pair('x', 'a')}  y = ArgMax (a)",
        f"{pair('x', 'a')}  {pair('x', 'o')}  y = Less (a, o)",
        f"y = If (flag) <then_branch = t () => (float[] y) {{ {between('p = Exp (a)')} }}, else_branch = e () => (float[] n) {{ n = Neg (x) }}>",
    ],
)
def test_groups_that_are_found(body):
    body = (
        body.replace("(float[] y)", "(float[] z)").replace("y = DequantizeLinear", "z = DequantizeLinear")
        if "If" in body
        else body
    )
    assert len(SelectorManager().groups(loaded(body, wide=np.uint16(9)))) == 1


@pytest.mark.parametrize(
    ("body", "reason", "repair"),
    [
        (between("p = Mul (a, a)"), "other uses", "unique-dq"),
        (between("p = Conv (a, $f)"), "float constant", "quantize-weights"),
        (between("p = Reshape (a, $flat)", out="$s2, $u"), "same constant", None),
        (between("p = Exp (a)", out="$s, $i"), "mixes int8 and uint8", "uint8-activations"),
        (between("p = Erf (a)"), "no quantized form", None),
        (f"{pair('x', 'a')}  p = Exp (a)  r = Relu (p)  {pair('r', 'y')}", "clips more", None),
        (f"{pair('x', 'a')}  p = Exp (a)  {pair('p', 'o')}  y = Add (o, p)", "in float", None),
        (f"{pair('x', 'a')}  p = Transpose (a)  y = Erf (p)", "does not go to a Q", "propagate-qdq"),
        (
            "q = QuantizeLinear (x, $s, $u)  p = Transpose (q)  y = DequantizeLinear (p, $s, $u)",
            "raw integers",
            "wrap-integer-ops",
        ),
    ],
)
def test_each_refusal_has_its_reason_and_repair_and_inspect_shows_it(body, reason, repair):
    model = parse(f"g (float[2,4,6,4] x) => (y) {{ {body} }}", **WEIGHTS)
    found = [f for f in onnxfit.inspect(model, run=False).report.quantization.ungrouped if f.node == "p"]
    assert [(reason in finding.reason, finding.fix) for finding in found] == [(True, repair)]


def test_an_absent_zero_point_is_zero():
    assert SelectorManager().groups(loaded(between("p = Transpose (a)", "$s", out="$s, $u0")))


def test_versions_views_and_switches_narrow_the_search():
    pool = between("p = MaxPool <kernel_shape = [2,2]> (a)", "$s, $i")
    assert [len(SelectorManager().groups(loaded(pool, opset))) for opset in (11, 12, 22)] == [0, 1, 1]
    graph = loaded(pool)
    assert SelectorManager().groups(graph, view=set(graph) - {writer(graph, "y_q")}) == []
    assert SelectorManager(switches=Switches(allow_int8_activations=False)).groups(graph) == []


def test_users_add_selectors_but_not_a_second_for_one_op():
    manager = SelectorManager()
    manager.register(Selector("Erf", {"Erf": ()}))
    assert len(manager.groups(loaded(between("p = Erf (a)")))) == 1
    with pytest.raises(onnxfit.UsageError, match="Conv already has"):
        manager.register(Selector("Mine", {"Conv": ()}))


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        ({"s": 0.0}, "zero"),
        ({"s": -1.0}, "negative"),
        ({"s": float("nan")}, "NaN"),
        ({"ws": np.float32([1, 2, 3])}, "3 scales"),
        ({"bs": WEIGHTS["ws"]}, "bias scale"),
    ],
)
def test_a_malformed_quantization_is_reported_and_not_fused(weights, reason):
    model = parse(f"g (float[2,4,6,4] x) => (float[2,4,6,4] y) {{ {between(CONV)} }}", **(WEIGHTS | weights))
    result = onnxfit.optimize(model, target="cpu", enable="fuse-qlinear", verify=False)
    assert any(reason in finding.reason for finding in result.report.malformed)
    assert "Conv" in [node.op_type for node in result.model.graph.node]
