"""Grows the region around one transform and chooses, by minimum cut, which of its units change sides."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.layout.forms import Change
from onnxfit.layout.units import Captured, Place, Read, Returned, Site, Unit, Units, Written
from onnxfit.mincut import SINK, SOURCE, Network
from onnxfit.qdq import integers, quantization, selectors

# One byte outweighs any number of tie-breaks, which favour leaving ops alone and adding few nodes.
_BYTE = 1 << 32
# How much worse a transform is on a tensor that the target would not take it on.
_ON_THE_CPU = 64


@dataclass
class Tensor(Generic[Change]):
    """Values that hold the same data in one of two forms, and the transforms between them."""

    members: dict[Place, tuple[Change, bool]]  # the change to the other form, and the side
    transforms: list[ir.Node] = field(default_factory=list)
    sites: list[tuple[Site, Place]] = field(default_factory=list)


@dataclass(frozen=True)
class Plan(Generic[Change]):
    flips: list[Unit[Change]]
    transforms: list[ir.Node]
    wraps_integers: bool


class Region(Generic[Change]):
    def __init__(self, units: Units[Change], manager: selectors.SelectorManager, seed: ir.Node) -> None:
        self._units, self._transform, self._manager = units, units.transform, manager
        self.tensors: list[Tensor[Change]] = []
        self.members: dict[Place, tuple[Change, bool]] = {}
        self._flexible: dict[Hashable, tuple[Unit[Change], bool, int]] = {}
        self._owner: dict[Site, Hashable] = {}
        change = self._transform.change_made_by(seed)
        assert change is not None
        assert seed.graph is not None
        self._add(self._tensor(Place(nodes.required(seed), seed.graph), change, False))
        for tensor in self.tensors:
            for site, place in tensor.sites:
                if site not in self._owner and (unit := units.at(site, tensor.members[place][0])) is not None:
                    self._admit(unit, site, tensor.members[place][1])

    def _add(self, tensor: Tensor[Change]) -> None:
        self.tensors.append(tensor)
        self.members.update(tensor.members)

    def _tensor(self, place: Place, change: Change, side: bool) -> Tensor[Change]:
        transform, (value, graph) = self._transform, place
        while (producer := value.producer()) is not None and producer.graph is graph:
            made = transform.change_made_by(producer)
            if made is None or transform.undoing(made, nodes.required(producer)) != change:
                break
            value, change, side = nodes.required(producer), made, not side
        queue = [Place(value, graph)]
        tensor = Tensor({queue[0]: (change, side)}, sites=[(Written(queue[0]), queue[0])])
        for member in queue:
            change, side = tensor.members[member]
            for reader, index in member.value.uses():
                if reader.graph is not graph:
                    if reader.graph is not None and member.value.graph is graph:
                        tensor.sites.append((Captured(Place(member.value, reader.graph)), member))
                elif index == 0 and transform.change_made_by(reader) == change:
                    tensor.transforms.append(reader)
                    queue.append(Place(reader.outputs[0], graph))
                    tensor.members[queue[-1]] = transform.undoing(change, member.value), not side
                else:
                    tensor.sites.append((Read(reader, index), member))
            if member.value.is_graph_output() and member.value.graph is graph:
                tensor.sites += [(Returned(graph, i), member) for i, v in enumerate(graph.outputs) if v is member.value]
        return tensor

    def _admit(self, unit: Unit[Change], entry: Site, side: bool) -> None:
        """A unit that would need one value in two forms stays fixed."""
        if unit.key in self._flexible or entry not in unit.ports:
            return
        found: list[Tensor[Change]] = []
        claimed: dict[Place, tuple[Change, bool]] = {}
        sites, private_cost = [], 0
        for site, (place, change) in unit.ports.items():
            weight, glued = self._transform.weight(change, place.value), self._is_glued(place.value)
            known = self.members.get(place) or claimed.get(place)
            if not self._transform.fits(change, place.value) or not (weight or glued or known):
                if glued:
                    return
                private_cost += weight * _BYTE * self._units.runs(place.graph) + 1
                continue
            if known is None:
                found.append(self._tensor(place, change, side))
                if any(member in self.members or member in claimed for member in found[-1].members):
                    return
                claimed.update(found[-1].members)
            elif known != (change, side):
                return
            sites.append(site)
        cost = round(unit.cost * self._units.runs(unit.graph) * _BYTE) + private_cost + 1
        self._flexible[unit.key] = unit, side, cost
        self._owner.update(dict.fromkeys(sites, unit.key))
        for tensor in found:
            self._add(tensor)

    def _is_glued(self, value: ir.Value) -> bool:
        """Whether the value runs inside a QDQ group, where no transform may be added."""
        producer = value.producer()
        if producer is None:
            return False
        if quantization.is_dq(producer):
            return any(self._manager.group(reader) for reader in value.consumers())
        if nodes.op(producer) in ("Relu", "Clip") and (before := nodes.required(producer).producer()) is not None:
            group = self._manager.group(before)
            if group is not None and group.activation is producer:
                return True
        return (group := self._manager.group(producer)) is not None and bool(group.qs)

    def plan(self) -> Plan[Change] | None:
        """None unless the cut is strictly cheaper than what is there."""
        transforms = [node for tensor in self.tensors for node in tensor.transforms]
        if not self._flexible and len(transforms) < 2:
            return None
        # A model whose transforms all sit in groups compiles for NPUs, and has to stay that way.
        wraps = not any(values.dtype(node.outputs[0]) in quantization.NARROW for node in transforms)
        network = Network()
        vertex = {key: network.vertex() for key in self._flexible}
        present = 0
        for key, (_, side, cost) in self._flexible.items():
            present += max(-cost, 0)
            if side == (cost > 0):
                network.edge(vertex[key], SINK, abs(cost))
            else:
                network.edge(SOURCE, vertex[key], abs(cost))
        for tensor in self.tensors:
            weight = self._weight(tensor, wraps)
            present += (weight or 0) * len(tensor.transforms)
            network.together(self._terminals(tensor, vertex), weight)
        least, on_sink_side = network.cut()
        if present - least < _BYTE // 2:
            return None
        flips = [unit for key, (unit, side, _) in self._flexible.items() if on_sink_side[vertex[key]] != side]
        return Plan(flips, transforms, wraps)

    def _terminals(self, tensor: Tensor[Change], vertex: dict[Hashable, int]) -> Iterator[int]:
        for site, place in tensor.sites:
            yield (vertex[self._owner[site]] if site in self._owner else SINK if tensor.members[place][1] else SOURCE)

    def _weight(self, tensor: Tensor[Change], wraps: bool) -> int | None:
        root, (change, _) = next(iter(tensor.members.items()))
        if not tensor.transforms and self._is_glued(root.value):
            return None
        weight = self._transform.weight(change, root.value)
        kind = values.dtype(root.value)
        if wraps and kind is not None and kind in quantization.NARROW and integers.witness(root.value):
            weight = weight * 32 // kind.bitwidth if weight > 1 else weight  # it will run in float, inside a group
        elif not tensor.transforms and not self._units.context.target.takes(self._transform.op, root.value):
            weight *= _ON_THE_CPU
        return weight * _BYTE * self._units.runs(root.graph) + 1
