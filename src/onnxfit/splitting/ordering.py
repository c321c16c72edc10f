"""An order of a graph's units that keeps the local ones together, so that long stretches can be regions."""

from __future__ import annotations

from onnxfit.graph import values
from onnxfit.qdq import quantization
from onnxfit.qdq.units import Unit
from onnxfit.splitting.rows import RowMap


def ordered(row_map: RowMap) -> list[Unit]:
    """What only prepares goes first, what only finishes goes last, and shapes are worked out as soon as they can be."""
    graph = row_map.graph
    early: set[Unit] = set()
    for unit in graph.units:
        is_free = unit not in row_map.layers or all(map(quantization.is_weight, unit.writes)) or _is_about_shapes(unit)
        if is_free and early.issuperset(graph.producers[unit]):
            early.add(unit)
    late: set[Unit] = set()
    for unit in reversed(graph.units):
        if unit not in row_map.layers and unit not in early and late.issuperset(graph.consumers[unit]):
            late.add(unit)
    position: dict[Unit, int] = {}
    for index, unit in enumerate(graph.units):
        if unit in early or unit in late:
            position[unit] = -1 if unit in early else len(graph.units)
        elif _is_about_shapes(unit):
            position[unit] = max(position[producer] for producer in graph.producers[unit])
        else:
            position[unit] = index
    return sorted(graph.units, key=position.__getitem__)


def _is_about_shapes(unit: Unit) -> bool:
    return bool(unit.writes) and all(values.contents(value) is not None for value in unit.writes)
