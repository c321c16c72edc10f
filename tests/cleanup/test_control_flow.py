import numpy as np
import pytest
from support.models import declined, draw, fit, ops, parse, run

import onnxfit

BRANCHES = """y = If ({}) <then_branch = t () => (float[3] p) {{ p = Relu (x) }},
                            else_branch = e () => (float[3] p) {{ p = Neg (x) }}>"""


@pytest.mark.parametrize(("condition", "left"), [(True, "Relu"), (False, "Neg")])
def test_a_constant_if_is_inlined(condition, left):
    assert ops(fit(f"g (float[3] x) => (float[3] y) {{ {BRANCHES.format('$c')} }}", weights={"c": condition})) == [left]


def test_an_if_on_an_input_stays():
    assert ops(fit(f"g (bool c, float[3] x) => (float[3] y) {{ {BRANCHES.format('c')} }}")) == [
        "If",
        "Relu",
        "Neg",
    ]


def test_a_loop_stops_carrying_a_weight_which_then_folds():
    text = """g (float[2,3] x) => (float[2,3] y) {
        y, kept = Loop ($n, $go, x, $w) <body = b (int64 i, bool c, float[2,3] v, float[3,2] k) => (bool d, float[2,3] u, float[3,2] same) {
            d = Identity (c)  t = Transpose (k)  u = Add (v, t)  same = Identity (k) }> }"""
    assert ops(fit(text, weights={"n": 3, "go": True, "w": (3, 2)})) == ["Loop", "Identity", "Add"]


def test_a_carried_value_that_grows_is_not_given_its_first_shape():
    text = """g (float[2] x) => (int64[1] y) {
        z = Loop ($n, $go, x) <body = b (int64 i, bool c, float[a] v) => (bool d, float[b] u) {
            d = Identity (c)  u = Concat <axis = 0> (v, v) }>
        y = Shape (z) }"""
    assert "Shape" in ops(fit(text, weights={"n": 3, "go": True}))


OTHER_SHAPES = """g (bool c, float[n] x) => (float[m] y) {
    y = If (c) <then_branch = t () => (float[m] p) { p = Relu (x) }, else_branch = e () => (float[m] q) { q = Add (x, $w) }> }"""
# Targets without an If, and changes that are verified before any pass has run.
JOBS = [{}, {"target": "qnn"}, {"target": "webgpu"}, {"target": "rknn"}, {"opset": 18}]


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("job", JOBS, ids=str)
def test_a_branch_for_other_shapes_does_not_stop_the_model_from_loading(job, verify):
    model = parse(OTHER_SHAPES, 17, w=(5,))
    result = onnxfit.optimize(model, input_shape=[3], verify=verify, **job)
    feeds = draw(model, lengths={"n": 3})
    np.testing.assert_array_equal(run(result.model, feeds), run(model, feeds))
    assert ("the outputs agree" in result.report.verification.message) == verify


def test_an_old_opset_that_cannot_hide_such_a_branch_is_refused():
    with pytest.raises(onnxfit.UnmetError, match="change of opset would be wrong"):
        onnxfit.optimize(parse(OTHER_SHAPES, 17, w=(5,)), input_shape=[3], opset=10)


@pytest.mark.parametrize("job", [*JOBS, {"opset": 10}], ids=str)
def test_a_branch_that_pinned_shapes_rule_out_does_not_stop_verification(job):
    text = """g (float[2,t,4] x) => (float[2,4] y) {
        s = Shape (x)  t = Gather (s, $one)  c = Equal (t, $one)
        y = If (c) <then_branch = a () => (float[2,4] p) { p = Squeeze (x, $axis) },
                    else_branch = b () => (float[2,4] q) { q = ReduceSum <keepdims = 0> (x, $axis) }> }"""
    result = onnxfit.optimize(parse(text, 17, one=np.int64(1), axis=[1]), input_shape=[2, 3, 4], **job)
    assert (ops(result), result.report.verification.status) == (["ReduceSum"], "verified")


FUNCTION = """g (float[2,3] x) => (float[2,3] y) {{ t = Transpose (x)  y = {0}.Back (t) }}
    <domain: "{0}", opset_import: ["": 21]> Back (a) => (b) {{ r = Relu (a)  b = Transpose (r) }}"""


def test_transposes_cancel_across_a_local_function():
    result = fit(FUNCTION.format("local"))
    assert (ops(result), list(result.model.functions)) == (["Relu"], [])


def test_a_function_that_a_runtime_may_have_a_kernel_for_stays():
    result = onnxfit.optimize(parse(FUNCTION.format("com.microsoft")), verify=False)
    assert (ops(result), len(result.model.functions)) == (["Transpose", "Back"], 1)
    assert "kernel" in declined(result, "inline-functions")


@pytest.mark.parametrize(("starts", "state", "second"), [("x", "", "float[3,2]"), ("x, w", ", float[2] t", "float[2]")])
def test_a_loop_body_may_return_its_own_input(starts, state, second):
    text = f"""g (float[2] x, float[2] w) => (float[2] y, {second} z) {{
        y, z = Loop ($n, , {starts}) <body = b (int64 i, bool c, float[2] s{state}) => (bool d, float[2] r, float[2] s) {{
            d = Identity (c)  r = Identity (s) }}> }}"""
    (loop,) = (node for node in fit(text, weights={"n": np.int64(3)}).model.graph.node if node.op_type == "Loop")
    assert len(loop.output) == 1
