import pytest
from support.models import parse

import onnxfit
from onnxfit.qdq import Selector
from onnxfit.targets.loading import load_target

QUANTIZED_ERF = """g (uint8[2,3] x) => (uint8[2,3] y) <float s = {0.1}, uint8 z = {128}> {
    a = DequantizeLinear (x, s, z)  b = Erf (a)  y = QuantizeLinear (b, s, z) }"""
ONLY_QUANTIZED = 'format_version = 1\ntakes_unlisted_ops = true\n[ops.Erf]\ntypes = []\nquantized_types = ["uint8"]\n'


def refusal(target):
    return target.refusal(onnxfit.load(parse(QUANTIZED_ERF)).graph[1])


def test_a_selector_comes_from_a_profile_or_a_registry(tmp_path):
    path = tmp_path / "device.toml"
    path.write_text(ONLY_QUANTIZED)
    assert "float32" in refusal(load_target(path))
    registry = onnxfit.Registry()
    registry.register_selector(Selector("Erf", {"Erf": ()}))
    assert refusal(registry.extend(load_target(path))) is None
    path.write_text(ONLY_QUANTIZED + '[[selectors]]\nname = "Erf"\nops = ["erf"]')
    assert refusal(load_target(path)) is None


def test_a_registered_selector_reaches_optimize():
    asked = []
    registry = onnxfit.Registry()
    registry.register_selector(Selector("Erf", {"Erf": ()}, check=asked.append))
    onnxfit.optimize(parse(QUANTIZED_ERF), target="qnn", registry=registry, verify=False)
    assert {group.target.op_type for group in asked} == {"Erf"}


def test_a_cost_model_is_named_or_explained(tmp_path):
    path = tmp_path / "device.toml"
    path.write_text('format_version = 1\ncost_model = "OnnxRuntime_CPU"')
    assert load_target(path).cost_model == "onnxruntime-cpu"
    path.write_text('format_version = 1\ncost_model = "plane"')
    with pytest.raises(onnxfit.UsageError, match="did you mean 'plain'"):
        load_target(path)


def test_a_group_of_the_target_counts_at_its_integer_size(tmp_path):
    path = tmp_path / "device.toml"
    path.write_text(ONLY_QUANTIZED)
    apart = onnxfit.inspect(parse(QUANTIZED_ERF), target=path, run=False).report
    path.write_text(ONLY_QUANTIZED + '[[selectors]]\nname = "Erf"\nops = ["erf"]')
    grouped = onnxfit.inspect(parse(QUANTIZED_ERF), target=path, run=False).report
    assert (apart.memory.live_peak, apart.quantization.groups) == (48, 0)
    assert (grouped.memory.live_peak, grouped.quantization.groups) == (6, 1)


@pytest.mark.parametrize("width", [32, 48])
def test_a_budget_keeps_a_group_of_the_target_whole(width):
    text = f"""g (float[1,2,32,{width}] x) => (float[1,1,32,{width}] y) <float s = {{0.1}}, uint8 z = {{128}}> {{
        wide = Conv <pads = [1,1,1,1]> (x, $u)  q = QuantizeLinear (wide, s, z)
        a = DequantizeLinear (q, s, z)  b = Erf (a)  c = QuantizeLinear (b, s, z)
        d = DequantizeLinear (c, s, z)  y = Conv (d, $v) }}"""
    registry = onnxfit.Registry()
    registry.register_selector(Selector("Erf", {"Erf": ()}))
    model = parse(text, u=(16, 2, 3, 3), v=(1, 16, 1, 1))
    apart, grouped = (
        onnxfit.optimize(model, memory_budget="min", no_loops=True, max_extra_work="500%", registry=own).report
        for own in (None, registry)
    )
    assert grouped.verification.status == "verified"
    assert [region.nodes for region in apart.regions] == [7]
    assert [region.nodes for region in grouped.regions] == [5]
