"""One file under a budget is right at every size: convolutions, statistics, Resizes, attention and bodies."""

import json
import re

import numpy as np
import onnx
import pytest
from support.models import assert_same_outputs, declined, ops, parse, run

import onnxfit
from onnxfit.analysis.cost_models.onnxruntime_cpu import OnnxRuntimeCpu
from onnxfit.pipeline import budgeting
from onnxfit.qdq import selectors
from onnxfit.qdq.units import UnitGraph
from onnxfit.splitting.pricing import Work

SAME = "pads = [1,1,1,1]"
WEIGHTS = {
    "u": (32, 3, 3, 3),
    "v": (32, 32, 1, 1),
    "w": (2, 32, 1, 1),
    "gamma": (32,),
    "beta": (32,),
    "group_gamma": (4,),
    "group_beta": (4,),
    "column": (32, 1, 1),
    "by_group": [0, 4, -1],
    "mirror": [0, 0, 2, 2, 0, 0, 2, 2],
}
IMAGES = [{"N": 1, "H": 3, "W": 4}, {"N": 2, "H": 37, "W": 5}, {"N": 1, "H": 64, "W": 64}, {"N": 1, "H": 301, "W": 6}]


def image_model(middle, opset=21, **weights):
    """`middle` takes the wide tensor `a` to the wide tensor `b`."""
    text = f"g (float[N,3,H,W] x) => (float[n,c,h,w] y) {{ a = Conv <{SAME}> (x, $u)  {middle}  y = Conv (b, $w) }}"
    return parse(text, opset, **WEIGHTS, **weights)


def least(model, shape=(1, 3, 192, 128), **options):
    options.setdefault("max_extra_work", "1000%")
    result = onnxfit.optimize(model, memory_budget="min", max_shape=shape, verify=False, **options)
    assert result.report.rolled_back == []
    onnx.checker.check_model(result.model, full_check=True)
    assert [value.type for value in result.model.graph.input] == [value.type for value in model.graph.input]
    return result


def gain(result):
    return result.report.memory_before.live_peak / result.report.memory_after.live_peak


@pytest.mark.parametrize("opset", [11, 21])
def test_one_file_takes_any_size(opset):
    model = image_model("r = Relu (a)  s = Conv (r, $v)  b = Add (s, a)", opset)
    result = least(model)
    assert gain(result) > 6
    assert ("ConcatFromSequence" in ops(result)) == (opset == 21)
    for lengths in ({"N": 1, "H": 1, "W": 1}, {"N": 0, "H": 70, "W": 2}, *IMAGES):
        assert_same_outputs(model, result.model, lengths=lengths)


def test_the_figures_are_for_the_largest_shape_and_the_note_says_which():
    model = image_model("b = Relu (a)")
    pinned = onnxfit.inspect(model, input_shape=(1, 3, 192, 128)).report
    report = least(model).report
    assert report.before.multiply_adds == pinned.summary.multiply_adds
    assert report.memory_before.live_peak == pinned.memory.live_peak
    assert any("x=1,3,192,128" in note for note in report.notes)
    assert any("x=1,3,1024,1024" in note for note in least(model, None).report.notes)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 4, 8, 8), "does not fit"), ({"image": (1, 3, 8, 8)}, "unknown input"), ("1x3x8", "does not fit")],
)
def test_a_largest_shape_that_does_not_fit_is_refused(shape, message):
    with pytest.raises(onnxfit.UsageError, match=message):
        least(image_model("b = Relu (a)"), shape)


def test_positions_are_exact_past_what_float32_counts():
    text = "g (float[1,1,T] x) => (float[1,1,T] y) { a = Conv (x, $up)  r = Relu (a)  y = Conv (r, $down) }"
    model = parse(text, up=np.ones((3, 1, 1), np.float32), down=np.ones((1, 3, 1), np.float32))
    result = least(model, (1, 1, 1 << 21), only=[])
    samples = (np.arange((1 << 24) + 4099) % 7).astype(np.float32).reshape(1, 1, -1)
    assert result.report.regions
    np.testing.assert_array_equal(run(result.model, {"x": samples})[0], 3 * samples)


