"""The twin that measures a model's noise runs in every opset."""

import numpy as np
import onnx_ir as ir
import pytest
from support.models import draw, parse, run

import onnxfit
from onnxfit.verifier import noise_model
from onnxfit.verifier.traits import Traits


@pytest.mark.parametrize("opset", [21, 22])
def test_the_twin_is_off_by_a_little_both_ways(opset):
    original = parse("g (float[256] x) => (float[256] y) { y = Exp (x) }", opset)
    model = onnxfit.load(original)
    twin = ir.serde.serialize_model(noise_model.with_noise(model, Traits(model)))
    feeds = draw(original)
    error = run(twin, feeds)[0].astype(np.float64) / run(original, feeds)[0] - 1
    assert -1e-4 < error.min() < -1e-6
    assert 1e-6 < error.max() < 1e-4
