"""What a user can do about a node that a target refuses, or would compute wrongly."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfit.graph import nodes, normalize, values
from onnxfit.qdq import quantization, rounding
from onnxfit.report import Finding
from onnxfit.rewrite.optimizer import Context
from onnxfit.targets import casts, decompositions, half_precision
from onnxfit.targets.conditions import DYNAMIC_SHAPE, Objection, type_name
from onnxfit.targets.partitioning import Placement
from onnxfit.targets.target import Target

_OTHERWISE = "replace it in the source model, or leave it to the CPU"
_RETYPE = "give it a type that is taken in the source model, or cut it off with --inputs or --outputs"
_LONGEST_SEARCH = 64


@dataclass(frozen=True)
class SourceNode:
    label: str
    op: str


@dataclass(frozen=True)
class Past:
    """What has been done to the model already. `writers` has the source model's node for each tensor's name."""

    passes: Collection[str] = ()
    writers: Mapping[str, SourceNode] = field(default_factory=dict)


def writers(graph: ir.Graph) -> dict[str, SourceNode]:
    return {values.name(v): SourceNode(nodes.label(node), node.op_type) for node in graph for v in nodes.results(node)}


def refusals(placed: Placement, context: Context, past: Past) -> list[Finding]:
    inputs = nodes.fed_inputs(context.model.graph)
    is_pinned = all(values.static_shape(value) is not None for value in inputs)
    found = []
    for unit, objection in placed.refused.items():
        fixes = _fixes(unit.node, objection, context)
        if is_pinned and objection.cause == DYNAMIC_SHAPE:  # then it depends on the data
            fixes = []
        fix = next((fix for fix in fixes if fix not in past.passes), _OTHERWISE)
        finding = Finding(nodes.label(unit.node), unit.node.op_type, objection.reason, fix)
        found.append(_in_users_terms(finding, unit.node, past))
    return found


def _fixes(node: ir.Node, objection: Objection, context: Context) -> list[str]:
    """The most particular first."""
    fixes = []
    if decompositions.is_decomposable(node, context):
        fixes.append(decompositions.Decompose.name)
    if casts.is_repairable(node, context):
        fixes.append(casts.CastFirst.name)
    if quantization.is_q(node) and not context.target.lists(node.op_type):
        repair = rounding.RoundInFloat()
        if any(repair.rewrites(reader, context) for reader in node.outputs[0].consumers()):
            fixes.append(repair.name)
    return fixes if objection.fix is None else [*fixes, objection.fix]


def _in_users_terms(finding: Finding, node: ir.Node, past: Past) -> Finding:
    """A node that onnxfit made goes by the source model's node whose result it helps to compute."""
    if not past.writers:
        return finding
    for value in itertools.islice(nodes.downstream(nodes.results(node)), _LONGEST_SEARCH):
        if (source := past.writers.get(values.name(value))) is not None:
            if value.producer() is node and source.op == node.op_type:
                return replace(finding, node=source.label)
            return Finding(source.label, source.op, f"it now needs a {node.op_type}, and {finding.reason}", finding.fix)
    return finding


def fatal(target: Target, placed: Placement, past: Past) -> list[Finding]:
    """What stops the target's compiler, so that the model does not even run on the CPU beside it."""
    found = [_fatal_end(value, target) for value in target.fatal_ends(placed.graph.graph)]
    for unit, objection in placed.refused.items():
        if target.is_fatal(unit.node):
            finding = Finding(nodes.label(unit.node), unit.node.op_type, objection.reason, _RETYPE)
            finding = _in_users_terms(finding, unit.node, past)
            reason = f"{finding.op} '{finding.node}' stops the compiler of {target.name}: {finding.reason}"
            found.append(replace(finding, reason=reason))
    return found


def _fatal_end(value: ir.Value, target: Target) -> Finding:
    kind = "input" if value.is_graph_input() else "output"
    reason = f"{kind} '{value.name}' is {type_name(value.dtype)}, which stops the compiler of {target.name}"
    fix = f"keep the {kind} float, and convert it outside the model"
    if kind == "input" and all(nodes.op(reader) == "Cast" for reader in value.consumers()):
        fix = f"optimize with this target, at opset 10 or later, or {fix}"
    return Finding(values.name(value), kind, reason, fix)


def warnings(model: ir.Model, target: Target, placed: Placement, past: Past) -> list[Finding]:
    """What is wrong although the nodes are taken."""
    found = fatal(target, placed, past)
    opset = normalize.default_opset(model)
    if 0 < target.max_opset < opset:
        reason = f"it has opset {opset}, and {target.name} takes {target.max_opset} at most"
        found.append(Finding("the model", "", reason, "optimize with this target, which lowers the opset"))
    return found + _overflows(target, placed, past)


def infinite_factors(target: Target, placed: Placement, past: Past) -> list[Finding]:
    """An infinite fill still hides what the finite one hid. An infinite factor gives NaN or 0."""
    return _overflows(target, placed, past, ("Mul", "Div", "Pow"))


def _overflows(target: Target, placed: Placement, past: Past, ops: Collection[str] | None = None) -> list[Finding]:
    found = []
    on_device = (node for part in placed.partitions for node in part.nodes) if target.runs_in_float16 else ()
    for node in (node for node in on_device if ops is None or nodes.op(node) in ops):
        for overflow in half_precision.overflows(node):
            reason = f"{target.name} computes in float16, where its constant {overflow.number:.3g} is infinite"
            finding = Finding(nodes.label(node), node.op_type, reason, half_precision.ClampFills.name)
            found.append(_in_users_terms(finding, node, past))
    return found
