"""Every form of a split equals the unsplit graph, on random regions."""

import random
from collections import Counter
from fractions import Fraction

import onnx
from support.random_graphs import LOCAL, assert_close, random_model, reduce, there_and_back

import onnxfit
from onnxfit.graph import save
from onnxfit.rewrite.editor import Editor
from onnxfit.shapes import declare, infer
from onnxfit.splitting import loops, placing, planner, unrolled
from onnxfit.splitting.regions import Region

FORMS = ("unrolled", "sliding", "streaming")


def split_by_hand(model, form, pick):
    """Splits the longest region that the form can do. None if there is none."""
    loaded = onnxfit.load(model)
    editor, row_map = Editor(loaded), planner.row_map(loaded.graph)
    order = row_map.ordered()
    layers = [row_map.layers.get(unit) for unit in order]
    stretches = [layers[a:b] for a in range(len(layers)) for b in range(a + 1, len(layers) + 1) if all(layers[a:b])]
    for stretch in sorted(stretches, key=len, reverse=True):
        if len({row_map.rows[layer.unit.writes[0]].family for layer in stretch}) > 1:
            continue
        region = Region(row_map, stretch)
        if region.is_valid and (write := writer(editor, region, form, pick)):
            placing.reorder(loaded.graph, order)
            placing.replace_region(editor, region, write, form, 0, (0, 1))
            editor.finish()
            infer.infer_model(loaded)
            declare.declare(loaded, allowance=0, refine_outputs=False)
            return save.to_proto(loaded)
    return None


def writer(editor, region, form, pick):
    band, shares = pick.randint(1, 4), [Fraction(pick.randint(1, 3)) for _ in range(pick.randint(2, 4))]
    if form == "unrolled":
        return region.parts(shares) and (lambda _: unrolled.write(editor, region, shares))
    if form == "sliding":
        return (plan := region.sliding(band)) and (lambda anchor: loops.write_sliding(editor, region, plan, anchor))
    plan = loops.can_stream(region) and region.streaming(band)
    return plan and (lambda anchor: loops.write_streaming(editor, region, plan, anchor))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("batch", range(80 if metafunc.config.getoption("--exhaustive") else 8))


def test_every_form_equals_the_unsplit_graph(batch):
    tried = Counter()
    for seed in range(12 * batch, 12 * batch + 12):
        pick = random.Random(seed)
        rows = pick.choice([(pick.randint(17, 48), 6), (24, 24), (pick.randint(30, 70),), (pick.randint(12, 24), 4, 4)])
        model, feeds = random_model(seed, [*LOCAL, there_and_back, reduce], 8, quantize=seed % 4 == 0, rows=rows)
        for form in FORMS:
            if (result := split_by_hand(model, form, pick)) is not None:
                print(seed, form)
                tried[form] += 1
                onnx.checker.check_model(result, full_check=True)
                assert_close(model, result, feeds)
                cleaned = onnxfit.optimize(result, verify=False)
                assert cleaned.report.rolled_back == []
                assert_close(model, cleaned.model, feeds)
    assert min(tried[form] for form in FORMS) >= 8