STATISTICS = {
    "instance": "b = InstanceNormalization (a, $gamma, $beta)",
    "group": "b = GroupNormalization <num_groups = 4> (a, $gamma, $beta)",
    "spelled group": """s = Shape (a)  g = Reshape (a, $by_group)  n = InstanceNormalization (g, $group_gamma, $group_beta)
        i = Reshape (n, s)  m = Mul (i, $column)  b = Relu (m)""",
    "channel attention": "p = GlobalAveragePool (a)  c = Conv (p, $v)  g = Sigmoid (c)  b = Mul (a, g)",
    "mirrored": 'm = Pad <mode = "reflect"> (a, $mirror)  b = InstanceNormalization (m, $gamma, $beta)',
}


@pytest.mark.parametrize("middle", STATISTICS.values(), ids=STATISTICS)
def test_statistics_are_taken_across_bands_and_the_prefix_is_recomputed(middle):
    model = image_model(f"{middle}")
    model.graph.initializer.extend(parse("g () => (float z) { z = Identity ($k) }", k=(32, 32, 5, 5)).graph.initializer)
    model.graph.node[-1].input[0] = "heavy"  # so that the first layer is a small share of the work
    model.graph.node.insert(
        len(model.graph.node) - 1, onnx.helper.make_node("Conv", ["b", "k"], ["heavy"], pads=[2] * 4)
    )
    result = least(model, only=[])
    assert gain(result) > 4
    for lengths in IMAGES:
        assert_same_outputs(model, result.model, lengths=lengths)


SIGNAL_STATISTICS = {name: STATISTICS[name] for name in ("instance", "group", "channel attention")} | {
    "mean without its axis": """p = ReduceMean <keepdims = 0> (a, $time)  g = Unsqueeze (p, $time)  b = Sub (a, g)""",
}


@pytest.mark.parametrize("middle", SIGNAL_STATISTICS.values(), ids=SIGNAL_STATISTICS)
def test_statistics_of_a_signal_are_taken_in_blocks(middle):
    text = f"""g (float[N,3,T] x) => (float[n,c,t] y) {{
        a = Conv <strides = [2]> (x, $u)  {middle}  y = Conv <pads = [20,20]> (b, $w) }}"""
    model = parse(text, 21, u=(32, 3, 3), v=(32, 32, 1), w=(8, 32, 41), gamma=(32,), beta=(32,), time=[2])
    result = least(model, (1, 3, 200_000), only=[])
    assert gain(result) > 3
    for lengths in ({"N": 1, "T": 9}, {"N": 2, "T": 129}, {"N": 3, "T": 131}, {"N": 1, "T": 70_001}):
        assert_same_outputs(model, result.model, lengths=lengths)


def test_a_signal_that_may_be_empty_is_not_pooled():
    text = (
        f"g (float[N,3,T] x) => (float[n,c,t] y) {{ a = MatMul ($u, x)  {STATISTICS['instance']}  y = MatMul ($w, b) }}"
    )
    model = parse(text, 21, u=(32, 3), w=(2, 32), gamma=(32,), beta=(32,))
    assert "AveragePool" not in ops(least(model, (1, 3, 200_000), only=[]))


