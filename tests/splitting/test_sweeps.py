"""A large tensor that has to wait is computed again from a small one, where that is worth the work."""

import numpy as np
import pytest
from support.models import all_nodes, assert_same_outputs, ops, parse

import onnxfit

SAME = "pads = [1,1,1,1]"
SIZE = (1, 3, 512, 512)


def wide_bytes(channels):
    return 4 * channels * SIZE[2] * SIZE[3]


def least(model, **options):
    result = onnxfit.optimize(model, memory_budget="min", max_shape=SIZE, verify=False, **options)
    assert result.report.rolled_back == []
    return result


def squeeze_and_excite(opset):
    """The gated tensor is eight times as wide as the one that it is made from, and is read on both sides of a pool."""
    text = f"""g (float[N,3,H,W] x) => (float[n,c,h,w] y) {{
        a = Conv <{SAME}> (x, $stem)  r = Relu (a)  b = Conv <{SAME}> (r, $narrow)  s = Relu (b)
        wide = Conv (s, $expand)  p = GlobalAveragePool (wide)  q = Conv (p, $excite)  gate = HardSigmoid (q)
        gated = Mul (wide, gate)  y = Conv <{SAME}> (gated, $head) }}"""
    weights = {"stem": (64, 3, 3, 3), "narrow": (8, 64, 3, 3), "expand": (64, 8, 1, 1), "head": (2, 64, 3, 3)}
    return parse(text, opset, **weights, excite=np.full((64, 64, 1, 1), 1e-4, np.float32))


@pytest.mark.parametrize("opset", [11, 21])
def test_the_narrow_tensor_waits_for_a_pool_in_place_of_the_wide_one(opset):
    model = squeeze_and_excite(opset)
    result = least(model, only=[])
    assert result.report.memory_after.live_peak < wide_bytes(64) / 2
    assert ops(result).count("Conv") == ops(model).count("Conv") + 1  # the layers before it run once
    for lengths in ({"N": 1, "H": 1, "W": 2}, {"N": 2, "H": 131, "W": 5}):
        assert_same_outputs(model, result.model, lengths=lengths)


def test_nothing_is_computed_again_where_no_work_may_be_added():
    model = squeeze_and_excite(21)
    assert ops(least(model, only=[], max_extra_work="2%")).count("Conv") == ops(model).count("Conv")


def unet(coordinates, mode="linear"):
    """Its bottom sees too many rows for one window over all of it."""
    text = f"""g (float[N,3,H,W] x) => (float[n,c,h,w] y) {{
        a = Conv <{SAME}> (x, $stem)  skip = Relu (a)  p = MaxPool <kernel_shape = [4,4], strides = [4,4]> (skip)
        b = Conv <pads = [48,1,48,1], dilations = [48,1]> (p, $deep)  r = Relu (b)
        c = Conv <pads = [48,1,48,1], dilations = [48,1]> (r, $back)  s = Relu (c)
        up = Resize <mode = "{mode}", coordinate_transformation_mode = "{coordinates}"> (s, "", $scales)
        both = Concat <axis = 1> (skip, up)  d = Conv <{SAME}> (both, $joined)  t = Relu (d)  y = Conv (t, $head) }}"""
    weights = {"stem": (32, 3, 3, 3), "deep": (32, 32, 3, 3), "back": (16, 32, 3, 3), "joined": (32, 48, 3, 3)}
    return parse(text, **weights, head=(1, 32, 1, 1), scales=np.float32([1, 1, 4, 4]))


@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners"])
def test_the_skip_of_a_unet_is_computed_again(coordinates):
    model = unet(coordinates)
    result = least(model, target="cpu")
    assert result.report.memory_after.live_peak < wide_bytes(32)  # the skip's own size
    assert "If" not in ops(result)  # nor are its rows carried
    for lengths in ({"N": 1, "H": 4, "W": 4}, {"N": 2, "H": 204, "W": 8}):
        assert_same_outputs(model, result.model, lengths=lengths)


def writers_before_resizes(model):
    every = list(all_nodes(model.graph))
    writers = {node.output[0]: node.op_type for node in every}
    return [writers[node.input[0]] for node in every if node.op_type == "Resize"]


def writers_of_resized_images(model):
    """Those of columns of markers, which have one channel, are left out."""
    return [op for op in writers_before_resizes(model) if op not in ("Cast", "Unsqueeze")]


def test_the_width_of_a_band_is_resized_in_the_blocked_layout():
    assert writers_of_resized_images(least(unet("align_corners"), target="cpu").model) == ["Conv"]


def test_no_conv_is_added_for_a_runtime_without_blocks():
    result = least(unet("align_corners"), target="openvino")
    assert writers_of_resized_images(result.model) == ["Add"]


def test_no_conv_is_added_for_a_resize_that_has_no_blocked_kernel():
    model = unet("align_corners", mode="cubic")
    assert writers_of_resized_images(least(model, target="cpu").model) == ["Add"]


def test_a_resize_at_the_start_of_a_window_reads_the_blocked_layout():
    assert writers_before_resizes(least(unet("half_pixel"), target="cpu").model) in (["Conv"], ["Relu"])


def test_rows_are_carried_through_narrow_3d_convolutions():
    """Copying their windows takes longer than their products, so the copies of a carry weigh little beside them."""
    layers = " ".join(f"c{n} = Conv <pads = [1,1,1,1,1,1]> (r{n}, $w) r{n + 1} = Relu (c{n})" for n in range(6))
    text = (
        f"g (float[1,1,D,64,64] x) => (float[1,1,d,64,64] y) {{ r0 = Conv (x, $stem) {layers} y = Conv (r6, $head) }}"
    )
    model = parse(text, stem=(8, 1, 1, 1, 1), w=(8, 8, 3, 3, 3), head=(1, 8, 1, 1, 1))
    result = onnxfit.optimize(model, memory_budget="min", max_shape=(1, 1, 160, 64, 64), verify=False)
    assert [region.form for region in result.report.regions] == ["loop-carry"]
    assert_same_outputs(model, result.model, lengths={"D": 19})
