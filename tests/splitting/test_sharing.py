"""Which regions devices share, and what goes between them."""

import json
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import attention, quantized, random_graphs
from support.models import assert_same_outputs, ops, parse

import onnxfit
from onnxfit.splitting import sharing


def split(model, **options):
    result = onnxfit.split(model, **{"ratio": "1:1", "devices": "a,b", "verify": False} | options)
    assert result.report.rolled_back == []
    onnx.checker.check_model(result.model, full_check=True)
    assert_same_outputs(model, result.model)
    return result


def on_host(result):
    tagged = (node for node in result.model.graph.node if all(p.key != "onnxfit.device" for p in node.metadata_props))
    return [node.op_type for node in tagged]


def convs(count, shape, stride=1):
    names = ["x", *(f"t{index}" for index in range(1, count)), "y"]
    layers = (f"c{b} = Conv<pads=[1,1,1,1]>({a}, $w{b}) {b} = Tanh(c{b})" for a, b in pairwise(names))
    body = " ".join(layers).replace("Conv<pads=[1,1,1,1]>(t2", f"Conv<pads=[1,1,1,1], strides=[{stride},1]>(t2")
    random = np.random.default_rng(0)
    size = (shape[1], shape[1], 3, 3)
    weights = {f"w{name}": (random.standard_normal(size) / (3 * shape[1] ** 0.5)).astype("f") for name in names}
    return quantized.model(body, shape, **weights)


def test_a_thin_model_is_left_alone_unless_that_is_overruled():
    model = convs(2, (1, 4, 12, 12))
    result = split(model)
    assert (result.report.regions, ops(result)) == ([], ops(model))
    assert "--everywhere" in " ".join(result.report.notes)
    for options in ({"everywhere": True}, {"devices": None}):
        assert ops(split(model, **options)).count("Conv") == 4


def test_only_the_heavy_part_is_shared():
    body = "c = Conv<pads=[1,1,1,1]>(x, $big) p = MaxPool<kernel_shape=[8,8], strides=[8,8]>(c) s = Softmax<axis=2>(p) y = Conv(s, $small)"
    result = split(quantized.model(body, (1, 32, 64, 64), big=(32, 32, 3, 3), small=(2, 32, 1, 1)))
    assert on_host(result) == ["Concat", "Softmax", "Conv"]


@pytest.mark.parametrize(("ratio", "devices"), [("1:1", "a,b"), ("1:2:1", "a,b,c")])
@pytest.mark.parametrize("shape", [(1, 48, 32, 96), (2, 40, 40, 40)], ids=["distinct", "equal"])
def test_between_regions_the_devices_trade_only_halos(shape, ratio, devices, tmp_path):
    result = split(convs(6, shape, stride=2), ratio=ratio, devices=devices)
    assert len(result.report.regions) > 1
    assert on_host(result) == ["Concat"]
    assert ops(onnxfit.optimize(result.model, verify=False)) == ops(result)
    onnxfit.partition(result.model, export=tmp_path)
    steps = json.loads((tmp_path / "manifest.json").read_text())["steps"]
    names = devices.split(",")
    assert [step["device"] for step in steps] == [*names * len(result.report.regions), "host"]
    first, second = steps[0], onnx.load(tmp_path / steps[len(names) + 1]["file"])
    crossing = [value for value in second.graph.input if value.name in first["outputs"]]
    assert 0 < sum(value.type.tensor_type.shape.dim[2].dim_value for value in crossing) <= 6


@pytest.mark.parametrize(("batch", "tokens"), [(1, 10), (4, 4)])
def test_attention_is_shared_by_its_queries_in_every_block(batch, tokens):
    block = attention.self_attention(heads=4)
    second = onnx.compose.add_prefix(block, "next_")
    model = onnx.compose.merge_models(block, second, [("y", "next_x")])
    result = onnxfit.split(model, ratio="1:1", devices="a,b", everywhere=True, input_shape=(batch, tokens, 16))
    assert (result.report.verification.status, result.report.rolled_back) == ("verified", [])
    assert set(on_host(result)) == {"Concat"}
    assert ops(result).count("Softmax") == 4


@pytest.mark.parametrize("axis", ["h", "n", "cin", "cout"])
@pytest.mark.parametrize("opset", [10, 21])
def test_products_are_cut_along_every_axis(axis, opset):
    text = (
        "g (float[6,6] x) => (float[6,4] y) { m = MatMul(x, $v) r = Tanh(m) y = Gemm<transB=1, beta=2.0>(r, $w, $b) }"
    )
    result = split(parse(text, opset, v=(6, 6), w=(4, 6), b=(4,)), axis=axis, everywhere=True)
    assert (ops(result).count("MatMul"), ops(result).count("Gemm")) == (2, 2)