def test_a_large_mean_does_not_cancel_the_variance():
    text = "g (float[1,3,H,W] x) => (float[n,c,h,w] y) { a = Conv (x, $pick)  b = InstanceNormalization (a, $one, $zero)  y = Conv <pads = [4,4,4,4]> (b, $first) }"
    pick = np.eye(32, 3, dtype=np.float32)[np.arange(32) % 3].reshape(32, 3, 1, 1)
    first = np.zeros((1, 32, 9, 9), np.float32)  # so much work that computing `a` twice is worth it
    first[0, 0, 4, 4] = 1
    model = parse(text, pick=pick, first=first, one=np.ones(32, np.float32), zero=np.zeros(32, np.float32))
    result = least(model, only=[])
    x = (1000 + np.random.default_rng(0).standard_normal((1, 3, 192, 128))).astype(np.float32)
    exact = x[:, :1].astype(np.float64)
    assert "InstanceNormalization" not in ops(result)
    np.testing.assert_allclose(run(result.model, {"x": x})[0], (exact - exact.mean()) / exact.std(), atol=2e-3)


def test_a_norm_that_no_region_holds_stays_whole():
    result = onnxfit.optimize(
        image_model(STATISTICS["instance"]), memory_budget="1GiB", max_shape=(1, 3, 64, 64), verify=False
    )
    assert ops(result) == ["Conv", "InstanceNormalization", "Conv"]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("coordinates", "operands"),
    [("align_corners", ", $double"), ("half_pixel", ", $uneven"), ("asymmetric", ", , sizes")],
)
def test_a_resize_by_any_factor_is_split(mode, coordinates, operands):
    sizes = "s = Shape (a)  t = Mul (s, $times)  sizes = Add (t, $plus)" if "sizes" in operands else ""
    resize = f'{sizes} b = Resize <mode = "{mode}", coordinate_transformation_mode = "{coordinates}"> (a, {operands})'
    factors = {"double": np.float32([1, 1, 3, 3]), "uneven": np.float32([1, 1, 3.3, 2.7])}
    model = image_model(resize, times=[1, 1, 3, 3], plus=[0, 0, 1, 2], **factors)
    result = least(model, (1, 3, 64, 48), only=[])
    assert gain(result) > 2
    for lengths in ({"N": 1, "H": 1, "W": 3}, {"N": 2, "H": 37, "W": 5}, {"N": 1, "H": 70, "W": 7}):
        assert_same_outputs(model, result.model, lengths=lengths)


