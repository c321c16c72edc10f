"""Declared shapes: those that a model brings may be stale, and those that we write have to help a runtime."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.models import draw, fit, ops, parse, run, session

import onnxfit


def declared(result):
    infos = (*result.model.graph.value_info, *result.model.graph.output)
    return {v.name: [d.dim_param or d.dim_value or None for d in v.type.tensor_type.shape.dim] for v in infos}


@pytest.mark.parametrize(
    ("dims", "operand"),
    [("N,3,4", "x"), ("5,3,4", "x"), ("1,T,4", "x"), ("1,7,4", "x"), ("1,7,4", "r"), ("N,3,4", "r")],
)
def test_a_stale_shape_after_an_unknown_op_is_not_believed(dims, operand):
    model = parse(f"""g (float[{dims}] x) => (int64[3] y) <float[1,3,4] r, float[1,3,4] u> {{
        r = Relu (x)  u = com.microsoft.Trilu ({operand})  y = Shape (u) }}""")
    result = onnxfit.optimize(model, verify=False).model
    for each in (result, onnxfit.optimize(result, verify=False).model):
        feeds = draw(model)
        assert run(each, feeds)[0].tolist() == list(feeds["x"].shape)


def test_the_shape_of_an_unknown_op_is_believed_if_nothing_speaks_against_it():
    model = parse("""g (float[1,3,4] x) => (int64[3] y) <float[1,9,4] u> {
        r = Relu (x)  u = vendor.Widen (r)  y = Shape (u) }""")
    assert "Shape" not in ops(onnxfit.optimize(model, verify=False))


@pytest.mark.parametrize("stated", ["1,-1,4", "1,7,4", "8"])
def test_an_output_that_folding_shows_to_be_declared_wrongly_is_put_right(stated):
    text = f"""g (float[1,8] x) => (float[{stated}] y) {{
        s = Shape (x)  n = Gather (s, $z)  p = Concat <axis = 0> (n, $r)  y = Reshape (x, p) }}"""
    assert declared(fit(text, weights={"z": [0], "r": [-1, 4]}))["y"] == [1, 2, 4]


def test_an_input_keeps_its_shape_whatever_else_describes_it():
    model = parse("g (float[3,N] x) => (float[3,N] y, float[?,?] x) <float[1,1] x> { y = Relu (x) }")
    assert fit(model).model.graph.input == model.graph.input


@pytest.mark.parametrize("opset", [8, 9, 10])
def test_an_old_if_still_loads_once_its_branches_have_known_shapes(opset):
    text = """g (float[1,6] x, bool c) => (float[?,?] y) {
        s = Shape (x)  turned = Gather (s, $order)
        y = If (c) <then_branch = a () => (float[?,?] p) { p = Reshape (x, turned) },
                    else_branch = b () => (float[?,?] q) { q = Relu (x) }> }"""
    fit(text, opset, weights={"order": [1, 0]})


def test_an_old_if_still_loads_in_a_session_that_folds_constants():
    text = """g (float[N,6] x, bool c) => (float[?,?] y) {
        s = Shape (x)  w = Gather (s, $first)  e = Sub (w, $first)
        y = If (c) <then_branch = a () => (float[?,?] p) { p = Slice (x, $first, e, $first) },
                    else_branch = b () => (float[?,?] q) { q = Relu (x) }> }"""
    model = parse(text, 10, first=[1])
    feeds = draw(model)
    np.testing.assert_array_equal(session(fit(model).model, stock=True).run(None, feeds), run(model, feeds))


@pytest.mark.parametrize("kind", [np.int32, np.int64])
def test_a_reversal_to_the_largest_integer_is_spelled_as_inference_reads_it(kind):
    text = "g (float[N,4] x) => (float[N,?] y) { y = Slice (x, $last, $end, $last, $last) }"
    result = fit(text, weights={"last": kind([-1]), "end": kind([np.iinfo(kind).max])})
    assert onnx.shape_inference.infer_shapes(result.model).graph.output[0].type.tensor_type.shape.dim[1].dim_value == 4


def test_lengths_of_one_name_keep_it_when_they_are_broadcast():
    text = "g (float[batch,seq,4] a, float[batch,seq,4] b) => (float[?,?,4] y) { s = Add (a, b)  y = Tanh (s) }"
    assert declared(fit(text))["s"] == ["batch", "seq", 4]


def test_the_exporters_name_stays_on_a_length_that_cannot_be_proven():
    text = """g (float[seq,4] x, bool[seq] keep) => (float[?,4] y) <float[kept,4] c> {
        c = Compress <axis = 0> (x, keep)  r = Tanh (c)  y = Sin (r) }"""
    shapes = declared(fit(text))
    assert shapes["c"] == shapes["r"] == ["kept", 4]


def test_a_name_that_inference_contradicts_is_dropped():
    text = "g (float[seq,4] x) => (float[?,4] y) <float[seq,4] c> { c = Concat <axis = 0> (x, x)  y = Sin (c) }"
    assert declared(fit(text))["c"] == [None, 4]


def test_a_stock_session_still_fuses_a_residual_with_its_layer_norm(tmp_path):
    text = """g (float[batch,seq,8] x, float[batch,seq,8] extra) => (float[batch,seq,8] y) {
        e = Mul (x, extra)  m = Tanh (x)  s = Add (m, e)  y = LayerNormalization (s, $scale, $shift) }"""
    result = fit(text, weights={"scale": (8,), "shift": (8,)})
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(result.model.SerializeToString(), options)
    assert "SkipLayerNormalization" in ops(onnx.load(tmp_path / "fused.onnx"))
