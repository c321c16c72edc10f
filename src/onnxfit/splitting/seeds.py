"""Chooses the axes that a memory budget splits along, starting from the largest tensors."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from onnxfit.graph import nodes, values
from onnxfit.ops import families
from onnxfit.qdq import quantization
from onnxfit.qdq.units import Unit, UnitGraph
from onnxfit.shapes import axes
from onnxfit.splitting import locality
from onnxfit.splitting.rows import Seed

# An outer axis, whose rows are contiguous, is preferred until an inner one is this many times longer.
_LENGTH_RATIO = 8
# A family of much smaller tensors than the largest, such as positions, would only come between those that matter.
_SMALLEST_SEED_RATIO = 64


class Strategy(enum.Enum):
    LONG_AXIS = enum.auto()  # the rows of an image, or tokens
    OUTER_AXIS = enum.auto()  # the batch, or else heads

    def seeds(self, graph: UnitGraph) -> Iterator[Seed]:
        candidates = [found for unit in graph.units if (found := _candidate(unit)) is not None]
        largest = max((candidate.size for candidate in candidates), default=0)
        candidates = [c for c in candidates if c.is_telling or _SMALLEST_SEED_RATIO * c.size >= largest]
        for candidate in sorted(candidates, key=lambda c: (not c.is_telling, -c.size, len(c.lengths))):
            lengths = candidate.lengths
            if self is Strategy.LONG_AXIS:
                lengths = {axis: lengths[axis] for axis in candidate.windowed} or lengths
                lengths = {axis: n for axis, n in lengths.items() if _LENGTH_RATIO * n >= max(lengths.values())}
            yield Seed(candidate.unit, min(lengths))


class _Candidate(NamedTuple):
    """An elementwise op is local along every axis, so it does not tell which one its neighbours share."""

    unit: Unit
    size: int
    is_telling: bool
    lengths: dict[int, int]
    windowed: list[int]


def _candidate(unit: Unit) -> _Candidate | None:
    node = unit.node
    index_map = axes.described(node)
    if index_map is None or all(map(quantization.is_weight, unit.writes)):
        return None
    shape = values.nominal_shape(node.outputs[0])
    lengths = {
        axis: shape[axis]
        for axis, local in locality.local_axes(node).items()
        if shape[axis] > 1
        and not (index_map.products and any(quantization.is_weight(node.inputs[i]) for i in local.inputs))
    }
    if not lengths:
        return None
    windowed = [axis for axis in lengths if index_map.outputs[0][axis] in index_map.reach]
    is_telling = bool(index_map.products) or (index_map.channels is not None and bool(windowed))
    is_telling |= nodes.op(node) in families.SOFTMAX
    return _Candidate(unit, values.nominal_bytes(node.outputs[0]), is_telling, lengths, windowed)
