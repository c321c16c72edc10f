import numpy as np
import pytest
from support.models import ops, parse

import onnxfit
from onnxfit.runtime import system

MODEL = "g (float[N,3] x) => (float[N,3] y) { a = Identity (x)  s = Sin (a)  y = Relu (s) }"


class Faulty(onnxfit.NodeOptimizer):
    """Wrong, and only once another pass has removed the Identity."""

    name = "faulty"

    def rules(self):
        return {"Sin": lambda node, _: None if node.inputs[0].producer() else self.rewrite(node)}

    def rewrite(self, node):
        return onnxfit.Selection.bypassing(node, node.inputs[0])


class Crashing(Faulty):
    def rewrite(self, node):
        raise KeyError("oops")


@pytest.mark.parametrize(("kind", "reason"), [(Faulty, "output 'y'"), (Crashing, "KeyError")])
def test_the_pass_at_fault_is_named_and_left_out(kind, reason):
    registry = onnxfit.Registry()
    registry.register(kind)
    result = onnxfit.optimize(parse(MODEL), registry=registry)
    (entry,) = result.report.rolled_back
    assert (entry.name, reason in entry.reason) == ("faulty", True)
    assert (ops(result), result.report.verification.status) == (["Sin", "Relu"], "verified")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g (float[3] x) => (float[3] y) { y = vendor.Warp (x) }", "cannot load"),
        ("g (string[3] x) => (string[3] y) { y = Identity (x) }", "--data"),
        ("g (float[n] x) => (float[7,11] y) { y = Reshape (x, $s) }", "--data"),
        ("g (float[100000,100000] x) => (float[1,1] y) { y = ReduceMax (x) }", "larger machine"),
    ],
)
def test_a_check_that_cannot_happen_is_never_called_verified(text, cause):
    found = onnxfit.optimize(parse(text, s=[7, 11])).report.verification
    assert (found.status, bool(found.unchecked), cause in found.message) == ("unverified", True, True)


def test_an_original_too_large_for_the_machine_is_not_run(monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 10)
    assert "too large to run" in onnxfit.optimize(parse(MODEL)).report.verification.message


def test_data_makes_a_model_verifiable(tmp_path):
    model = parse("g (float[n] x) => (float[7,11] y) { y = Reshape (x, $s) }", s=[7, 11])
    np.savez(tmp_path / "data.npz", np.arange(77.0))
    assert onnxfit.optimize(model, data=tmp_path / "data.npz").report.verification.status == "verified"
    with pytest.raises(onnxfit.UsageError, match="did you mean 'x'"):
        onnxfit.optimize(model, data={"X": np.zeros(77)})


def test_token_ids_are_drawn_inside_their_table():
    model = parse("g (int64[b,n] ids) => (float[b,n,4] y) { y = Gather ($table, ids) }", table=(2, 4))
    assert onnxfit.optimize(model).report.verification.status == "verified"


@pytest.mark.parametrize(
    ("kind", "factor", "options", "status"),
    [
        (np.float32, 1.00001, {}, "verified"),
        (np.float32, 1.005, {}, "differs"),
        (np.float16, 1.005, {}, "verified"),
        (np.float32, 1.005, {"rtol": 0.01}, "verified"),
        (np.float32, 1.00001, {"atol": 0}, "differs"),
    ],
)
def test_tolerances_suit_the_type(kind, factor, options, status):
    name = "float" if kind is np.float32 else "float16"
    a, b = (parse(f"g ({name}[50] x) => ({name}[50] y) {{ y = Mul (x, $k) }}", k=kind(k)) for k in (1, factor))
    assert onnxfit.verify(a, b, **options).report.status == status


def test_input_shape_and_outputs():
    result = onnxfit.optimize(parse(MODEL), input_shape="5x3", outputs="s")
    (output,) = result.model.graph.output
    assert (ops(result), output.name, [d.dim_value for d in output.type.tensor_type.shape.dim]) == (
        ["Sin"],
        "s",
        [5, 3],
    )
    assert result.report.verification.status == "verified"
    for options, message in (
        ({"input_shape": [5, 4]}, "fixed length 3"),
        ({"input_shape": [5]}, "ranks differ"),
        ({"outputs": "ss"}, "did you mean 's'"),
    ):
        with pytest.raises(onnxfit.UsageError, match=message):
            onnxfit.optimize(parse(MODEL), **options)


def test_no_pass_is_blamed_for_outputs_that_rounding_alone_changes():
    text = "g (float[64] x) => (float[64] y) { a = Mul (x, $third)  b = Mul (a, $large)  y = Sin (b) }"
    report = onnxfit.optimize(parse(text, third=1 / 3, large=1e7)).report
    assert (report.rolled_back, report.verification.status) == ([], "verified")
    assert "(rounding alone changes it); checked one by one, 1 rewritten piece" in report.verification.message


def test_a_pinned_length_may_be_zero():
    result = onnxfit.optimize(parse(MODEL), input_shape="0,3")
    assert [d.dim_value for d in result.model.graph.output[0].type.tensor_type.shape.dim] == [0, 3]
    with pytest.raises(onnxfit.UsageError, match="not a shape"):
        onnxfit.optimize(parse(MODEL), input_shape=[-2, 3])


class DropCeil(onnxfit.NodeOptimizer):
    """Exact on whole numbers. A stock session then merges the two Q/DQ pairs, and loses the coarse rounding."""

    name = "drop-ceil"

    def rules(self):
        return {"Ceil": lambda node, _: onnxfit.Selection.bypassing(node, node.inputs[0])}


def test_a_pass_that_makes_a_stock_session_wrong_is_left_out():
    text = """g (float[4,64] x) => (float[4,64] y) {
        q = QuantizeLinear (x, $one, $u)  a = DequantizeLinear (q, $one, $u)  b = Ceil (a)
        r = QuantizeLinear (b, $fine, $u)  y = DequantizeLinear (r, $fine, $u) }"""
    registry = onnxfit.Registry()
    registry.register(DropCeil)
    result = onnxfit.optimize(parse(text, one=1.0, fine=1 / 32, u=np.uint8(120)), registry=registry, only="drop-ceil")
    assert [(entry.name, "stock" in entry.reason) for entry in result.report.rolled_back] == [("drop-ceil", True)]
    assert "Ceil" in ops(result)
