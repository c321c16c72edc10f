import re
import sys

import numpy as np
import onnx
import pytest
from support import quantized
from support.models import all_nodes, assert_same_outputs, fit, ops, parse
from support.random_graphs import LOCAL, assert_close, gate, random_model

import onnxfit
from onnxfit.analysis.cost_models.onnxruntime_cpu import OnnxRuntimeCpu
from onnxfit.qdq import SelectorManager

MIB = 1 << 20
BODY = """a = Conv <pads = [1,1,1,1]> (x, $u)  r = Relu (a)  b = Conv <pads = [1,1,1,1], group = 32> (r, $v)  s = Add (r, b)"""


def network(dims="1,3,251,256", tail="y = Conv <strides = [2,2]> (s, $w)", opset=21):
    text = f"g (float[{dims}] x) => (float[n,c,h,w] y) {{ {BODY}  {tail} }}"
    return parse(text, opset, u=(32, 3, 3, 3), v=(32, 1, 3, 3), w=(2, 32, 1, 1))


@pytest.mark.parametrize("opset", [7, 9, 11, 21])
@pytest.mark.parametrize("dims", ["1,3,251,256", "N,3,251,256"])
def test_min_loops_over_bands(dims, opset):
    model = network(dims, opset=opset)
    result = onnxfit.optimize(model, memory_budget="MIN")
    report = result.report
    assert (report.verification.status, report.rolled_back, ops(result).count("Conv")) == ("verified", [], 3)
    assert report.memory_after.live_peak < report.memory_before.live_peak / 4
    assert report.after.multiply_adds - report.before.multiply_adds == sum(
        r.extra_multiply_adds for r in report.regions
    )
    assert report.after.multiply_adds <= 1.25 * report.before.multiply_adds
    assert onnxfit.optimize(result.model, verify=False).model == result.model


def test_a_transpose_of_the_input_stays_inside_the_bands():
    text = f"g (float[1,H,W,3] image) => (float[n,c,h,w] y) {{ x = Transpose <perm = [0,3,1,2]> (image)  {BODY}  y = Conv <strides = [2,2]> (s, $w) }}"
    model = parse(text, u=(32, 3, 3, 3), v=(32, 1, 3, 3), w=(2, 32, 1, 1))
    result = fit_once(model, memory_budget="min", max_shape=(1, 1024, 256, 3))
    (bands,) = (node for node in all_nodes(result.model.graph) if is_band_loop(node))
    assert (
        ops(result).count("Transpose") == [node.op_type for node in bands.attribute[0].g.node].count("Transpose") == 1
    )


def test_a_model_that_bands_cannot_lower_is_still_enclosed():
    text = "g (float[1,512,1024] x) => (float[1,1,1] y) { a = Exp (x)  b = CumSum (a, $one)  c = CumSum (b, $two)  y = ReduceMax (c) }"
    result = fit_once(parse(text, one=np.int64(1), two=np.int64(2)), memory_budget="min", max_extra_work="0.1%")
    assert (result.report.regions, ops(result).count("Loop")) == ([], 1)
    assert result.report.memory_after.session_estimate < result.report.memory_before.session_estimate
    assert "now needs Loop" in " ".join(result.report.notes)


def test_carried_bands_get_no_conv_that_only_enters_the_blocked_layout():
    deep = "  ".join(f"c{i + 1} = Conv <pads = [1,1,1,1]> (c{i}, $v)" for i in range(12))
    text = f"""g (float[1,3,H,W] x) => (float[n,c,h,w] y) {{ c0 = Conv (x, $u)  {deep}  t = ConvTranspose (c12, $s)
        joined = Concat <axis = 1> (c0, t)  d = Conv <pads = [1,1,1,1]> (joined, $e)  y = Conv (d, $w) }}"""
    model = parse(text, u=(32, 3, 1, 1), v=(32, 32, 3, 3), s=(32, 32, 1, 1), e=(32, 64, 3, 3), w=(2, 32, 1, 1))
    whole = fit_once(model, target="cpu")
    split = fit_once(model, target="cpu", memory_budget="min", max_shape=(1, 3, 512, 512))
    assert [region.form for region in split.report.regions] == ["loop-carry"]
    assert "blocked-cut" in [record.name for record in whole.report.passes if record.applied]
    assert "blocked-cut" not in [record.name for record in split.report.passes if record.applied]


def fit_once(model, **options):
    result = onnxfit.optimize(model, verify=False, **options)
    assert_same_outputs(model, result.model)
    return result


def is_band_loop(node):
    return any(entry.value == "bands" for entry in node.metadata_props)


def test_the_graph_does_not_grow_with_the_band_count():
    few, many = (onnxfit.optimize(network(), memory_budget=size * MIB, verify=False) for size in (20, 5))
    assert few.report.regions[0].bands < many.report.regions[0].bands
    assert ops(few).count("Conv") == ops(many).count("Conv")


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured through /proc")
def test_an_accepted_budget_is_kept_when_measured():
    result = onnxfit.optimize(network(), memory_budget="12 MiB")
    measured = [
        onnxfit.inspect(model, measure_memory=True).report.memory.measured for model in (result.model, network())
    ]
    assert measured[0] <= 1.1 * 12 * MIB < measured[1]


def test_a_model_that_fits_is_not_changed():
    assert onnxfit.optimize(network(), memory_budget="1GiB").model == onnxfit.optimize(network()).model


