"""An edit stands or is undone by what the target, the opset and the runtime say of the nodes that it wrote."""

from dataclasses import dataclass

import pytest
from support.models import declined, fit, ops, parse

import onnxfit

LINEAR = "g (float[2,3] x, float[3,2] w) => (float[2,2] y) { m = MatMul (x, w)  y = Add (m, $b) }"
BIAS = {"b": (2,)}


def profile(folder, text):
    path = folder / "device.toml"
    path.write_text(f"format_version = 1\ntakes_unlisted_ops = true\n{text}")
    return path


@dataclass(frozen=True)
class Respell(onnxfit.NodeOptimizer):
    """Writes Abs in another way."""

    name = "respell"
    build: object = None

    def rules(self):
        return {"Abs": lambda node, _: onnxfit.Selection.replacing(node, lambda e: self.build(e, node.inputs[0]))}


def respelled(build, kind="float", opset=21, **options):
    registry = onnxfit.Registry()
    registry.register(Respell(build))
    return fit(f"g ({kind}[2,3] x) => ({kind}[2,3] y) {{ y = Abs (x) }}", opset, registry=registry, **options)


def as_max(editor, x):
    return editor.op("Max", x, editor.op("Neg", x))


def test_a_condition_beyond_the_name_stops_a_fusion(tmp_path):
    result = fit(LINEAR, weights=BIAS, target=profile(tmp_path, "[ops.Gemm]\nconstant_inputs = [1]"))
    assert ops(result) == ["MatMul", "Add"]
    assert "input 1 has to be constant" in declined(result, "fuse-gemm")
    assert ops(fit(LINEAR, weights=BIAS, target=profile(tmp_path, "[ops.Gemm]\nconstant_inputs = [2]"))) == ["Gemm"]


def test_what_the_target_refused_anyway_may_be_rewritten(tmp_path):
    assert ops(respelled(as_max, target=profile(tmp_path, 'without_ops = ["Max", "Neg"]'))) == ["Abs"]
    assert ops(respelled(as_max, target=profile(tmp_path, 'without_ops = ["Max", "Neg", "Abs"]'))) == ["Neg", "Max"]


def test_a_node_that_a_scheduled_pass_repairs_may_be_written(tmp_path):
    target = profile(tmp_path, 'without_ops = ["Neg"]\n[[optimizers]]\nname = "decompose"')
    assert ops(respelled(as_max, target=target)) == ["Mul", "Max"]
    assert ops(respelled(as_max, target=target, skip="decompose")) == ["Abs"]


@pytest.mark.parametrize(
    ("kind", "opset", "reason"),
    [("int32", 11, "Max does not take tensor(int32) at opset 11"), ("int16", 13, "ONNX Runtime has no")],
)
def test_a_type_that_the_opset_or_the_runtime_lacks_is_not_written(kind, opset, reason):
    result = respelled(as_max, kind, opset)
    assert ops(result) == ["Abs"]
    assert reason in declined(result, "respell")
    assert ops(respelled(as_max, "int32", 13)) == ["Neg", "Max"]


def test_an_undone_edit_leaves_no_trace(tmp_path):
    def foreign(editor, x):
        return editor.op("vendor:Magnitude", x, editor.constant(1.0))

    target = profile(tmp_path, 'without_ops = ["vendor:Magnitude"]\n[ops.Abs]\n[every_op]\nstatic_shapes = true')
    untouched = onnxfit.optimize(parse("g (float[2,3] x) => (float[2,3] y) { y = Abs (x) }"), verify=False)
    assert respelled(foreign, target=target).model == untouched.model
