"""`partition --check`, with a stand-in for Rockchip's toolkit. The probes in tools/ ask the real compilers."""

import subprocess
import sys

import pytest
from support.models import parse

import onnxfit
from onnxfit.runtime.base import Assignment, OutOfTimeError, RunError
from onnxfit.runtime.compilers import Provider

MODEL = (
    "g (float[1,4,6,8] x) => (float[1,4,6,8] y) { [conv] c = Conv (x, $w)  [sine] s = Asin (c)  [relu] y = Relu (s) }"
)
TABLE = """
D RKNN: [1] 0  InputOperator  FLOAT16 CPU \\          (1,4,6,8) 0/0/0      0   InputOperator:x
D RKNN: [1] 1  Conv           FLOAT16 NPU (1,4,6,8)  (1,4,6,8) 10/700/700 3   Conv:conv#2
D RKNN: [1] 2  Asin           FLOAT16 CPU (1,4,6,8)  (1,4,6,8) 0/0/0      1   Asin:sine
D RKNN: [1] 3  Relu           FLOAT16 NPU (1,4,6,8)  (1,4,6,8) 50/0/50    1   Relu:relu
D RKNN: [1] 4  Reshape        FLOAT16 CPU (1,4,6,8)  (1,192)   0/0/0      0   Reshape:y-rs
D RKNN: [1] 5  OutputOperator FLOAT16 CPU (1,192)    \\         0/0/0      0   OutputOperator:y
"""
STAND_IN = """
class RKNN:
    def __init__(self, verbose): pass
    def config(self, target_platform): pass
    def load_onnx(self, path): return 0
    def build(self, do_quantization): {}
"""


def model():
    return parse(MODEL, 19, w=(4, 4, 1, 1))


@pytest.fixture
def python_with(tmp_path):
    def make(build):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
        if build is not None:
            package = next(tmp_path.glob("env/lib/*/site-packages")) / "rknn"
            package.mkdir()
            (package / "api.py").write_text(STAND_IN.format(build))
        return tmp_path / "env/bin/python"

    return make


def check(python):
    return onnxfit.partition(model(), target="rknn", check=True, compiler_python=python).report.check


def test_the_table_of_layers_gives_placement_cycles_and_traffic(python_with):
    found = check(python_with(f"print({TABLE!r})"))
    assert (found.partitions, found.ops_compared, found.agreement) == (2, 3, 1.0)
    assert found.figures == {"cycles": 750, "traffic_bytes": 5 * 1024}


@pytest.mark.parametrize(
    ("build", "reason"),
    [("raise ValueError('Unsupport op')", "Unsupport op"), ("import os; os.abort()", "it gave no reason")],
)
def test_a_model_that_does_not_compile_is_reported(python_with, build, reason):
    assert check(python_with(build)).error == f"the model does not compile: {reason}"


def test_a_python_without_the_toolkit_is_named(python_with):
    with pytest.raises(onnxfit.UnmetError, match=r"cannot import .*No module named 'rknn'"):
        check(python_with(None))


@pytest.mark.parametrize(("python", "message"), [(None, "--compiler-python"), ("no/such/python", "not a program")])
def test_the_python_has_to_be_named(python, message):
    with pytest.raises(onnxfit.UsageError, match=message):
        check(python)


@pytest.fixture
def installed(monkeypatch):
    """Makes Qualcomm's compiler give these answers, one for each call."""

    def install(*answers):
        left = list(answers)

        def assign(*_):
            if isinstance(answer := left.pop(0), RunError):
                raise answer
            return answer

        monkeypatch.setattr(Provider, "is_at_hand", lambda _: True)
        monkeypatch.setattr(Provider, "assign", assign)

    return install


RELU = "g (float[1,4] x) => (float[1,4] y) { [relu] y = Relu (x) }"
TAKEN = Assignment(1, {"relu": True}, [])


def test_an_installed_compiler_has_the_last_word(installed):
    installed(Assignment(0, {"relu": False}, ["Relu"]))
    assert onnxfit.partition(parse(RELU), target="qnn", compiler=False).report.verdict == "YES"
    report = onnxfit.partition(parse(RELU), target="qnn").report
    assert (report.verdict, [finding.node for finding in report.check.differences]) == ("NO", ["relu"])


def test_a_result_that_does_not_compile_is_refused(installed):
    installed(RunError("no such kernel"), TAKEN)
    with pytest.raises(onnxfit.UnmetError, match=r"does not compile: no such kernel.*--no-compiler"):
        onnxfit.optimize(parse(RELU), target="qnn")


@pytest.mark.parametrize("answers", [[RunError("wrong version")] * 2, [OutOfTimeError("too slow")]])
def test_a_compiler_without_an_answer_is_not_required(installed, answers):
    installed(*answers)
    placement = onnxfit.optimize(parse(RELU), target="qnn").report.placement
    assert (placement.verdict, placement.check.error) == ("YES", f"the compiler gave no answer: {answers[0]}")
