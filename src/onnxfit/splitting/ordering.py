"""An order of a graph's units that keeps the local ones together, so that long stretches can be regions."""

from __future__ import annotations

from collections.abc import Mapping

from onnxfit.graph import values
from onnxfit.qdq import quantization
from onnxfit.qdq.units import Unit, UnitGraph
from onnxfit.splitting.rows import RowMap

# A unit is moved ahead of a tensor that is this many times larger than what it writes.
_MUCH_LARGER = 2
# Of units that are moved, and of those that they are moved ahead of. It keeps the time linear.
_MOST_AT_ONCE = 8
_JUST_BEFORE = 0.5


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
    return _without_interruptions(row_map, sorted(graph.units, key=position.__getitem__))


def _without_interruptions(row_map: RowMap, order: list[Unit]) -> list[Unit]:
    """What would end a region while a large tensor is alive runs before that tensor is written, if it can.

    DeBERTa, for one, multiplies its keys by the positions only after the scores are there.
    """
    graph = row_map.graph
    position: dict[Unit, float] = {unit: index for index, unit in enumerate(order)}
    large: list[Unit] = []  # the local units whose results are among the largest alive, from the earliest on
    for index, unit in enumerate(order):
        large = [held for held in large if any(position[reader] >= index for reader in graph.consumers[held])]
        for held in large:
            for interruption in _interruptions(row_map, unit, row_map.family(held)):
                movable = _movable_before(graph, position, interruption, held)
                position.update(dict.fromkeys(movable, position[held] - _JUST_BEFORE))
        if unit in row_map.layers and position[unit] == index:
            most = max(map(_bytes, (*large, unit)))
            large = [held for held in (*large, unit) if _MUCH_LARGER * _bytes(held) >= most][:_MOST_AT_ONCE]
    return sorted(order, key=position.__getitem__)


def _interruptions(row_map: RowMap, unit: Unit, family: int | None) -> list[Unit]:
    """The unit, if it is of another family, and else the writers of what it reads whole."""
    if row_map.family(unit) != family:
        return [unit]
    writers = row_map.graph.writer
    return [writers[value] for value in row_map.layers[unit].whole_reads if value in writers]


def _movable_before(graph: UnitGraph, position: Mapping[Unit, float], unit: Unit, large: Unit) -> list[Unit]:
    """The unit and what it waits for, or nothing if one of those is large itself."""
    group = [unit] if position[unit] >= position[large] else []
    for member in group:
        if member is large or _MUCH_LARGER * _bytes(member) > _bytes(large) or len(group) > _MOST_AT_ONCE:
            return []
        group += [p for p in graph.producers[member] if position[p] >= position[large] and p not in group]
    return group


def _bytes(unit: Unit) -> int:
    return sum(map(values.nominal_bytes, unit.writes))


def _is_about_shapes(unit: Unit) -> bool:
    return bool(unit.writes) and all(values.contents(value) is not None for value in unit.writes)
