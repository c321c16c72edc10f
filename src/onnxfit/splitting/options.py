"""The ways to split one region, each with the memory that it takes and the work that it adds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.analysis import cost
from onnxfit.analysis.liveness import Buffers
from onnxfit.graph import values
from onnxfit.graph.tensors import Array
from onnxfit.qdq.units import Unit
from onnxfit.splitting import loops
from onnxfit.splitting.regions import Region, Sliding, Streaming

# Run time is counted in multiply-adds. On a CPU, moving a byte and starting a node cost about this many.
_PER_BYTE = 1.5
_PER_NODE = 60_000
# The nodes that pick a tensor's rows, and the copies that carrying its history makes of them.
_NODES_PER_PICK = 5
_COPIES_PER_CARRY = 4
# Unrolled bands are for accelerators, which compile the nodes and copies away for the most part.
_ACCELERATOR_OVERHEAD = 0.05
_MOST_UNROLLED_NODES = 20_000


@dataclass(frozen=True)
class Unrolled:
    bands: int


@dataclass(frozen=True)
class Option:
    """`peak` is what is alive while the region runs, its outputs included, but not its inputs."""

    plan: Sliding | Streaming | Unrolled
    peak: int
    extra_time: float
    extra_multiply_adds: float


class Work:
    """What each unit costs unsplit."""

    def __init__(self, units: list[Unit], buffers: Buffers) -> None:
        self.buffers = buffers
        self.multiply_adds = {unit: cost.multiply_adds(unit.node) for unit in units}
        self.weight_bytes = {
            unit: sum(values.nominal_bytes(v) for v in unit.reads if values.is_constant(v)) for unit in units
        }
        self.runs_alone = {unit: any(buffers.owner(value) is value for value in unit.writes) for unit in units}
        self.scratch = {unit: buffers.scratch(unit) for unit in units}
        self.time = {}
        for unit in units:
            moved = sum(values.nominal_bytes(v) for v in (*unit.reads, *unit.writes) if not values.is_constant(v))
            self.time[unit] = self.multiply_adds[unit] + _PER_BYTE * moved * self.runs_alone[unit]
        self.total_multiply_adds = max(1, sum(self.multiply_adds.values()))
        self.total_time = max(1.0, sum(self.time.values()) + _PER_NODE * sum(self.runs_alone.values()))

    def share(self, option: Option) -> float:
        """Extra work, as a share of the whole model's time or of its multiply-adds, whichever is larger."""
        time = option.extra_time * (_ACCELERATOR_OVERHEAD if isinstance(option.plan, Unrolled) else 1)
        return max(time / self.total_time, option.extra_multiply_adds / self.total_multiply_adds)


class _Costs:
    """One entry for each tensor of a region, so that a choice of rows is priced in a few array operations."""

    def __init__(self, region: Region, work: Work) -> None:
        self.tensors = list(region.per_stride)
        index = {value: position for position, value in enumerate(self.tensors)}
        units, size = [layer.unit for layer in region.layers], len(self.tensors)
        self.count = np.array([region.rows[value].count for value in self.tensors])
        self.per_stride = np.array(list(region.per_stride.values()))
        self.row_bytes = np.array([work.buffers.size(value) for value in self.tensors]) / self.count
        self.row_time, self.row_multiply_adds = np.zeros(size), np.zeros(size)
        self._first, self._last, self._owns = np.zeros(size, int), np.zeros(size, int), np.ones(size)
        home = dict(index)
        for step, layer in enumerate(region.layers):
            for value in layer.cut.values():
                self._last[home[value]] = step
            for value in layer.unit.writes:
                self._first[index[value]] = self._last[index[value]] = step
                if (owner := work.buffers.owner(value)) is not value and owner in home:
                    home[value], self._owns[index[value]] = home[owner], 0
            written = index[layer.unit.writes[0]]
            self.row_time[written] = work.time[layer.unit] / self.count[written]
            self.row_multiply_adds[written] = work.multiply_adds[layer.unit] / self.count[written]
        self._steps = len(units)
        self._written = np.array([index[unit.writes[0]] for unit in units])
        self._row_scratch = np.array([work.scratch[unit] for unit in units]) / self.count[self._written]
        self.is_input, self.is_output = (self.mask(set(group)) for group in (region.inputs, region.outputs))
        self._last[[home[value] for value in region.outputs]] = len(units) - 1
        self.output_bytes = float(self.row_bytes @ (self.count * self.is_output))
        nodes = sum(work.runs_alone[unit] for unit in units) + _NODES_PER_PICK * (
            len(region.inputs) + len(region.outputs)
        )
        self.per_step = _PER_NODE * nodes + _PER_BYTE * sum(work.weight_bytes[unit] for unit in units)

    def mask(self, chosen: set[ir.Value]) -> Array:
        return np.array([value in chosen for value in self.tensors], float)

    def live_peak(self, rows: Array) -> float:
        size, length = rows * self.row_bytes * self._owns, self._steps + 1
        changes = np.bincount(self._first, size, length) - np.bincount(self._last + 1, size, length)
        return float((changes.cumsum()[:-1] + rows[self._written] * self._row_scratch).max())

    def option(
        self,
        plan: Sliding | Streaming | Unrolled,
        steps: int,
        rows: Array,
        held: float = 0,
        overhead: float = 0,
    ) -> Option:
        """`rows` of each tensor are computed in each step. Joining the bands takes a second copy of the outputs."""
        surplus = np.maximum(rows * steps - self.count, 0)
        copied = 2 * steps * float(self.row_bytes @ (rows * self.is_input)) + 6 * self.output_bytes
        time = float(self.row_time @ surplus) + steps * (self.per_step + overhead) + _PER_BYTE * copied
        working = self.live_peak(rows) + held
        peak = self.output_bytes + (
            max(working, self.output_bytes) if isinstance(plan, Unrolled) else working + self.output_bytes
        )
        return Option(plan, math.ceil(peak), time, float(self.row_multiply_adds @ surplus))


