import json

import numpy as np
import onnx
import pytest
from support import quantized
from support.models import draw, fit, ops, parse, run
from support.random_graphs import random_model

import onnxfit
from onnxfit.pipeline.preparation import context_for
from onnxfit.rewrite.editor import Editor
from onnxfit.targets import partitioning
from onnxfit.targets.loading import load_target
from onnxfit.targets.scoping import Scoped


def placed(body, target="nnapi", dims="2,3", **weights):
    return onnxfit.partition(
        parse(f"g (float[{dims}] x) => (float[a,b] y) {{ {body} }}", **weights), target=target
    ).report


def test_a_refused_op_on_a_side_branch_costs_no_partition():
    report = placed("a = Relu (x)  e = Erf (x)  b = Neg (a)  y = Add (b, e)")
    assert ([p.nodes for p in report.partitions], report.verdict) == ([["a", "b", "y"]], "MAYBE")
    assert (report.partitions[0].inputs, report.partitions[0].input_bytes) == (["x", "e"], 48)


def test_a_refused_op_in_between_makes_two_partitions():
    report = placed("a = Relu (x)  e = Erf (a)  y = Add (a, e)")
    assert [p.nodes for p in report.partitions] == [["a"], ["y"]]
    assert [(f.node, f.reason) for f in report.refused] == [("e", "nnapi has no Erf")]


def test_trivial_partitions_stop_ops_and_dynamic_shapes(tmp_path):
    assert placed("e = Erf (x)  y = Reshape (e, $s)", s=[3, 2]).partitions == []
    (tmp_path / "t.toml").write_text('format_version = 1\nextends = "nnapi"\n[partitioning]\nstop_ops = ["Neg"]')
    assert placed("a = Relu (x)  n = Neg (a)  y = Relu (n)", tmp_path / "t.toml").refused_by_cause == {"stop op": 2}
    dynamic = placed("y = Relu (x)", dims="N,3")
    assert (dynamic.verdict, dynamic.verdict_if_static, dynamic.refused[0].fix) == (
        "NO",
        "YES",
        "pin it with --input-shape",
    )


def test_a_group_is_taken_whole_or_not_at_all():
    body = quantized.between("p = HardSigmoid (a)", "$s, $i")
    report = onnxfit.partition(quantized.model(f"{body}"), target="qnn").report
    assert report.partitions == []
    assert ("int8" in report.refused[0].reason, report.refused[0].fix) == (True, "uint8-activations")
    assert fit(quantized.model(body), target="qnn").report.placement.refused == []


def run_exported(folder, feeds):
    manifest, held = json.loads((folder / "manifest.json").read_text()), dict(feeds)
    for step in manifest["steps"]:
        onnx.checker.check_model(folder / step["file"])
        held.update(zip(step["outputs"], run(folder / step["file"], {name: held[name] for name in step["inputs"]})))
    return manifest, [held[name] for name in manifest["outputs"]]


@pytest.mark.parametrize("seed", range(24))
def test_exported_partitions_run_in_order_to_the_original_outputs(seed, tmp_path):
    model, feeds = random_model(20_000 + seed, quantize=seed % 2 == 0)
    shape = feeds["x"].shape
    onnxfit.partition(model, target=["nnapi", "qnn", "coreml", "xnnpack"][seed % 4], input_shape=shape, export=tmp_path)
    for got, want in zip(run_exported(tmp_path, feeds)[1], run(model, feeds), strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_split_model_exports_one_model_for_each_device(tmp_path):
    model = parse("g (float[1,2,12,5] x) => (float[1,3,10,3] y) { y = Conv (x, $w) }", w=(3, 2, 3, 3))
    onnxfit.partition(onnxfit.split(model, ratio="1:1", devices="gpu,../npu", everywhere=True).model, export=tmp_path)
    manifest, outputs = run_exported(tmp_path, draw(model))
    assert [(s["file"], s["device"]) for s in manifest["steps"]] == [
        ("00_gpu.onnx", "gpu"),
        ("01__npu.onnx", "../npu"),
        ("02_host.onnx", "host"),
    ]
    np.testing.assert_allclose(outputs, run(model, draw(model)), atol=1e-5)


def test_dla_folds_wide_constant_dqs_inside_partitions_and_leaves_8_bit_weights():
    model = quantized.model(quantized.between(quantized.CONV, "$s, $zero8"), zero8=np.int8(0))
    for _ in range(2):  # nothing is remembered from one model to the next
        result = fit(model, target="tensorrt-dla")
        assert (ops(result), result.report.placement.refused) == (["Q", "DQ", "DQ", "Conv", "Q", "DQ"], [])
    assert ops(fit(model, target="tensorrt")).count("DQ") == 4


def test_a_scoped_optimizer_rewrites_its_partition_and_leaves_the_rest():
    body = "a = DequantizeLinear ($k, $s)  b = DequantizeLinear ($j, $s)  p = Add (x, a)  y = vendor.Warp (p, b)"
    model = onnxfit.load(
        parse(f"g (float[2] x) => (float[2] y) {{ {body} }}", k=np.int32([1, 2]), j=np.int16([3, 4]), s=0.5)
    )
    target, editor = load_target("tensorrt-dla"), Editor(model)
    scoped = Scoped(onnxfit.Registry().get("ConstantFoldingDQ"), target.optimizers[-1], target)
    for selection in scoped.select(model.graph, context_for(model, target)):
        selection.apply(editor)
        editor.finish()
    assert [node.op_type for node in model.graph] == ["DequantizeLinear", "Add", "Warp"]
    (part,) = partitioning.place(model.graph, target).partitions
    assert [(value.name, value.const_value.numpy().tolist()) for value in part.constants] == [("a", [0.5, 1.0])]
