"""Small models of the kinds that optimizers are known to get wrong. cases.json names each fault."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import draw, ops, session

import onnxfit

FOLDER = Path(__file__).with_name("traps")
CASES = json.loads((FOLDER / "cases.json").read_text())
SEEDS = range(3)


def feeds_for(model, case, seed):
    """The last seed has the lengths that the case is about."""
    given = case.get("values", {})
    tensors = onnx.ModelProto()
    tensors.graph.input.extend(value for value in model.graph.input if value.name not in given)
    tensors.graph.initializer.extend(w for w in model.graph.initializer if w.name not in case.get("override", ()))
    feeds = draw(tensors, seed, case.get("dims") if seed == SEEDS[-1] or case.get("dims_always") else None)
    for name, array in feeds.items():
        if array.dtype.kind == "f":
            feeds[name] = np.asarray(array * float(case.get("scale", 1)) + case.get("offset", 0), array.dtype)
        elif array.dtype.kind == "i" and "int_range" in case:
            low, high = case["int_range"]
            feeds[name] = np.asarray(low + array % (high - low + 1), array.dtype)
    for name, value in given.items():
        feeds[name] = {int(key): item for key, item in value.items()} if isinstance(value, dict) else np.array(value)
    return feeds


def assert_alike(want, got, case):
    if isinstance(want, dict):
        assert got == pytest.approx(want)
    elif isinstance(want, list):
        for pair in zip(want, got, strict=True):
            assert_alike(*pair, case)
    else:
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        tolerance = case.get("tol", 1e-5)
        allowed = max(tolerance, 1.001 * case.get("step", 0))
        np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, allowed, equal_nan=False)


@pytest.mark.parametrize("target", ["generic", "cpu", "qnn"])
@pytest.mark.parametrize("name", CASES)
def test_trap_keeps_its_outputs(name, target):
    case = CASES[name]
    path = FOLDER / case["file"]
    model = onnx.parser.parse_model(path.read_text()) if path.suffix == ".onnxtxt" else onnx.load(path)
    target = case.get("target", target)
    result = onnxfit.optimize(path, target=target, verify=False, input_shape=case.get("shapes"))
    assert result.report.rolled_back == []
    if case.get("norun"):
        assert ops(result) == ops(model)
        return
    if not case.get("nocheck"):
        onnx.checker.check_model(result.model, full_check=True)
    declared = {value.name: value.type for value in model.graph.input}
    assert "shapes" in case or all(value.type == declared[value.name] for value in result.model.graph.input)
    assert [value.name for value in result.model.graph.output] == [value.name for value in model.graph.output]
    assert result.model.ByteSize() <= 1.5 * model.ByteSize() + 8000
    assert ops(result).count("Transpose") <= case.get("max_transposes", len(ops(result)))
    assert "first_op" not in case or ops(result)[0] == case["first_op"]
    if "target" in case:
        before, after = (onnxfit.partition(each, target=target).report.refused for each in (model, result.model))
        assert len(after) <= len(before)
    original = session(model)
    optimized = session(result.model)
    for seed in SEEDS:
        feeds = feeds_for(model, case, seed)
        if case.get("random"):
            assert not any(map(np.array_equal, optimized.run(None, feeds), optimized.run(None, feeds)))
        else:
            assert_alike(original.run(None, feeds), optimized.run(None, feeds), case)
