"""The geometry of the page's two pictures. The templates turn it into SVG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxfit.quantities import format_bytes
from onnxfit.report import Memory, PlacedUnit, SplitRegion

WIDTH, HEIGHT = 900, 240
_LANES = 6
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
    tops, height = [], 0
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
