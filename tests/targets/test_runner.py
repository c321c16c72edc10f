import json
import threading
from pathlib import Path

import numpy as np
import pytest
from support.models import draw, parse, run

import onnxfit
from onnxfit import cli
from onnxfit.runtime import devices, manifest

MODEL = parse(
    "g (float[n,2,12,5] x, float[2] unused) => (float[n,3,10,3] file, float[n,2,12,5] x) { file = Conv (x, $w) }",
    w=(3, 2, 3, 3),
)


@pytest.fixture
def folder(tmp_path):
    shared = onnxfit.split(MODEL, ratio="1:1", devices="a,b", everywhere=True, verify=False)
    onnxfit.partition(shared.model, export=tmp_path / "parts")
    return tmp_path / "parts"


def test_the_outputs_are_the_models(folder):
    with onnxfit.Runner(folder, {"a": "CPUExecutionProvider", "b": ("cpu", {})}) as runner:
        for seed in range(2):
            feeds = draw(MODEL, seed)
            for got, want in zip(runner.run(feeds).values(), run(MODEL, feeds), strict=True):
                np.testing.assert_allclose(got, want, atol=1e-5)


def test_the_devices_run_side_by_side(folder, monkeypatch):
    both_started = threading.Barrier(2, timeout=60)
    plain = devices.DeviceSession.run

    def meeting(session, outputs, feeds):
        if "x" in feeds:
            both_started.wait()
        return plain(session, outputs, feeds)

    monkeypatch.setattr(devices.DeviceSession, "run", meeting)
    assert list(onnxfit.Runner(folder).run(draw(MODEL))) == ["file", "x"]


def test_the_prediction_is_the_longest_way():
    steps = [("a", "x", "p"), ("b", "x", "q"), ("a", "p", "r"), ("host", "qr", "y")]
    listed = manifest.Manifest(["x"], ["y"], [manifest.ManifestStep("", d, list(i), list(o)) for d, i, o in steps])
    assert (listed.longest_way([1, 5, 2, 1]), listed.longest_way([3, 1, 4, 1])) == (6, 8)


def test_the_command_saves_the_outputs_and_reports_both_times(folder, tmp_path, capsys):
    feeds = draw(MODEL)
    np.savez(tmp_path / "in.npz", x=feeds["x"].astype(np.float64))
    words = ["run", str(folder), "--data", str(tmp_path / "in.npz"), "--save", str(tmp_path / "out.npz")]
    assert cli.run([*words, "--provider", "a=cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [step["device"] for step in report["steps"]] == ["a", "b", "host"]
    assert 0 < report["predicted"] < report["in_sequence"] and report["measured"] > 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["file"], run(MODEL, feeds)[0], atol=1e-5, strict=True)
    assert cli.run(words) == 0
    assert "predict" in capsys.readouterr().out


def test_several_samples_are_stacked(folder, tmp_path):
    samples = [draw(MODEL, seed, {"n": 1}) for seed in range(3)]
    assert onnxfit.run(folder, data=samples, save=tmp_path / "out.npz").report.samples == 3
    want = [run(MODEL, feeds)[0] for feeds in samples]
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["file"], np.stack(want), atol=1e-5, strict=True)


def edited(old, new):
    return lambda folder: (folder / "manifest.json").write_text(
        (folder / "manifest.json").read_text().replace(old, new)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "01_b.onnx").unlink(), "the part 01_b.onnx is missing"),
        (lambda folder: (folder / "01_b.onnx").write_text("cut off"), "the part 01_b.onnx does not load"),
        (lambda folder: (folder / "manifest.json").unlink(), "has no manifest.json"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "is damaged"),
        (edited("00_a.onnx", "../parts/00_a.onnx"), "is missing"),
        (edited('"format_version": 1', '"format_version": 2'), "format version 2"),
        (edited('"unused"\n  ],\n  "outputs": [', '"unused"], "outputs": ["lost",'), "no step that writes 'lost'"),
        (edited('"device": "b"', '"device": "cann"'), "needs CANNExecutionProvider.*--provider cann=cpu"),
    ],
)
def test_a_folder_that_cannot_run_is_explained(folder, damage, message):
    damage(folder)
    with pytest.raises(onnxfit.OnnxfitError, match=message):
        onnxfit.Runner(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"provider": {"a": "cudda"}}, "did you mean 'cuda'"),
        ({"provider": {"npu": "cpu"}}, "unknown device 'npu'"),
        ({"provider": {"": "cuda"}}, "as in a=cuda"),
        ({"data": None}, "needs --data"),
        ({"data": {"x": np.zeros((1, 2, 9, 5))}}, "input 'x' has shape"),
        ({"save": "in.npz"}, "it is data that the model is run on"),
        ({"save": "parts/00_a.onnx"}, "ends in .npz"),
    ],
)
def test_a_wrong_request_is_explained(folder, options, message, monkeypatch):
    monkeypatch.chdir(folder.parent)
    np.savez("in.npz", **draw(MODEL))
    with pytest.raises(onnxfit.UsageError, match=message):
        onnxfit.run(folder, **{"data": "in.npz"} | options)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [({}, "no array for input 'x'"), ({"X": 0}, "did you mean 'x'"), ({"x": np.zeros(3)}, "00_a.onnx does not run")],
)
def test_wrong_feeds_are_explained(folder, feeds, message):
    with pytest.raises(onnxfit.OnnxfitError, match=message):
        onnxfit.Runner(folder).run(feeds)


@pytest.mark.parametrize(("release", "device"), [("first", "xnnpack"), ("second", "profile")])
def test_a_released_export_runs_once_its_provider_is_replaced(release, device):
    released = Path(__file__).parents[1] / "formats/released"
    runner = onnxfit.Runner(released / release / "parts", {device: "cpu"})
    feeds = {entry.name: np.ones(entry.shape, np.float32) for entry in runner.inputs}
    np.testing.assert_allclose(runner.run(feeds)["y"], run(released / "model.onnx", feeds)[0], atol=1e-5)
