from pathlib import Path

import numpy as np
import pytest
from support.models import parse

import onnxfit
from onnxfit import samples
from onnxfit.samples.reading import Data


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()


def model(shape, body="y = Relu (x)"):
    return parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ {body} }}", top=50.0)


def shapes_of(data, shape):
    return [feeds["x"].shape for feeds in samples.for_model(Data(data), onnxfit.load(model(shape)))]


@pytest.mark.parametrize(
    ("declared", "stored", "read"),
    [
        ("1,4", (3, 4), [(1, 4)] * 3),
        ("2,4", (6, 4), [(2, 4)] * 3),
        ("1,4", (3, 1, 4), [(1, 4)] * 3),
        ("N,4", (3, 4), [(1, 4)] * 3),
        ("1,4", (4,), [(1, 4)]),
        ("sequence,4", (3, 4), [(3, 4)]),
    ],
)
def test_a_stack_is_cut_into_samples(declared, stored, read):
    np.savez_compressed("stack.npz", x=np.ones(stored))
    assert shapes_of("stack.npz", declared) == read


def test_a_folder_holds_samples_of_any_size_and_hidden_files_are_left_out():
    np.savez("set/a.npz", x=np.ones((1, 2)))
    np.savez("set/b.npz", np.ones((1, 5)))
    Path("set/b.npz").rename("set/b.NPZ")
    Path("set/._a.npz").write_text("a resource fork")
    assert shapes_of("set", "1,T") == [(1, 2), (1, 5)]


def test_a_fault_that_only_the_last_sample_shows_is_seen():
    stack = np.random.default_rng(0).random((12, 4), "f")
    stack[-1] *= 1000
    clipped = model("1,4", "r = Relu (x)  y = Min (r, $top)")
    assert onnxfit.verify(model("1,4"), clipped, data={"x": stack[:-1]})
    assert onnxfit.verify(model("1,4"), clipped, data={"x": stack}).report.status == "differs"


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"z": np.ones((1, 4))}, "unknown input 'z'"),
        ({"x": np.ones((1, 5))}, r"input 'x' has shape \[1, 5\]"),
        ({"x": np.array([list("abcd")])}, "input 'x' is <U1"),
    ],
)
def test_a_bad_sample_is_named_with_its_file(arrays, message):
    np.savez("set/a.npz", x=np.ones((1, 4)))
    np.savez("set/b.npz", **arrays)
    with pytest.raises(onnxfit.UsageError, match=rf"b\.npz: .*{message}"):
        onnxfit.optimize(model("1,4"), data="set")


def test_an_empty_folder_says_what_to_put_there():
    with pytest.raises(onnxfit.UsageError, match=r"numpy\.savez"):
        onnxfit.optimize(model("1,4"), data="set")
