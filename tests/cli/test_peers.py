"""A command line that was written for another tool gets the one to use."""

import shlex

import pytest

from onnxfit import cli
from onnxfit.cli import peers


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("in.onnx out.onnx", "optimize in.onnx out.onnx"),
        ("'my model.onnx' out.onnx 3", "optimize 'my model.onnx' out.onnx"),
        ("in.onnx out.onnx --opset 17", "optimize in.onnx out.onnx --opset 17"),
        ("a.onnx b.onnx --overwrite-input-shape x:0:1,3 y:2", "optimize a.onnx b.onnx --input-shape x:0=1,3 --input-shape y=2"),
        ("optimize a.onnx b.onnx --input_shapes=x:1,3", "optimize a.onnx b.onnx --input-shape x=1,3"),
        ("optimize a.onnx b.onnx --outputs p q --model-check", "optimize a.onnx b.onnx --outputs p,q"),
        ("a.onnx b.onnx --dtype fp16 --skip-fuse-bn", "optimize a.onnx b.onnx --precision float16 --skip fold-affine"),
        ("--inspect a.onnx", "inspect a.onnx"),
    ],
)  # fmt: skip
def test_the_exact_command_is_given(typed, meant, capsys):
    assert cli.run(shlex.split(typed)) == 2
    assert capsys.readouterr().err.strip().endswith(f"onnxfit {meant}")
    assert peers.advice(shlex.split(meant)) is None
    cli.build_parser().parse_args(shlex.split(meant))


@pytest.mark.parametrize("typed", ["--help", "verify a.onnx b.onnx", "optimize --outputs y in out", "optimise a.onnx"])
def test_our_own_command_lines_are_left_alone(typed):
    assert peers.advice(shlex.split(typed)) is None


def test_a_flag_without_a_counterpart_says_so():
    assert "--custom-lib has no counterpart" in peers.advice(["a.onnx", "b.onnx", "--custom-lib", "ops.so"])


def test_a_list_may_start_with_a_minus(tmp_path):
    model = tmp_path / "m.onnxtxt"
    model.write_text('<ir_version: 8, opset_import: ["": 17]> g(float[n,m] x) => (float[n,m] y) { y = Relu(x) }')
    assert cli.run(["optimize", str(model), str(tmp_path / "out.onnx"), "--input-shape", "-1,4", "--no-verify"]) == 0
