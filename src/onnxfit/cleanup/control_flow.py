"""Simplifies If, Loop and calls of local functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnxfit import limits
from onnxfit.cleanup import barriers
from onnxfit.graph import nodes, tags, values
from onnxfit.ops import loops, since
from onnxfit.rewrite import bodies, inlining
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Decision, Declined, NodeOptimizer, Optimizer, Rule, Selection

_MAX_CALL_DEPTH = 100


class SimplifyControlFlow(NodeOptimizer):
    """Inlines the branch that a constant If takes, and stops a Loop from carrying what never changes."""

    name = "control-flow"

    def rules(self) -> Mapping[str, Rule]:
        return {"If": _constant_if, "Loop": _loop}


def _constant_if(node: ir.Node, _: Context) -> Decision:
    if (condition := values.scalar(node.inputs[0])) is None:
        return _unread_if_outputs(node) or barriers.branch_for_other_shapes(node)
    branch: ir.Graph = nodes.attribute(node, "then_branch" if condition else "else_branch")

    def inline(editor: Editor) -> list[ir.Value]:
        results = list(branch.outputs)
        editor.set_outputs(branch, [])
        editor.move_weights(branch, list(branch.initializers.values()))
        for member in list(branch):
            editor.adopt(member)
        return results

    return Selection.replacing(node, inline)


def _unread_if_outputs(node: ir.Node) -> Decision:
    kept = [index for index, value in enumerate(node.outputs) if values.use_count(value)]
    if not kept or len(kept) == len(node.outputs):
        return None

    def apply(editor: Editor) -> None:
        for branch in nodes.bodies(node):
            bodies.keep_outputs(editor, branch, kept)
        bodies.rebuild(editor, node, node.inputs, kept)

    return Selection((node,), apply)


def _loop(node: ir.Node, _: Context) -> Decision:
    if tags.LOOP in node.metadata_props:
        return None
    (body,) = nodes.bodies(node)
    carried = loops.carried_count(node)
    states = body.inputs[loops.FIRST_INPUT :]
    updates = body.outputs[loops.FIRST_OUTPUT :]
    unchanged = [slot for slot in range(carried) if nodes.before_copies(updates[slot]) is states[slot]]
    unread = [
        slot
        for slot, value in enumerate(node.outputs)
        if not values.use_count(value) and (slot >= carried or not values.use_count(states[slot]))
    ]
    kept = [slot for slot in range(len(node.outputs)) if slot not in unchanged + unread]
    if len(kept) == len(node.outputs) or not kept:
        return None
    if nodes.opset(node) < since.LOOP_WITHOUT_STATE and kept[0] >= carried:
        return None

    def apply(editor: Editor) -> None:
        bodies.keep_outputs(editor, body, [*range(loops.FIRST_OUTPUT), *(loops.FIRST_OUTPUT + slot for slot in kept)])
        for slot in unchanged:
            start = nodes.required(node, loops.FIRST_INPUT + slot)
            editor.replace(states[slot], start)
            editor.replace(node.outputs[slot], start)
        positions = [*range(loops.FIRST_INPUT), *(loops.FIRST_INPUT + slot for slot in kept if slot < carried)]
        editor.set_inputs(body, [body.inputs[index] for index in positions])
        bodies.rebuild(editor, node, [node.inputs[index] for index in positions], kept)

    return Selection((node,), apply)


class InlineFunctions(Optimizer):
    """Inlines the model's local functions, so that the other passes see through the calls."""

    name = "inline-functions"

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        model = context.model
        if not (calls := _calls(model)):
            return
        if reason := why_not_inlined(model):
            yield Declined(calls[0], reason)
        else:
            yield Selection(tuple(calls), inlining.inline_functions)


def _calls(model: ir.Model) -> list[ir.Node]:
    return [node for node in nodes.walk(model.graph) if node.op_identifier() in model.functions]


def why_not_inlined(model: ir.Model) -> str | None:
    calls = _calls(model)
    if any(call.domain in ("", "com.microsoft") for call in calls):
        return "a runtime may have a kernel of its own for this function"
    versions = dict(model.opset_imports)
    for function in model.functions.values():
        if any(versions.setdefault(domain, version) != version for domain, version in function.opset_imports.items()):
            return f"function '{function.name}' uses another opset than the model"
    sizes: dict[ir.OperatorIdentifier, float] = {}

    def size(node: ir.Node, depth: int) -> float:
        key = node.op_identifier()
        if key in model.functions and key not in sizes:
            sizes[key] = float("inf")  # what a recursive call finds
            if depth < _MAX_CALL_DEPTH:
                sizes[key] = sum(size(inner, depth + 1) for inner in nodes.walk(model.functions[key].graph))
        return sizes.get(key, 1)

    if sum(size(call, 0) for call in calls) > limits.MAX_NODES:
        return f"the inlined model would be past the limit of {limits.MAX_NODES:,} nodes"
    return None
