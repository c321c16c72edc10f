"""A hang, a crash or a lack of memory ends only the child, and the child ends with its parent."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest
from support.models import parse

import onnxfit
from onnxfit import limits
from onnxfit.runtime import child
from onnxfit.runtime.base import Allowance, OutOfMemoryError, OutOfTimeError, RunError
from onnxfit.runtime.child import Child
from onnxfit.runtime.isolated import IsolatedSession

AMPLE = Allowance(60)
RELU = parse("g (float[4] x) => (float[4] y) { i = Identity (x)  y = Relu (i) }")
ENDLESS = parse(
    """g (float[4] x) => (float[4] y) { y = Loop ("", $yes, x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] u)
    { d = Identity (c)  u = Sin (v) }> }""",
    yes=True,
)
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and its limits")


@pytest.mark.parametrize(
    ("call", "allowance", "kind", "message"),
    [
        (("time:sleep", 60), Allowance(0.5), OutOfTimeError, "did not finish"),
        (("os:abort",), AMPLE, RunError, "crashed"),
        (("math:sqrt", -1), AMPLE, RunError, "ValueError"),
        pytest.param(("builtins:bytearray", 1 << 30), Allowance(60, 1 << 26), OutOfMemoryError, "memory", marks=linux),
    ],
)
def test_a_failed_call_is_one_error_and_the_next_works(call, allowance, kind, message):
    with Child() as worker:
        with pytest.raises(kind, match=message):
            worker.call(*call, allowance=allowance)
        assert worker.call("builtins:print", "noise", allowance=AMPLE) is None
        assert worker.call("math:sqrt", 4, allowance=AMPLE) == 2


def test_a_session_outlives_its_process():
    with IsolatedSession(parse("g () => (float y) { y = Neg ($k) }", k=2.0).SerializeToString()) as session:
        assert session.run({}, AMPLE)["y"] == -2
        child.shared().stop()
        assert session.run({}, AMPLE)["y"] == -2


def test_an_endless_model_is_optimized_and_unverified(monkeypatch):
    monkeypatch.setattr(limits, "RUN_SECONDS", 0.5)
    report = onnxfit.optimize(ENDLESS).report.verification
    assert (report.status, "did not finish" in report.message) == ("unverified", True)
    assert onnxfit.verify(RELU, ENDLESS).report.status == "differs"


def state(pid):
    """R while it runs, and Z or nothing once it has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


@linux
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_the_child_ends_with_its_parent(sent, tmp_path):
    onnx.save(ENDLESS, tmp_path / "endless.onnx")
    script = """if True:
        import numpy, pathlib, sys
        from onnxfit.runtime import base, child, isolated
        session = isolated.IsolatedSession(pathlib.Path(sys.argv[1]))
        session.load()
        print(child.shared().process.pid, flush=True)
        session.run({"x": numpy.ones(4, "f")}, base.Allowance(60))"""
    command = [sys.executable, "-c", script, tmp_path / "endless.onnx"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        pid = int(parent.stdout.readline())
        time.sleep(0.2)
        parent.send_signal(sent)
    deadline = time.monotonic() + 30
    while state(pid) != "Z" and time.monotonic() < deadline:
        time.sleep(0.05)
    assert state(pid) == "Z"


def test_a_script_needs_no_guard_and_its_process_is_left_alone(tmp_path):
    onnx.save(RELU, tmp_path / "in.onnx")
    (tmp_path / "script.py").write_text("""if True:
        import gc, os, sys
        before = dict(os.environ), gc.get_threshold()
        import onnxfit
        collecting = []
        result = onnxfit.optimize("in.onnx", progress=lambda _: collecting.append(gc.isenabled()))
        assert result.report.verification.status == "verified"
        assert all(collecting) and before == (dict(os.environ), gc.get_threshold())
        assert "onnxruntime" not in sys.modules""")
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, check=True)


def test_the_runtime_sends_no_telemetry(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    with Child() as worker:
        assert worker.call("os:getenv", "ORT_DISABLE_TELEMETRY", allowance=AMPLE) == "1"
