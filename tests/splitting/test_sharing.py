"""Which regions devices share, and what goes between them."""

import json
from itertools import pairwise

import numpy as np
import onnx
import pytest
from support import attention, quantized
from support.models import assert_same_outputs, ops, parse

import onnxfit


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
@pytest.mark.parametrize("shape", [(1, 48, 16, 96), (2, 40, 40, 40)], ids=["distinct", "equal"])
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
