"""The guard against int8 kernels that saturate. On a CPU with VNNI, the uint8 branch is reached by forcing it."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.models import all_nodes, declined, ops, parse, run, session
from support.quantized import CONV, MATRIX, WEIGHTS, between, model, pair

import onnxfit

DEPTH = 32
LARGE = {"w": np.full((4, DEPTH, 1, 1), 127, np.int8), "m": np.full((DEPTH, 4), -128, np.int8)}
OTHERS = {"wide": 8.0, "zw": np.int8(0), "ones": np.ones(4, np.float32), "one": 1.0}
ROW = (2, DEPTH)
IMAGE = (1, DEPTH, 3, 3)
BYTES = "q = QuantizeLinear (x, $s, $u0)  "
# Every input is 255 steps, so each output is known exactly.
LAYERS = {
    "conv": (between(CONV, "$s, $u0", "$wide, $u"), IMAGE),
    "matmul": (between(f"{MATRIX}  p = MatMul (a, k)", "$s, $u0", "$wide, $u"), ROW),
    "to float": (f"{pair('x', 'a', '$s, $u0')}  {MATRIX}  y = MatMul (a, k)", ROW),
    "MatMulInteger": (BYTES + "y = MatMulInteger (q, $m)", ROW),
    "QLinearMatMul": (BYTES + "y = QLinearMatMul (q, $s, $u0, $m, $s, $zw, $wide, $u)", ROW),
    "QLinearConv": (BYTES + "y = QLinearConv (q, $s, $u0, $w, $s, $zw, $wide, $u)", IMAGE),
    "DynamicQuantizeMatMul": ("y = com.microsoft.DynamicQuantizeMatMul (x, $m, $ones)", ROW),
    "MatMulIntegerToFloat": (BYTES + "y = com.microsoft.MatMulIntegerToFloat (q, $m, $one, $ones)", ROW),
    "QGemm": (BYTES + "y = com.microsoft.QGemm (q, $s, $u0, $m, $s, $zw)", ROW),
}
EXPECTED = {
    "conv": np.minimum(np.rint(255 * 127 * WEIGHTS["ws"] / 8) * 8, 135 * 8).reshape(4, 1, 1),
    "matmul": np.maximum(np.rint(255 * -128 * WEIGHTS["ws"] / 8) * 8, -120 * 8),
    "to float": 255 * -128 * WEIGHTS["ws"],
    "MatMulInteger": 255 * -128 * DEPTH,
    "QLinearMatMul": 0,
    "QLinearConv": 120 + 127,
    "DynamicQuantizeMatMul": 8 * -128 * DEPTH,
    "MatMulIntegerToFloat": 255 * -128 * DEPTH,
    "QGemm": 255 * -128 / 32,
}


def layer(name="conv", **weights):
    body, shape = LAYERS[name]
    return model(body, shape, **(LARGE | OTHERS | weights))


def for_cpu(original, **options):
    return onnxfit.optimize(original, **({"target": "cpu", "verify": False} | options))


def as_without_vnni(guarded):
    forced = onnx.ModelProto.FromString(guarded.SerializeToString())
    next(node for node in forced.graph.node if node.op_type == "Equal").op_type = "Greater"
    return forced


def as_run(guarded, tmp_path):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(tmp_path / "as_run.onnx")
    ort.InferenceSession(guarded.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return ops(onnx.load(options.optimized_model_filepath))


@pytest.mark.parametrize("name", LAYERS)
def test_the_largest_products_are_right_in_either_branch(name):
    guarded = for_cpu(layer(name)).model
    onnx.checker.check_model(guarded, full_check=True)
    feeds = {"x": np.full(LAYERS[name][1], 8, np.float32)}
    for each in (guarded, as_without_vnni(guarded)):
        (got,) = session(each, stock=True).run(None, feeds)
        np.testing.assert_allclose(got, np.broadcast_to(EXPECTED[name], got.shape), rtol=1e-5)


@pytest.mark.parametrize("name", ["conv", "MatMulInteger"])
def test_the_result_is_verified_and_a_second_run_keeps_it(name):
    original = layer(name)
    result = for_cpu(original, verify=True)
    assert (result.report.verification.status, result.report.rolled_back) == ("verified", [])
    assert onnxfit.verify(original, result.model)
    assert "If" in ops(result)
    assert for_cpu(result.model).model == result.model
    assert onnxfit.optimize(result.model, verify=False).model == result.model


def test_a_session_inlines_the_guards_and_fuses_each_reader_of_a_shared_weight(tmp_path):
    twice = f"{CONV}  {pair('p', 'd')}  e = Conv <strides = [3,3]> (a, k)  {pair('e', 'f')}  y = Add (d, f)"
    guarded = for_cpu(model(f"{pair('x', 'a')}  {twice}", IMAGE, **LARGE), skip="unique-dq").model
    for each in (guarded, as_without_vnni(guarded)):
        running = as_run(each, tmp_path)
        assert running.count("QLinearConv") == 2
        assert not {"If", "MatMulInteger", "Cast"} & set(running)


def test_analyses_see_the_graph_that_a_session_runs():
    guarded = for_cpu(layer()).model
    report = onnxfit.inspect(guarded, run=False).report
    assert "If" not in report.ops
    assert (report.quantization.groups, report.quantization.ungrouped) == (1, [])


@pytest.mark.parametrize("target", ["qnn", "openvino"])
def test_another_runtime_gets_no_guard(target):
    result = onnxfit.optimize(for_cpu(layer()).model, target=target, verify=False)
    assert "If" not in ops(result)
    assert not result.model.metadata_props


def test_a_memory_plan_is_guarded_inside_its_loops():
    widen = f"{pair('x', 'g', '$s, $i')}  j = DequantizeLinear ($v, $s, $zw)  e = Conv (g, j)  "
    body = widen + between(CONV, "$s, $i", "$wide, $i").replace("(x,", "(e,")
    original = model(body, (1, 1, 512, 512), v=np.full((DEPTH, 1, 1, 1), 127, np.int8), **LARGE, **OTHERS)
    guarded = onnxfit.optimize(original, memory_budget="min", verify=False).model
    assert {"Loop", "If"} <= set(ops(guarded))
    feeds = {"x": np.full((1, 1, 512, 512), 8, np.float32)}
    np.testing.assert_array_equal(session(guarded, stock=True).run(None, feeds)[0], run(original, feeds)[0])


def test_weights_in_a_data_file_are_stored_once(tmp_path):
    original = model(LAYERS["to float"][0], (2, 2048), m=np.full((2048, 4), 127, np.int8))
    onnx.save(original, tmp_path / "a.onnx", save_as_external_data=True, location="a.data")
    for_cpu(tmp_path / "a.onnx").save(tmp_path / "b.onnx")
    (data,) = tmp_path.glob("b.onnx*.data")
    assert data.stat().st_size == 2048 * 4
    (got,) = session(tmp_path / "b.onnx", stock=True).run(None, {"x": np.full((2, 2048), 8, np.float32)})
    np.testing.assert_allclose(got[0], 255 * 127 * 64 * WEIGHTS["ws"], rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "shape", "weights"),
    [
        (LAYERS["conv"][0], IMAGE, {"w": np.full((4, DEPTH, 1, 1), 64, np.int8)}),
        (LAYERS["conv"][0].replace("Conv", "Conv <group = 4>"), (1, 4, 3, 3), {"w": np.full((4, 1, 3, 3), 127, "i1")}),
        (f"{MATRIX}  y = MatMul (x, k)", ROW, LARGE),
        ("q = QuantizeLinear (x, $s, $zw)  y = MatMulInteger (q, $m)", ROW, LARGE),
    ],
    ids=["small weights", "depthwise", "float input", "int8 input"],
)
def test_what_cannot_saturate_has_no_guard(body, shape, weights):
    original = model(body, shape, **OTHERS, **weights)
    result = for_cpu(original).model
    assert "If" not in ops(result)
    feeds = {"x": np.full(shape, 8, np.float32)}
    np.testing.assert_allclose(session(result, stock=True).run(None, feeds)[0], run(original, feeds)[0], rtol=1e-2)


def test_a_probe_is_never_folded():
    text = "g (int32[1,4] x) => (int32[1,4] y) { p = MatMulInteger ($row, $m)  y = Add (x, p) }"
    result = onnxfit.optimize(parse(text, row=np.full((1, DEPTH), 255, np.uint8), **LARGE), verify=False)
    assert "MatMulInteger" in [node.op_type for node in all_nodes(result.model.graph)]
    assert "depends on the CPU" in declined(result, "fold-constants")
