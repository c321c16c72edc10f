"""Which tensors are alive at each step of a run. A QDQ group counts at its integer size."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.qdq import quantization, selectors
from onnxfit.qdq.units import Unit, UnitGraph


@dataclass(frozen=True)
class Liveness:
    """`spans` holds each tensor's first and last step; `live` the bytes at each step."""

    units: Sequence[Unit]
    spans: dict[ir.Value, tuple[int, int]]
    live: list[int]

    @property
    def peak(self) -> int:
        return max(self.live, default=0)

    def alive_at(self, step: int) -> list[ir.Value]:
        """Largest first."""
        alive = (value for value, (first, last) in self.spans.items() if first <= step <= last)
        return sorted(alive, key=values.nominal_bytes, reverse=True)


def liveness(graph: ir.Graph, units: Sequence[Unit] | None = None) -> Liveness:
    """In the order of `units`, by default the file's. Weights and the graph's inputs are not counted."""
    if units is None:
        units = UnitGraph(graph, selectors.tolerant()).units
    spans: dict[ir.Value, tuple[int, int]] = {}
    for step, unit in enumerate(units):
        spans.update({value: (spans[value][0], step) for value in unit.reads if value in spans})
        spans.update({value: (step, step) for value in unit.writes if not quantization.is_weight(value)})
    spans.update({value: (spans[value][0], len(units) - 1) for value in graph.outputs if value in spans})
    changes = [0] * (len(units) + 1)
    for value, (first, last) in spans.items():
        size = values.nominal_bytes(value)
        changes[first] += size
        changes[last + 1] -= size
    live = [total + _inside(unit.node) for total, unit in zip(itertools.accumulate(changes), units)]
    return Liveness(units, spans, live)


def _inside(node: ir.Node) -> int:
    return max((liveness(body).peak + sum(map(values.nominal_bytes, body.inputs)) for body in nodes.bodies(node)), default=0)
