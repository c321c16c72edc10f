"""Chooses the regions that several devices share, so that the longest way through a run is shortest.

The layers stand in one order. A region is a run of them, which ends when its slowest device does. Between two
regions the devices trade the rows at their borders. What lies in no region runs on the host, which is taken to be as
fast as the device with the largest share. Dynamic programming over the order finds the best choice.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.analysis import cost, times
from onnxfit.graph import values
from onnxfit.qdq import quantization
from onnxfit.qdq.units import Unit
from onnxfit.splitting.pricing import Work
from onnxfit.splitting.regions import Region, borders
from onnxfit.splitting.rows import RowMap

# In multiply-adds, as in `analysis.times`. For waiting on another device and starting a session: about 70 us.
HANDOVER = 3_000_000
# For each byte that goes from one device to another, or that is put into a session's own layout or taken out of it.
TRANSFER = 4

_LONGEST_REGION = 100


@dataclass(frozen=True)
class Plan:
    """`regions` are positions in the order. `time` is the longest way, as a share of the unsplit model's time."""

    regions: list[range]
    time: float


class _Way(NamedTuple):
    """The best way through the first units. `left_out` counts the layers that had to be split, and were not."""

    left_out: int
    time: float
    last_region: range | None = None
    before: _Way | None = None

    def key(self) -> tuple[int, float]:
        return self.left_out, self.time

    def waiting(self, time: float) -> _Way:
        return self._replace(time=self.time + time)


def plan(order: Sequence[Unit], prices: Prices, *, everywhere: bool) -> Plan:
    """With `everywhere`, each layer with multiply-adds is split if it can be, whether or not that pays."""
    # By position: the best way that has the tensors on the host there, and the best that has them on the devices.
    on_host = [_Way(0, 0.0)]
    on_devices = [on_host[0]]
    for end, unit in enumerate(order, 1):
        left_out = on_host[-1].left_out + (everywhere and cost.multiply_adds(unit.node) > 0)
        unsplit = on_host[-1]._replace(left_out=left_out).waiting(prices.unsplit(unit))
        split = [
            _Way(on_devices[start].left_out, on_devices[start].time + time, range(start, end), on_devices[start])
            for start, time in prices.regions_ending(order, end)
        ]
        moving = prices.moving(order[end]) if end < len(order) else HANDOVER
        on_host.append(min([unsplit, *(way.waiting(moving) for way in split)], key=_Way.key))
        on_devices.append(min([unsplit.waiting(moving - HANDOVER), *split], key=_Way.key))
    regions = []
    way = on_host[-1]
    while way.before is not None and way.last_region is not None:
        regions.append(way.last_region)
        way = way.before
    return Plan(regions[::-1], on_host[-1].time / max(sum(map(prices.unsplit, order)), 1))


class Prices:
    """What units take, whole and in parts. `splittable` has a region of one layer for each unit that may be split."""

    def __init__(self, row_map: RowMap, splittable: dict[Unit, Region], work: Work, shares: Sequence[Fraction]) -> None:
        self._row_map = row_map
        self._splittable = splittable
        self._work = work
        self._borders = functools.cache(lambda count: borders(count, shares))
        # The slowest part is at an end, which has one halo, in the middle, which has two, or is the smallest.
        telling = {0, len(shares) // 2, len(shares) - 1, shares.index(min(shares))}
        self._slowness = {index: float(max(shares) / shares[index]) for index in sorted(telling)}
        self._fixed = {unit: self._time_for_any_rows(unit) for unit in row_map.graph.units}

    def _time_for_any_rows(self, unit: Unit) -> float:
        """Starting the node, and reading its weights. Without multiply-adds, a node reads little of a large one."""
        stored = (value for value in unit.reads if quantization.is_weight(value) and cost.multiply_adds(unit.node))
        return times.NODE * self._work.runs_alone[unit] + times.BYTE * sum(map(values.nominal_bytes, stored))

    def unsplit(self, unit: Unit) -> float:
        return self._fixed[unit] + self._work.effort[unit].time

    def moving(self, unit: Unit) -> float:
        """Bringing what the unit reads from the devices to the host, or the other way."""
        return HANDOVER + TRANSFER * sum(self._work.bytes[v] for v in unit.reads if not quantization.is_weight(v))

    def regions_ending(self, order: Sequence[Unit], end: int) -> Iterator[tuple[int, float]]:
        """The start and the time of each. A region grows backwards, since that leaves its later layers as they are."""
        parts = [_Part(index, slowness) for index, slowness in self._slowness.items()]
        inside: set[Unit] = set()
        read_whole: set[ir.Value] = set()
        gathering = 0.0
        for start in reversed(range(max(0, end - _LONGEST_REGION), end)):
            unit = order[start]
            if unit not in self._splittable or not read_whole.isdisjoint(unit.writes):
                return
            outputs = [v for v in unit.writes if v.is_graph_output() or not inside.issuperset(self._row_map.readers(v))]
            if not all(self._grow(part, unit, outputs) for part in parts):
                return
            inside.add(unit)
            whole = {v for v in self._row_map.layers[unit].whole_reads if not quantization.is_weight(v)} - read_whole
            gathering += TRANSFER * sum(self._work.bytes[value] for value in whole)
            read_whole |= whole
            yield start, HANDOVER + gathering + max(map(self._total, parts))

    def _grow(self, part: _Part, unit: Unit, outputs: Sequence[ir.Value]) -> bool:
        """Puts the unit before the part's layers. False if the part would have too few rows."""
        rows = self._row_map.rows
        layer = self._row_map.layers[unit]
        wanted = [part.reads.pop(value) for value in unit.writes if value in part.reads]
        for value in outputs:
            wanted.append(self._borders(rows[value].count)[part.index])
            part.time += self._transfer(value, wanted[-1])
        if not wanted or not all(wanted):
            return False
        written = _hull(wanted)
        part.time += self._fixed[unit] + self._work.effort[unit].time * len(written) / rows[unit.writes[0]].count
        for value in layer.cut.values():
            if (read := self._splittable[unit].clipped_read(layer, value, written)) is None:
                return False
            part.reads[value] = _hull([read, part.reads.get(value, read)])
        return True

    def _total(self, part: _Part) -> float:
        return (part.time + sum(self._transfer(value, read) for value, read in part.reads.items())) * part.slowness

    def _transfer(self, value: ir.Value, rows: range) -> float:
        return TRANSFER * self._work.bytes[value] * len(rows) / self._row_map.rows[value].count


class _Part:
    """One device's part of a growing region. `reads` has the rows that it needs from before the region."""

    def __init__(self, index: int, slowness: float) -> None:
        self.index = index
        self.slowness = slowness
        self.time = 0.0
        self.reads: dict[ir.Value, range] = {}


def _hull(ranges: Sequence[range]) -> range:
    return range(min(rows.start for rows in ranges), max(rows.stop for rows in ranges))
