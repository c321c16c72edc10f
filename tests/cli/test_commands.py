import json
import subprocess
import sys

import onnx
import pytest
from support.models import parse

from onnxfit import cli

MODEL = """g (float[N,8,8,3] x) => (float[N,4,6,6] y) { t = Transpose <perm = [0,3,1,2]> (x)  c = Conv (t, $w)  y = Identity (c) }"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL, w=(4, 3, 3, 3)), "in.onnx")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "key", "shown"),
    [
        ("optimize in.onnx out.onnx --input-shape x:1x8x8x3", "rolled_back", "Verified"),
        ("inspect in.onnx --target QNN", "inputs", "nhwc"),
        ("verify in.onnx in.onnx", "status", "Verified"),
        ("split in.onnx out.onnx --ratio 1:1", "regions", "ratio"),
        ("partition in.onnx --target coreml --export parts", "partitions", "manifest.json"),
        ("passes", "passes", "transpose-cut"),
        ("targets", "targets", "tensorrt-dla"),
    ],
)
def test_each_command_prints_text_or_one_json_object(command, key, shown, capsys):
    assert cli.run(command.split()) == 0
    assert shown in capsys.readouterr().out
    assert cli.run([*command.split(), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["format_version"], key in facts) == (1, True)


def test_no_check_is_never_called_verified(capsys):
    assert cli.run(["optimize", "in.onnx", "out.onnx", "--no-verify"]) == 0
    assert "verified" not in capsys.readouterr().out.lower().replace("unverified", "")


def test_a_request_that_cannot_be_met_exits_1(folder):
    onnx.save(parse(MODEL.replace("Identity", "Neg"), w=(4, 3, 3, 3)), "other.onnx")
    assert cli.run(["verify", "in.onnx", "other.onnx"]) == 1
    assert cli.run(["optimize", "in.onnx", "out.onnx", "--memory-budget", "100"]) == 1
    assert not (folder / "out.onnx").exists()


def unlinked():
    model = parse(MODEL, w=(4, 3, 3, 3))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "gone.bin")
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (parse(MODEL, w=(4, 3, 3, 3)).SerializeToString()[:300], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x1c\0\0\0TFL3", "TFLite"),
        (b"just some words", "not an ONNX model"),
        (unlinked(), "external data"),
        (
            parse("g (float[1] x) => (float[1] y) { a = Add (x, y)  y = Neg (a) }").SerializeToString(),
            "cycle",
        ),
        (
            parse("g (float[1] x) => (float[1] y) { y = Add (x, ghost) }").SerializeToString(),
            "nothing writes",
        ),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_bad_file_gets_one_message_and_the_output_survives(content, cause, folder, capsys):
    (folder / "bad.onnx").write_bytes(content)
    (folder / "out.onnx").write_bytes(b"keep me")
    assert cli.run(["optimize", "bad.onnx", "out.onnx"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert (cause in message, (folder / "out.onnx").read_bytes()) == (True, b"keep me")


@pytest.mark.parametrize(
    "flags",
    [
        "no/out.onnx",
        "out.onnx --report in.onnx",
        "out.onnx --data in.onnx",
        "out.onnx --target qnm",
        "out.onnx --option x",
        "out.onnx --max-extra-work 5",
    ],
)
def test_bad_usage_exits_2(flags, capsys):
    assert cli.run(["optimize", "in.onnx", *flags.split()]) == 2
    assert capsys.readouterr().err.startswith("onnxfit: error: ")


def test_names_from_the_model_stay_text_on_a_terminal(capsys):
    model = parse(MODEL, w=(4, 3, 3, 3))
    model.graph.node[0].name = "[red]\x1b[2J"
    onnx.save(model, "in.onnx")
    assert cli.run(["inspect", "in.onnx"]) == 0
    assert r"[red]\x1b[2J" in capsys.readouterr().out


def test_help_imports_nothing_heavy_and_the_module_runs():
    imported = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onnxfit", "optimize", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    modules = {line.rpartition("|")[2].strip() for line in imported.stderr.splitlines()}
    assert modules.isdisjoint({"numpy", "onnx", "onnx_ir", "onnxruntime", "rich", "jinja2"})
    subprocess.run([sys.executable, "-m", "onnxfit", "optimize", "in.onnx", "out.onnx"], check=True)
