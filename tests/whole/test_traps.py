"""Small models of the kinds that optimizers are known to get wrong. cases.json names each fault."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import assert_same_outputs, draw, ops, run, session

import onnxfit

FOLDER = Path(__file__).with_name("traps")
CASES = json.loads((FOLDER / "cases.json").read_text())


@pytest.mark.parametrize("target", ["generic", "cpu", "qnn"])
@pytest.mark.parametrize("name", CASES)
def test_trap_keeps_its_outputs(name, target):
    case = CASES[name]
    path = FOLDER / case["file"]
    model = onnx.parser.parse_model(path.read_text()) if path.suffix == ".onnxtxt" else onnx.load(path)
    result = onnxfit.optimize(path, target=target, verify=False)
    assert result.report.rolled_back == []
    if case.get("norun"):
        assert ops(result) == ops(model)
        return
    onnx.checker.check_model(result.model, full_check=True)
    assert result.model.ByteSize() <= 1.5 * model.ByteSize() + 8000
    assert ops(result).count("Transpose") <= case.get("max_transposes", len(ops(result)))
    if case.get("random"):
        again, feeds = session(result.model), draw(model)
        assert not any(np.array_equal(a, b) for a, b in zip(again.run(None, feeds), again.run(None, feeds)))
        return
    assert_same_outputs(model, result.model, case.get("step", 0))
    for overridden in case.get("override", ()):
        feeds = draw(model) | {overridden: np.full(4, 2, np.float32)}
        np.testing.assert_array_equal(run(result.model, feeds), run(model, feeds))