def options(region: Region, work: Work, use_loops: bool) -> list[Option]:
    """Only those that no other beats on both memory and work, from the least memory up."""
    found = list(_looped(region, work) if use_loops else _unrolled(region, work))
    kept: list[Option] = []
    for option in sorted(found, key=lambda option: (option.peak, work.share(option))):
        if not kept or work.share(option) < work.share(kept[-1]):
            kept.append(option)
    return kept


def _band_heights(strides: int) -> list[int]:
    """Heights that waste few rows in the last band, about 1.4 times apart."""
    counts = {round(2 ** (power / 2)) for power in range(2, 2 * strides.bit_length() + 1)}
    heights = {-(-strides // count) for count in counts}
    return sorted(heights | {h for h in range(1, min(strides // 2, 64) + 1) if strides % h == 0})


def _looped(region: Region, work: Work) -> Iterator[Option]:
    costs, first = _Costs(region, work), region.streaming(1) if loops.can_stream(region) else None
    if first is not None:
        carried, history = (
            costs.mask(set(first.history)),
            np.array([first.history.get(v, 0) for v in costs.tensors]),
        )
    for band in _band_heights(region.strides):
        if (sliding := region.sliding(band)) is not None:
            yield costs.option(sliding, sliding.steps, costs.count - sliding.removed * costs.per_stride)
        if first is not None and first.history and (streaming := region.streaming(band)) is not None:
            rows = band * costs.per_stride
            state, extended = (
                costs.row_bytes * carried * (1 + history),
                costs.row_bytes * carried * (1 + history + rows),
            )
            copied = 2 * _COPIES_PER_CARRY * float((costs.row_bytes * carried) @ rows) + 4 * float(state.sum())
            overhead = _PER_BYTE * copied + 2 * _NODES_PER_PICK * _PER_NODE * float(carried.sum())
            yield costs.option(
                streaming, streaming.steps, rows, 3 * float(state.sum()) + 2 * float(extended.max()), overhead
            )


def _unrolled(region: Region, work: Work) -> Iterator[Option]:
    costs = _Costs(region, work)
    margins = np.array([max(0, sum(region.margins.get(value, (0, 0)))) for value in costs.tensors])
    fewest_rows = min(region.rows[value].count for value in region.outputs)
    for bands in sorted({-(-fewest_rows // height) for height in _band_heights(fewest_rows)} - {1}):
        if bands * len(region.layers) <= _MOST_UNROLLED_NODES:
            tallest = np.minimum(np.ceil(costs.count / fewest_rows * -(-fewest_rows // bands)) + margins, costs.count)
            average = np.minimum((costs.count + (bands - 1) * margins) / bands, costs.count)
            priced = costs.option(Unrolled(bands), bands, average)
            yield Option(
                priced.plan,
                costs.option(priced.plan, bands, tallest).peak,
                priced.extra_time,
                priced.extra_multiply_adds,
            )
