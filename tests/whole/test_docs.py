"""The manual's commands and code run, and its tables list what the code has."""

import dataclasses
import importlib.util
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfit
from onnxfit import cli
from onnxfit.targets.conditions import Conditions
from onnxfit.targets.target import Partitioning, Target

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def is_runnable(language, text):
    return language == "python" or (language == "sh" and "onnxfit " in text)


@pytest.mark.parametrize("page", [p for p in PAGES if any(is_runnable(*b) for b in blocks(p))], ids=lambda p: p.name)
def test_the_commands_and_code_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build = runpy.run_path(str(ROOT / "examples/make_model.py"))["build"]
    onnx.save(build(), "model.onnx")
    onnx.save(build(int8=True), "int8.onnx")
    onnx.save(runpy.run_path(str(ROOT / "examples/make_vocoder.py"))["build"](), "vocoder.onnx")
    np.savez("inputs.npz", image=np.random.default_rng(0).random((1, 512, 512, 3), np.float32))
    namespace = {"__name__": __name__}  # a block may use what the page defined above it
    for language, text in blocks(page):
        if language == "toml":
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
        elif language == "python":
            exec(text, namespace)
        commands = re.findall(r"^onnxfit (.*)", text.replace("\\\n", " "), re.M) if language == "sh" else []
        for command in commands:
            if "--check" not in command or importlib.util.find_spec("onnxruntime_qnn"):
                assert cli.run(shlex.split(command, comments=True)) == 0, command


def test_every_pass_is_listed_with_its_class():
    listed = re.findall(r"^\| `([\w-]+)` \| (exact|rounding|lossy) \|", (ROOT / "docs/passes.md").read_text(), re.M)
    assert listed == [(kind.name, kind.exactness) for kind in onnxfit.Registry().classes()]


def test_every_profile_key_is_explained():
    text = (ROOT / "docs/targets.md").read_text()
    keys = [entry.name for kind in (Target, Partitioning, Conditions) for entry in dataclasses.fields(kind)]
    assert [key for key in keys if not re.search(rf"`\[*{key}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
