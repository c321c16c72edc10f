"""Divides a graph between an accelerator and the CPU, or between the devices that its nodes are tagged with."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph import nodes, tags, values
from onnxfit.ops import families
from onnxfit.qdq.units import Unit, UnitGraph
from onnxfit.runtime.manifest import HOST as HOST
from onnxfit.targets.conditions import DYNAMIC_SHAPE, Objection
from onnxfit.targets.target import Target


@dataclass(frozen=True)
class Part:
    """Units that run together on one device, with their nodes and the constants that those read."""

    device: str
    units: list[Unit]
    nodes: dict[ir.Node, None]
    constants: dict[ir.Value, None]

    @staticmethod
    def of(device: str, units: Sequence[Unit]) -> Part:
        members = {node: None for unit in units for node in unit.nodes}
        constants = {value: None for node in members for value in nodes.reads(node) if values.is_constant(value)}
        return Part(device, list(units), members, constants)

    def inputs(self) -> list[ir.Value]:
        """In order of first use, without the constants."""
        read = (value for node in self.nodes for value in nodes.reads(node) if value not in self.constants)
        return list(dict.fromkeys(value for value in read if value.producer() not in self.nodes))


@dataclass(frozen=True)
class Placement:
    """`parts` can run in their order. Those whose device is not HOST are the accelerator's partitions."""

    graph: UnitGraph
    parts: list[Part]
    refused: dict[Unit, Objection]

    @property
    def partitions(self) -> list[Part]:
        return [part for part in self.parts if part.device != HOST]

    def outputs(self) -> list[list[ir.Value]]:
        """For each part, what it writes that a later one reads or the model returns."""
        needed = {*self.graph.graph.outputs, *(value for part in self.parts for value in part.inputs())}
        return [[v for unit in part.units for v in unit.writes if v in needed] for part in self.parts]


def place(graph: ir.Graph, target: Target, *, as_if_static: bool = False) -> Placement:
    units = UnitGraph(graph, target.manager)
    rules = target.partitioning
    folded = _folded(graph)
    refused: dict[Unit, Objection] = {}
    stopped: dict[Unit, ir.Node] = {}
    for unit in units.units:
        above = (stopped[producer] for producer in units.producers[unit] if producer in stopped)
        if (stop := unit.node if nodes.op(unit.node) in rules.stop_ops else next(above, None)) is not None:
            stopped[unit] = stop
            refused[unit] = Objection("stop op", f"{target.name} stops at {nodes.named(stop)}")
            continue
        found = [r for r in target.refusals(unit.node, unit.group) if not as_if_static or r.cause != DYNAMIC_SHAPE]
        if found and unit.node not in folded:
            refused[unit] = found[0]
    parts: list[Part] = []
    on_host: list[Unit] = []
    for before, taken in _rounds(units, refused):
        on_host += before
        lone = len(taken) == 1 and nodes.op(taken[0].node) in rules.trivial_ops
        if lone or sum(len(unit.nodes) for unit in taken) < rules.min_nodes:
            on_host += taken
            refused.update(dict.fromkeys(taken, Objection("trivial partition", "its partition is too small to pay")))
        elif taken:
            parts += [Part.of(HOST, on_host), Part.of(target.name, taken)]
            on_host = []
    return Placement(units, [part for part in (*parts, Part.of(HOST, on_host)) if part.units], refused)


def _folded(graph: ir.Graph) -> set[ir.Node]:
    """What a runtime computes once as it loads, such as a mask that would have made the file larger."""
    folded: set[ir.Node] = set()
    for node in graph:
        op = nodes.op(node)
        if not node.version or op in families.QDQ or families.is_random(node) or nodes.bodies(node):
            continue
        if all(values.is_constant(value) or value.producer() in folded for value in nodes.present(node)):
            folded.add(node)
    return folded


class _Round(NamedTuple):
    """A partition, and the refused units that run before it."""

    before: list[Unit]
    taken: list[Unit]


def _rounds(units: UnitGraph, refused: dict[Unit, Objection]) -> list[_Round]:
    """Each round takes every unit that it can. A refused one that waits for the open partition is deferred."""
    waiting = {unit: len(units.producers[unit]) for unit in units.units}
    deferred = [unit for unit in units.units if not waiting[unit]]
    rounds = []
    while deferred:
        queue = deque(deferred)
        deferred = []
        border: set[Unit] = set()
        before: list[Unit] = []
        taken: list[Unit] = []
        while queue:
            unit = queue.popleft()
            if unit not in refused:
                taken.append(unit)
                border.update(units.consumers[unit])
            elif unit in border:
                deferred.append(unit)
                continue
            else:
                before.append(unit)
            for consumer in units.consumers[unit]:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    queue.append(consumer)
        rounds.append(_Round(before, taken))
    return rounds


def has_devices(graph: ir.Graph) -> bool:
    return any(tags.DEVICE in node.metadata_props for node in graph)


def place_by_device(graph: ir.Graph, target: Target) -> Placement:
    """For a model from `split --devices`. Untagged nodes run on the host, as early as they can.

    A device gets a part for each region. One that ran on into the next would keep the others waiting for its halo.
    """
    units = UnitGraph(graph, target.groups)
    home = {unit: _home(unit.node) for unit in units.units}
    ready: dict[_Home, list[Unit]] = {place: [] for place in (_Home(HOST, ""), *home.values())}
    waiting = {unit: len(units.producers[unit]) for unit in units.units}
    for unit in units.units:
        if not waiting[unit]:
            ready[home[unit]].append(unit)
    parts = []
    while (place := next((place for place, queue in ready.items() if queue), None)) is not None:
        for unit in ready[place]:
            for consumer in units.consumers[unit]:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    ready[home[consumer]].append(consumer)
        parts.append(Part.of(place.device, ready[place]))
        ready[place] = []
    return Placement(units, parts, {})


class _Home(NamedTuple):
    device: str
    region: str


def _home(node: ir.Node) -> _Home:
    device = node.metadata_props.get(tags.DEVICE)
    return _Home(HOST, "") if device is None else _Home(device, node.metadata_props.get(tags.REGION, ""))
