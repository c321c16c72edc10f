"""What `optimize` does where the model's outputs cannot show a wrong pass."""

import numpy as np
import pytest
from support.models import ops, parse

import onnxfit
from onnxfit.pipeline import verification
from onnxfit.verifier import checking, draws, stock
from onnxfit.verifier.reference import Inputs, reference

HEAD = "g (float[1,16] x) => (float[1,16] y)"
HIDDEN = {
    "random": HEAD + "{ s = Sin (x)  a = Abs (s)  r = RandomNormalLike <scale = 1000.0> (x)  y = Add (a, r) }",
    "gate": HEAD + "{ s = Sin (x)  a = Sub (s, $far)  y = Relu (a) }",
    "no detections": "g (float[50] x) => (float[K] y) { c = Greater (x, $far)  f = Compress (x, c)  y = Sin (f) }",
    "unknown op": HEAD + "{ a = vendor.Warp (x)  y = Sin (a) }",
    "branch": HEAD
    + """{ m = ReduceMax <keepdims = 0> (x)  c = Greater (m, $far)  y = If (c) <
        then_branch = t () => (float[1,16] p) { p = Sin (x) }, else_branch = e () => (float[1,16] q) { q = Relu (x) }> }""",
}


class SinAsCos(onnxfit.NodeOptimizer):
    """Wrong."""

    name = "sin-as-cos"

    def rules(self):
        return {"Sin": lambda node, _: onnxfit.Selection.replacing(node, lambda e: e.op("Cos", node.inputs[0]))}


def with_wrong_pass(model, **options):
    registry = onnxfit.Registry()
    registry.register(SinAsCos)
    return onnxfit.optimize(model, registry=registry, **options)


@pytest.mark.parametrize("name", HIDDEN)
def test_a_wrong_pass_is_left_out_although_no_output_shows_it(name):
    result = with_wrong_pass(parse(HIDDEN[name], far=1e4))
    assert [entry.name for entry in result.report.rolled_back] == ["sin-as-cos"]
    assert "Cos" not in ops(result)


def test_merging_two_closed_gates_is_not_blamed():
    text = """g (float[50] x) => (int64[1,K] y) { c = Greater (x, $far)  a = NonZero (c)  b = NonZero (c)
        n = Neg (b)  y = Mul (a, n) }"""
    result = onnxfit.optimize(parse(text, far=1e4))
    assert (result.report.rolled_back, ops(result).count("NonZero")) == ([], 1)


def test_the_users_tolerance_replaces_the_models():
    model = parse(HEAD + "{ s = Sin (x)  m = Mul (s, $small)  y = Add (m, x) }", small=0.01)
    assert with_wrong_pass(model).report.rolled_back
    report = with_wrong_pass(model, atol=0.1).report
    assert (report.rolled_back, report.verification.status) == ([], "verified")
    with pytest.raises(onnxfit.UsageError, match="0 or more"):
        onnxfit.optimize(model, rtol=-1)


def test_a_step_can_name_shapes_that_have_to_be_tried():
    text = "g (float[1,n] x) => (float[1,m] y) { t = Slice (x, $start, $end, $axis)  s = Sin (t)  y = Concat <axis = 1> (x, s) }"
    old = onnxfit.load(parse(text, start=[1000], end=[2000], axis=[1]))
    new = onnxfit.load(parse(text.replace("Sin", "Cos"), start=[1000], end=[2000], axis=[1]))

    def checked(*shapes):
        with (
            verification.as_saved(old) as a,
            verification.as_saved(new) as b,
            reference(a, old, Inputs(shapes=shapes)) as held,
        ):
            return checking.check(held, b)

    assert checked().status == "verified"
    assert checked({"x": (1, 1500)}).status == "differs"
    report = checked({"x": (1, 2**40)})
    assert (report.status, "x=1,1099511627776" in report.unchecked[0]) == ("unverified", True)


def test_feeds_for_some_shapes_fit_the_others():
    text = """g (int64[b,s] ids, float[b,p,4] past, int64[b,t] mask) => (float[b,t,4] y) { e = Gather ($table, ids)
        all = Concat <axis = 1> (past, e)  m = Cast <to = 1> (mask)  u = Unsqueeze (m, $last)  y = Mul (all, u) }"""
    feeds = draws.feeds_for(onnxfit.load(parse(text, table=(9, 4), last=[-1])), {"ids": (3, 7), "past": (3, 5, 4)})
    assert feeds["mask"].shape == (3, 12)
    assert 0 <= feeds["ids"].min() < feeds["ids"].max() < 9


def test_a_stock_session_that_moves_is_told():
    """A stock session merges two pairs of Q and DQ in a row, and so skips the coarse rounding."""
    text = """g (float[64,64] x) => (float[64,64] y) { q = QuantizeLinear (x, $coarse, $z)  d = DequantizeLinear (q, $coarse, $z)
        t = Identity (d)  r = QuantizeLinear (t, $fine, $z)  e = DequantizeLinear (r, $fine, $z)  y = Neg (e) }"""
    weights = {"coarse": 0.5, "fine": 0.01, "z": np.uint8(128)}
    fused = parse(text, **weights)
    apart = parse(text.replace("Identity (d)", "Max (d, d)"), **weights)
    assert "stock" in " ".join(onnxfit.inspect(fused).report.warnings)
    with (
        verification.as_saved(onnxfit.load(apart)) as a,
        verification.as_saved(onnxfit.load(fused)) as b,
        reference(a, a.model, Inputs()) as held,
    ):
        assert stock.movement(held, a.runnable, a.runnable) is None
        assert "the result's does not" in stock.movement(held, a.runnable, b.runnable).message
