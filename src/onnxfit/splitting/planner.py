"""Chooses the regions and band heights that keep live memory under a limit for the least extra work."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import onnx_ir as ir

from onnxfit.analysis import liveness
from onnxfit.analysis.liveness import Buffers
from onnxfit.graph import nodes, values
from onnxfit.splitting import options
from onnxfit.splitting.options import Option, Unrolled, Work
from onnxfit.splitting.regions import Region
from onnxfit.splitting.rows import SEEDS, RowMap

# Bounds the layers that are priced over all candidate regions of one run, and so the planning time.
_PRICING_BUDGET = 400_000
_FRONTIER_STEP = 0.98


@dataclass(frozen=True)
class Choice:
    """`start` and `stop` index the planner's order. `peak` counts everything alive."""

    start: int
    stop: int
    region: Region
    option: Option
    peak: int


@dataclass(frozen=True)
class Plan:
    choices: list[Choice]
    peak: int
    extra_work: float


def _tallest_axis(node: ir.Node) -> int | None:
    """The first spatial axis, whose rows are contiguous, unless it is too short to split."""
    lengths = [dim if isinstance(dim, int) else 0 for dim in (values.dims(node.outputs[0]) or ())[2:]]
    if not any(lengths):
        return None
    return 2 + next(axis for axis, length in enumerate(lengths) if 8 * length >= max(lengths))


def row_map(graph: ir.Graph) -> RowMap:
    return RowMap(graph, _tallest_axis)


class Planner:
    def __init__(self, graph: ir.Graph, buffers: Buffers, use_loops: bool) -> None:
        self.row_map = row_map(graph)
        self.order = self.row_map.ordered()
        self.run = liveness.liveness(graph, self.order, buffers)
        self.work = Work(self.order, buffers)
        self._between = self.run.between()
        self._ending_at: dict[int, list[list[Choice]]] = {}
        whole = (live for unit, live in zip(self.order, self.run.live) if unit not in self.row_map.layers)
        floor = max(whole, default=0)
        for run in self._local_runs():
            for start, stop in itertools.combinations(self._cuts(run, floor), 2):
                if choices := self._choices(start, stop, floor, use_loops):
                    self._ending_at.setdefault(stop, []).append(choices)

    def _local_runs(self) -> Iterator[range]:
        def family(position: int) -> int | None:
            unit = self.order[position]
            return self.row_map.rows[unit.writes[0]].family if unit in self.row_map.layers else None

        for key, group in itertools.groupby(range(len(self.order)), family):
            positions = list(group)
            if key is not None:
                yield range(positions[0], positions[-1] + 1)

    def _cuts(self, run: range, floor: int) -> list[int]:
        """Where a region may start or end: the places that little is alive across."""
        between, alone = self._between, self.work.runs_alone
        hot = [position for position in run if self.run.live[position] > max(floor, self.run.peak // 256)]
        if not hot:
            return []
        inner = [p for p in run[1:] if alone[self.order[p]] and hot[0] - 12 <= p <= hot[-1] + 12]
        most = max(6, math.isqrt(_PRICING_BUDGET // len(run)))
        if len(inner) > most:
            width = len(inner) / most
            groups = (inner[round(index * width) : round((index + 1) * width)] for index in range(most))
            inner = [min(group, key=between.__getitem__) for group in groups]
        return [run.start, *inner, run.stop]

    def _choices(self, start: int, stop: int, floor: int, use_loops: bool) -> list[Choice]:
        unsplit = max(self.run.live[start:stop])
        if unsplit <= max(floor, self._between[start], self._between[stop]):
            return []
        units = self.order[start:stop]
        if not any(nodes.op(unit.node) in SEEDS for unit in units):
            return []
        region = Region(self.row_map, [self.row_map.layers[unit] for unit in units])
        if not region.is_valid or region.strides < 2:
            return []
        choices = (
            Choice(start, stop, region, option, self._between[start] + option.peak)
            for option in options.options(region, self.work, use_loops)
        )
        return [choice for choice in choices if choice.peak < unsplit]

    def within(self, limit: int) -> Plan | None:
        """The cheapest plan whose peak is at most `limit`."""
        while (plan := self._cheapest(limit)) is not None:
            unfit = [
                c for c in plan.choices if isinstance(p := c.option.plan, Unrolled) and not c.region.parts(shares(p))
            ]
            if not unfit:
                return plan
            for choice in unfit:  # rare, and too slow to find out for every option
                for choices in self._ending_at[choice.stop]:
                    choices[:] = [other for other in choices if other is not choice]
        return None

    def _cheapest(self, limit: int) -> Plan | None:
        best: list[tuple[float, Choice | None]] = [(0.0, None)]
        for stop, live in enumerate(self.run.live, 1):
            best.append((best[-1][0] if live <= limit else math.inf, None))
            for choices in self._ending_at.get(stop, ()):
                if fitting := bisect.bisect_right(choices, limit, key=lambda choice: choice.peak):
                    choice = choices[fitting - 1]
                    if (total := best[choice.start][0] + self.work.share(choice.option)) < best[stop][0]:
                        best[stop] = total, choice
        if best[-1][0] == math.inf:
            return None
        chosen, peak, position = [], 0, len(self.order)
        while position:
            taken = best[position][1]
            chosen += [taken] if taken else []
            peak = max(peak, taken.peak if taken else self.run.live[position - 1])
            position = taken.start if taken else position - 1
        return Plan(chosen[::-1], peak, best[-1][0])

    def frontier(self, max_extra_work: float) -> Iterator[Plan]:
        """Plans with ever lower peaks, each the cheapest for its peak, from no split at all to the cap."""
        limit = self.run.peak
        while (plan := self.within(limit)) is not None and plan.extra_work <= max_extra_work:
            yield plan
            if not plan.peak:
                return
            limit = min(plan.peak - 1, math.floor(plan.peak * _FRONTIER_STEP))

    def bottleneck(self, plan: Plan) -> ir.Value | None:
        """The largest whole tensor that is alive where the plan peaks."""
        for choice in plan.choices:
            if choice.peak == plan.peak:
                held = [v for v, (first, last) in self.run.spans.items() if first < choice.start <= last]
                return max((*held, *choice.region.outputs), key=values.nominal_bytes)
        return (
            next(iter(self.run.alive_at(self.run.live.index(plan.peak))), None) if plan.peak in self.run.live else None
        )


def shares(plan: Unrolled) -> list[Fraction]:
    return [Fraction(1)] * plan.bands
