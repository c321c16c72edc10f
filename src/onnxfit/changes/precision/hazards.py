"""Finds the nodes that have to stay in float32, and says why.

Analysis decides what holds at any size (`growth`, `digits`). Trials decide the ranges that only the weights show.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfit.changes.precision import casts, digits, growth
from onnxfit.graph import nodes, values
from onnxfit.targets import masks
from onnxfit.targets.half_precision import LARGEST

# Other inputs may give larger numbers than those that were tried. Extreme ones have used up some of that room.
_HEADROOM = 8
_HEADROOM_OF_EXTREMES = 2
# Many devices flush what is below this to zero.
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
# From here on, adding 1 to a float16 changes nothing.
_LONGEST_SUM = 2048


class Hazard(enum.StrEnum):
    OVERFLOW = "large values"
    UNDERFLOW = "tiny values"
    EXTREMES = "inputs that may be large or tiny (--data shows the real ones)"
    GROWTH = "values that grow or shrink with a dynamic length"
    MASK = "a mask fill"
    EPSILON = "a small epsilon"
    LONG_SUM = "a long sum"
    COUNTING = "positions or lengths"
    ANGLE = "an angle"
    ADDRESS = "coordinates or ids"
    UNTRIED = "lack of a trial that reaches them"
    SENSITIVE = "a large share of the error"


@dataclass
class Magnitudes:
    """Over some runs, the greatest and the least that each tensor's largest element was, by name. 0 is no least."""

    greatest: dict[str, float] = field(default_factory=dict)
    least: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def over(runs: Iterable[Mapping[str, float]]) -> Magnitudes:
        found = Magnitudes()
        for run in runs:
            for name, size in run.items():
                if not math.isnan(size):
                    found.greatest[name] = max(found.greatest.get(name, 0), size)
                if size > 0:
                    found.least[name] = min(found.least.get(name, size), size)
        return found


def find(graph: ir.Graph, usual: Magnitudes, extreme: Magnitudes, *, clamp_masks: bool) -> dict[ir.Node, Hazard]:
    """With `clamp_masks`, a fill that hides positions from a Softmax is no hazard: it will be brought into range."""
    members = list(nodes.walk(graph))
    sizes = _sizes(members, usual.greatest)
    grown = growth.of(graph)
    fills = masks.filled(graph, LARGEST / _HEADROOM)
    unfit = dict.fromkeys(masks.given(graph) | (set() if clamp_masks else fills), Hazard.MASK)
    for value in filter(lambda value: value not in fills, _singles(members)):
        if grown.leaves_range(value):
            unfit.setdefault(value, Hazard.GROWTH)
        elif (hazard := _out_of_range(value, sizes.get(value), extreme)) is not None:
            unfit.setdefault(value, hazard)
    guards = list(filter(_adds_epsilon, members))
    unfit.update({node.outputs[0]: Hazard.EPSILON for node in guards})
    found = {
        **dict.fromkeys(digits.addresses(members), Hazard.ADDRESS),
        **dict.fromkeys(digits.angles(members, sizes, grown), Hazard.ANGLE),
        **dict.fromkeys(digits.counts(members, sizes), Hazard.COUNTING),
        **dict.fromkeys([*grown.growing_sums, *_long_sums(members, sizes, extreme)], Hazard.LONG_SUM),
    }
    for value, hazard in unfit.items():
        readers = [reader for reader in value.consumers() if nodes.op(reader) not in casts.INDIFFERENT]
        for node in filter(None, (value.producer(), *readers)):
            found.setdefault(node, hazard)
    return {node: found[node] for node in members if node in found and _singles([node])}


def _singles(members: list[ir.Node]) -> list[ir.Value]:
    every = dict.fromkeys(value for node in members for value in (*nodes.present(node), *nodes.results(node)))
    return [value for value in every if values.dtype(value) is ir.DataType.FLOAT]


def _sizes(members: list[ir.Node], seen: Mapping[str, float]) -> dict[ir.Value, float]:
    sizes = {}
    for value in _singles(members):
        if value.const_value is not None:
            held = value.const_value.numpy() if value.is_graph_input() else np.asarray(values.array(value))
            sizes[value] = float(max(held.max(initial=0), -held.min(initial=0)))
        elif values.name(value) in seen:
            sizes[value] = seen[values.name(value)]
    return sizes


def _out_of_range(value: ir.Value, size: float | None, extreme: Magnitudes) -> Hazard | None:
    if size is None:
        return None if _is_idle(value) else Hazard.UNTRIED
    if not size * (1 if values.is_constant(value) else _HEADROOM) <= LARGEST:
        return None if _is_only_a_bound(value) else Hazard.OVERFLOW
    if 0 < size < _SMALLEST:
        return Hazard.UNDERFLOW
    name = values.name(value)
    is_too_large = extreme.greatest.get(name, 0) * _HEADROOM_OF_EXTREMES > LARGEST
    return Hazard.EXTREMES if is_too_large or extreme.least.get(name, 1) < _SMALLEST else None


def _is_idle(value: ir.Value) -> bool:
    """Whether it never holds anything that is read."""
    return not values.use_count(value) or 0 in (values.dims(value) or ())


def _is_only_a_bound(value: ir.Value) -> bool:
    """A limit that float16 never reaches can be its largest number."""
    return values.is_constant(value) and all(nodes.op(node) == "Clip" and index for node, index in value.uses())


def _adds_epsilon(node: ir.Node) -> bool:
    """It guards against inputs that no trial may have had."""
    if nodes.op(node) not in ("Add", "Max", "Clip") or values.dtype(node.outputs[0]) is not ir.DataType.FLOAT:
        return False
    numbers = [*map(values.scalar, nodes.present(node)), nodes.attribute(node, "min")]
    return any(number is not None and 0 < number < _SMALLEST for number in numbers)


def _long_sums(members: list[ir.Node], sizes: Mapping[ir.Value, float], extreme: Magnitudes) -> Iterator[ir.Node]:
    """Some devices keep the running total in float16, also that of a mean."""
    for node in members:
        if terms := growth.fixed_terms(node):
            result = node.outputs[0]
            size = max(sizes.get(result, 0), extreme.greatest.get(values.name(result), 0))
            if terms > _LONGEST_SUM or (nodes.op(node) in growth.MEANS and terms * size > LARGEST):
                yield node
