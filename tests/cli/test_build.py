import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import parse

import onnxfit
from onnxfit import cli

MODEL = "g (float[N,3,8,8] x) => (float[N,4,6,6] y) { c = Conv (x, $w)  y = Identity (c) }"
UNRUNNABLE = "g (float[2] x) => (float[2] y) { a = Identity (x)  y = vendor.Magic (a) }"
HEAD = "format_version = 1\n"
ENTRY = '[[models]]\ninput = "in.onnx"\noutput = "out/a.onnx"\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The command runs outside the recipe's folder."""
    monkeypatch.chdir(tmp_path)
    Path("project").mkdir()
    onnx.save(parse(MODEL, w=(4, 3, 3, 3)), "project/in.onnx")


def build(text, *flags, encoding="utf-8"):
    Path("project/onnxfit.toml").write_bytes(text.encode(encoding))
    return cli.run(["build", "project/onnxfit.toml", *flags])


def test_a_recipe_gives_what_the_flags_give(capsys):
    Path("project/board.toml").write_text(HEAD)
    np.savez("project/samples.npz", x=np.ones((2, 3, 8, 8), "f"))
    keys = 'input_shape = [1, 3, 8, 8]\nrename = { y = "out" }\ndata = "samples.npz"\nreport = "out/a.html"\n'
    assert build(f'{HEAD}[defaults]\ntarget = "board.toml"\n{ENTRY}{keys}') == 0
    assert "verified" in capsys.readouterr().out
    flags = "--input-shape 1x3x8x8 --rename y=out --target project/board.toml"
    assert cli.run(["optimize", "project/in.onnx", "b.onnx", *flags.split()]) == 0
    assert Path("project/out/a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    assert "Verified" in Path("project/out/a.html").read_text()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\N{BYTE ORDER MARK}" + text.replace("\n", "\r\n"),
        lambda text: text.replace("input_shape", "Input-Shape").replace("[[models]]", "[[Models]]"),
        lambda text: text.replace("[1, 3, 8, 8]", '"x=1x3x8x8"'),
        lambda text: text.replace("[1, 3, 8, 8]", "{ x = [1, 3, 8, 8] }"),
        lambda text: text.replace('"out/a.onnx"', "' out\\a.onnx '"),
        lambda text: text.replace("verify = false", 'no-verify = "TRUE"'),
    ],
)
def test_a_recipe_as_people_save_it_gives_the_same_model(saved):
    assert build(saved(f"{HEAD}{ENTRY}input_shape = [1, 3, 8, 8]\nverify = false\n")) == 0
    clean = onnxfit.optimize("project/in.onnx", input_shape=[1, 3, 8, 8], verify=False)
    assert onnx.load("project/out/a.onnx") == clean.model


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (ENTRY.replace("a.onnx", "b.onnx") + 'taget = "cpu"', "model 2: unknown key 'taget'"),
        (ENTRY.replace("a.onnx", "b.onnx") + 'target = "cpux"', "model 2: unknown target 'cpux'"),
        (ENTRY.replace("a.onnx", "b.onnx") + 'skip = "fold-afine"', "fold-affine"),
        (ENTRY.replace("a.onnx", "b.onnx") + 'memory_budget = "lots"', "model 2"),
        (ENTRY.replace("a.onnx", "b.onnx") + "max_error = 5", 'write "5%"'),
        (ENTRY.replace("out/", "./out/../out/"), "is also the output of model 1"),
        (ENTRY.replace("out/a", "in"), "is also the input of model 1"),
        ('[[models]]\ninput = "in.onnx"', "it has no output"),
        ("target = cpu", "line 5"),
    ],
)
def test_a_mistake_anywhere_is_named_before_anything_is_built(more, message, capsys):
    assert build(HEAD + ENTRY + more) == 2
    assert message in capsys.readouterr().err
    assert not Path("project/out").exists()


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (ENTRY, "utf-8", "format_version is missing"),
        ("format_version = 2\n" + ENTRY, "utf-8", "format_version is 2"),
        (HEAD + ENTRY.replace("[[models]]", "[models]"), "utf-8", "two brackets"),
        (HEAD + ENTRY, "utf-16", "UTF-8"),
    ],
)
def test_a_file_that_is_no_recipe_gets_its_cause(text, encoding, message, capsys):
    assert build(text, encoding=encoding) == 2
    assert message in capsys.readouterr().err


def test_the_build_goes_on_after_a_failure(capsys):
    failing = '[[models]]\ninput = "gone.onnx"\noutput = "x.onnx"\n[[models]]\ninput = "x.onnx"\noutput = "y.onnx"\n'
    onnx.save(onnx.load("project/in.onnx"), "project/x.onnx")  # left by an earlier build
    assert build(HEAD + failing + ENTRY, "--json") == 1
    errors = [model["error"] for model in json.loads(capsys.readouterr().out)["models"]]
    assert ("gone.onnx" in errors[0], errors[1:]) == (True, ["its input, x.onnx, was not made", None])
    assert Path("project/out/a.onnx").exists()


def test_strict_writes_no_unverified_model():
    onnx.save(parse(UNRUNNABLE), "project/in.onnx")
    assert build(HEAD + ENTRY, "--strict") == 1
    assert cli.run(["optimize", "project/in.onnx", "b.onnx", "--strict"]) == 1
    assert list(Path().rglob("[ab].onnx")) == []
    assert build(HEAD + ENTRY) == 0
    assert cli.run(["optimize", "project/in.onnx", "b.onnx", "--strict", "--no-verify"]) == 2
