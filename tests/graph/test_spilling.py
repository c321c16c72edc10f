"""A large model in one file is read and written weight by weight, and is the same model for it."""

import tracemalloc

import numpy as np
import onnx
import pytest
from support.models import assert_same_outputs, parse

import onnxfit
from onnxfit import limits
from onnxfit.graph import load, save, spilling

WIDTH = 256
LAYERS = """g (float[2,256] x) => (float[2,256] y) {
    t = Transpose($a) p = MatMul(x, t) q = MatMul(p, $b) h = Cast<to=1>($half) r = MatMul(q, h) y = Add(r, $bias) }"""


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES_IN_MEMORY", 1 << 16)
    monkeypatch.setattr(spilling, "LARGE_BYTES", 1 << 12)


@pytest.fixture
def path(tmp_path):
    square = (WIDTH, WIDTH)
    model = parse(LAYERS, a=square, b=square, bias=(WIDTH,), half=np.eye(WIDTH, dtype=np.float16))
    model.doc_string = "after the graph"
    model.graph.initializer[1].doc_string = "b's own"
    model.metadata_props.add(key="k", value="v")
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_it_is_saved_as_protobuf_would_save_it(path):
    model = load.load(path)
    assert sum(isinstance(weight, spilling.SpilledWeight) for weight in save.weights(model).values()) == 3
    assert save.save(model, path.with_name("out.onnx")) == [path.with_name("out.onnx")]
    assert onnx.load(path.with_name("out.onnx")) == save.to_proto(load.load(onnx.load(path)))


def test_it_is_verified_and_may_replace_its_own_file(path):
    original = onnx.load(path)
    result = onnxfit.optimize(path, latency=False)
    result.save(path)
    assert result.report.verification.status == "verified"
    assert [file.name for file in path.parent.iterdir()] == ["m.onnx"]
    assert_same_outputs(original, onnx.load(path))


def test_its_weights_outlive_the_file(path):
    original = onnx.load(path)
    model = load.load(load.load(path))
    path.write_bytes(b"")
    assert_same_outputs(original, save.to_proto(model))


def test_a_weight_that_is_not_stored_as_raw_bytes_is_kept(path):
    model = onnx.load(path)
    numbers = onnx.numpy_helper.to_array(model.graph.initializer[0])
    model.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("a", 1, numbers.shape, numbers.ravel().tolist()))
    onnx.save(model, path)
    save.save(load.load(path), path)
    assert_same_outputs(model, onnx.load(path))


@pytest.mark.parametrize("kept", [1 << 17, -3])
def test_a_truncated_file_is_named_as_such(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(onnxfit.ModelError, match="truncated"):
        load.load(path)


def test_only_a_few_weights_are_in_memory_at_once(tmp_path):
    body = " ".join(f"x{n + 1} = MatMul(x{n}, $w{n})" for n in range(40))
    weights = {f"w{n}": (WIDTH, WIDTH) for n in range(40)}
    onnx.save(parse(f"g (float[2,256] x0) => (float[2,256] x40) {{ {body} }}", **weights), tmp_path / "m.onnx")
    tracemalloc.start()
    save.save(load.load(tmp_path / "m.onnx"), tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "m.onnx").stat().st_size / 4
