"""Chooses, by minimum cut, which ops to respell so that a stock session stays in its blocked layout."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfit import linear
from onnxfit.analysis import measures, residency, times
from onnxfit.analysis.blocked import Machine
from onnxfit.analysis.residency import Residency
from onnxfit.analysis.times import NODE, PASS, REORDER
from onnxfit.graph import nodes
from onnxfit.mincut import SINK, SOURCE, Network
from onnxfit.ops import families
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Optimizer, Selection, Stage
from onnxfit.rewrite.tunable import Tunable
from onnxfit.shapes import infer
from onnxfit.speed import infinities, pricing, spellings
from onnxfit.speed.spellings import Spelling

_PLAIN = SOURCE
_BLOCKED = SINK


@dataclass(frozen=True)
class BlockedCut(Tunable, Optimizer):
    """Respells PRelu, affine ops, channel Pads and means as Convs, where that saves reorders into blocked layout.

    `keep` names ops that are left as they are. `enters` lets it add Convs that only take a tensor into blocks.
    """

    name = "blocked-cut"
    stage = Stage.LOWERING
    default = False
    variants = ({"keep": ("Add", "Sub", "Mul", "Div", "Pad")},)

    keep: tuple[str, ...] = ()
    enters: bool = True

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        if not pricing.machines(context):
            return
        infinite = infinities.tensors(context.model)
        for member in nodes.graphs(graph):
            gates = residency.fused_gates(member)
            free = (node for node in member if node not in gates and nodes.op(node) not in self.keep)
            offers = {node: offer for node in free if (offer := _offer(node, infinite)) is not None}
            choices = [
                _Cut(member, machine, offers, gates, self.enters).choose() for machine in pricing.machines(context)
            ]
            spelled = set.intersection(*(choice.spelled for choice in choices))
            entered = set.intersection(*(choice.entered for choice in choices))
            spelled -= {node for node in spelled if _follows_affine(node, spelled)}
            for node in list(member):
                # By position, since an earlier edit may replace the value.
                positions = [index for index, value in enumerate(node.inputs) if (node, value) in entered]
                if node in spelled or positions:
                    offer = offers[node] if node in spelled else None
                    yield Selection.replacing(node, functools.partial(_rewritten, node, offer, positions))


def _offer(node: ir.Node, infinite: set[ir.Value]) -> Spelling | None:
    if not infer.is_sound(node) or not node.outputs or not residency.is_image(node.outputs[0]):
        return None
    if any(nodes.op(reader) in families.QUANTIZE for reader in node.outputs[0].consumers()):
        return None
    return spellings.spelling(node, is_finite=node.outputs[0] not in infinite)


def _follows_affine(node: ir.Node, spelled: set[ir.Node]) -> bool:
    """Such a node waits for the next round: the Conv that is written before it may take it over."""
    sources = [nodes.private_source(value, "Add", "Sub", "Mul", "Div") for value in residency.images(node)]
    return len(sources) == 1 and sources[0] in spelled


def _rewritten(node: ir.Node, offer: Spelling | None, entered: list[int], editor: Editor) -> ir.Value:
    """A Conv that changes nothing takes an operand into the blocked layout."""
    blocked = {value: linear.scaled(editor, value) for value in (nodes.required(node, index) for index in entered)}
    operands = [None if value is None else blocked.get(value, value) for value in node.inputs]
    if offer is None:
        return editor.copy(node, operands).outputs[0]
    return offer.write(editor, [value for value in operands if value is not None])


class _Operand(NamedTuple):
    reader: ir.Node
    value: ir.Value


@dataclass(frozen=True)
class _Choice:
    """`entered` has the operands that have to be taken into the blocked layout for their reader."""

    spelled: set[ir.Node]
    entered: set[_Operand]


class _Cut:
    """Each node ends on the plain side or the blocked one. A tensor that is needed on both costs one reorder."""

    def __init__(
        self, graph: ir.Graph, machine: Machine, offers: Mapping[ir.Node, Spelling], gates: set[ir.Node], enters: bool
    ) -> None:
        self._machine = machine
        self._enters = enters
        self._network = Network()
        self._writes: dict[ir.Node | None, int] = {}
        self._reads: dict[ir.Node, int] = {}
        self._offered: list[ir.Node] = []
        self._followed: list[_Operand] = []
        for node in filter(infer.is_sound, graph):
            kind = Residency.FOLLOWS if node in gates else residency.residency(node, machine)
            self._add_node(node, kind, offers.get(node))
        tensors = (value for node in graph for value in (*nodes.present(node), *node.outputs))
        for value in filter(residency.is_image, dict.fromkeys(tensors)):
            sides = [self._side_of(value), *(self._reads.get(reader, _PLAIN) for reader in value.consumers())]
            sides += [_PLAIN] if value.is_graph_output() else []
            self._network.together(sides, NODE + REORDER * measures.elements(value))

    def choose(self) -> _Choice:
        _, is_blocked = self._network.cut()
        return _Choice(
            {node for node in self._offered if is_blocked[self._writes[node]]},
            {
                _Operand(node, value)
                for node, value in self._followed
                if is_blocked[self._writes[node]] and not is_blocked[self._side_of(value)]
            },
        )

    def _side_of(self, value: ir.Value) -> int:
        return self._writes.get(value.producer(), _PLAIN)

    def _add_node(self, node: ir.Node, kind: Residency, offer: Spelling | None) -> None:
        if kind in (Residency.BLOCKED, Residency.ENTERS):
            self._writes[node] = _BLOCKED
            self._reads[node] = _BLOCKED if kind is Residency.BLOCKED else _PLAIN
            return
        if kind is Residency.FOLLOWS and all(map(residency.is_image, node.outputs)):
            blocked_time = NODE + PASS * measures.elements(node.outputs[0])
            followed = residency.images(node)
        elif offer is not None:
            blocked_time = round(offer.time(self._machine))
            followed = list(offer.followed)
            self._offered.append(node)
        else:
            return
        vertex = self._network.vertex()
        self._writes[node] = vertex
        self._reads[node] = vertex
        self._network.edge(_PLAIN, vertex, blocked_time)
        self._network.edge(vertex, _BLOCKED, NODE + times.plain_kernel(node))
        for value in followed:
            can_enter = self._enters and residency.can_scale(value)
            entering = NODE + PASS * measures.elements(value) if can_enter else None
            self._network.edge(self._side_of(value), vertex, entering)
            self._followed.append(_Operand(node, value))
