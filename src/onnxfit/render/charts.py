"""The geometry of the page's pictures. The templates turn it into SVG."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxfit.quantities import format_bytes
from onnxfit.render import text
from onnxfit.report import LayerTime, Memory, PlacedUnit, Profile, SplitRegion

WIDTH = 900
HEIGHT = 240
_LANES = 6
_STRIP_THICKNESS = 36
_STRIP_PITCH = 46
_MOST_TICKS = 8
_LONGEST_EDGE = 12


@dataclass(frozen=True)
class MemoryChart:
    outlines: dict[str, str]
    ticks: list[tuple[float, str]]
    budget: tuple[float, str] | None
    regions: list[tuple[float, float, SplitRegion]]
    width: int = WIDTH
    height: int = HEIGHT


def memory_chart(curves: Mapping[str, Memory], budget: int | None, regions: Sequence[SplitRegion]) -> MemoryChart:
    """A budget far above every curve is left out, since it would flatten them."""
    peak = max(1, *(memory.live_peak for memory in curves.values()))
    budget = budget if budget is not None and budget <= 4 * peak else None
    top = 1.05 * max(peak, budget or 0)

    def y(size: float) -> float:
        return round(HEIGHT * (1 - size / top), 1)

    def outline(curve: Sequence[int]) -> str:
        steps = "".join(f"V{y(size)}H{WIDTH * (index + 1) / len(curve):.1f}" for index, size in enumerate(curve))
        return f"M0 {HEIGHT}{steps}V{HEIGHT}"

    spacing = 1 << max(0, int(top).bit_length() - 3)
    return MemoryChart(
        {name: outline(memory.curve) for name, memory in curves.items()},
        [(y(size), format_bytes(size)) for size in range(0, int(top) + 1, spacing)],
        None if budget is None else (y(budget), format_bytes(budget)),
        [(round(WIDTH * r.span[0], 1), round(WIDTH * (r.span[1] - r.span[0]), 1), r) for r in regions],
    )


@dataclass(frozen=True)
class PartitionMap:
    cells: list[tuple[float, float, PlacedUnit]]
    edges: str
    size: float
    width: int
    height: float


def partition_map(units: Sequence[PlacedUnit]) -> PartitionMap:
    """Units run left to right by depth and wrap like text, so the picture grows down the page and stays legible.

    Edges are drawn only between near neighbours on one line.
    """
    pitch = 22 if len(units) <= 400 else 14 if len(units) <= 2000 else 9
    columns = WIDTH // pitch
    slots: list[tuple[int, int]] = []
    filled: Counter[int] = Counter()
    first_free = 0
    for unit in units:
        depth = max((slots[index][0] + 1 for index in unit.after), default=first_free)
        while filled[depth] >= _LANES:
            depth += 1
        slots.append((depth, filled[depth]))
        filled[depth] += 1
        first_free = first_free if unit.after else depth
    tops = []
    height = 0
    for line in range(max(filled, default=0) // columns + 1):
        tops.append(height)
        height += pitch * (max(filled[depth] for depth in range(line * columns, (line + 1) * columns)) + 1)
    size = round(pitch * 0.68, 1)
    corners = [(float(depth % columns * pitch), float(tops[depth // columns] + lane * pitch)) for depth, lane in slots]
    edges = [
        f"M{corners[a][0] + size:g} {corners[a][1] + size / 2:g}L{corners[b][0]:g} {corners[b][1] + size / 2:g}"
        for b, unit in enumerate(units)
        for a in unit.after
        if slots[a][0] // columns == slots[b][0] // columns and slots[b][0] - slots[a][0] <= _LONGEST_EDGE
    ]
    cells = [(x, y, unit) for (x, y), unit in zip(corners, units)]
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
    ticks: list[tuple[float, str]]
    height: int
    width: int = WIDTH
    thickness: int = _STRIP_THICKNESS


def time_chart(profiles: Mapping[str, Profile]) -> TimeChart:
    """A strip for each model, as long as its latency, which its layers divide by their shares."""
    longest = max(profile.latency for profile in profiles.values())
    per_second = 0.97 * WIDTH / longest  # leaves room for the last label
    strips = []
    for row, (name, profile) in enumerate(profiles.items()):
        widths = [profile.share(layer.seconds) * profile.latency * per_second for layer in profile.layers]
        starts = itertools.accumulate(widths, initial=0.0)
        spans = [Span(round(x, 2), round(w, 2), layer) for x, w, layer in zip(starts, widths, profile.layers)]
        strips.append(Strip(name, row * _STRIP_PITCH, profile, spans))
    decade = 10.0 ** math.floor(math.log10(longest / _MOST_TICKS))
    spacing = next(decade * factor for factor in (1, 2, 5, 10, 20) if decade * factor * _MOST_TICKS >= longest)
    marks = [index * spacing for index in range(int(longest / spacing) + 1)]
    ticks = [(round(mark * per_second, 1), text.duration(mark)) for mark in marks]
    return TimeChart(strips, ticks, len(strips) * _STRIP_PITCH - 4)
