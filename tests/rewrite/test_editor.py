import ast
from pathlib import Path

import invariants
import numpy as np
import onnx_ir as ir
import pytest
from support.models import assert_same_outputs, ops, parse

import onnxfit
from onnxfit.graph import values
from onnxfit.pipeline.preparation import context_for
from onnxfit.pipeline.steps.rewrite import before_split
from onnxfit.rewrite import admission
from onnxfit.rewrite.driver import Driver
from onnxfit.targets.loading import load_target

SOURCE = Path(onnxfit.__file__).parent
TRAPS = sorted((Path(__file__).parents[1] / "whole" / "traps").glob("*.onnxtxt"))
BODIES = (
    """g (float[3] x) => (float[3] y) <bool c = {1}> { y = If (c) <
        then_branch = a () => (float[3] p) <float k = {2}> { p = Mul (x, k) },
        else_branch = b () => (float[3] q) { q = Neg (x) }> }""",
    """g (float[3] x, int64 n) => (float[3] y) <bool c = {1}> { y, unread = Loop (n, c, x, x) <
        body = b (int64 i, bool go, float[3] a, float[3] k) => (bool on, float[3] r, float[3] s) {
            on = Identity (go)  r = Add (a, k)  s = Identity (k) }> }""",
)

# Before and after a run: loading, inference, saving, and the copies that are handed to others.
OUTSIDE_A_RUN = ("graph/", "shapes/", "runtime/", "verifier/", "targets/export.py", "pipeline/placement.py")
EDITOR = ("rewrite/editor.py", "rewrite/inlining.py", "rewrite/journal.py")
FIELDS = {"name", "type", "shape", "dtype", "const_value", "op_type", "domain", "version", "doc_string"}
TABLES = {"inputs", "outputs", "initializers", "attributes", "metadata_props", "opset_imports", "functions"}
CHANGES = {"append", "extend", "insert", "pop", "remove", "clear", "add", "update", "setdefault", "sort"}
REWIRING = {"replace_input_with", "resize_inputs", "resize_outputs", "replace_all_uses_with", "insert_before"}


def last_name(expression):
    return getattr(expression, "attr", None) or getattr(expression, "id", None)


def is_own(attribute):
    return last_name(attribute.value) in ("self", "cls")


def is_table(expression):
    return isinstance(expression, ast.Attribute) and expression.attr in TABLES and not is_own(expression)


def edits_a_graph(code):
    if isinstance(code, ast.Subscript):
        return not isinstance(code.ctx, ast.Load) and is_table(code.value)
    if not isinstance(code, ast.Attribute):
        return False
    if isinstance(code.ctx, ast.Store):
        return code.attr in FIELDS and not is_own(code)
    is_graph = last_name(code.value) in ("graph", "body", "branch")
    return code.attr in REWIRING or (code.attr in CHANGES and (is_graph or is_table(code.value)))


def places(test, exempt):
    files = (path for path in SOURCE.rglob("*.py") if not path.relative_to(SOURCE).as_posix().startswith(exempt))
    return [f"{p.name}:{code.lineno}" for p in files for code in ast.walk(ast.parse(p.read_text())) if test(code)]


def test_only_the_editor_changes_a_graph():
    assert places(edits_a_graph, exempt=EDITOR + OUTSIDE_A_RUN) == []
    assert places(edits_a_graph, exempt=OUTSIDE_A_RUN) != []


def test_private_fields_of_onnx_ir_are_used_in_one_module():
    model = ir.serde.deserialize_model(parse("g (float[2] x) => (float[2] y) { y = Add (x, $w) }", w=(2,)))
    graph = model.graph
    samples = (model, graph, graph[0], graph.inputs[0], graph.initializers["w"].const_value)
    private = {name for sample in samples for name in dir(sample) if name[0] == "_" and name[1] != "_"}

    def is_private(code):
        return isinstance(code, ast.Attribute) and code.attr in private and not is_own(code)

    assert {place.partition(":")[0] for place in places(is_private, exempt=())} == {"internals.py"}


