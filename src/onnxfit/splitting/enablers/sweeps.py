"""Decides what each sweep over the bands computes, and what it stores for later ones.

A global pool, a norm or the keys of attention end a sweep: what follows has to wait for all of it. A tensor that is
needed on both sides is stored whole, or else computed again from smaller ones. A minimum cut chooses between the two.

Where work may be added, the bottom of a U-Net ends a sweep too, so that the same choice is made for its skips.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.graph import values
from onnxfit.mincut import SINK, SOURCE, Network
from onnxfit.qdq import quantization
from onnxfit.qdq.units import Unit
from onnxfit.splitting import ordering
from onnxfit.splitting.pricing import Work
from onnxfit.splitting.rows import RowMap

# A mask is this many times larger than all that it is made from, by at most so many units.
_MASK_GROWTH = 8
_MOST_MASK_UNITS = 16


@dataclass(frozen=True)
class Terms:
    """`price` is the share of the model's work that one byte less is worth. Below `least_saving` it is worth none.

    Nothing at all is changed for fewer bytes than `negligible`.
    """

    price: float
    least_saving: float
    negligible: float


@dataclass(frozen=True)
class Sweep:
    """`own` are the units that stand there in the graph. Those that `run` lack some, and add some of earlier sweeps."""

    own: list[Unit]
    run: list[Unit]
    stored: int  # the bytes that it reads or writes and leaves for later sweeps


class Scheduler:
    """`masks` are free to compute again: a band's mask takes about what its scores save by staying in the cache."""

    def __init__(self, row_map: RowMap, work: Work, terms: Terms) -> None:
        self._row_map = row_map
        self._work = work
        self._terms = terms
        self.order = ordering.ordered(row_map)
        self._position = {unit: index for index, unit in enumerate(self.order)}
        self.masks = self._masks()
        self._bottoms: set[Unit] = set()  # the last units before a U turns up again

    def sweeps(self) -> Iterator[Sweep]:
        deferred: set[Unit] = set()  # their results are still to be read, and are not stored
        for own in self._runs_between_barriers():
            candidates = self._with_ancestors(own, deferred)
            deferred.difference_update(candidates)
            read_later = self._read_later(candidates, deferred)
            later = self._left_for_later(candidates, read_later)
            deferred |= later
            run = self._with_ancestors((unit for unit in candidates if unit not in later), set(candidates))
            yield Sweep(own, run, self._stored_bytes(read_later, later))

    def _runs_between_barriers(self) -> list[list[Unit]]:
        """Only the units of one run could be in one region."""
        row_map = self._row_map
        runs: list[list[Unit]] = []
        family = None
        written: set[ir.Value] = set()
        has_shrunk = False
        for unit in self.order:
            if (layer := row_map.layers.get(unit)) is not None:
                has_to_wait = row_map.family(unit) != family or not written.isdisjoint(layer.whole_reads)
                if not has_to_wait and has_shrunk and layer.reach.scale > 1 and self._terms.price:
                    self._bottoms.add(runs[-1][-1])
                if has_to_wait or runs[-1][-1] in self._bottoms:
                    runs.append([])
                    written.clear()
                    has_shrunk = False
                has_shrunk |= layer.reach.scale < 1
                runs[-1].append(unit)
                written.update(unit.writes)
            family = row_map.family(unit)
        return runs

    def _with_ancestors(self, units: Iterable[Unit], among: Container[Unit]) -> list[Unit]:
        found = set(units)
        pending = list(found)
        while pending:
            for producer in self._row_map.graph.producers[pending.pop()]:
                if producer in among and producer not in found:
                    found.add(producer)
                    pending.append(producer)
        return sorted(found, key=self._position.__getitem__)

    def _left_for_later(self, candidates: list[Unit], read_later: set[ir.Value]) -> set[Unit]:
        """Moving a unit that is not needed yet is free. Work is added only where that saves much more."""
        terms = self._terms
        best: set[Unit] = set()
        for price, least_saving in ((0, terms.negligible), (terms.price, terms.least_saving)):
            stored = self._stored_bytes(read_later, best)
            if stored >= least_saving:
                later = self._cut(candidates, read_later, price)
                best = later if stored - self._stored_bytes(read_later, later) >= least_saving else best
        return best

    def _read_later(self, candidates: list[Unit], deferred: set[Unit]) -> set[ir.Value]:
        end = self._position[candidates[-1]]
        touched = {value for unit in candidates for value in (*unit.reads, *unit.writes)}
        readers = self._row_map.readers
        return {value for value in touched if any(self._position[r] > end or r in deferred for r in readers(value))}

    def _stored_bytes(self, read_later: set[ir.Value], later: set[Unit]) -> int:
        needed = read_later | {value for unit in later for value in unit.reads}
        return sum(_held_bytes(value) for value in needed if self._row_map.graph.writer.get(value) not in later)

    def _cut(self, candidates: list[Unit], read_later: set[ir.Value], price: float) -> set[Unit]:
        """The units on the sink's side. Costs are in bytes."""
        network = Network()
        side = {unit: network.vertex() for unit in candidates}
        fixed = list(filter(self._is_fixed, candidates))
        for unit in fixed:
            network.edge(SOURCE, side[unit], None)
        for unit in self._with_ancestors(fixed, side):  # these are needed now, so they would run twice
            if unit not in self.masks:
                share = self._work.effort[unit].share_of(self._work.total)
                network.edge(SOURCE, side[unit], round(share / price) if price else None)
        for value in dict.fromkeys(value for unit in candidates for value in (*unit.reads, *unit.writes)):
            is_read_later = SINK if value in read_later else network.vertex()
            writer = self._row_map.graph.writer.get(value)
            network.edge(SOURCE if writer is None else side.get(writer, SOURCE), is_read_later, _held_bytes(value))
            for reader in self._row_map.readers(value):
                if reader in side and is_read_later != SINK:
                    network.edge(is_read_later, side[reader], None)
        on_sink_side = network.cut().on_sink_side
        return {unit for unit in candidates if on_sink_side[side[unit]]}

    def _is_fixed(self, unit: Unit) -> bool:
        """Whether its result has to be there whole. QDQ groups share nodes, so they stay as they are too."""
        layers = self._row_map.layers
        if unit in self._bottoms or unit.group is not None or any(value.is_graph_output() for value in unit.writes):
            return True
        return any(
            reader not in layers or reader.group is not None or value not in layers[reader].cut.values()
            for value in unit.writes
            for reader in self._row_map.readers(value)
        )

    def _masks(self) -> set[Unit]:
        """The units that only broadcast much smaller tensors."""
        writer = self._row_map.graph.writer
        made_by: dict[Unit | None, set[Unit]] = {}
        for unit in self.order:
            if unit in self._row_map.layers and not cost.multiply_adds(unit.node):
                members = {unit}.union(*(made_by.get(writer.get(value), ()) for value in unit.reads))
                sources = {value for member in members for value in member.reads if writer.get(value) not in members}
                size = sum(map(_held_bytes, unit.writes))
                if len(members) <= _MOST_MASK_UNITS and _MASK_GROWTH * sum(map(_held_bytes, sources)) <= size:
                    made_by[unit] = members
        return {unit for unit in made_by if unit is not None}


def _held_bytes(value: ir.Value) -> int:
    is_there_anyway = value.is_graph_input() or quantization.is_weight(value)
    return 0 if is_there_anyway else values.nominal_bytes(value)
