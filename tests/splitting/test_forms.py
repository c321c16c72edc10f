"""Every form of a split equals the unsplit graph, on random regions and at several sizes."""

import random
from collections import Counter
from fractions import Fraction
from functools import partial

import numpy as np
import onnx
import pytest
from support.models import assert_same_outputs, parse
from support.random_graphs import LOCAL, assert_close, random_model, reduce, there_and_back

import onnxfit
from onnxfit.graph import save
from onnxfit.qdq import selectors
from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.base import Allowance, RunError
from onnxfit.runtime.isolated import IsolatedSession
from onnxfit.shapes import declare, infer
from onnxfit.splitting import bands, carrying, ordering, placing, sliding, unrolled
from onnxfit.splitting.loops import DYNAMIC_OPSET, SEQUENCE_OPSET, Join
from onnxfit.splitting.regions import Region
from onnxfit.splitting.rows import RowMap
from onnxfit.splitting.seeds import Strategy

LOOPS = [(module, join) for module in (sliding, carrying) for join in Join]
FORMS = [(unrolled, None), *LOOPS]
USUAL_BATCHES = 2
# The first batches must reach every form many times. A later one may draw few regions that a form takes.
WELL_COVERED_BATCHES = 4


def split_by_hand(model, form, pick):
    """Splits the longest region that the form can do. None if there is none."""
    loaded = onnxfit.load(onnxfit.optimize(model, only=["ceil-mode"], verify=False).model)  # as it is before any split
    editor, row_map = Editor(loaded), RowMap(loaded.graph, selectors.tolerant(), Strategy.LONG_AXIS.seeds)
    order = ordering.ordered(row_map)
    layers = [row_map.layers.get(unit) for unit in order]
    stretches = [layers[a:b] for a in range(len(layers)) for b in range(a + 1, len(layers) + 1) if all(layers[a:b])]
    for stretch in sorted(stretches, key=len, reverse=True):
        if len({row_map.family(layer.unit) for layer in stretch}) > 1:
            continue
        region = Region(row_map, stretch)
        if region.is_valid and (write := writer(editor, region, *form, pick)):
            placing.reorder(editor, order)
            placing.replace_region(editor, region, write)
            editor.finish()
            infer.infer_model(loaded)
            declare.declare(loaded, allowance=0, refine_outputs=False)
            return save.to_proto(loaded)
    return None


def writer(editor, region, module, join, pick):
    sources = bands.length_sources(region, editor.model, editor.opset)
    oldest = SEQUENCE_OPSET if join is Join.SEQUENCE else 0 if region.has_fixed_rows else DYNAMIC_OPSET
    if not bands.is_writable(region, sources, editor.opset) or editor.opset < oldest:
        return None
    if module is unrolled:
        shares = [Fraction(pick.randint(1, 3)) for _ in range(pick.randint(2, 4))]
        return (
            unrolled.can_write(region) and region.parts(shares) and (lambda _: unrolled.write(editor, region, shares))
        )
    if module is sliding:
        plan = sliding.Sliding(pick.randint(1, 4), join)
        is_split = (
            sliding.can_write(region, sources, join)
            and sliding.planned_schedules(region, np.array([plan.band]), join)[1][0]
        )
        return is_split and partial(sliding.write, editor, region, plan)
    plan = carrying.Carrying(pick.randint(1, 4), join)
    return carrying.can_write(region, sources) and partial(carrying.write, editor, region, plan)


def sizes_that_run(model, feeds, pick):
    """The drawn size, and then one pixel, less than a band, odd sizes and a taller image."""
    yield feeds
    original, shape = IsolatedSession(model.SerializeToString()), list(feeds["x"].shape)  # it can crash on tiny ones
    for height in (1, 2, 5, 8, pick.randint(9, 30), 3 * shape[2] + 1, 4 * shape[2]):
        resized = {"x": np.random.default_rng(height).standard_normal([*shape[:2], height, *shape[3:]], np.float32)}
        try:
            outputs = original.run(resized, Allowance(10)).values()
        except RunError:
            continue
        if all(output.size and np.abs(output).max() < 1e4 for output in outputs):
            yield resized
    original.close()


def pytest_generate_tests(metafunc):
    if "batch" in metafunc.fixturenames:
        metafunc.parametrize("batch", range(60 if metafunc.config.getoption("--exhaustive") else USUAL_BATCHES))


def random_region(seed, pick, **options):
    rows = pick.choice([(pick.randint(17, 48), 6), (24, 24), (pick.randint(30, 70),), (pick.randint(12, 24), 4, 4)])
    return random_model(seed, [*LOCAL, there_and_back, reduce], 8, quantize=seed % 4 == 0, rows=rows, **options)


def check(model, result, all_feeds):
    onnx.checker.check_model(result, full_check=True)
    cleaned = onnxfit.optimize(result, verify=False)
    assert cleaned.report.rolled_back == []
    for feeds in all_feeds:
        assert_close(model, result, feeds)
        assert_close(model, cleaned.model, feeds)


def test_every_form_equals_the_unsplit_graph(batch):
    tried = Counter()
    for seed in range(12 * batch, 12 * batch + 12):
        pick = random.Random(seed)
        model, feeds = random_region(seed, pick)
        for form in FORMS:
            if (result := split_by_hand(model, form, pick)) is not None:
                print(seed, form)
                tried[form] += 1
                check(model, result, [feeds])
    assert min(tried[form] for form in FORMS) >= (5 if batch < WELL_COVERED_BATCHES else 1)