@pytest.mark.parametrize("target", ["generic", "qnn"])
def test_every_edit_can_be_taken_back_and_made_again(target, monkeypatch):
    edits = []
    begin = Driver._begin

    def text(model):
        return ir.serde.serialize_model(model).SerializeToString()

    def begin_and_look_back(driver, name, selection):
        editor = driver.editor
        before = text(editor.model)
        commits = editor.commits
        begin(driver, name, selection)
        editor.remove_unread()
        if editor.commits == commits:
            after = text(editor.model)
            with editor.journal.undone():
                edits.append((name, text(editor.model) == before))
            edits.append((name, text(editor.model) == after))

    monkeypatch.setattr(Driver, "_begin", begin_and_look_back)
    for path in TRAPS:
        if not path.name.startswith("size_"):
            onnxfit.optimize(path, target=target, verify=False)
    for text_of_model in BODIES:
        onnxfit.optimize(parse(text_of_model), target=target, verify=False)
    assert {name for name, is_same in edits if not is_same} == set()
    assert {"transpose-cut", "control-flow", "fold-constants"} <= {name for name, _ in edits}


def test_refused_edits_are_not_tried_for_ever(monkeypatch):
    tries = []
    monkeypatch.setattr(admission, "objection", lambda *_: tries.append(1) or "no")
    result = onnxfit.optimize(parse("g (float[2] x) => (float[2] y) { a = Identity (x)  y = Abs (a) }"), verify=False)
    assert ops(result) == ["Identity", "Abs"]
    assert len(tries) == 1


def test_the_invariants_notice_a_broken_order():
    model = onnxfit.load(parse("g (float[2] x) => (float[2] y) { a = Neg (x)  y = Abs (a) }"))
    editor = onnxfit.Editor(model)
    assert list(invariants.faults(model)) == []
    editor.at_end(model.graph).move(model.graph[0])
    with pytest.raises(pytest.fail.Exception, match="before it is written"):
        editor.finish()


@pytest.mark.parametrize("deep_copy", [False, True])
def test_facts_do_not_outlive_a_change_to_a_loaded_model(deep_copy):
    text = "g (float[2,3] x) => (float[a,b] y) { m = Mul (x, $k)  y = Reshape (m, $s) }"
    model = onnxfit.load(parse(text, k=1.0, s=np.array([2, 3])))
    weights = model.graph.initializers
    assert values.scalar(weights["k"]) == 1
    weights["k"].const_value = ir.tensor(np.float32(2), name="k")
    weights["s"].const_value = ir.tensor(np.array([3, 2]), name="s")
    assert values.scalar(weights["k"]) == 2
    assert values.dims(model.clone(deep_copy=deep_copy).graph.outputs[0]) is None
    assert_same_outputs(parse(text, k=2.0, s=np.array([3, 2])), onnxfit.optimize(model, verify=False).model)


def test_a_pass_can_read_shapes_and_constants():
    model = onnxfit.load(parse("g (float[n,3] x) => (float[3,n] y) { a = Add (x, $w)  y = Transpose (a) }", w=(3,)))
    context = context_for(model, load_target("generic"))
    x, w = model.graph[0].inputs
    batch, _ = context.shape(x)
    assert isinstance(batch, str)
    assert context.shape(model.graph.outputs[0]) == (3, batch)
    assert context.constant(x) is None
    assert context.constant(w).shape == (3,)
    assert not context.constant(w).flags.writeable


def test_an_exception_from_progress_is_the_callers_own():
    stages = []

    def cancel_once(stage):
        stages.append(stage)
        if stages.count("layout") == 1:
            raise LookupError("cancelled")

    with pytest.raises(LookupError, match="cancelled"):
        onnxfit.optimize(parse("g (float[2] x) => (float[2] y) { y = Abs (x) }"), progress=cancel_once, verify=False)


def test_the_limit_on_edits_counts_inlined_nodes(monkeypatch):
    monkeypatch.setattr("onnxfit.rewrite.driver._MAX_REWRITES_PER_NODE", 2)
    chain = " ".join(f"v{i + 1} = Identity (v{i})" for i in range(60))
    function = f'<domain: "local", opset_import: ["": 21]> f (v0) => (r) {{ {chain} r = Abs (v60) }}'
    result = onnxfit.optimize(parse(f"g (float[2] x) => (float[2] y) {{ y = local.f (x) }} {function}"), verify=False)
    assert ops(result) == ["Abs"]


def test_fusions_wait_for_the_split():
    seen = []

    class Watch(onnxfit.Optimizer):
        name = "watch"
        stage = onnxfit.Stage.FUSION

        def select(self, graph, context):
            seen.append(len(graph))
            yield from ()

    assert before_split([Watch()]) == []
    registry = onnxfit.Registry()
    registry.register(Watch)
    onnxfit.optimize(parse("g (float[2] x) => (float[2] y) { y = Abs (x) }"), registry=registry, memory_budget="min")
    assert seen == [1]
