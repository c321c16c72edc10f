"""The ways to split one region, each with the memory that it takes and the work that it adds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import nodes, normalize, values
from onnxfit.graph.tensors import Array
from onnxfit.qdq.units import Unit
from onnxfit.splitting import bands, sliding, streaming, unrolled
from onnxfit.splitting.loops import DYNAMIC_OPSET, Join
from onnxfit.splitting.regions import Region
from onnxfit.splitting.sliding import Sliding
from onnxfit.splitting.streaming import Streaming

# The nodes that pick a tensor's rows, and the copies that carrying its history makes of them.
_NODES_PER_PICK = 5
_COPIES_PER_CARRY = 4
# The copies of a carried tensor's state that are alive at once: given, returned, and kept by the Loop.
_STATES_HELD = 3
_MOST_UNROLLED_NODES = 20_000
# Every height up to this one that wastes no rows is tried.
_TALLEST_DIVISOR = 64


@dataclass(frozen=True)
class Setting:
    """What a split is planned for. Without a `join` there are no Loops, and bands are unrolled."""

    model: ir.Model
    costs: CostModel
    join: Join | None

    @property
    def opset(self) -> int:
        return normalize.default_opset(self.model)


@dataclass(frozen=True)
class Unrolled:
    bands: int

    @property
    def shares(self) -> list[Fraction]:
        return [Fraction(1)] * self.bands


Form: TypeAlias = Sliding | Streaming | Unrolled


@dataclass(frozen=True)
class Effort:
    """Work, by two measures. Time is counted in multiply-adds too."""

    time: float = 0
    multiply_adds: float = 0

    def __add__(self, other: Effort) -> Effort:
        return Effort(self.time + other.time, self.multiply_adds + other.multiply_adds)

    def __mul__(self, runs: float) -> Effort:
        return Effort(self.time * runs, self.multiply_adds * runs)

    def share_of(self, total: Effort) -> float:
        """By the measure that makes it larger."""
        return max(self.time / max(total.time, 1), self.multiply_adds / max(total.multiply_adds, 1))


@dataclass(frozen=True)
class Option:
    """`peak` is what is alive while the region runs, its outputs included, but not its inputs."""

    form: Form
    steps: int
    peak: int
    extra: Effort


class Work:
    """What each unit costs unsplit."""

    def __init__(self, units: Sequence[Unit], costs: CostModel) -> None:
        self.costs = costs
        self.runs_alone = {unit: any(costs.owner(value) is value for value in unit.writes) for unit in units}
        self.scratch = {unit: costs.scratch(unit) for unit in units}
        self.effort = {unit: self._effort(unit) for unit in units}
        self.total = sum(self.effort.values(), Effort(costs.time.per_node * sum(self.runs_alone.values())))

    def _effort(self, unit: Unit) -> Effort:
        multiply_adds = cost.multiply_adds(unit.node)
        moved = sum(values.nominal_bytes(v) for v in (*unit.reads, *unit.writes) if not values.is_constant(v))
        moves_data = self.runs_alone[unit] and nodes.op(unit.node) not in ("Shape", "Gather")
        return Effort(multiply_adds + self.costs.time.per_byte * moved * moves_data, multiply_adds)


class _Prices:
    """One entry for each tensor of a region, so that a choice of rows is priced in a few array operations."""

    def __init__(self, region: Region, work: Work) -> None:
        self.tensors = list(region.per_stride)
        self.time = work.costs.time
        units = [layer.unit for layer in region.layers]
        index = {value: position for position, value in enumerate(self.tensors)}
        self.count = np.array([region.rows[value].count for value in self.tensors])
        self.per_stride = np.array(list(region.per_stride.values()))
        self.row_bytes = np.array(list(map(values.nominal_bytes, self.tensors))) / self.count
        runs = [math.prod(values.nominal_shape(value)[: region.rows[value].axis]) for value in self.tensors]
        self.row_pick_time = 2 * self.time.per_byte * self.row_bytes + self.time.per_pick * np.array(runs)
        self.is_input = self.mask(set(region.inputs))
        outputs = list(map(values.nominal_bytes, region.outputs))
        self.output_bytes = sum(outputs)
        self.largest_output = max(outputs)

        self._written = np.array([index[unit.writes[0]] for unit in units])
        self._row_time = np.zeros(len(index))
        self._row_multiply_adds = np.zeros(len(index))
        written_rows = self.count[self._written]
        self._row_time[self._written] = [work.effort[unit].time for unit in units] / written_rows
        self._row_multiply_adds[self._written] = [work.effort[unit].multiply_adds for unit in units] / written_rows
        self._row_scratch = [work.scratch[unit] for unit in units] / written_rows
        self._find_lifetimes(region, work, index)

        picks = _NODES_PER_PICK * (len(region.inputs) + len(region.outputs))
        started = sum(work.runs_alone[unit] for unit in units) + picks
        reread = sum(values.nominal_bytes(value) for value in region.whole_reads)
        self._per_step = self.time.per_node * started + self.time.per_byte * reread

    def _find_lifetimes(self, region: Region, work: Work, index: dict[ir.Value, int]) -> None:
        self._row_buffer = np.array(list(map(work.costs.size, self.tensors))) / self.count
        self._first = np.zeros(len(index), int)
        self._last = np.zeros(len(index), int)
        home = dict(index)
        for step, layer in enumerate(region.layers):
            for value in layer.cut.values():
                self._last[home[value]] = step
            for value in layer.unit.writes:
                self._first[index[value]] = self._last[index[value]] = step
                if (owner := work.costs.owner(value)) is not value and owner in home:
                    home[value] = home[owner]
                    self._row_buffer[index[value]] = 0
        self._last[[home[value] for value in region.outputs]] = len(region.layers) - 1

    def mask(self, chosen: set[ir.Value]) -> Array:
        return np.array([value in chosen for value in self.tensors], float)

    def working_bytes(self, rows: Array) -> float:
        """The most that is alive in a step that computes these rows of each tensor."""
        size = rows * self._row_buffer
        length = len(self._written) + 1
        changes = np.bincount(self._first, size, length) - np.bincount(self._last + 1, size, length)
        return float((changes.cumsum()[:-1] + rows[self._written] * self._row_scratch).max())

    def extra(self, steps: int, rows: Array, step_overhead: float = 0) -> Effort:
        """Each output is cropped and then joined."""
        surplus = np.maximum(rows * steps - self.count, 0)
        each_step = self._per_step + step_overhead + float(self.row_pick_time @ (rows * self.is_input))
        time = float(self._row_time @ surplus) + steps * each_step + 6 * self.time.per_byte * self.output_bytes
        return Effort(time * self.time.split_overhead, float(self._row_multiply_adds @ surplus))

    def looped_peak(self, working: float, join: Join) -> int:
        """The bands are kept until they are joined, and what a step worked in is too small to join them in."""
        return math.ceil(
            working + self.output_bytes + (self.largest_output if join is Join.SEQUENCE else self.output_bytes)
        )


def options(region: Region, work: Work, setting: Setting, total: Effort) -> list[Option]:
    """Only those that no other beats on both memory and work, from the least memory up."""
    sources = bands.length_sources(region, setting.model, setting.opset)
    if not bands.is_writable(region, sources, setting.opset):
        return []
    found: list[Option] = []
    if setting.join is None:
        if unrolled.can_write(region):
            found += _unrolled(region, _Prices(region, work))
    elif region.has_fixed_rows or setting.opset >= DYNAMIC_OPSET:
        prices = _Prices(region, work)
        if sliding.can_write(region, sources, setting.join):
            found += _sliding(region, prices, setting.join)
        if streaming.can_write(region, sources):
            found += _streaming(region, prices, setting.join)
    kept: list[Option] = []
    for option in sorted(found, key=lambda option: (option.peak, option.extra.share_of(total))):
        if not kept or option.extra.share_of(total) < kept[-1].extra.share_of(total):
            kept.append(option)
    return kept


def _band_heights(strides: int) -> list[int]:
    """Heights that waste few rows in the last band, about 1.4 times apart."""
    counts = {round(2 ** (power / 2)) for power in range(2, 2 * strides.bit_length() + 1)}
    heights = {-(-strides // count) for count in counts}
    return sorted(heights | {h for h in range(1, min(strides // 2, _TALLEST_DIVISOR) + 1) if strides % h == 0})


def _sliding(region: Region, prices: _Prices, join: Join) -> Iterator[Option]:
    spanned = region.whole_strides - region.overlap.total
    for band in _band_heights(max(spanned, 0) if join is Join.SEQUENCE else region.strides):
        form = Sliding(band, join)
        schedule = sliding.planned_schedule(region, form)
        assert isinstance(schedule.steps, int) and isinstance(schedule.removed, int)
        if schedule.removed:
            rows = prices.count - schedule.removed * prices.per_stride
            peak = prices.looped_peak(prices.working_bytes(rows), join)
            yield Option(form, schedule.steps, peak, prices.extra(schedule.steps, rows))


def _streaming(region: Region, prices: _Prices, join: Join) -> Iterator[Option]:
    assert region.delays is not None
    carried = prices.mask(set(region.delays.history))
    history = np.array([region.delays.history.get(value, 0) for value in prices.tensors])
    state = prices.row_bytes * carried * (1 + history)
    bookkeeping = 2 * _NODES_PER_PICK * prices.time.per_node * float(carried.sum())
    for band in _band_heights(region.strides):
        form = Streaming(band, join)
        steps = streaming.planned_steps(region, form)
        rows = band * prices.per_stride
        extended = state + prices.row_bytes * carried * rows
        copying = (_COPIES_PER_CARRY - 1) * 2 * prices.time.per_byte * float(extended.sum())
        picking = float((prices.row_pick_time * carried) @ (rows + history))
        working = prices.working_bytes(rows) + _STATES_HELD * float(state.sum()) + 2 * float(extended.max())
        yield Option(
            form, steps, prices.looped_peak(working, join), prices.extra(steps, rows, copying + picking + bookkeeping)
        )


def _unrolled(region: Region, prices: _Prices) -> Iterator[Option]:
    margins = np.array([max(0, region.margins[v].total) if v in region.margins else 0 for v in prices.tensors])
    fewest_rows = min(region.rows[value].count for value in region.outputs)
    for count in sorted({-(-fewest_rows // height) for height in _band_heights(fewest_rows)} - {1}):
        if count * len(region.layers) <= _MOST_UNROLLED_NODES:
            tallest = np.minimum(np.ceil(prices.count / fewest_rows * -(-fewest_rows // count)) + margins, prices.count)
            average = np.minimum((prices.count + (count - 1) * margins) / count, prices.count)
            peak = prices.output_bytes + max(prices.working_bytes(tallest), prices.output_bytes)
            yield Option(Unrolled(count), count, math.ceil(peak), prices.extra(count, average))


def repeated(option: Option, runs: int) -> Option:
    """For a region in a body that runs several times."""
    return replace(option, extra=option.extra * runs)
