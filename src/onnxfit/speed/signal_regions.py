"""Connected Convs and elementwise ops that keep the length of a signal."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import measures
from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, search, tags, values
from onnxfit.graph.dims import STAND_IN_LENGTH, Dim
from onnxfit.linear import LinearLayer
from onnxfit.ops import families
from onnxfit.shapes import infer

# A signal is folded into this many rows, so that as many threads find work.
ROWS = 4


@dataclass
class SignalRegion:
    """`members` are in order. `reach` is how far along the signal any of them depends on what enters."""

    members: list[ir.Node] = field(default_factory=list)
    reach: int = 0

    @property
    def convs(self) -> list[LinearLayer]:
        return [conv for node in self.members if (conv := linear.plain_conv(node)) is not None]

    @property
    def length(self) -> int:
        """A length that depends on data is taken to be as long as one that the user chooses."""
        length = _last_length(self.members[0].outputs[0])
        assert length is not None
        return symbolic.nominal(length) * (STAND_IN_LENGTH if symbolic.depends_on_data(length) else 1)

    def entries(self) -> list[ir.Value]:
        inside = set(self.members)
        read = dict.fromkeys(value for node in self.members for value in signals(node))
        return [value for value in read if value.producer() not in inside]

    def exits(self) -> list[ir.Value]:
        inside = set(self.members)
        written = (node.outputs[0] for node in self.members)
        return [value for value in written if value.is_graph_output() or not inside.issuperset(value.consumers())]

    def crossing(self) -> int:
        """The channels that enter or leave."""
        return sum(map(channels, (*self.entries(), *self.exits())))

    def overlap(self, rows: int) -> float:
        """The share of the work that is done twice if the signal is folded."""
        return 2 * self.reach * (rows - 1) / self.length


def channels(value: ir.Value) -> int:
    return values.nominal_shape(value)[measures.CHANNEL_AXIS]


def signals(node: ir.Node) -> list[ir.Value]:
    """The operands that run along the signal."""
    operands = nodes.present(node)[:1] if nodes.op(node) == "Conv" else nodes.present(node)
    return [value for value in operands if _last_length(value) == _last_length(node.outputs[0])]


def find(graph: ir.Graph, rank: int) -> list[SignalRegion]:
    """Of tensors [N, C, T], or [N, C, 1, T]. Those without a Conv are left out."""
    reach: dict[ir.Node | None, int] = {}
    for node in graph:
        if (own := _own_reach(node, rank)) is not None:
            reach[node] = own + max(reach.get(value.producer(), 0) for value in signals(node))
    region_of: dict[ir.Node, SignalRegion] = {}
    found = []
    for node in graph:
        if node not in reach:
            continue
        if node not in region_of:
            found.append(SignalRegion())
            region_of.update(dict.fromkeys(_connected(node, reach), found[-1]))
        region = region_of[node]
        region.members.append(node)
        region.reach = max(region.reach, reach[node])
    return [region for region in found if region.convs]


def _connected(start: ir.Node, candidates: dict[ir.Node | None, int]) -> Iterator[ir.Node]:
    def neighbours(node: ir.Node) -> list[ir.Node]:
        result = node.outputs[0]
        writers = [writer for value in signals(node) if (writer := value.producer()) and writer in candidates]
        readers = [reader for reader in result.consumers() if reader in candidates and result in signals(reader)]
        return [other for other in (*writers, *readers) if tags.part(other) == tags.part(start)]

    return search.reachable([start], neighbours)


def _last_length(value: ir.Value) -> Dim | None:
    """None if the rank is not known. A scalar broadcasts as a length of 1 does."""
    if (known := values.dims(value)) is None:
        return None
    return known[-1] if known else 1


def _own_reach(node: ir.Node, rank: int) -> int | None:
    """None for a node that cannot be in a region."""
    op = nodes.op(node)
    if (op != "Conv" and op not in families.ELEMENTWISE) or not infer.is_sound(node):
        return None
    known = values.dims(node.outputs[0])
    if known is None or len(known) != rank or set(known[2:-1]) - {1} or known[-1] == 1:
        return None
    along = signals(node)
    if not along or not all(values.rank(value) == rank and measures.is_float(value) for value in along):
        return None
    if op != "Conv":
        others = [value for value in nodes.present(node) if value not in along]
        is_broadcast = all(_last_length(value) == 1 for value in others)
        return 0 if is_broadcast and measures.is_float(node.outputs[0]) else None
    conv = linear.plain_conv(node)
    if conv is None or (pads := conv.pads) is None or set(conv.strides) != {1} or conv.taps != conv.kernel[-1]:
        return None
    before = pads[len(pads) // 2 - 1]
    after = pads[-1]
    keeps_length = before + after == sum(pads) == (conv.taps - 1) * conv.dilations[-1]
    return max(before, after) if keeps_length else None
