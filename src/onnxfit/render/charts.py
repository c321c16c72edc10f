"""The geometry of the page's pictures. The templates turn it into SVG."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxfit.quantities import format_bytes
from onnxfit.render import text
from onnxfit.report import LayerGroup, LayerTime, Memory, PlacedUnit, Profile, SplitRegion

WIDTH = 900
HEIGHT = 240
_LANES = 6
_STRIP_THICKNESS = 36
_STRIP_PITCH = 46
_MOST_TICKS = 8
_MOST_DECADES = 4
_LONGEST_EDGE = 12
_HIGHEST_BUDGET = 4  # times the peak
_HEADROOM = 1.05
# A map of more units than this has its cells closer together.
_FEW_UNITS = 400
_MANY_UNITS = 2000
_WIDE_PITCH = 22
_MIDDLE_PITCH = 14
_NARROW_PITCH = 9
_CELL_SHARE_OF_PITCH = 0.68
_STRIP_SHARE_OF_WIDTH = 0.97  # leaves room for the last label


class Tick(NamedTuple):
    position: float
    label: str


class RegionBar(NamedTuple):
    x: float
    width: float
    region: SplitRegion


@dataclass(frozen=True)
class MemoryChart:
    outlines: dict[str, str]
    ticks: list[Tick]
    budget: Tick | None
    regions: list[RegionBar]
    width: int = WIDTH
    height: int = HEIGHT


def memory_chart(curves: Mapping[str, Memory], budget: int | None, regions: Sequence[SplitRegion]) -> MemoryChart:
    """A budget far above every curve is left out, since it would flatten them."""
    peak = max(1, *(memory.live_peak for memory in curves.values()))
    budget = budget if budget is not None and budget <= _HIGHEST_BUDGET * peak else None
    top = _HEADROOM * (peak if budget is None else max(peak, budget))

    def y(size: float) -> float:
        return round(HEIGHT * (1 - size / top), 1)

    def outline(curve: Sequence[int]) -> str:
        steps = "".join(f"V{y(size)}H{WIDTH * (index + 1) / len(curve):.1f}" for index, size in enumerate(curve))
        return f"M0 {HEIGHT}{steps}V{HEIGHT}"

    spacing = 1 << max(0, int(top).bit_length() - 3)
    return MemoryChart(
        {name: outline(memory.curve) for name, memory in curves.items()},
        [Tick(y(size), format_bytes(size)) for size in range(0, int(top) + 1, spacing)],
        None if budget is None else Tick(y(budget), format_bytes(budget)),
        list(map(_bar, regions)),
    )


def _bar(region: SplitRegion) -> RegionBar:
    start, end = region.span
    return RegionBar(round(WIDTH * start, 1), round(WIDTH * (end - start), 1), region)


class Cell(NamedTuple):
    x: float
    y: float
    unit: PlacedUnit


class _Slot(NamedTuple):
    depth: int
    lane: int


@dataclass(frozen=True)
class PartitionMap:
    cells: list[Cell]
    edges: str
    size: float
    width: int
    height: float


def _pitch(units: int) -> int:
    if units <= _FEW_UNITS:
        return _WIDE_PITCH
    return _MIDDLE_PITCH if units <= _MANY_UNITS else _NARROW_PITCH


def partition_map(units: Sequence[PlacedUnit]) -> PartitionMap:
    """Units run left to right by depth and wrap like text, so the picture grows down the page and stays legible.

    Edges are drawn only between near neighbours on one line.
    """
    pitch = _pitch(len(units))
    columns = WIDTH // pitch
    slots: list[_Slot] = []
    filled: Counter[int] = Counter()
    first_free = 0
    for unit in units:
        depth = max((slots[index].depth + 1 for index in unit.after), default=first_free)
        while filled[depth] >= _LANES:
            depth += 1
        slots.append(_Slot(depth, filled[depth]))
        filled[depth] += 1
        first_free = first_free if unit.after else depth
    tops = []
    height = 0
    for line in range(max(filled, default=0) // columns + 1):
        tops.append(height)
        height += pitch * (max(filled[depth] for depth in range(line * columns, (line + 1) * columns)) + 1)
    size = round(pitch * _CELL_SHARE_OF_PITCH, 1)
    cells = [
        Cell(float(depth % columns * pitch), float(tops[depth // columns] + lane * pitch), unit)
        for (depth, lane), unit in zip(slots, units)
    ]
    edges = [
        f"M{cells[a].x + size:g} {cells[a].y + size / 2:g}L{cells[b].x:g} {cells[b].y + size / 2:g}"
        for b, unit in enumerate(units)
        for a in unit.after
        if slots[a].depth // columns == slots[b].depth // columns and slots[b].depth - slots[a].depth <= _LONGEST_EDGE
    ]
    return PartitionMap(cells, "".join(edges), size, WIDTH, max(height - pitch, pitch))


@dataclass(frozen=True)
class Span:
    x: float
    width: float
    layer: LayerTime


@dataclass(frozen=True)
class Strip:
    name: str
    y: int
    profile: Profile
    spans: list[Span]


@dataclass(frozen=True)
class TimeChart:
    strips: list[Strip]
    ticks: list[Tick]
    height: int
    width: int = WIDTH
    thickness: int = _STRIP_THICKNESS


def time_chart(profiles: Mapping[str, Profile]) -> TimeChart:
    """A strip for each model, as long as its latency, which its layers divide by their shares."""
    longest = max(profile.latency for profile in profiles.values())
    per_second = _STRIP_SHARE_OF_WIDTH * WIDTH / longest
    strips = []
    for row, (name, profile) in enumerate(profiles.items()):
        widths = [profile.share(layer.seconds) * profile.latency * per_second for layer in profile.layers]
        starts = itertools.accumulate(widths, initial=0.0)
        spans = [Span(round(x, 2), round(w, 2), layer) for x, w, layer in zip(starts, widths, profile.layers)]
        strips.append(Strip(name, row * _STRIP_PITCH, profile, spans))
    decade = 10.0 ** math.floor(math.log10(longest / _MOST_TICKS))
    spacing = next(decade * factor for factor in (1, 2, 5, 10, 20) if decade * factor * _MOST_TICKS >= longest)
    marks = [index * spacing for index in range(int(longest / spacing) + 1)]
    ticks = [Tick(round(mark * per_second, 1), text.duration(mark)) for mark in marks]
    return TimeChart(strips, ticks, len(strips) * _STRIP_PITCH - 4)


class Dot(NamedTuple):
    x: float
    y: float
    group: LayerGroup


@dataclass(frozen=True)
class ErrorChart:
    dots: list[Dot]
    time_ticks: list[Tick]
    error_ticks: list[Tick]
    width: int = WIDTH
    height: int = HEIGHT


def error_chart(groups: Sequence[LayerGroup]) -> ErrorChart | None:
    """Each measured group at its share of the time, and at its error on a log scale of a few decades."""
    if not (errors := [group.error for group in groups if group.error]):
        return None
    top = math.floor(math.log10(max(errors))) + 1
    bottom = max(math.floor(math.log10(min(errors))), top - _MOST_DECADES)
    step = max(1, math.ceil(100 * max(group.time_share for group in groups) / _MOST_TICKS))

    def x(percent: float) -> float:
        return round(_STRIP_SHARE_OF_WIDTH * WIDTH * percent / (step * _MOST_TICKS), 1)

    def y(exponent: float) -> float:
        return round(HEIGHT * (top - max(exponent, bottom)) / (top - bottom), 1)

    return ErrorChart(
        [Dot(x(100 * group.time_share), y(math.log10(group.error)), group) for group in groups if group.error],
        [Tick(x(percent), f"{percent}%") for percent in range(0, step * _MOST_TICKS + 1, step)],
        [Tick(y(exponent), f"{10.0 ** (exponent + 2):g}%") for exponent in range(bottom, top + 1)],
    )