MASKS = {
    "none": "masked = Identity (scores)",
    "by ranges": """n = Shape <start = 2, end = 3> (q)  count = Squeeze (n)  r = Range ($zero, count, $one)
        rows = Unsqueeze (r, $last)  seen = LessOrEqual (r, rows)  mask = Where (seen, $open, $shut)
        masked = Add (scores, mask)""",
    "by Trilu": """n = Shape <start = 2, end = 3> (q)  square = Concat <axis = 0> (n, n)  full = Expand ($shut, square)
        mask = Trilu (full, $one)  masked = Add (scores, mask)""",
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_nothing_quadratic_is_whole_in_attention(mask):
    text = f"""g (float[B,2,S,8] q) => (float[B,2,S,8] y) {{
        k = Transpose <perm = [0,1,3,2]> (q)  scores = MatMul (q, k)  {mask}
        weights = Softmax (masked)  y = MatMul (weights, q) }}"""
    model = parse(text, zero=np.int64(0), one=np.int64(1), last=[1], open=0.0, shut=-1e9)
    result = least(model, (1, 2, 1024, 8), max_extra_work="50%")
    assert result.report.memory_after.live_peak < 1024 * 1024 * 4 / 2
    for lengths in ({"B": 1, "S": 1}, {"B": 3, "S": 2}, {"B": 2, "S": 333}, {"B": 1, "S": 0}):
        assert_same_outputs(model, result.model, lengths=lengths)


def decoder(depth, masking="seen = LessOrEqual (r, rows)  mask = Where (seen, $open, $shut)"):
    """All layers share one causal mask. The first layer's keys come between its start and its first use."""
    layers = (
        f"""q{i} = MatMul (h{i}, $wq)  k{i} = MatMul (h{i}, $wk)  v{i} = MatMul (h{i}, $wv)
        r{i} = Sin (k{i})  t{i} = Transpose <perm = [0,1,3,2]> (r{i})  w{i} = Tanh (v{i})
        s{i} = MatMul (q{i}, t{i})  {"" if i else masking}
        m{i} = Add (s{i}, mask)  p{i} = Softmax (m{i})  a{i} = MatMul (p{i}, w{i})
        o{i} = MatMul (a{i}, $wo)  e{i} = Erf (o{i})  h{i + 1} = Add (h{i}, e{i})"""
        for i in range(depth)
    )
    text = f"""g (float[B,2,S,8] h0) => (float[B,2,S,8] h{depth}) {{
        n = Shape <start = 2, end = 3> (h0)  count = Squeeze (n)  r = Range ($zero, count, $one)
        rows = Unsqueeze (r, $last)
        {" ".join(layers)} }}"""
    # Scaled as a trained layer is. Scores in the hundreds would magnify the rounding of a product.
    matrices = np.random.default_rng(0).standard_normal((4, 8, 8), np.float32) / 3
    weights = dict(zip(["wq", "wk", "wv", "wo"], matrices)) | {"by_distance": (5, 2), "far": np.int64(4)}
    return parse(text, zero=np.int64(0), one=np.int64(1), last=[1], open=0.0, shut=-1e9, **weights)


@pytest.mark.parametrize("depth", [2, 12])
def test_every_layer_of_a_decoder_is_split_and_its_mask_is_never_whole(depth):
    model = decoder(depth)
    result = least(model, (1, 2, 4096, 8), max_extra_work="25%")
    assert len(result.report.regions) >= depth
    assert result.report.memory_after.live_peak < 4096 * 4096
    for lengths in ({"B": 1, "S": 1}, {"B": 2, "S": 333}):
        assert_same_outputs(model, result.model, lengths=lengths)


def test_a_bias_by_relative_position_is_never_whole():
    steps = " ".join(f"d{i + 1} = Add (d{i}, $one)" for i in range(16))
    bias = f"""d0 = Sub (r, rows)  {steps}  distance = Abs (d16)  bucket = Min (distance, $far)
        by_head = Gather ($by_distance, bucket)  mask = Transpose <perm = [2,0,1]> (by_head)"""
    model = decoder(2, bias)
    result = least(model, (1, 2, 2048, 8), only=[])
    assert result.report.memory_after.live_peak < 2048 * 2048
    assert_same_outputs(model, result.model, lengths={"B": 2, "S": 333})


def test_a_batch_is_split_where_nothing_else_is_long():
    text = "g (float[B,4,64] x) => (float[B,4,2] y) { a = MatMul (x, $up)  s = Softmax <axis = 1> (a)  y = MatMul (s, $down) }"
    model = parse(text, up=(64, 2048), down=(2048, 2))
    result = least(model, (256, 4, 64))
    assert (gain(result) > 4, [region.axis for region in result.report.regions]) == (True, ["0"])
    for batch in (0, 1, 300):
        assert_same_outputs(model, result.model, lengths={"B": batch})


def test_regions_are_found_inside_a_branch():
    layers = f"a = Conv <{SAME}> (x, $u)  r = Relu (a)  t = Conv (r, $w)"
    text = f"""g (float[N,3,H,W] x, bool c) => (float[n,k,h,w] y) {{
        y = If (c) <then_branch = yes () => (float[n,k,h,w] t) {{ {layers} }},
                    else_branch = no () => (float[n,k,h,w] e) {{ e = Relu (x) }}> }}"""
    model = parse(text, **WEIGHTS)
    result = least(model)
    assert gain(result) > 4
    for lengths in IMAGES:
        assert_same_outputs(model, result.model, lengths=lengths)


def test_a_second_axis_is_split_where_one_row_is_too_large():
    text = "g (float[1,1,H,W] x) => (float[1,1,H,W] y) { a = Conv (x, $up)  r = Relu (a)  y = Conv (r, $down) }"
    model = parse(text, up=(1024, 1, 1, 1), down=(1, 1024, 1, 1))
    result = least(model, (1, 1, 128, 1024), only=[], max_extra_work="60%")
    assert [region.axis for region in result.report.regions] == ["2", "3"]
    for lengths in ({"H": 1, "W": 1}, {"H": 3, "W": 1500}):
        assert_same_outputs(model, result.model, lengths=lengths)


FROM_DATA = f"""g (float[1,3,8,64] x, int64[4] repeats) => (float[n,c,h,w] y) {{
    t = Tile (x, repeats)  s = Reshape (t, $image)  a = Conv <{SAME}> (s, $u)  r = Relu (a)  y = Conv (r, $w) }}"""


def test_a_length_from_the_data_is_planned_from_a_run():
    model = parse(FROM_DATA, image=[1, 3, -1, 64], **WEIGHTS)
    data = {"x": np.ones((1, 3, 8, 64), np.float32), "repeats": np.int64([1, 1, 100, 1])}
    result = onnxfit.optimize(model, memory_budget="4MiB", data=data)
    assert result.report.memory_before.live_peak == 2 * 32 * 800 * 64 * 4
    assert (result.report.verification.status, bool(result.report.regions)) == ("verified", True)


def test_random_lengths_need_data():
    model = parse(FROM_DATA.replace("r = Relu (a)", "r = RandomNormalLike (a)"), image=[1, 3, -1, 64], **WEIGHTS)
    with pytest.raises(onnxfit.UnmetError, match="--data"):
        onnxfit.optimize(model, memory_budget="4MiB", verify=False)


def test_loops_for_openvino_use_no_sequence():
    model = image_model("b = Relu (a)")
    result = least(model, target="openvino")
    assert "Loop" in ops(result)
    assert not [op for op in ops(result) if "Sequence" in op]
    assert any(note.startswith("The result now needs Loop.") for note in result.report.notes)
    assert_same_outputs(model, result.model, lengths=IMAGES[1])


def test_no_loops_unrolls_the_bands():
    model = image_model("b = Relu (a)")
    result = onnxfit.optimize(model, input_shape=(1, 3, 64, 64), memory_budget="256KiB", no_loops=True, verify=False)
    assert {region.form for region in result.report.regions} == {"unrolled"}
    assert "Loop" not in ops(result)
    assert_same_outputs(model, result.model, lengths=IMAGES[2])


def test_a_run_of_norms_is_recomputed_past_the_cap_only_on_request():
    norm = "InstanceNormalization ({}, $gamma, $beta)".format
    conv = f"Conv <{SAME}> ({{}}, $same)".format
    text = f"""g (float[N,3,H,W] x) => (float[n,c,h,w] y) {{
        a = Conv <{SAME}> (x, $u)  p = {conv("a")}  n = {norm("p")}  q = {conv("n")}  m = {norm("q")}  r = {conv("m")}
        s = Add (p, r)  b = {norm("s")}  y = Conv (b, $w) }}"""
    model = parse(text, **WEIGHTS, same=(32, 32, 3, 3))
    usual = least(model, max_extra_work="25%")
    advice = re.search(r"Try --max-extra-work (\d+%)", " ".join(usual.report.notes))
    assert least(model, max_extra_work=advice[1]).report.regions
    costly = least(model)
    assert gain(costly) > 4
    assert "This plan adds about" in " ".join(costly.report.notes)
    for lengths in IMAGES:
        assert_same_outputs(model, costly.model, lengths=lengths)


def attention_blocks_under_a_skip():
    blocks = " ".join(
        f"""c{i} = Conv <{SAME}> (s{i}, $same)  r{i} = Relu (c{i})  d{i} = Conv <{SAME}> (r{i}, $same)
        p{i} = GlobalAveragePool (d{i})  m{i} = Mul (d{i}, p{i})  s{i + 1} = Add (s{i}, m{i})"""
        for i in range(3)
    )
    text = f"""g (float[N,3,H,W] x) => (float[n,c,h,w] y) {{
        s0 = Conv <{SAME}> (x, $u)  {blocks}  b = Add (s3, s0)  y = Conv (b, $w) }}"""
    return parse(text, **WEIGHTS, same=(32, 32, 3, 3))


def test_a_recomputed_skip_is_in_a_region_where_no_optimizer_merges_it_back():
    model = attention_blocks_under_a_skip()
    result = least(model, max_extra_work="25%")
    one_tensor = 4 * 32 * 192 * 128
    assert result.report.memory_after.live_peak < 3.5 * one_tensor  # the skip would be a fourth
    for lengths in IMAGES:
        assert_same_outputs(model, result.model, lengths=lengths)


@pytest.mark.parametrize(
    ("banded", "enclosed", "plain", "kept"), [(10, 20, 40, 10), (20, 15, 40, 15), (20, 21, 40, 21), (20, 20, 19, 19)]
)
def test_a_small_gain_is_kept_only_if_it_is_measured(monkeypatch, banded, enclosed, plain, kept):
    def measure(result):
        return banded if result.found.split.regions else enclosed if result.found.split.is_enclosed else plain

    monkeypatch.setattr(budgeting, "measure", measure)
    result = onnxfit.optimize(attention_blocks_under_a_skip(), memory_budget="min", max_shape=(1, 3, 96, 128))
    assert result.report.memory_after.measured == kept
    assert bool(result.report.regions) == (kept == banded)
    assert ("Loop" in ops(result)) == (kept != plain)
    assert any("measured memory" in note for note in result.report.notes) == (kept != banded)


def perceptron(tokens="T", width=16, last="y = MatMul (r, $down)"):
    text = f"""g (int64[1,{tokens}] ids) => (float[n,t,c] y) {{
        x = Gather ($table, ids)  a = MatMul (x, $up)  b = MatMul (a, $wide)  c = Relu (b)  r = MatMul (c, $narrow)  {last} }}"""
    return parse(text, table=(50, width), up=(width, 64), down=(64, width), wide=(64, 1024), narrow=(1024, 64))


def main_weights(result):
    return {weight.name for weight in result.model.graph.initializer}


@pytest.mark.parametrize("width", [16, 64], ids=["distinct", "equal"])
@pytest.mark.parametrize(
    ("last", "copied"),
    [
        ("y = MatMul (r, $down)", set()),
        ('d = MatMul (r, $down)  y = Einsum <equation = "ntc,ck->ntk"> (d, $up)', {"up"}),
    ],
)
def test_a_weight_stays_outside_the_loops_if_only_products_and_lookups_read_it(last, copied, width):
    model = perceptron(width=width, last=last)
    result = least(model, (1, 4096), only=[])
    assert result.report.regions
    assert {"table", "up", "wide", "narrow", "down"} - main_weights(result) == copied
    for tokens in (1, 64, 1001):
        feeds = {"ids": np.arange(tokens)[None] % 50}
        np.testing.assert_allclose(run(result.model, feeds)[0], run(model, feeds)[0], rtol=1e-3, atol=1e-3)


def test_bodies_own_their_matrices_on_other_runtimes():
    result = least(perceptron(tokens=4096), None, target="openvino", only=[])
    assert result.report.regions
    assert main_weights(result).isdisjoint({"wide", "narrow"})


def test_tokens_that_a_loop_without_sequences_cannot_split_are_explained():
    report = least(perceptron(), (1, 4096), target="openvino").report
    assert not report.regions
    assert "a length that may be 0, so try --input-shape" in " ".join(report.notes)


def test_a_refusal_names_only_tensors_of_the_original():
    model = image_model(STATISTICS["instance"])
    with pytest.raises(onnxfit.UnmetError, match=r"a tensor on the way to 'b'.*--outputs b$"):
        onnxfit.optimize(model, memory_budget="1KiB", max_shape=(1, 3, 192, 128), verify=False)


def test_a_chain_of_pools_is_carried_and_right_below_their_windows():
    pool = "MaxPool <kernel_shape = [2,2], strides = [2,2]>"
    stages = " ".join(f"c{i} = Conv <{SAME}> (p{i}, $same)  p{i + 1} = {pool} (c{i})" for i in range(4))
    model = image_model(f"p0 = Conv <{SAME}> (a, $same)  {stages}  b = Conv <{SAME}> (p4, $same)", same=(32, 32, 3, 3))
    result = onnxfit.optimize(model, memory_budget="min", max_shape=(1, 3, 512, 512))
    assert "loop-carry" in {region.form for region in result.report.regions}
    assert result.report.verification.status == "verified"
    for height, width in ((1, 1), (3, 40), (15, 7), (16, 16), (100, 1)):
        assert_same_outputs(model, result.model, lengths={"N": 1, "H": height, "W": width})


def test_attention_with_a_bias_is_fused_whole_and_not_in_bands():
    model = decoder(2)
    assert "MultiHeadAttention" in ops(onnxfit.optimize(model, target="cpu", verify=False))
    result = least(model, (1, 2, 4096, 8), target="cpu", max_extra_work="25%")
    assert "MultiHeadAttention" not in ops(result)
    assert "each step would copy them" in declined(result, "fuse-attention")
    assert_same_outputs(model, result.model, lengths={"B": 2, "S": 333})


def test_a_slow_op_is_priced_by_its_elements():
    def time_of(line):
        model = onnxfit.load(parse(f"g (float[64,64] x, int64[64,64] i) => (float[a,b] y) {{ {line} }}", table=(9,)))
        costs = OnnxRuntimeCpu(selectors.tolerant())
        work = Work(UnitGraph(model.graph, costs.groups).units, costs)
        return sum(effort.time for effort in work.effort.values())

    assert time_of("y = Log (x)") > 10 * time_of("y = Relu (x)")
    assert time_of("y = Gather ($table, i)") > 10 * time_of("y = Relu (x)")


STANDARD_ATTENTION = {
    "causal": ("[B,4,S,8]", "[B,4,T,8]", "y = Attention <is_causal = 1> (q, k, k)"),
    "causal, with shared heads": (
        "[B,S,32]",
        "[B,T,16]",
        "y = Attention <is_causal = 1, q_num_heads = 4, kv_num_heads = 2> (q, k, k)",
    ),
    "not masked": ("[B,4,S,8]", "[B,4,T,8]", "y = Attention (q, k, k)"),
}


@pytest.mark.parametrize(("query", "keys", "call"), STANDARD_ATTENTION.values(), ids=STANDARD_ATTENTION)
def test_the_scores_inside_the_standard_attention_op_are_counted_and_split(query, keys, call):
    model = parse(f"g (float{query} q, float{keys} k) => (float{query} y) {{ {call} }}", 23)
    largest = {
        name: json.loads(re.sub("[ST]", "2048", dims).replace("B", "1")) for name, dims in (("q", query), ("k", keys))
    }
    scores = 4 * 2048 * 2048 * 4
    assert onnxfit.inspect(model, input_shape=largest, run=False).report.memory.session_estimate > scores
    result = least(model, largest, max_extra_work="25%")
    assert result.report.memory_after.session_estimate < scores / 4
    for queries, seen in ((1, 1), (333, 333), (333, 40), (40, 333)):
        assert_same_outputs(model, result.model, lengths={"B": 2, "S": queries, "T": seen})


def test_causal_attention_over_a_cache_is_not_given_a_mask():
    text = """g (float[1,4,S,8] q, float[1,4,P,8] past) => (float[1,4,S,8] y, float[1,4,T,8] k, float[1,4,T,8] v) {
        y, k, v = Attention <is_causal = 1> (q, q, q, , past, past) }"""
    assert "Where" not in ops(least(parse(text, 23), {"q": (1, 4, 2048, 8), "past": (1, 4, 16, 8)}))
