"""The exit status tells the truth, and no file of the user's is lost."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import parse

import onnxfit
from onnxfit import cli
from onnxfit.runtime import compilers
from onnxfit.runtime.base import RunError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, op in (("a", "Relu"), ("b", "Neg")):
        onnx.save(parse(f"g (float[2,8] x) => (float[2,8] y) {{ y = {op} (x) }}"), f"{name}.onnx")


@pytest.mark.parametrize(
    ("other", "flags", "status"), [("b.onnx", ["--json"], 1), ("b.onnx", [], 1), ("a.onnx", [], 0)]
)
def test_a_closed_pipe_does_not_change_the_exit_status(other, flags, status):
    command = [sys.executable, "-m", "onnxfit", "verify", "a.onnx", other, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert b"Traceback" not in child.stderr.read()
    assert child.returncode == status


def test_a_model_that_does_not_compile_exits_1(monkeypatch, capsys):
    class Refusing:
        def is_at_hand(self):
            return True

        def assign(self, model, python):
            raise RunError("no")

    monkeypatch.setitem(compilers.COMPILERS, "qnn-htp", Refusing())
    assert cli.run(["partition", "a.onnx", "--target", "qnn", "--check"]) == 1
    assert "does not compile" in capsys.readouterr().out


def test_the_data_file_is_not_overwritten():
    np.savez("data.npz", x=np.ones((2, 8)))
    assert cli.run(["optimize", "a.onnx", "data.npz", "--data", "./data.npz"]) == 2
    with pytest.raises(onnxfit.UsageError, match="is run on"):
        onnxfit.optimize("a.onnx", data="data.npz").save("data.npz")
    assert np.load("data.npz")["x"].sum() == 16


@pytest.mark.parametrize("text", ['{"name": "my app"}', "not JSON"])
def test_only_a_manifest_of_ours_is_overwritten(text):
    command = ["partition", "a.onnx", "--target", "xnnpack", "--export", "parts"]
    assert [cli.run(command), cli.run(command)] == [0, 0]
    Path("parts/manifest.json").write_text(text)
    assert cli.run(command) == 2
    assert Path("parts/manifest.json").read_text() == text


def packed(array, save=np.savez):
    save(file := io.BytesIO(), x=array)
    return file.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


SQUEEZED = packed(np.random.default_rng(0).random((2, 8)), np.savez_compressed)
BAD_DATA = {
    "text": packed(np.full((2, 8), "a")),
    "objects": packed(np.full((2, 8), None)),
    "complex": packed(np.full((2, 8), 1j)),
    "cut off": packed(np.ones((2, 8)))[:100],
    "damaged": SQUEEZED[:60] + b"\xff" * 40 + SQUEEZED[100:],
    "bad header": zipped("x.npy", b"\x93NUMPY\x01\x00\x10\x00{'descr': (((   "),
    "another zip": zipped("x", b"hello"),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_data_gets_one_message(name, capsys):
    Path("data.npz").write_bytes(BAD_DATA[name])
    assert cli.run(["optimize", "a.onnx", "out.onnx", "--data", "data.npz"]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_what_is_unchecked_is_in_the_last_line_and_the_json(capsys):
    onnx.save(parse("g (float[8] x) => (float[8] y) { y = vendor.Warp (x) }"), "custom.onnx")
    assert cli.run(["optimize", "custom.onnx", "out.onnx", "--rtol", "0.1", "--atol", "0.1"]) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    cli.run(["optimize", "custom.onnx", "out.onnx", "--json"])
    (entry,) = json.loads(capsys.readouterr().out)["verification"]["unchecked"]
    assert "Warp" in entry
    assert entry in last


def test_edits_to_the_results_model_are_saved():
    result = onnxfit.optimize("a.onnx")
    result.save("plain.onnx")
    assert result.model.graph.node[0].op_type == "Relu"
    result.save("read.onnx")
    assert Path("read.onnx").read_bytes() == Path("plain.onnx").read_bytes()
    result.model.graph.node[0].op_type = "Abs"
    result.model.metadata_props.add(key="labels", value="cat")
    result.save("edited.onnx")
    saved = onnx.load("edited.onnx")
    assert (saved.graph.node[0].op_type, saved.metadata_props[0].value) == ("Abs", "cat")
    assert isinstance(result.report, onnxfit.OptimizeReport)
