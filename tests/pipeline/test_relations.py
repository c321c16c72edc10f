"""`verify` follows the record of each change with no flags, and still sees a result that is wrong."""

import numpy as np
import onnx
import pytest
from support.models import parse

import onnxfit

MODEL = (
    """g (float[1,3,8,8] x) => (float[1,4,6,6] y) { c = Conv (x, $w)  r = Relu (c)  d = Conv (r, $v)  y = Tanh (d) }"""
)
FRAMES = {"input_layout": "nhwc", "input_type": "uint8", "std": 255}
CHANGES = {
    "batch": {"batch": 3},
    "any batch": {"batch": "n"},
    "start": {"inputs": "r"},
    "end": {"outputs": "d"},
    "opset": {"opset": 13},
    "float16": {"precision": "float16"},
    "types": {"input_type": "float16", "output_type": "float16"},
    "frames": FRAMES,
    "several": {"batch": 2, "outputs": "d", "output_layout": "nhwc", "rename": {"x": "frame"}, **FRAMES},
}


def original(sign=1):
    v = np.random.default_rng(1).standard_normal((4, 4, 1, 1)).astype("f") / 8
    return parse(MODEL, w=(4, 3, 3, 3), v=sign * v)


@pytest.mark.parametrize("change", CHANGES)
def test_verify_follows_a_change(change):
    changed = onnxfit.optimize(original(), verify=False, **CHANGES[change]).model
    assert onnxfit.verify(original(), changed).report.status == "verified"
    assert onnxfit.verify(original(sign=-1), changed).report.status == "differs"


def test_a_later_job_adds_to_the_record():
    first = onnxfit.optimize(original(), batch=2, verify=False).model
    second = onnxfit.optimize(first, verify=False, **FRAMES).model
    assert all(onnxfit.verify(*pair) for pair in [(original(), second), (first, second), (second, original())])


def test_exact_rewrites_leave_no_record():
    assert list(onnxfit.optimize(original(), verify=False).model.metadata_props) == []


@pytest.mark.parametrize("record", ["{", '{"steps": [{"kind": "from the future"}]}'])
def test_a_record_that_cannot_be_read_is_named(record):
    model = original()
    onnx.helper.set_model_props(model, {"onnxfit.relation": record})
    with pytest.raises(onnxfit.ModelError, match=r"onnxfit\.relation"):
        onnxfit.verify(original(), model)