def test_channels_are_cut_only_in_the_layers_that_pay():
    model = quantized.model(
        "a = MatMul(x, $wide) t = Tanh(a) y = MatMul(t, $thin)", (32, 1024), wide=(1024, 1024), thin=(1024, 2)
    )
    assert on_host(split(model, axis="cout")) == ["Concat", "MatMul"]


def test_a_gain_within_the_error_of_the_estimate_is_not_taken():
    prices = SimpleNamespace(unsplit=lambda _: 1e9, moving=lambda _: sharing.HANDOVER)
    for time, regions in ((0.97e9, []), (0.9e9, [range(1)])):
        prices.regions_ending = lambda *_, time=time: [(0, time)]
        assert sharing.plan([None], prices, everywhere=False).regions == regions


def residual(shape, join="y = Add(b, a)"):
    """`a` is the skip, which has the rows that `b`'s window uses up."""
    body = f"a = Conv(x, $v) r = Relu(a) b = Conv<pads=[1,1,1,1]>(r, $w) {join}"
    return quantized.model(body, shape, v=(4, 4, 1, 1), w=(4, 4, 3, 3))


def cropped(result):
    """The ops whose results are cut."""
    writers = {node.output[0]: node.op_type for node in result.model.graph.node}
    return [writers.get(node.input[0], "input") for node in result.model.graph.node if node.op_type == "Slice"]


@pytest.mark.parametrize("shape", [(1, 4, 40, 12), (4, 4, 40, 40)], ids=["distinct", "equal"])
def test_a_spare_row_is_computed_where_that_saves_cropping_a_skip(shape):
    assert cropped(split(residual(shape), everywhere=True)) == ["input", "Add"] * 2


def test_a_skip_is_cropped_where_a_spare_row_costs_more():
    body = "a = Conv(x, $v) b = Conv<pads=[1,1,1,1]>(a, $w) y = Add(b, a)"
    model = quantized.model(body, (1, 64, 4, 4), v=(64, 64, 1, 1), w=np.full((64, 64, 3, 3), 1e-3, "f"))
    assert cropped(split(model, everywhere=True)) == ["input", "Conv"] * 2


def test_no_integer_is_computed_from_a_spare_row():
    join = "s = Add(b, a) i = Cast<to=7>(s) y = Cast<to=1>(i)"
    assert cropped(split(residual((1, 4, 40, 12), join), everywhere=True)) == ["input", "Add"] * 2


@pytest.mark.parametrize("seed", range(6))
def test_spare_rows_never_reach_an_output(seed, monkeypatch):
    monkeypatch.setattr(sharing._Level, "uncropped_time", -1)
    steps = [*random_graphs.LOCAL, *[random_graphs.same_conv, random_graphs.binary] * 8]
    model, feeds = random_graphs.random_model(seed, steps, quantize=seed % 3 == 0, rows=(30, 26))
    result = onnxfit.split(model, ratio="2:1:2", axis="hw"[seed % 2], input_shape=feeds["x"].shape, verify=False)
    assert result.report.rolled_back == []
    random_graphs.assert_close(model, result.model, feeds)


def test_a_dynamic_model_with_a_fixed_head_is_asked_to_be_pinned():
    text = "g (float[1,4,h,w] x) => (float[1,2,1,1] y) { c = Conv(x, $v) r = Relu(c) p = GlobalAveragePool(r) y = Conv(p, $w) }"
    with pytest.raises(onnxfit.UsageError, match="pin them with --input-shape"):
        split(parse(text, v=(4, 4, 1, 1), w=(2, 4, 1, 1)))


@pytest.mark.parametrize("shape", [(1, 12, 10, 3), (4, 4, 4, 4)], ids=["distinct", "equal"])
def test_each_device_transposes_its_own_rows_and_waits_for_no_other(shape, tmp_path):
    body = "t = Transpose<perm=[0,3,1,2]>(x) y = Conv<pads=[1,1,1,1]>(t, $k)"
    result = split(quantized.model(body, shape, k=(5, shape[3], 3, 3)), everywhere=True)
    onnxfit.partition(result.model, export=tmp_path)
    steps = json.loads((tmp_path / "manifest.json").read_text())["steps"]
    assert [step["inputs"] for step in steps[:2]] == [["x"], ["x"]]
