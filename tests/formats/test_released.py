"""The files in `released/` were written by the release that their folder is named for. Never write them anew."""

import functools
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
    "optimize": lambda: onnxfit.optimize(MODEL, opset=17, profile=True, **CAMERA),
    "inspect": lambda: onnxfit.inspect(MODEL, profile=True),
    "verify": lambda: onnxfit.verify(MODEL, RELEASED / "first/camera.onnx"),
    "partition": lambda: onnxfit.partition(MODEL, target="xnnpack"),
}


@pytest.fixture(params=["first", "second"])
def release(request):
    return RELEASED / request.param


@functools.cache
def todays_report(command):
    return REPORTS[command]().report.to_dict()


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
def test_a_report_keeps_its_keys_and_their_types(release, command):
    old = json.loads((release / f"{command}.json").read_text())
    new = todays_report(command)
    assert lost_keys(old, new) == []
    assert lost_keys(old, {}) != []
    assert new["format_version"] == old["format_version"]


def test_the_interface_record_says_how_to_feed_the_model(release):
    assert onnxfit.verify(MODEL, release / "camera.onnx")
    assert onnxfit.optimize(release / "camera.onnx").report.verification.status == "verified"


def test_a_split_model_keeps_its_parts(release):
    result = onnxfit.optimize(release / "split.onnx")
    assert {part.device for part in onnxfit.partition(result.model).report.partitions} == {"cpu", "gpu"}
    assert onnxfit.verify(MODEL, result.model)


def test_a_profile_places_the_same_nodes(release):
    old = json.loads((release / "partition.json").read_text())
    new = onnxfit.partition(MODEL, target=release / "profile.toml").report
    assert [part.nodes for part in new.partitions] == [part["nodes"] for part in old["partitions"]]


def test_exported_parts_run_and_can_be_written_over(release, tmp_path):
    old = json.loads((release / "parts/manifest.json").read_text())
    held = {"image": np.random.default_rng(0).random((1, 3, 12, 12), np.float32)}
    (expected,) = run(onnx.load(MODEL), held)
    for step in old["steps"]:
        results = run(release / "parts" / step["file"], {name: held[name] for name in step["inputs"]})
        held.update(zip(step["outputs"], results))
    np.testing.assert_allclose(held["y"], expected, rtol=1e-6)
    folder = shutil.copytree(release / "parts", tmp_path / "parts")
    onnxfit.partition(MODEL, target=release / "profile.toml", export=folder)
    assert lost_keys(old, json.loads((folder / "manifest.json").read_text())) == []


@pytest.mark.parametrize("profile", sorted(RELEASED.glob("*/profiles/*.toml")), ids=lambda path: path.stem)
def test_a_copy_of_a_built_in_profile_still_works(profile):
    assert onnxfit.optimize(MODEL, target=profile).report.verification.status == "verified"
