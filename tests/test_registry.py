from dataclasses import dataclass

import pytest
from support.models import fit, ops, parse

import onnxfit
from onnxfit.pipeline.preparation import context_for
from onnxfit.targets.loading import load_target

TWO_NO_OPS = "g (float[2] x) => (float[2] y) { a = Identity (x)  b = Abs (a)  y = Abs (b) }"


@dataclass(frozen=True)
class DropSecondAbs(onnxfit.NodeOptimizer):
    """Abs of Abs is Abs."""

    name = "second-abs"
    really: bool = True

    def rules(self):
        return {"Abs": self.match}

    def match(self, node, context):
        inner = node.inputs[0].producer()
        if inner is None or inner.op_type != "Abs":
            return None
        return (
            onnxfit.Selection.bypassing(node, node.inputs[0]) if self.really else onnxfit.Declined(node, "told not to")
        )


def test_a_pass_of_ones_own_runs_takes_options_and_stays_in_its_registry():
    registry = onnxfit.Registry()
    registry.register(DropSecondAbs)
    assert ops(fit(TWO_NO_OPS, registry=registry)) == ["Abs"]
    assert ops(fit(TWO_NO_OPS, registry=registry, options={"second-abs": {"really": "false"}})) == [
        "Abs",
        "Abs",
    ]
    assert ops(fit(TWO_NO_OPS)) == ["Abs", "Abs"]
    with pytest.raises(onnxfit.UsageError, match="already"):
        registry.register(DropSecondAbs())


def test_an_optimizer_is_created_once_and_selects_without_editing():
    registry, model = onnxfit.Registry(), onnxfit.load(parse(TWO_NO_OPS))
    assert registry.get("No_Ops ") is registry.get("no-ops")
    (selection,) = registry.get("no-ops").select(model.graph, context_for(model, load_target("generic")))
    assert [node.op_type for node in selection.nodes] == ["Identity"]
    assert len(model.graph) == 3


def test_only_skip_and_enable():
    assert ops(fit(TWO_NO_OPS, skip="no-ops")) == ["Identity", "Abs", "Abs"]
    assert ops(fit(TWO_NO_OPS, only="chains")) == ["Identity", "Abs", "Abs"]
    assert ops(fit(TWO_NO_OPS, only=["chains"], enable=["no-ops"])) == ["Abs", "Abs"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "fold-constant"}, "did you mean 'fold-constants'"),
        ({"skip": "chains", "enable": "chains"}, "both"),
        ({"enable": "drop-qdq,wrap-integer-ops"}, "undo each other"),
        ({"options": {"fold-dq": {"typs": "int32"}}}, "did you mean 'types'"),
    ],
)
def test_a_wrong_choice_is_explained(options, message):
    with pytest.raises(onnxfit.UsageError, match=message):
        onnxfit.optimize(parse(TWO_NO_OPS), **options)


def test_only_exact_passes_run_by_default():
    assert {kind.exactness for kind in onnxfit.Registry().classes() if kind.default} == {"exact"}
