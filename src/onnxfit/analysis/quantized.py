"""How much of a model is really quantized, and why the rest is not."""

from __future__ import annotations

import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.graph import nodes, values
from onnxfit.ops import families
from onnxfit.qdq import Group, SelectorManager, Switches, fusion, integers, quantization
from onnxfit.report import Finding, Quantization


def analyze(graph: ir.Graph, tolerant: SelectorManager) -> Quantization | None:
    """None for a model with no Q or DQ. Groups count as they are written, before a runtime repairs any."""
    members = list(nodes.walk(graph))
    if not any(nodes.op(node) in families.QDQ for node in members):
        return None
    manager = tolerant.with_switches(Switches())
    groups = manager.groups(graph)
    grouped = {member for group in groups for member in group.nodes}
    ungrouped = []
    for node in members:
        if node not in grouped and nodes.op(node) not in families.QDQ and _touches_qdq(node):
            refusal = manager.match(node)
            if not isinstance(refusal, Group):
                ungrouped.append(Finding(nodes.label(node), node.op_type, refusal.reason, refusal.repair))
    total = sum(cost.multiply_adds(node) for node in members if not nodes.bodies(node))
    inside = sum(cost.multiply_adds(group.target) for group in groups)
    return Quantization(len(groups), inside / total if total else 0.0, ungrouped, malformed(graph, tolerant))


def _touches_qdq(node: ir.Node) -> bool:
    readers = (reader for value in node.outputs for reader in value.consumers())
    if any(map(quantization.dq_of, node.inputs)) or any(map(quantization.is_q, readers)):
        return True
    raw = nodes.op(node) in integers.MOVERS and values.dtype(node.outputs[0]) in quantization.NARROW
    return raw and integers.witness(node.outputs[0]) is not None


def malformed(graph: ir.Graph, manager: SelectorManager) -> list[Finding]:
    found = []
    for node in nodes.walk(graph):
        if nodes.op(node) in families.QDQ:
            reason = quantization.fault(node)
        else:
            reason = fusion.bias_fault(group) if len(node.inputs) == 3 and (group := manager.group(node)) else None
        if reason:
            found.append(Finding(nodes.label(node), node.op_type, reason, "quantize the model again"))
    return found
