"""Which tensors are alive at each step of a run. A QDQ group counts at its integer size."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.analysis import measures
from onnxfit.graph import nodes, values
from onnxfit.qdq import SelectorManager, quantization
from onnxfit.qdq.units import Unit, UnitGraph


class Buffers:
    """On paper: every tensor has a buffer of its own, of its own size, unless it is inside one of the `groups`."""

    def __init__(self, groups: SelectorManager) -> None:
        self.groups = groups

    def owner(self, value: ir.Value) -> ir.Value:
        """The input whose buffer the value reuses, or else the value."""
        return value

    def size(self, value: ir.Value) -> int:
        if isinstance(value.type, ir.SequenceType):  # as large as what it is joined to
            joins = (reader for reader in value.consumers() if nodes.op(reader) == "ConcatFromSequence")
            return sum(values.nominal_bytes(join.outputs[0]) for join in joins)
        return values.nominal_bytes(value)

    def scratch(self, unit: Unit) -> int:
        """What the unit holds while it runs, beside its inputs and outputs."""
        return 0


class Lifetime(NamedTuple):
    """The step that writes a buffer, and the last that reads it."""

    first: int
    last: int


@dataclass(frozen=True)
class Liveness:
    """`sizes` holds each buffer's bytes, and `live` the bytes at each step."""

    units: Sequence[Unit]
    spans: dict[ir.Value, Lifetime]
    sizes: dict[ir.Value, int]
    live: list[int]

    @property
    def peak(self) -> int:
        return max(self.live, default=0)

    def alive_at(self, step: int) -> list[ir.Value]:
        """Largest first."""
        alive = (value for value, (first, last) in self.spans.items() if first <= step <= last)
        return sorted(alive, key=self.sizes.__getitem__, reverse=True)

    def bytes_of(self, buffers: Iterable[ir.Value]) -> list[int]:
        """At each step, of just these."""
        return _totals({value: self.spans[value] for value in buffers}, self.sizes, len(self.units))

    def between(self) -> list[int]:
        """For each step, and for the end, the bytes that are kept from earlier steps."""
        kept = {value: Lifetime(span.first + 1, span.last) for value, span in self.spans.items()}
        return _totals(kept, self.sizes, len(self.units) + 1)


def liveness(graph: ir.Graph, buffers: Buffers, units: Sequence[Unit] | None = None) -> Liveness:
    """In the order of `units`, by default the file's. Weights and the graph's inputs are not counted."""
    units = UnitGraph(graph, buffers.groups).units if units is None else units
    spans: dict[ir.Value, Lifetime] = {}
    home: dict[ir.Value, ir.Value | None] = {}
    for step, reads in enumerate([*(unit.reads for unit in units), graph.outputs]):
        for buffer in filter(None, map(home.get, reads)):
            spans[buffer] = Lifetime(spans[buffer].first, step)
        for value in units[step].writes if step < len(units) else ():
            if (owner := buffers.owner(value)) is not value:
                home[value] = home.get(owner)
            elif not quantization.is_weight(value) and not measures.is_tied_weight(value):
                home[value] = value
                spans[value] = Lifetime(step, step)
    sizes = {value: buffers.size(value) for value in spans}
    totals = _totals(spans, sizes, len(units))
    live = [total + buffers.scratch(unit) + _inside(unit.node, buffers) for total, unit in zip(totals, units)]
    return Liveness(units, spans, sizes, live)


def _totals(spans: dict[ir.Value, Lifetime], sizes: dict[ir.Value, int], length: int) -> list[int]:
    changes = [0] * (length + 2)
    for value, (first, last) in spans.items():
        changes[first] += sizes[value]
        changes[last + 1] -= sizes[value]
    return list(itertools.accumulate(changes))[:length]


def _inside(node: ir.Node, buffers: Buffers) -> int:
    held = (liveness(body, buffers).peak + sum(map(buffers.size, body.inputs)) for body in nodes.bodies(node))
    return max(held, default=0)
