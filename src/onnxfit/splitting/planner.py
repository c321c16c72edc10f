"""Chooses the regions and band heights that keep live memory under a limit for the least extra work."""

from __future__ import annotations

import bisect
import itertools
import math
import sys
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.analysis import liveness
from onnxfit.graph import nodes
from onnxfit.qdq.units import Unit
from onnxfit.shapes import infer
from onnxfit.splitting import options, ordering
from onnxfit.splitting.options import Option, Setting, Unrolled
from onnxfit.splitting.pricing import Effort, Work
from onnxfit.splitting.regions import Region
from onnxfit.splitting.rows import RowMap
from onnxfit.splitting.seeds import Strategy

# Bounds the layers that are priced over all candidate regions of one run, and so the planning time.
_PRICING_BUDGET = 40_000
_FEWEST_CUTS = 10
# Nothing is split to get below this share of the unsplit peak.
_NEGLIGIBLE_SHARE = 1 / 256
# How many units before and after the large tensors a region may reach, to end at small ones.
_APPROACH = 12
_FRONTIER_STEP = 0.98
_CAUTIONS = [2.0**-power for power in range(-2, 12)]


@dataclass(frozen=True, eq=False)
class Choice:
    """`start` and `stop` index the planner's order. `peak` counts everything alive in the planner's graph."""

    planner: Planner
    start: int
    stop: int
    region: Region
    option: Option
    peak: int


class PeakSite(NamedTuple):
    """Where a plan's memory is highest: at one unit, or in the region of a choice."""

    planner: Planner
    position: int
    choice: Choice | None


@dataclass(frozen=True)
class Plan:
    """`choices` are in the order that they run in, with those of a body at its node's place."""

    choices: tuple[Choice, ...]
    peak: int
    extra: Effort
    peak_site: PeakSite | None


class _Prefix(NamedTuple):
    """The cheapest way to get through the units before some position: the way to `start`, and then this."""

    share: float
    start: int
    last: Plan | None


