"""What the layers of a region cost in memory and time, for any choice of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.analysis import cost, times
from onnxfit.analysis.cost_model import CostModel
from onnxfit.graph import nodes, values
from onnxfit.graph.tensors import Array
from onnxfit.qdq.units import Unit, UnitGraph
from onnxfit.shapes import infer
from onnxfit.splitting.regions import Region

# The nodes that it takes to pick a tensor's rows.
_NODES_PER_PICK = 5
# An output is cropped and then joined, and each copy reads and writes it.
_OUTPUT_PASSES = 6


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


class Work:
    """What each unit and each of its tensors cost unsplit."""

    def __init__(self, units: Sequence[Unit], costs: CostModel) -> None:
        self.split_overhead = costs.split_overhead
        tensors = {value for unit in units for value in (*unit.reads, *unit.writes)}
        self.shape = {value: values.nominal_shape(value) for value in tensors}
        self.bytes = {value: values.nominal_bytes(value) for value in tensors}
        self.buffer = {value: costs.size(value) for value in tensors}
        self.owner = {value: costs.owner(value) for value in tensors}
        self.runs_alone = {unit: any(self.owner[value] is value for value in unit.writes) for unit in units}
        self.scratch = {unit: costs.scratch(unit) for unit in units}
        self.effort = {unit: self._effort(unit, costs) for unit in units}
        self.total = sum(self.effort.values(), Effort(times.NODE * sum(self.runs_alone.values())))

    def _effort(self, unit: Unit, costs: CostModel) -> Effort:
        if bodies := nodes.bodies(unit.node):
            each = [Work(UnitGraph(body, costs.groups).units, costs).total for body in bodies]
            return max(each, key=lambda effort: effort.time) * infer.nominal_trips(unit.node)
        multiply_adds = cost.multiply_adds(unit.node)
        moved = sum(self.bytes[value] for value in (*unit.reads, *unit.writes) if not values.is_constant(value))
        moves_data = self.runs_alone[unit] and nodes.op(unit.node) != "Shape"
        other = times.BYTE * moved + costs.slow_kernel_time(unit.node)
        return Effort(multiply_adds + other * moves_data, multiply_adds)


class Extra(NamedTuple):
    """One entry for each choice of rows."""

    time: Array
    multiply_adds: Array


class Prices:
    """One entry for each tensor of a region. `rows` has a line for each choice, with the rows that a step computes."""

    def __init__(self, region: Region, work: Work) -> None:
        self.tensors = list(region.per_stride)
        self._split_overhead = work.split_overhead
        self._index = {value: position for position, value in enumerate(self.tensors)}
        units = [layer.unit for layer in region.layers]
        self.count = np.array([region.rows[value].count for value in self.tensors])
        self.per_stride = np.array(list(region.per_stride.values()))
        self.row_bytes = [work.bytes[value] for value in self.tensors] / self.count
        runs = [math.prod(work.shape[value][: region.rows[value].axis]) for value in self.tensors]
        self.row_pick_time = 2 * times.BYTE * self.row_bytes + times.PICK * np.array(runs)
        self._row_input_time = self.row_pick_time * self.mask(set(region.inputs))
        self._output_time = _OUTPUT_PASSES * times.BYTE * sum(work.bytes[value] for value in region.outputs)

        self._written = np.array([self._index[unit.writes[0]] for unit in units])
        written_rows = self.count[self._written]
        self._row_time = [work.effort[unit].time for unit in units] / written_rows
        self._row_multiply_adds = [work.effort[unit].multiply_adds for unit in units] / written_rows
        self._row_scratch = [work.scratch[unit] for unit in units] / written_rows
        self._row_live = self._live_bytes_per_row(region, work)

        picks = _NODES_PER_PICK * (len(region.inputs) + len(region.outputs))
        started = sum(work.runs_alone[unit] for unit in units) + picks
        reread = sum(work.bytes[value] for value in region.whole_reads)
        self._per_step = times.NODE * started + times.BYTE * reread

    def _live_bytes_per_row(self, region: Region, work: Work) -> Array:
        """By tensor and layer."""
        index = self._index
        size = [work.buffer[value] for value in self.tensors] / self.count
        first = [0] * len(index)
        last = [0] * len(index)
        home = dict(index)
        for step, layer in enumerate(region.layers):
            for value in layer.cut.values():
                last[home[value]] = step
            for value in layer.unit.writes:
                first[index[value]] = last[index[value]] = step
                if (owner := work.owner[value]) is not value and owner in home:
                    home[value] = home[owner]
                    size[index[value]] = 0
        for value in region.outputs:
            last[home[value]] = len(region.layers) - 1
        steps = np.arange(len(region.layers))
        return np.asarray(((np.c_[first] <= steps) & (steps <= np.c_[last])) * size[:, None])

    def mask(self, chosen: set[ir.Value]) -> Array:
        return np.array([value in chosen for value in self.tensors], float)

    def working_bytes(self, rows: Array) -> Array:
        """The most that is alive in a step."""
        return np.asarray((rows @ self._row_live + rows[:, self._written] * self._row_scratch).max(axis=1))

    def extra(self, steps: Array, rows: Array, step_overhead: Array | float = 0) -> Extra:
        surplus = np.maximum(rows * steps[:, None] - self.count, 0)[:, self._written]
        each_step = self._per_step + step_overhead + rows @ self._row_input_time
        time = surplus @ self._row_time + steps * each_step + self._output_time
        return Extra(time * self._split_overhead, surplus @ self._row_multiply_adds)
