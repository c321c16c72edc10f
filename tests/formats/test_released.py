"""The files in `released/` were written by the first release. Never write them anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import run

import onnxfit

RELEASED = Path(__file__).with_name("released")
MODEL = RELEASED / "model.onnx"
CAMERA = {"input_layout": "nhwc", "input_type": "uint8", "mean": "120,115,100", "std": "58,57,56", "bgr": True}
REPORTS = {
    "optimize": lambda: onnxfit.optimize(MODEL, **CAMERA),
    "inspect": lambda: onnxfit.inspect(MODEL),
    "verify": lambda: onnxfit.verify(MODEL, RELEASED / "camera.onnx"),
    "partition": lambda: onnxfit.partition(MODEL, target="xnnpack"),
}


def lost_keys(old, new, path=""):
    if isinstance(old, dict) and not path.endswith(("/ops", "/refused_by_cause")):
        return [
            lost
            for key in old
            for lost in (lost_keys(old[key], new[key], f"{path}/{key}") if key in new else [f"{path}/{key}"])
        ]
    if isinstance(old, list) and old and new:
        return lost_keys(old[0], new[0], path)
    return [] if old is None or type(old) is type(new) else [path]


@pytest.mark.parametrize("command", REPORTS)
def test_a_report_keeps_its_keys_and_their_types(command):
    old = json.loads((RELEASED / f"{command}.json").read_text())
    new = REPORTS[command]().report.to_dict()
    assert lost_keys(old, new) == []
    assert lost_keys(old, {}) != []
    assert new["format_version"] == old["format_version"]


def test_the_interface_record_says_how_to_feed_the_model():
    assert onnxfit.verify(MODEL, RELEASED / "camera.onnx")
    assert onnxfit.optimize(RELEASED / "camera.onnx").report.verification.status == "verified"


def test_a_split_model_keeps_its_parts():
    result = onnxfit.optimize(RELEASED / "split.onnx")
    assert {part.device for part in onnxfit.partition(result.model).report.partitions} == {"cpu", "gpu"}
    assert onnxfit.verify(MODEL, result.model)


def test_a_profile_places_the_same_nodes():
    old = json.loads((RELEASED / "partition.json").read_text())
    new = onnxfit.partition(MODEL, target=RELEASED / "profile.toml").report
    assert [part.nodes for part in new.partitions] == [part["nodes"] for part in old["partitions"]]


def test_exported_parts_run_and_can_be_written_over(tmp_path):
    old = json.loads((RELEASED / "parts/manifest.json").read_text())
    held = {"image": np.random.default_rng(0).random((1, 3, 12, 12), np.float32)}
    (expected,) = run(onnx.load(MODEL), held)
    for step in old["steps"]:
        results = run(RELEASED / "parts" / step["file"], {name: held[name] for name in step["inputs"]})
        held.update(zip(step["outputs"], results))
    np.testing.assert_allclose(held["y"], expected, rtol=1e-6)
    folder = shutil.copytree(RELEASED / "parts", tmp_path / "parts")
    onnxfit.partition(MODEL, target=RELEASED / "profile.toml", export=folder)
    assert lost_keys(old, json.loads((folder / "manifest.json").read_text())) == []
