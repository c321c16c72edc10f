"""Chooses the regions that several devices share, so that the longest way through a run is shortest.

The layers stand in one order. A region is a run of them, which ends when its slowest device does. Between two
regions the devices trade the rows at their borders. What lies in no region runs on the host, which is taken to be as
fast as the device with the largest share. Dynamic programming over the order finds the best choice.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.analysis import cost, measures, times
from onnxfit.graph import nodes, values
from onnxfit.ops import parameters
from onnxfit.qdq import quantization
from onnxfit.qdq.units import Unit
from onnxfit.splitting import unrolled
from onnxfit.splitting.pricing import Work
from onnxfit.splitting.regions import Region, borders
from onnxfit.splitting.rows import Layer, RowMap

# In multiply-adds, as in `analysis.times`. For waking another device and starting a session: about a quarter of a ms.
HANDOVER = 6_000_000
# For each byte that goes from one device to another, or that is put into a session's own layout or taken out of it.
TRANSFER = 4
# For each byte of a tensor that is cropped inside a part: it leaves the session's own layout, and is copied.
CROP = times.REORDER / 4 + 2 * times.BYTE
# For each byte of a sum with such a skip: the Conv before it no longer does the Add and the activation on the way.
UNFUSED = (2 * times.REORDER + 2 * times.PASS) / 4
# For each element of a Softmax over an image's channels, which the kernel swaps with the last axis and back.
_TRANSPOSED_SOFTMAX = 1500

_LONGEST_REGION = 100
# A plan that promises less than this is within the error of the estimate.
_LEAST_GAIN = 0.05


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
    time = on_host[-1].time / max(sum(map(prices.unsplit, order)), 1)
    return Plan(regions[::-1], time) if everywhere or time <= 1 - _LEAST_GAIN else Plan([], 1.0)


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
        self._keep_rows = {unit for unit in splittable if unrolled.keeps_rows(row_map.layers[unit])}
        self._for_all_rows = {u: work.effort[u].time + _transposing_time(u.node) for u in row_map.graph.units}
        self._fixed = {unit: self._time_for_any_rows(unit) for unit in row_map.graph.units}

    def _time_for_any_rows(self, unit: Unit) -> float:
        """Starting the node, and reading its weights. Without multiply-adds, a node reads little of a large one."""
        stored = (value for value in unit.reads if quantization.is_weight(value) and cost.multiply_adds(unit.node))
        return times.NODE * self._work.runs_alone[unit] + times.BYTE * sum(map(values.nominal_bytes, stored))

    def unsplit(self, unit: Unit) -> float:
        return self._fixed[unit] + self._for_all_rows[unit]

    def moving(self, unit: Unit) -> float:
        """Bringing what the unit reads from the devices to the host, or the other way."""
        return HANDOVER + TRANSFER * sum(self._work.bytes[v] for v in unit.reads if not quantization.is_weight(v))

    def regions_ending(self, order: Sequence[Unit], end: int) -> Iterator[tuple[int, float]]:
        """The start and the time of each."""
        for start, gathering, parts in self._growing(order, end):
            yield start, HANDOVER + gathering + max(map(self._total, parts))

    def uncropped(self, order: Sequence[Unit], region: range) -> set[Layer]:
        """The layers that had better compute spare rows than have a skip connection cropped for them."""
        parts = next(parts for start, _, parts in self._growing(order, region.stop) if start == region.start)
        levels = max(parts, key=self._total).levels.values()
        return {layer for level in levels if level.uncropped_time < level.cropped_time for layer in level.layers}

    def _growing(self, order: Sequence[Unit], end: int) -> Iterator[tuple[int, float, list[_Part]]]:
        """Each start, with the time to gather what all parts read whole, and the parts, which the next step changes.

        A region grows backwards, since that leaves the rows that its later layers need as they are.
        """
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
            yield start, gathering, parts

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
        count = rows[unit.writes[0]].count
        row_time = self._for_all_rows[unit] / count
        part.time += self._fixed[unit] + row_time * len(written)
        level = part.levels[count]
        passes_skip_on = not level.outer_skips.isdisjoint(unit.writes) and not self._work.effort[unit].multiply_adds
        level.outer_skips.difference_update(unit.writes)
        for value in layer.cut.values():
            if (read := self._splittable[unit].clipped_read(layer, value, written)) is None:
                return False
            earlier = part.reads.get(value, read)
            part.reads[value] = _hull([read, earlier])
            if unit in self._keep_rows:
                level.rows = _hull([part.reads[value], level.rows or read])
                level.is_cropped |= read != earlier
            elif read != earlier:
                part.time += CROP * self._bytes(value, read)
        if unit in self._keep_rows:
            level.layers.append(layer)
            level.row_time += row_time
            level.needed_time += row_time * len(written)
            if len(layer.cut) > 1:
                level.joined_bytes += self._bytes(unit.writes[0], written)
            if len(layer.cut) > 1 or passes_skip_on:
                level.outer_skips.update(layer.cut.values())
        return True

    def _total(self, part: _Part) -> float:
        arriving = sum(self._transfer(value, read) for value, read in part.reads.items())
        skips = sum(min(level.cropped_time, level.uncropped_time) for level in part.levels.values())
        return (part.time + arriving + skips) * part.slowness

    def _transfer(self, value: ir.Value, rows: range) -> float:
        return TRANSFER * self._bytes(value, rows)

    def _bytes(self, value: ir.Value, rows: range) -> float:
        return self._work.bytes[value] * len(rows) / self._row_map.rows[value].count


@dataclass
class _Level:
    """A part's layers of one resolution. Its two times are what their skip connections add, in each of two forms.

    A skip has more rows than the branch that it joins, whose windows used some up. Either it is cropped, or all these
    layers write all of `rows`. `outer_skips` are joined here, and come from before the region through no Conv.
    """

    layers: list[Layer] = field(default_factory=list)
    rows: range = range(0)
    row_time: float = 0
    needed_time: float = 0
    joined_bytes: float = 0
    is_cropped: bool = False
    outer_skips: set[ir.Value] = field(default_factory=set)

    @property
    def cropped_time(self) -> float:
        return self.joined_bytes * (CROP * self.is_cropped + UNFUSED * (self.is_cropped or bool(self.outer_skips)))

    @property
    def uncropped_time(self) -> float:
        return self.row_time * len(self.rows) - self.needed_time + self.joined_bytes * UNFUSED * bool(self.outer_skips)


@dataclass
class _Part:
    """One device's part of a growing region. `reads` has the rows that it needs from before the region."""

    index: int
    slowness: float
    time: float = 0
    reads: dict[ir.Value, range] = field(default_factory=dict)
    levels: dict[int, _Level] = field(default_factory=lambda: defaultdict(_Level))


def _transposing_time(node: ir.Node) -> float:
    axes = parameters.softmax_axes(node) if nodes.op(node) in ("Softmax", "LogSoftmax") else None
    is_far_from_last = axes is not None and axes[-1] < len(values.nominal_shape(node.outputs[0])) - 2
    return _TRANSPOSED_SOFTMAX * measures.elements(node.outputs[0]) if is_far_from_last else 0


def _hull(ranges: Sequence[range]) -> range:
    return range(min(rows.start for rows in ranges), max(rows.stop for rows in ranges))
