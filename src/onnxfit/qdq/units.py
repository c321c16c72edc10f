"""A graph seen as units: each QDQ group is one, and so is every other node."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.qdq.groups import Group
from onnxfit.qdq.selectors import SelectorManager


@dataclass(frozen=True, eq=False)
class Unit:
    """A DQ that several groups share is a member of each, as it is once a runtime has copied it."""

    node: ir.Node
    group: Group | None
    nodes: tuple[ir.Node, ...]
    reads: tuple[ir.Value, ...]
    writes: tuple[ir.Value, ...]


def _unit(node: ir.Node, group: Group | None) -> Unit:
    if group is None:
        return Unit(node, None, (node,), tuple(dict.fromkeys(nodes.reads(node))), tuple(nodes.results(node)))
    members = group.nodes
    read = (value for member in members for value in nodes.present(member) if value.producer() not in members)
    quantized = {q.inputs[0] for q in group.qs} | ({node.outputs[0]} if group.activation else set())
    written = [q.outputs[0] for q in group.qs] + [v for v in nodes.results(node) if v not in quantized]
    return Unit(node, group, members, tuple(dict.fromkeys(read)), tuple(written))


class UnitGraph:
    """The units of one graph, in an order that they can run in."""

    def __init__(self, graph: ir.Graph, manager: SelectorManager) -> None:
        self.graph = graph
        groups = {node: group for node in graph if (group := manager.group(node)) is not None}
        # A Q whose parameters are computed may come long after its op; such a group is left apart.
        groups = {
            n: g for n, g in groups.items() if all(v.producer() is None for q in g.qs for v in nodes.present(q)[1:])
        }
        inside = {member for group in groups.values() for member in (group.activation, *group.qs)}
        groups = {node: group for node, group in groups.items() if node not in inside}
        for dq in {dq for group in groups.values() for dq in group.dqs}:
            value = dq.outputs[0]
            grouped_uses = sum(use.node in groups and dq in groups[use.node].dqs for use in value.uses())
            if grouped_uses == values.use_count(value):
                inside.add(dq)
        self.units = [_unit(node, groups.get(node)) for node in graph if node not in inside]
        self.writer = {value: unit for unit in self.units for value in unit.writes}
        self.producers = {
            unit: list(dict.fromkeys(self.writer[v] for v in unit.reads if v in self.writer)) for unit in self.units
        }
        self.consumers: dict[Unit, list[Unit]] = {unit: [] for unit in self.units}
        for unit in self.units:
            for producer in self.producers[unit]:
                self.consumers[producer].append(unit)
