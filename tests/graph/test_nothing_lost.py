"""Saving a model never changes what another file means."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import assert_same_outputs, parse

import onnxfit
from onnxfit import cli

TABLE = np.arange(4096, dtype=np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def layer(factor=2.0):
    text = "g (float[2,32] x) => (float[2,48] y) { p = MatMul (x, $w)  y = Mul (p, $s) }"
    return parse(text, w=(32, 48), s=np.full(48, factor, np.float32))


def stored(name, factor=2.0):
    onnx.save(layer(factor), name, save_as_external_data=True, location=f"{name}.data")
    return name


def test_a_backup_keeps_its_weights(capsys):
    shutil.copy(stored("m.onnx"), "backup.onnx")
    assert cli.run(["optimize", "m.onnx", "m.onnx"]) == 0
    assert "no longer uses m.onnx.data" in capsys.readouterr().err
    for name in ("backup.onnx", "m.onnx"):
        assert_same_outputs(layer(), onnx.load(name))


def test_a_renamed_result_keeps_its_weights():
    onnxfit.optimize(stored("first.onnx")).save("out.onnx")
    Path("out.onnx").rename("kept.onnx")
    onnxfit.optimize(stored("second.onnx", 3.0)).save("out.onnx")
    assert_same_outputs(layer(), onnx.load("kept.onnx"))
    assert_same_outputs(layer(3.0), onnx.load("out.onnx"))


def test_results_may_be_saved_over_each_other_and_over_their_source():
    first, second = (
        onnxfit.optimize(stored("m.onnx") if not skip else "m.onnx", skip=skip) for skip in ((), "fold-affine")
    )
    first.save("m.onnx")
    second.save("m.onnx")
    first.save("out.onnx")
    assert_same_outputs(layer(), onnx.load("out.onnx"))


def test_weights_that_changed_since_they_were_read_are_not_saved():
    result = onnxfit.optimize(stored("m.onnx"))
    Path("m.onnx.data").write_bytes(bytes(7000))
    for use in (lambda: result.save("out.onnx"), lambda: result.model):
        with pytest.raises(onnxfit.ModelError, match="was changed or removed"):
            use()


def test_a_damaged_data_file_is_neither_used_nor_replaced():
    result = onnxfit.optimize(stored("m.onnx"))
    result.save("out.onnx")
    (data,) = Path().glob("out.onnx.*.data")
    data.write_bytes(b"damaged")
    with pytest.raises(onnxfit.UsageError, match="move it away"):
        result.save("out.onnx")
    assert data.read_bytes() == b"damaged"


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize("is_list", [False, True])
def test_a_tensor_in_an_attribute_follows_the_model(size, is_list):
    model = parse("g (float[4] x) => (float[4] y) { a = Identity (x)  y = vendor.Table (a) }")
    table = onnx.numpy_helper.from_array(TABLE[:size], "table")
    model.graph.node[1].attribute.append(onnx.helper.make_attribute("table", [table] if is_list else table))
    Path("in").mkdir()
    onnx.save(
        model, "in/m.onnx", save_as_external_data=True, location="m.data", convert_attribute=True, size_threshold=0
    )
    result = onnxfit.optimize("in/m.onnx", verify=False)
    result.save("out.onnx")
    in_memory = result.model
    shutil.rmtree("in")
    for saved in (onnx.load("out.onnx"), in_memory):
        (attribute,) = saved.graph.node[-1].attribute
        kept = attribute.tensors[0] if is_list else attribute.t
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(kept), TABLE[:size])


def test_a_model_is_not_replaced_by_one_that_does_not_load():
    before = Path(stored("m.onnx")).read_bytes()
    result = onnxfit.optimize("m.onnx", verify=False)
    result.model.graph.node[0].op_type = "NoSuchOp"
    with pytest.raises(onnxfit.UnmetError, match="was not replaced"):
        result.save("m.onnx")
    assert Path("m.onnx").read_bytes() == before
    result.save("other.onnx")


@pytest.mark.parametrize("output", ["mine.toml", "base.toml", "m.onnx.data", "other.onnx.data"])
def test_only_a_model_is_replaced_by_a_model(output):
    Path("base.toml").write_text("format_version = 1\n")
    Path("mine.toml").write_text('format_version = 1\nextends = "base.toml"\n')
    stored("m.onnx"), stored("other.onnx")
    before = Path(output).read_bytes()
    assert cli.run(["optimize", "m.onnx", output, "--target", "mine.toml", "--no-verify"]) == 2
    assert Path(output).read_bytes() == before


@pytest.mark.parametrize("output", ["m.onnx", "m.onnx.data"])
def test_a_report_is_not_written_over_its_model(output):
    with pytest.raises(onnxfit.UsageError, match="input model"):
        onnxfit.inspect(stored("m.onnx")).save(output)


def test_no_folder_is_named_in_a_report(tmp_path):
    model = layer()
    model.ir_version = 99
    onnx.save(model, "m.onnx")
    report = onnxfit.optimize(tmp_path / "m.onnx").report
    assert "m.onnx" in report.verification.message
    assert tmp_path.name not in json.dumps(report.to_dict())


def test_an_attribute_with_no_type_is_named():
    model = parse("g (float[2,3] x) => (float[3,2] y) { y = Transpose <perm = [1, 0]> (x) }")
    model.graph.node[0].attribute[0].ClearField("type")
    with pytest.raises(onnxfit.ModelError, match="attribute 'perm' of Transpose 'y' has no type"):
        onnxfit.optimize(model)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_closed_streams_do_not_fail_a_run():
    command = f'"{sys.executable}" -m onnxfit optimize {stored("m.onnx")} out.onnx <&- >&- 2>&-'
    assert subprocess.run(command, shell=True).returncode == 0
    assert_same_outputs(layer(), onnx.load("out.onnx"))
