"""Finds the split axis of every tensor that can be reached from a convolution through local ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.ops import families
from onnxfit.ops.reach import Reach
from onnxfit.qdq import quantization, selectors
from onnxfit.qdq.units import Unit, UnitGraph
from onnxfit.splitting import locality

SEEDS = families.POOL | {"Conv", "ConvTranspose", "QLinearConv"}


@dataclass(frozen=True)
class Rows:
    """A tensor's split axis. `density` is its rows for each row of its family's first tensor."""

    axis: int
    count: int
    density: Fraction
    family: int


@dataclass(frozen=True, eq=False)
class Layer:
    """A local unit. `cut` maps each input of its op that is cut to the tensor that the unit reads there."""

    unit: Unit
    cut: dict[int, ir.Value]
    reach: Reach


class RowMap:
    """`choose_axis` gives the axis to split a convolution or pool on, or None."""

    def __init__(self, graph: ir.Graph, choose_axis: Callable[[ir.Node], int | None]) -> None:
        self.graph = UnitGraph(graph, selectors.tolerant())
        self.rows: dict[ir.Value, Rows] = {}
        self.layers: dict[Unit, Layer] = {}
        self._readers: dict[ir.Value, list[Unit]] = {}
        for unit in self.graph.units:
            for value in unit.reads:
                self._readers.setdefault(value, []).append(unit)
        for family, unit in enumerate(self.graph.units):
            if (
                unit not in self.layers
                and nodes.op(unit.node) in SEEDS
                and (axis := choose_axis(unit.node)) is not None
            ):
                self._spread(unit, axis, family)

    def _spread(self, seed: Unit, axis: int, family: int) -> None:
        reached = self._admit(seed, axis, Fraction(1), family)
        for value in reached:
            for unit, output_axis, density in self._neighbours(value):
                if unit not in self.layers:
                    reached += self._admit(unit, output_axis, density, family)

    def _neighbours(self, value: ir.Value) -> Iterator[tuple[Unit, int, Fraction]]:
        rows = self.rows[value]
        if value in self.graph.writer and not quantization.is_weight(value):
            yield self.graph.writer[value], rows.axis, rows.density
        for unit in self._readers.get(value, ()):
            for axis in range(values.rank(unit.node.outputs[0]) or 0) if unit not in self.layers else ():
                local = locality.locality(unit.node, axis)
                if local and any(_source(unit, i) is value and own == rows.axis for i, own in local.inputs.items()):
                    yield unit, axis, rows.density * local.reach.scale

    def _admit(self, unit: Unit, axis: int, density: Fraction, family: int) -> list[ir.Value]:
        """Returns the tensors that are new. A unit that disagrees with what is known stays whole."""
        if any(values.rank(value) is None for value in unit.writes) or not (
            local := locality.locality(unit.node, axis)
        ):
            return []
        cut = {index: _source(unit, index) for index in local.inputs}
        members = [(q, axis) for q in unit.group.qs] if unit.group else []
        members += [(dq, own) for i, own in local.inputs.items() if unit.group and (dq := unit.group.dq_at(i))]
        if any(locality.locality(member, own) is None for member, own in members):
            return []
        wanted = [(value, axis, density) for value in unit.writes]
        wanted += [(cut[index], own, density / local.reach.scale) for index, own in local.inputs.items()]
        found: dict[ir.Value, Rows] = {}
        for value, own, rate in wanted:
            known = values.dims(value) or ()
            count = known[own]
            dynamic = [a for a, dim in enumerate(known) if not isinstance(dim, int)]
            if not isinstance(count, int) or 0 in known or dynamic not in ([], [0]) or values.dtype(value) is None:
                return []
            rows = Rows(own, count, rate, family)
            if found.setdefault(value, self.rows.get(value, rows)) != rows:
                return []
        whole = (value for index, value in enumerate(unit.node.inputs) if value and index not in cut)
        if any(value in found for value in whole):
            return []
        self.layers[unit] = Layer(unit, cut, local.reach)
        new = [value for value in found if value not in self.rows]
        self.rows.update(found)
        return new

    def ordered(self) -> list[Unit]:
        """An order that keeps local units together: what only prepares goes first, what only finishes goes last."""
        units, graph = self.graph.units, self.graph
        early: set[Unit] = set()
        for unit in units:
            is_free = unit not in self.layers or all(map(quantization.is_weight, unit.writes))
            if is_free and early.issuperset(graph.producers[unit]):
                early.add(unit)
        late: set[Unit] = set()
        for unit in reversed(units):
            if unit not in self.layers and late.issuperset(graph.consumers[unit]):
                late.add(unit)
        return sorted(units, key=lambda unit: 0 if unit in early else 2 if unit in late else 1)


def _source(unit: Unit, index: int) -> ir.Value:
    dq = unit.group.dq_at(index) if unit.group else None
    return nodes.required(dq) if dq is not None else nodes.required(unit.node, index)