def test_a_budget_out_of_reach_names_the_lowest_and_its_tensor():
    with pytest.raises(onnxfit.UnmetError, match=r"lowest that can be reached .* set by the tensor 'y'") as caught:
        onnxfit.optimize(network(), memory_budget="10KiB", verify=False)
    lowest = int(re.search(r"\((\d+) bytes\)", str(caught.value))[1])
    assert onnxfit.optimize(network(), memory_budget=lowest, verify=False).report.regions


def test_unrolled_bands_need_a_fixed_size():
    with pytest.raises(onnxfit.UnmetError, match="--input-shape"):
        onnxfit.optimize(network("1,3,H,W"), memory_budget="1MiB", target="qnn")


def test_a_global_pool_is_accumulated_band_by_band():
    report = onnxfit.optimize(network(tail="y = GlobalAveragePool (s)"), memory_budget="min").report
    assert (report.verification.status, report.rolled_back) == ("verified", [])
    assert report.memory_after.live_peak < 4 * MIB < report.memory_before.live_peak


def test_a_target_without_loops_gets_bands_in_order_and_in_groups():
    wide = "k = DequantizeLinear ($wide, $s)  h = Conv <pads = [1,1,1,1]> (a, k)  " + quantized.pair("h", "o")
    body = quantized.between(f"{wide}  j = DequantizeLinear ($narrow, $s)  p = Conv (o, j)")
    taps = {
        "wide": quantized.WEIGHTS["w"].repeat(16, 0).repeat(3, 2).repeat(3, 3) // 8,
        "narrow": quantized.WEIGHTS["w"].repeat(16, 1) // 8,
    }
    result = fit(quantized.model(body, (1, 4, 61, 32), **taps), target="qnn", memory_budget=48 << 10)
    bands = [int(p.value) for n in all_nodes(result.model.graph) for p in n.metadata_props if p.key == "onnxfit.band"]
    assert "Loop" not in ops(result)
    assert (bands, len(set(bands)) > 1) == (sorted(bands), True)
    assert (result.report.memory_after.live_peak <= 48 << 10, result.report.placement.refused) == (True, [])
    grouped = [g for g in SelectorManager().groups(onnxfit.load(result.model).graph) if g.target.op_type == "Conv"]
    assert len(grouped) == ops(result).count("Conv")


@pytest.mark.parametrize("batch", range(3))
def test_planned_splits_of_random_graphs_keep_their_outputs(batch, monkeypatch):
    # Left to itself, the planner would not split graphs this small: a session's own overhead outweighs them.
    monkeypatch.setattr(OnnxRuntimeCpu, "banded_bytes", lambda _, bands: bands.live_peak)
    split = 0
    for seed in range(30_000 + 10 * batch, 30_010 + 10 * batch):
        model, feeds = random_model(seed, [*LOCAL, gate], 10, quantize=seed % 3 == 0, rows=(97, 16))
        options = {"target": "qnn"} if seed % 2 else {}
        result = onnxfit.optimize(model, memory_budget="min", max_extra_work="5000%", verify=False, **options)
        assert result.report.rolled_back == []
        assert_close(model, result.model, feeds)
        split += bool(result.report.regions)
        if split == 4:
            return
    pytest.fail(f"only {split} graphs were split")


def test_thin_layers_are_split():
    text = "g (float[1,3,256,256] x) => (float[n,c,h,w] y) { a = Conv <pads = [1,1,1,1]> (x, $u)  r = Relu (a)  y = Conv (r, $w) }"
    report = onnxfit.optimize(
        parse(text, u=(16, 3, 3, 3), w=(3, 16, 1, 1)), memory_budget="min", max_extra_work="100%", verify=False
    ).report
    assert report.memory_after.session_estimate < report.memory_before.session_estimate / 2


def test_more_memory_never_buys_more_work():
    least = onnxfit.optimize(network(), memory_budget="min", verify=False).report
    budgets = [round(least.memory_after.session_estimate * factor) for factor in (1.3, 2, 4, 8)]
    work = [onnxfit.optimize(network(), memory_budget=b, verify=False).report.after.multiply_adds for b in budgets]
    assert [least.after.multiply_adds, *work] == sorted([least.after.multiply_adds, *work], reverse=True)


def test_a_costly_plan_says_so():
    def notes(budget):
        return " ".join(onnxfit.optimize(network(), memory_budget=budget, verify=False).report.notes)

    assert "to the model's work" in notes("1.2MiB")
    assert "to the model's work" not in notes("20MiB")


def test_the_op_that_blocks_is_named():
    model = network(tail="whole = CumSum (s, axis)  y = GlobalMaxPool (whole)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(2), "axis"))
    with pytest.raises(onnxfit.UnmetError, match=r"takes about .* now.*CumSum 'whole' (reads|writes) whole\. Try"):
        onnxfit.optimize(model, memory_budget="1MiB", verify=False)


def test_a_share_that_looks_like_a_percentage_warns():
    with pytest.warns(UserWarning, match="1000%"):
        onnxfit.optimize(network(), memory_budget="1GiB", max_extra_work=10, verify=False)


def test_a_budget_respects_skip():
    model = quantized.model(
        quantized.between("k = DequantizeLinear ($w, $s)  p = Conv (a, k)", grid="$s, $i"), (1, 4, 64, 64)
    )

    def passes(**options):
        report = onnxfit.optimize(model, memory_budget="min", verify=False, **options).report
        return [record.name for record in report.passes if record.applied]

    assert "uint8-activations" in passes()
    assert "uint8-activations" not in passes(skip="uint8-activations")
    assert "uint8-activations" not in passes(skip=iter(["uint8-activations"]))