def test_every_loop_equals_the_unsplit_graph_at_any_height(batch):
    tried = Counter()
    for seed in range(1000 + 10 * batch, 1010 + 10 * batch):
        pick = random.Random(seed)
        model, feeds = random_region(seed, pick, dynamic_axes=[0, 2], opset=pick.choice([11, 13, 18, 21]))
        all_feeds = list(sizes_that_run(model, feeds, pick))
        for form in LOOPS:
            if (result := split_by_hand(model, form, pick)) is not None:
                print(seed, form)
                tried[form] += len(all_feeds)
                check(model, result, all_feeds)
    assert min(tried[form] for form in LOOPS) >= (15 if batch < WELL_COVERED_BATCHES else 1)


@pytest.mark.parametrize("join", Join)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_side_branch_off_the_input_is_not_carried(mode, join):
    text = f"""g (float[1,3,H,6] x) => (float[n,c,h,w] y) {{
        a = Conv <pads = [1,1,1,1]> (x, $first)  b = Conv <pads = [1,1,1,1]> (a, $last)  large = DepthToSpace <blocksize = 2> (b)
        c = Conv <pads = [1,1,1,1]> (large, $tail)  base = Resize <mode = "{mode}"> (x, , $twice)  y = Add (c, base) }}"""
    model = parse(text, first=(4, 3, 3, 3), last=(12, 4, 3, 3), tail=(3, 3, 3, 3), twice=np.float32([1, 1, 2, 2]))
    result = split_by_hand(model, (carrying, join), random.Random(0))
    (loop,) = (node for node in result.graph.node if node.op_type == "Loop")
    assert sum(value.name.startswith("carried") for value in loop.attribute[0].g.input) == 3  # one for each Conv
    for height in (1, 2, 6, 23):
        assert_same_outputs(model, result, lengths={"H": height})


@pytest.mark.parametrize("form", [(unrolled, None), (sliding, Join.SEQUENCE)])
def test_a_dq_that_a_region_shares_with_a_later_group_follows_the_bands(form):
    def requantized(source, name):
        return f"q{name} = QuantizeLinear ({source}, $scale, $zero)  {name} = DequantizeLinear (q{name}, $scale, $zero)"

    text = f"""g (float[1,3,24,6] x) => (float[1,3,24,6] y, float[1,3,24,6] z) {{
        {requantized("x", "a")}  r = Sigmoid (a)  {requantized("r", "y")}  s = Softmax <axis = 2> (a)  {requantized("s", "z")} }}"""
    model = parse(text, scale=0.02, zero=np.uint8(128))
    check(model, split_by_hand(model, form, random.Random(0)), [{"x": np.ones((1, 3, 24, 6), np.float32)}])


# Each with whether rows can be carried through it, and the shortest height that gives it a row.
SHORT_POOLS = {
    "MaxPool <kernel_shape = [2,2], strides = [2,2]>": (True, 1),
    "MaxPool <kernel_shape = [3,3], strides = [2,2]>": (True, 2),
    "MaxPool <kernel_shape = [5,5], strides = [3,3], pads = [1,1,1,1]>": (True, 1),
    "MaxPool <kernel_shape = [2,2], strides = [3,3], dilations = [2,2]>": (False, 1),
    "AveragePool <kernel_shape = [4,4], strides = [4,4]>": (False, 1),
    "AveragePool <kernel_shape = [2,2], strides = [2,2], count_include_pad = 1>": (False, 1),
}


def pooled_between_convolutions(pool, tail="y = Identity (c)"):
    text = f"""g (float[1,3,H,W] x) => (float[n,k,h,w] y) {{
        a = Conv <pads = [1,1,1,1]> (x, $same)  p = {pool} (a)  c = Conv <pads = [1,1,1,1]> (p, $same)  {tail} }}"""
    return parse(text, same=(3, 3, 3, 3), twice=np.float32([1, 1, 2, 2]))


def loop_ops(model):
    (loop,) = (node for node in model.graph.node if node.op_type == "Loop")
    return [node.op_type for node in loop.attribute[0].g.node]


@pytest.mark.parametrize("form", LOOPS)
@pytest.mark.parametrize("pool", SHORT_POOLS)
def test_a_pool_whose_only_window_overhangs_is_split_right_or_left_out(pool, form):
    can_carry, shortest = SHORT_POOLS[pool]
    model = pooled_between_convolutions(pool)
    result = split_by_hand(model, form, random.Random(0))
    assert (pool.split()[0] in loop_ops(result)) == (can_carry or form[0] is sliding)
    for height in (*range(shortest, 7), 30):
        for width in (shortest, height, 9):
            assert_same_outputs(model, result, lengths={"H": height, "W": width})


def test_a_skip_proves_that_a_pool_has_whole_windows():
    pool = "AveragePool <kernel_shape = [2,2], strides = [2,2]>"
    model = pooled_between_convolutions(pool, "up = Resize (c, , $twice)  y = Concat <axis = 1> (a, up)")
    result = split_by_hand(model, (carrying, Join.SEQUENCE), random.Random(0))
    assert "AveragePool" in loop_ops(result)
    for height in (2, 6, 30):
        assert_same_outputs(model, result, lengths={"H": height, "W": 2})


@pytest.mark.parametrize("join", Join)
def test_padding_around_a_tensor_of_no_rows_is_all_zeros(join):
    text = """g (float[1,3,H,6] x) => (float[n,c,h,w] y) {
        a = Conv <pads = [1,1,1,1]> (x, $same)  p = MaxPool <kernel_shape = [3,1]> (a)  y = Pad (p, $widths) }"""
    model = parse(text, same=(3, 3, 3, 3), widths=[0, 0, 2, 0, 0, 0, 1, 0])
    result = split_by_hand(model, (carrying, join), random.Random(0))
    assert "Pad" in loop_ops(result)
    for height in (2, 3, 20):
        assert_same_outputs(model, result, lengths={"H": height})
