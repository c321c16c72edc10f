"""Finds the split axis of every tensor that can be reached from a seed through local ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dim, nominal
from onnxfit.ops.reach import Reach
from onnxfit.qdq import SelectorManager, quantization
from onnxfit.qdq.units import Unit, UnitGraph
from onnxfit.splitting import locality
from onnxfit.splitting.locality import Local


class Seed(NamedTuple):
    """A unit, and the axis of its output to split along."""

    unit: Unit
    axis: int


Seeding: TypeAlias = Callable[[UnitGraph], Iterable[Seed]]


@dataclass(frozen=True)
class Rows:
    """A tensor's split axis. `density` is its rows for each row of its family's seed."""

    axis: int
    length: Dim
    density: Fraction
    family: int

    @cached_property
    def count(self) -> int:
        """At the size that is planned for."""
        return nominal(self.length)


@dataclass(frozen=True, eq=False)
class Layer:
    """A local unit. `cut` maps each input of its op that is cut to the tensor that the unit reads there."""

    unit: Unit
    cut: dict[int, ir.Value]
    reach: Reach
    needs_several_rows: bool

    @property
    def whole_reads(self) -> list[ir.Value]:
        return [value for value in self.unit.reads if value not in self.cut.values()]


class _Proposal(NamedTuple):
    unit: Unit
    axis: int
    density: Fraction


class RowMap:
    """Each seed that no earlier one has reached starts a family of tensors that are cut in step."""

    def __init__(
        self,
        graph: ir.Graph,
        groups: SelectorManager,
        seeding: Seeding,
        local_axes: Callable[[ir.Node], dict[int, Local]] = locality.local_axes,
    ) -> None:
        self.graph = UnitGraph(graph, groups)
        self.rows: dict[ir.Value, Rows] = {}
        self.layers: dict[Unit, Layer] = {}
        self._local = cache(local_axes)
        self._readers: dict[ir.Value, list[Unit]] = {}
        for unit in self.graph.units:
            for value in unit.reads:
                self._readers.setdefault(value, []).append(unit)
        for family, seed in enumerate(seeding(self.graph)):
            if seed.unit not in self.layers:
                self._spread(seed, family)

    def family(self, unit: Unit) -> int | None:
        return self.rows[unit.writes[0]].family if unit in self.layers else None

    def readers(self, value: ir.Value) -> list[Unit]:
        return self._readers.get(value, [])

    def _spread(self, seed: Seed, family: int) -> None:
        reached = self._admit(_Proposal(seed.unit, seed.axis, Fraction(1)), family)
        for value in reached:
            for proposal in self._neighbours(value):
                if proposal.unit not in self.layers:
                    reached += self._admit(proposal, family)

    def _neighbours(self, value: ir.Value) -> Iterator[_Proposal]:
        rows = self.rows[value]
        if value in self.graph.writer and not quantization.is_weight(value):
            yield _Proposal(self.graph.writer[value], rows.axis, rows.density)
        for unit in self.readers(value):
            for axis, local in self._local(unit.node).items():
                if any(_source(unit, index) is value and own == rows.axis for index, own in local.inputs.items()):
                    yield _Proposal(unit, axis, rows.density * local.reach.scale)

    def _admit(self, proposal: _Proposal, family: int) -> list[ir.Value]:
        """Returns the tensors that are new. A unit that disagrees with what is known stays whole."""
        unit = proposal.unit
        local = self._local(unit.node).get(proposal.axis)
        if local is None or not self._group_follows(unit, proposal.axis, local):
            return []
        cut = {index: _source(unit, index) for index in local.inputs}
        wanted = [(value, proposal.axis, proposal.density) for value in unit.writes]
        wanted += [(cut[index], axis, proposal.density / local.reach.scale) for index, axis in local.inputs.items()]
        found: dict[ir.Value, Rows] = {}
        for value, axis, density in wanted:
            known = values.dims(value)
            if known is None or 0 in known or values.dtype(value) is None:
                return []
            rows = Rows(axis, known[axis], density, family)
            if found.setdefault(value, self.rows.get(value, rows)) != rows:
                return []
        whole = (_source(unit, i) for i, value in enumerate(unit.node.inputs) if value is not None and i not in cut)
        if any(value in found for value in whole):
            return []
        self.layers[unit] = Layer(unit, cut, local.reach, local.needs_several_rows)
        new = [value for value in found if value not in self.rows]
        self.rows.update(found)
        return new

    def _group_follows(self, unit: Unit, axis: int, local: Local) -> bool:
        """Whether the Qs and DQs around the op have the same parameters in every row."""
        if unit.group is None:
            return True
        dqs = {dq: own for index, own in local.inputs.items() if (dq := unit.group.dq_at(index)) is not None}
        return all(own in self._local(member) for member, own in (dqs | dict.fromkeys(unit.group.qs, axis)).items())


def _source(unit: Unit, index: int) -> ir.Value:
    dq = unit.group.dq_at(index) if unit.group else None
    return nodes.required(dq) if dq is not None else nodes.required(unit.node, index)
