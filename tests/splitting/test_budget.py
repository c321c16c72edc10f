import re
import sys

import pytest
from support import quantized
from support.models import all_nodes, fit, ops, parse
from support.random_graphs import LOCAL, assert_close, gate, random_model

import onnxfit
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


@pytest.mark.parametrize("seed", range(30))
def test_planned_splits_of_random_graphs_keep_their_outputs(seed):
    model, feeds = random_model(30_000 + seed, [*LOCAL, gate], 10, quantize=seed % 3 == 0, rows=(57, 16))
    result = onnxfit.optimize(
        model, target=["generic", "qnn"][seed % 2], memory_budget="min", max_extra_work="5000%", verify=False
    )
    assert result.report.rolled_back == []
    assert_close(model, result.model, feeds)