class Planner:
    """For one graph, which runs `runs` times. Work is weighed against `total`, by default this graph's own.

    Every plan has the `repeats` inside regions. Outside, an optimizer would merge each with the node that it repeats.
    """

    def __init__(
        self,
        graph: ir.Graph,
        setting: Setting,
        strategy: Strategy,
        repeats: Container[ir.Node] = (),
        total: Effort | None = None,
        runs: int = 1,
    ) -> None:
        self.row_map = RowMap(graph, setting.costs.groups, strategy.seeds)
        self.order = ordering.ordered(self.row_map)
        self.run = liveness.liveness(graph, setting.costs, self.order)
        self.work = Work(self.order, setting.costs)
        self.total = total or self.work.total
        self._setting = setting
        self._runs = runs
        self._between = self.run.between()
        self._must_split = {
            position for position, unit in enumerate(self.order) if unit.node in repeats and unit in self.row_map.layers
        }
        negligible = _NEGLIGIBLE_SHARE * self.run.peak
        self._bodies = {
            position: [
                Planner(body, setting, strategy, repeats, self.total, runs * infer.nominal_trips(unit.node))
                for body in nodes.bodies(unit.node)
            ]
            for position, unit in enumerate(self.order)
            if nodes.op(unit.node) in ("If", "Loop") and self.run.live[position] > negligible
        }
        fixed = (p for p, unit in enumerate(self.order) if unit not in self.row_map.layers and p not in self._bodies)
        self._floor = max([negligible, *(self.run.live[position] for position in fixed)])
        self._ending_at: dict[int, list[list[Choice]]] = {}
        for start, stop in dict.fromkeys(self._bounds()):
            if choices := self._choices(start, stop):
                self._ending_at.setdefault(stop, []).append(choices)

    def _bounds(self) -> Iterator[tuple[int, int]]:
        """The start and the stop of each region that is worth pricing."""
        for stretch in self._local_stretches():
            most_cuts = max(_FEWEST_CUTS, math.isqrt(_PRICING_BUDGET // len(stretch)))
            runs = list(self._longest_regions(stretch))
            starts = [run.start for run in runs]
            for run in runs:
                if cuts := self._cuts(run, most_cuts):
                    # A region may also end where the next one can first start.
                    handovers = starts[bisect.bisect(starts, run.start) : bisect.bisect(starts, run.stop)]
                    yield from itertools.combinations(sorted({*cuts, *handovers}), 2)

    def _longest_regions(self, stretch: range) -> Iterator[range]:
        """No region both writes a tensor and reads it whole, as attention reads its keys. These overlap."""
        written_at: dict[ir.Value, int] = {}
        start = stretch.start
        for position in stretch:
            unit = self.order[position]
            whole = self.row_map.layers[unit].whole_reads
            latest = max((written_at[value] for value in whole if value in written_at), default=-1)
            if latest >= start:
                yield range(start, position)
                start = latest + 1
            written_at.update(dict.fromkeys(unit.writes, position))
        yield range(start, stretch.stop)

    def _local_stretches(self) -> Iterator[range]:
        for family, group in itertools.groupby(range(len(self.order)), lambda p: self.row_map.family(self.order[p])):
            positions = list(group)
            if family is not None:
                yield range(positions[0], positions[-1] + 1)

    def _cuts(self, stretch: range, most: int) -> list[int]:
        """Where a region may start or end: the places that little is alive across."""
        hot = [
            position for position in stretch if self.run.live[position] > self._floor or position in self._must_split
        ]
        if not hot:
            return []
        near = range(max(hot[0] - _APPROACH, stretch.start + 1), min(hot[-1] + _APPROACH + 1, stretch.stop))
        inner = [position for position in near if self.work.runs_alone[self.order[position]]]
        if len(inner) > most:
            width = len(inner) / most
            groups = (inner[round(index * width) : round((index + 1) * width)] for index in range(most))
            inner = [min(group, key=self._between.__getitem__) for group in groups]
        return [stretch.start, *inner, stretch.stop]

    def _choices(self, start: int, stop: int) -> list[Choice]:
        unsplit = max(self.run.live[start:stop]) if self._must_split.isdisjoint(range(start, stop)) else math.inf
        if unsplit <= max(self._floor, self._between[start], self._between[stop]):
            return []
        region = Region(self.row_map, [self.row_map.layers[unit] for unit in self.order[start:stop]])
        if not region.is_valid or region.strides < 2:
            return []
        choices = (
            Choice(self, start, stop, region, option, self._between[start] + option.peak)
            for option in options.options(region, self.work, self._setting, self.total, self._runs)
        )
        return [choice for choice in choices if choice.peak < unsplit]

    def within(self, limit: int, caution: float = 0) -> Plan | None:
        """The cheapest plan whose peak is at most `limit`.

        With `caution`, what a unit or a region allocates counts as work too: that share for a whole `limit` of bytes,
        and a quarter of it for half as many.
        """
        while (plan := self._cheapest(limit, caution)) is not None:
            unfit = [choice for choice in plan.choices if choice.planner is self and _has_empty_part(choice)]
            if not unfit:
                return plan
            for choice in unfit:  # rare, and too slow to find out for every option
                for choices in self._ending_at[choice.stop]:
                    choices[:] = [other for other in choices if other is not choice]
        return None

    def _cheapest(self, limit: int, caution: float) -> Plan | None:
        def penalty(start: int, peak: int) -> float:
            return caution * ((peak - self._between[start]) / max(limit, 1)) ** 2

        best = [_Prefix(0.0, 0, None)]
        for position, live in enumerate(self.run.live):
            can_stay_whole = live <= limit and position not in self._must_split
            step = _Prefix(best[-1].share + penalty(position, live) if can_stay_whole else math.inf, position, None)
            for start, last in self._ways_to_end(position, limit, caution):
                share = best[start].share + last.extra.share_of(self.total) + penalty(start, last.peak)
                if share < step.share:
                    step = _Prefix(share, start, last)
            best.append(step)
        if best[-1].share == math.inf:
            return None
        parts = []
        stop = len(self.order)
        while stop:
            step = best[stop]
            parts.append(step.last or Plan((), self.run.live[step.start], Effort(), PeakSite(self, step.start, None)))
            stop = step.start
        return _in_sequence(parts[::-1])

    def _ways_to_end(self, position: int, limit: int, caution: float) -> Iterator[tuple[int, Plan]]:
        """Splits within the limit whose last unit is the one at this position, each with its first."""
        for choices in self._ending_at.get(position + 1, ()):
            fitting = choices[: bisect.bisect_right(choices, limit, key=lambda choice: choice.peak)]
            for choice in fitting if caution else fitting[-1:]:  # the tallest bands add the least work
                peak_site = PeakSite(self, choice.start, choice)
                yield choice.start, Plan((choice,), choice.peak, choice.option.extra, peak_site)
        if position in self._bodies and self.run.live[position] > limit:
            bodies = self._bodies[position]
            outside = self.run.live[position] - max(body.run.peak for body in bodies)
            plans = [plan for body in bodies if (plan := body.within(limit - outside, caution)) is not None]
            if len(plans) == len(bodies) and outside <= limit:
                inner = _in_sequence(plans)
                yield position, replace(inner, peak=outside + inner.peak)

    def frontier(self, most_extra_work: float) -> Iterator[Plan]:
        """Plans with ever lower peaks, each the cheapest for its peak, from the cheapest of all to the cap."""
        limit = sys.maxsize
        while (plan := self.within(limit)) is not None and plan.extra.share_of(self.total) <= most_extra_work:
            yield plan
            if not plan.peak:
                return
            limit = min(plan.peak - 1, math.floor(plan.peak * _FRONTIER_STEP))

    def with_smaller_buffers(self, plan: Plan, allowance: float) -> Plan:
        """A plan with no higher a peak that spends up to this share of work more on allocating less at a time.

        Large buffers leave gaps in an arena, also where they do not set the peak.
        """
        most = plan.extra.share_of(self.total) + allowance
        cautious = (self.within(plan.peak, caution) for caution in _CAUTIONS)
        return next((other for other in cautious if other and other.extra.share_of(self.total) <= most), plan)

    def held_across(self, position: int) -> list[ir.Value]:
        """The whole tensors that are kept from before this position to it or beyond."""
        return [value for value, (first, last) in self.run.spans.items() if first < position <= last]

    def outer_peak(self, choices: Sequence[Choice]) -> int:
        """The most that is alive of the tensors that this graph's own nodes write, beside its outputs."""
        hidden = {position for choice in choices for position in range(choice.start, choice.stop)}
        joined = {value for choice in choices for value in choice.region.outputs}
        spans = self.run.spans
        outer = [v for v in spans if not v.is_graph_output() and (spans[v].first not in hidden or v in joined)]
        return max(self.run.bytes_of(outer))

    def next_fixed(self, position: int) -> Unit | None:
        """The first unit from this position on that no region can hold."""
        return next((unit for unit in self.order[position:] if unit not in self.row_map.layers), None)


def _in_sequence(parts: list[Plan]) -> Plan:
    if not parts:
        return Plan((), 0, Effort(), None)
    highest = max(parts, key=lambda part: part.peak)
    choices = tuple(choice for part in parts for choice in part.choices)
    return Plan(choices, highest.peak, sum((part.extra for part in parts if part.choices), Effort()), highest.peak_site)


def _has_empty_part(choice: Choice) -> bool:
    form = choice.option.form
    return isinstance(form, Unrolled) and choice.region.parts(form.shares) is None
