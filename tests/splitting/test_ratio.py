import numpy as np
import onnx
import pytest
from support import quantized
from support.models import assert_same_outputs, ops, parse

import onnxfit


def split(model, step=0.0, **options):
    result = onnxfit.split(model, verify=False, **options)
    assert result.report.rolled_back == []
    onnx.checker.check_model(result.model, full_check=True)
    assert_same_outputs(model, result.model, step)
    assert ops(onnxfit.optimize(result.model, verify=False)) == ops(result)
    return result


def rows_and_pads(result):
    stored = {t.name: onnx.numpy_helper.to_array(t).tolist() for t in result.model.graph.initializer}
    nodes = result.model.graph.node
    slices = [(*stored[n.input[1]], *stored[n.input[2]]) for n in nodes if n.op_type == "Slice"]
    return slices, [tuple(a.ints) for n in nodes for a in n.attribute if a.name == "pads"]


@pytest.mark.parametrize(
    ("length", "first", "second", "ratio", "slices", "pads"),
    [
        (
            32,
            "pads = [1,1]",
            ('auto_pad = "SAME_UPPER"', 3),
            "1:2",
            [(0, 14), (11, 32)],
            [(1, 0), (0, 0), (0, 1), (0, 1)],
        ),
        (
            21,
            "pads = [2,2], dilations = [2]",
            ('auto_pad = "SAME_LOWER"', 4),
            "1:1:1",
            [(0, 10), (4, 18), (12, 21)],
            [(2, 0), (2, 0), (0, 0), (0, 0), (0, 2), (0, 1)],
        ),
    ],
)
def test_the_rows_and_pads_of_each_part(length, first, second, ratio, slices, pads):
    text = f"g (float[1,2,{length}] x) => (float[1,2,n] y) {{ c = Conv <{first}> (x, $v)  y = Conv <{second[0]}, strides = [2]> (c, $w) }}"
    assert rows_and_pads(split(parse(text, v=(2, 2, 3), w=(2, 2, second[1])), ratio=ratio)) == (slices, pads)


CHAIN = "c = Conv <pads = [1,1,1,1]> (x, $v, $bias)  r = Relu (c)  d = Conv <group = 6, pads = [1,1,1,1]> (r, $depthwise)  y = ConvTranspose (d, $t)"


def chain(shape=(3, 4, 20, 24)):
    return quantized.model(CHAIN, shape, v=(6, shape[1], 3, 3), bias=(6,), depthwise=(6, 1, 3, 3), t=(6, 4, 2, 2))


@pytest.mark.parametrize("shape", [(3, 4, 20, 24), (6, 6, 6, 6)], ids=["distinct", "equal"])
@pytest.mark.parametrize("axis", ["h", "W", "n", "cin", "cout"])
def test_every_axis(axis, shape):
    result = split(chain(shape), ratio="1:1:1", axis=axis, devices="cpu, gpu, npu", everywhere=True)
    devices = [
        p.value
        for n in result.model.graph.node
        if n.op_type == "Conv"
        for p in n.metadata_props
        if p.key == "onnxfit.device"
    ]
    assert sorted(devices) == sorted(["cpu", "gpu", "npu"] * 2)
    assert result.report.after.weight_bytes < result.report.before.weight_bytes + 500


def test_parts_flow_from_a_concat_into_a_matching_split():
    assert ops(split(chain(), ratio=[1, 2], axis="cout")) == ["Conv", "Relu"] * 2 + ["Conv"] * 2 + ["Concat"] + [
        "ConvTranspose"
    ] * 2 + ["Concat"]


@pytest.mark.parametrize("axis", ["h", "cin", "cout"])
def test_a_quantized_conv_stays_quantized(axis):
    result = split(quantized.model(quantized.between(quantized.CONV)), step=1 / 32, ratio="30:70", axis=axis)
    stored = {onnx.numpy_helper.to_array(t).dtype for t in result.model.graph.initializer if len(t.dims) == 4}
    assert (ops(result).count("Conv"), stored) == (2, {np.dtype(np.int8)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": "1:0"}, "positive"),
        ({"ratio": "1:-2"}, "positive"),
        ({"ratio": "3"}, "from 2"),
        ({"ratio": [1] * 30}, "more parts"),
        ({"ratio": "1:1", "axis": "z"}, "axis"),
        ({"ratio": "1:1", "devices": "cpu"}, "2 shares"),
    ],
)
def test_a_wrong_request_is_explained(options, message):
    with pytest.raises(onnxfit.UsageError, match=message):
        onnxfit.split(chain(), **options)
