"""Gives every tensor that follows from a streamed input its axis, its length and its delay. Nothing is edited."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Symbol
from onnxfit.ops import families
from onnxfit.rewrite.optimizer import Context
from onnxfit.shapes import infer
from onnxfit.streaming import rounding, rules
from onnxfit.streaming.analysis import Facts, NodePlan, UnalignedError, dynamic_axes
from onnxfit.streaming.lengths import Length
from onnxfit.streaming.signals import CannotStreamError, Read, Signal


@dataclass(frozen=True)
class Plan:
    """`nodes` are those that have to be written, in order."""

    facts: Facts
    nodes: Mapping[ir.Node, NodePlan]

    @property
    def reads(self) -> list[Read]:
        return [read for planned in self.nodes.values() for read in planned.reads.values()]

    @property
    def period(self) -> int:
        """A chunk has to be a multiple of this, so that every tensor has the same number of frames in each call."""
        return math.lcm(*(signal.length.period for signal in self.facts.signals.values()))

    @property
    def shortest(self) -> int:
        """The fewest frames of input for which every tensor has a frame, and every mirror has its image."""
        needs = {(signal.length, 1) for signal in self.facts.signals.values()} | self.facts.needs
        return max(length.first_with(frames) for length, frames in needs)

    def lengths_taken(self, least: int) -> Iterator[int]:
        """Those lengths of input that the original takes, within one period from `least` on."""
        first = max(least, self.shortest)
        tried = range(first, first + self.period)
        return (n for n in tried if all(a.at(n) == b.at(n) for a, b in self.facts.demands))

    @property
    def delay(self) -> int:
        """Of all outputs together."""
        signals = self.facts.signals
        return sum(signals[value].delay for value in self.facts.context.model.graph.outputs if value in signals)

    def input_shapes(self, frames: int) -> dict[str, tuple[int, ...]]:
        """For a signal of this length."""

        def shape(value: ir.Value) -> tuple[int, ...]:
            known = values.known_dims(value)
            return tuple(n if isinstance(n, int) else int(self.facts.signals[value].length.at(frames)) for n in known)

        return {values.name(value): shape(value) for value in nodes.fed_inputs(self.facts.context.model.graph)}


def plan(
    context: Context, inputs: Mapping[ir.Value, int], members: Sequence[ir.Node], *, may_lead: bool = False
) -> Plan:
    """`inputs` have their streamed axes. The lengths of all but the first are found from the nodes that join them."""
    lengths = {values.name(value): Length(1) for value in inputs}
    unsettled = frozenset(list(lengths)[1:])
    declared = {value: values.dims(value) for value in inputs}
    while True:
        facts = Facts(context, unsettled, may_lead, given={*context.model.graph.inputs} - inputs.keys())
        for value, axis in inputs.items():
            values.record(value, declared[value])
            facts.add(value, Signal(axis, lengths[values.name(value)], origins=frozenset({values.name(value)})))
        try:
            return _planned(facts, members)
        except CannotStreamError as error:
            error.streamed = facts.signals
            if not isinstance(error, UnalignedError):
                raise
            known, guessed = sorted(error.signals, key=lambda signal: signal.origins <= unsettled)
            if not guessed.origins or not guessed.origins <= unsettled:
                raise
            lengths |= {name: _fitted(lengths[name], guessed.length, known.length) for name in guessed.origins}
            unsettled -= guessed.origins


def _fitted(given: Length, gives: Length, wanted: Length) -> Length:
    """The length that an input needs in place of `given`, so that a tensor which it `gives` has the `wanted` one."""
    gain = gives.rate / given.rate
    period = math.lcm(given.period, gives.period, wanted.period) * gain.numerator
    return Length.of(lambda n: given.at(n) + (wanted.at(n) - gives.at(n)) * gain.denominator // gain.numerator, period)


def _planned(facts: Facts, members: Sequence[ir.Node]) -> Plan:
    plans: dict[ir.Node, NodePlan] = {}
    for node in members:
        infer.infer_node(node)
        rounding.follow(node)
        if nodes.bodies(node):
            raise CannotStreamError(node, "is control flow, which a streamed model cannot have")
        is_measure = nodes.op(node) in ("Shape", "Size") and node.inputs[0] in facts.signals
        if not is_measure and (planned := rules.plan(facts, node)) is not None:
            _admit(facts, node, planned)
            plans[node] = planned
        elif is_measure or not facts.sized.isdisjoint(node.inputs):
            _admit_lengths(facts, node)
        elif not facts.given.isdisjoint(node.inputs) or families.is_random(node):
            facts.given.update(node.outputs)
    # A Pad is not written if its readers go around it.
    needed = set(facts.context.model.graph.outputs)
    for node in reversed(list(plans)):
        if needed.isdisjoint(node.outputs):
            del plans[node]
        else:
            needed.update(read.value for read in plans[node].reads.values())
    return Plan(facts, plans)


def _admit_lengths(facts: Facts, node: ir.Node) -> None:
    result = node.outputs[0]
    held = values.contents(result)
    if held is not None and not any(isinstance(element, Symbol) for element in held.flat):
        facts.settled[result] = held
    elif any(value.is_graph_output() for value in node.outputs):
        raise CannotStreamError(node, "gives an output that depends on the length of the whole signal")
    else:
        facts.sized.update(node.outputs)


def _admit(facts: Facts, node: ir.Node, planned: NodePlan) -> None:
    for index, value in enumerate(node.inputs):
        if value in facts.sized and index not in planned.restated:
            raise CannotStreamError(node, f"reads '{value.name}', which depends on the length of the whole signal")
    is_finite = bool(planned.reads) and facts.stays_finite(node, planned.reads)
    for value, signal in zip(node.outputs, planned.signals):
        if not value.name:
            continue
        if dynamic_axes(value) != [signal.axis] or signal.length.growth < 1 or values.dtype(value) is None:
            raise CannotStreamError(node, "gives a tensor in which not just one length follows the signal's")
        facts.add(value, replace(signal, is_finite=is_finite))
