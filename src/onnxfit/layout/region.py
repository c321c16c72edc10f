"""Grows the region around one transform and chooses, by minimum cut, which of its vertices change sides."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.layout.forms import Change
from onnxfit.layout.vertices import Captured, Place, Read, Returned, Site, Vertex, Vertices, Written
from onnxfit.mincut import SINK, SOURCE, Network
from onnxfit.qdq import integers, quantization, selectors

# One byte outweighs any number of tie-breaks, which favour leaving ops alone and adding few nodes.
_BYTE = 1 << 32
# How much worse a transform is on a tensor that the target would not take it on.
_ON_THE_CPU = 64
# Where many different permutations meet, each region would span the whole graph again. So once a tensor has been
# in several regions it is crowded, and a region grows from only a few crowded tensors: those nearest to its seed.
_CROWDED_AFTER = 6
_CROWDED_PER_REGION = 8


class Side(enum.Enum):
    """Of the cut: the form that the seed reads, or the one that it writes."""

    SOURCE = SOURCE
    SINK = SINK

    @property
    def other(self) -> Side:
        return Side.SINK if self is Side.SOURCE else Side.SOURCE


@dataclass(frozen=True, slots=True)
class Standing(Generic[Change]):
    """The side that a value is on, and the change that takes it to the other."""

    change: Change
    side: Side


class Contact(NamedTuple):
    """Where a value is written or read."""

    site: Site
    place: Place


@dataclass
class Net(Generic[Change]):
    """Values that hold the same data in one of two forms, and the transforms between them."""

    members: dict[Place, Standing[Change]]
    transforms: list[ir.Node] = field(default_factory=list)
    contacts: list[Contact] = field(default_factory=list)


@dataclass(frozen=True)
class Movable(Generic[Change]):
    """A vertex, the side that it is on, and what it costs to move it to the other."""

    vertex: Vertex[Change]
    side: Side
    cost: int


@dataclass(frozen=True)
class Cut(Generic[Change]):
    flips: list[Vertex[Change]]
    transforms: list[ir.Node]
    wraps_integers: bool


class CutRegion(Generic[Change]):
    def __init__(
        self, vertices: Vertices[Change], manager: selectors.SelectorManager, seed: ir.Node, visits: Counter[Place]
    ) -> None:
        """`visits` counts the regions that each tensor has been in, and gains this one."""
        self._vertices = vertices
        self._transform = vertices.transform
        self._manager = manager
        self.nets: list[Net[Change]] = []
        self.members: dict[Place, Standing[Change]] = {}
        self._movable: dict[Hashable, Movable[Change]] = {}
        self._owner: dict[Site, Hashable] = {}
        change = self._transform.change_made_by(seed)
        assert change is not None
        assert seed.graph is not None
        self._add(self._net(Place(nodes.required(seed), seed.graph), change, Side.SOURCE))
        self._grow(visits)

    def _grow(self, visits: Counter[Place]) -> None:
        crowded = 0
        for net in self.nets:
            root = next(iter(net.members))
            if visits[root] >= _CROWDED_AFTER:
                crowded += 1
                if crowded > _CROWDED_PER_REGION:
                    continue
            visits[root] += 1
            for site, place in net.contacts:
                standing = net.members[place]
                if site not in self._owner and (vertex := self._vertices.at(site, standing.change)) is not None:
                    self._admit(vertex, site, standing.side)

    def _add(self, net: Net[Change]) -> None:
        self.nets.append(net)
        self.members.update(net.members)

    def _net(self, place: Place, change: Change, side: Side) -> Net[Change]:
        transform = self._transform
        value, graph = place
        while (producer := value.producer()) is not None and producer.graph is graph:
            made = transform.change_made_by(producer)
            if made is None or transform.undoing(made, nodes.required(producer)) != change:
                break
            value = nodes.required(producer)
            change = made
            side = side.other
        root = Place(value, graph)
        net = Net({root: Standing(change, side)}, contacts=[Contact(Written(root), root)])
        queue = [root]
        for member in queue:
            standing = net.members[member]
            for reader, index in member.value.uses():
                if reader.graph is not graph:
                    if reader.graph is not None and member.value.graph is graph:
                        net.contacts.append(Contact(Captured(Place(member.value, reader.graph)), member))
                elif index == 0 and transform.change_made_by(reader) == standing.change:
                    net.transforms.append(reader)
                    queue.append(Place(reader.outputs[0], graph))
                    back = transform.undoing(standing.change, member.value)
                    net.members[queue[-1]] = Standing(back, standing.side.other)
                else:
                    net.contacts.append(Contact(Read(reader, index), member))
            if member.value.is_graph_output() and member.value.graph is graph:
                positions = (index for index, output in enumerate(graph.outputs) if output is member.value)
                net.contacts += [Contact(Returned(graph, index), member) for index in positions]
        return net

    def _admit(self, vertex: Vertex[Change], entry: Site, side: Side) -> None:
        """A vertex that would need one value in two forms stays fixed."""
        if vertex.key in self._movable or entry not in vertex.ports:
            return
        found: list[Net[Change]] = []
        claimed: dict[Place, Standing[Change]] = {}
        sites = []
        private_cost = 0
        for site, (place, change) in vertex.ports.items():
            weight = self._transform.weight(change, place.value)
            in_group = self._is_inside_group(place.value)
            known = self.members.get(place) or claimed.get(place)
            if not self._transform.fits(change, place.value) or not (weight or in_group or known):
                if in_group:
                    return
                private_cost += weight * _BYTE * self._vertices.runs(place.graph) + 1
                continue
            if known is None:
                found.append(self._net(place, change, side))
                if any(member in self.members or member in claimed for member in found[-1].members):
                    return
                claimed.update(found[-1].members)
            elif known != Standing(change, side):
                return
            sites.append(site)
        cost = round(vertex.cost * self._vertices.runs(vertex.graph) * _BYTE) + private_cost + 1
        self._movable[vertex.key] = Movable(vertex, side, cost)
        self._owner.update(dict.fromkeys(sites, vertex.key))
        for net in found:
            self._add(net)

    def _is_inside_group(self, value: ir.Value) -> bool:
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

    def cut(self) -> Cut[Change] | None:
        """None unless the cut is strictly cheaper than what is there."""
        transforms = [node for net in self.nets for node in net.transforms]
        if not self._movable and len(transforms) < 2:
            return None
        # A model whose transforms all sit in groups compiles for NPUs, and has to stay that way.
        wraps = not any(values.dtype(node.outputs[0]) in quantization.NARROW for node in transforms)
        network = Network()
        number = {key: network.vertex() for key in self._movable}
        present = 0
        for key, movable in self._movable.items():
            present += max(-movable.cost, 0)
            preferred = movable.side if movable.cost > 0 else movable.side.other
            if preferred is Side.SINK:
                network.edge(number[key], SINK, abs(movable.cost))
            else:
                network.edge(SOURCE, number[key], abs(movable.cost))
        for net in self.nets:
            if (weight := self._weight(net, wraps)) is not None:
                present += weight * len(net.transforms)
            network.together(self._terminals(net, number), weight)
        least, on_sink_side = network.cut()
        if present - least < _BYTE // 2:
            return None
        flips = [m.vertex for key, m in self._movable.items() if on_sink_side[number[key]] != (m.side is Side.SINK)]
        return Cut(flips, transforms, wraps)

    def _terminals(self, net: Net[Change], number: dict[Hashable, int]) -> Iterator[int]:
        for site, place in net.contacts:
            yield number[self._owner[site]] if site in self._owner else net.members[place].side.value

    def _weight(self, net: Net[Change], wraps: bool) -> int | None:
        """None if no transform may be put on it."""
        root, standing = next(iter(net.members.items()))
        if not net.transforms and (self._is_inside_group(root.value) or _is_camera_frame(root.value)):
            return None
        weight = self._transform.weight(standing.change, root.value)
        kind = values.dtype(root.value)
        if wraps and kind is not None and kind in quantization.NARROW and integers.witness(root.value):
            if weight > 1:  # it will run in float, inside a group
                weight = weight * ir.DataType.FLOAT.bitwidth // kind.bitwidth
        elif not net.transforms and not self._vertices.context.target.takes(self._transform.op, root.value):
            weight *= _ON_THE_CPU
        return weight * _BYTE * self._vertices.runs(root.graph) + 1


def _is_camera_frame(value: ir.Value) -> bool:
    """TensorRT takes uint8 only as an input of the model that goes straight into a Cast."""
    is_bytes = value.is_graph_input() and values.dtype(value) is ir.DataType.UINT8
    return is_bytes and all(nodes.op(reader) == "Cast" for reader in value.consumers())
