"""Chooses lengths for the dynamic axes of a model's inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfit.graph import dims as symbolic
from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Axis, Dim
from onnxfit.runtime.base import Shapes
from onnxfit.verifier import constraints
from onnxfit.verifier.constraints import Constraints

# Lengths that models commonly insist on, in ways that their graphs do not show.
_COMMON_LENGTHS = (32, 224, 512, 256, 28, 3, 384, 518, 640, 1, 16000)
_SHORTEST_STEP = 16
_STEERED_STEP = 2  # each token may become a second of sound
_DISTINCT_LENGTHS = 4
_MOST_SUMS = 8
_MOST_EMPTIED = 4


class UndrawableError(Exception):
    """No input can be made up for this model."""


@dataclass(frozen=True)
class Sizing:
    """A length for each group of axes that go together, and the axes that follow from others."""

    lengths: Mapping[Axis, int]
    derived: Mapping[Axis, Dim]


class Sizes:
    """A group is named by one of its axes. `steered` is for a model whose data decides how large its tensors get."""

    def __init__(self, graph: ir.Graph, *, steered: bool) -> None:
        self._declared = {values.name(value): _declared(value) for value in nodes.fed_inputs(graph)}
        self._labels = {
            Axis(name, position): dim
            for name, shape in self._declared.items()
            for position, dim in enumerate(shape)
            if isinstance(dim, str)
        }
        self._constraints = Constraints.of(graph) if self._labels else Constraints([], {}, 1)
        self._fixed = {
            axis: count
            for value in nodes.fed_inputs(graph)
            if (axis := Axis(values.name(value), 1)) in self._labels and (count := constraints.channels(value))
        }
        self._group = self._grouped()
        self._batches = {self._group[axis] for axis in self._labels if self._is_batch(axis)}
        self._others = [group for group in dict.fromkeys(self._group.values()) if group not in self._batches]
        stride = self._constraints.stride
        self._step = stride * -(-_SHORTEST_STEP // stride)
        self._first_steps = [_STEERED_STEP, self._step] if steered else [self._step]

    def shapes(self, sizing: Sizing) -> Shapes:
        lengths: dict[Axis, int] = {axis: sizing.lengths[group] for axis, group in self._group.items()} | self._fixed
        for axis, formula in sizing.derived.items():
            lengths[axis] = max(0, symbolic.stand_in(symbolic.substitute(formula, lengths)))
        return {
            name: tuple(dim if isinstance(dim, int) else lengths[Axis(name, at)] for at, dim in enumerate(shape))
            for name, shape in self._declared.items()
        }

    def completed(self, given: Shapes) -> Shapes:
        """With shapes that fit these for the other inputs."""
        first = next(self.guesses())
        known = {
            group: given[axis.tensor][axis.position]
            for axis, group in self._group.items()
            if axis.tensor in given and axis not in first.derived
        }
        shapes = self.shapes(replace(first, lengths={**first.lengths, **known}))
        return {name: tuple(given.get(name, shape)) for name, shape in shapes.items()}

    def guesses(self) -> Iterator[Sizing]:
        """At a batch of 1, likeliest first. Distinct lengths come first, since they show a swapped axis."""
        distinct = (
            {group: step * (2 + index % _DISTINCT_LENGTHS) for index, group in enumerate(self._others)}
            for step in self._first_steps
        )
        equal = (dict.fromkeys(self._others, length) for length in (2 * self._step, *_COMMON_LENGTHS))
        for lengths in (*distinct, *equal):
            for derived in self._relations():
                yield Sizing(dict.fromkeys(self._batches, 1) | lengths, derived)

    def with_batch(self, base: Sizing, batch: int) -> Sizing:
        return replace(base, lengths={**base.lengths, **dict.fromkeys(self._batches, batch)})

    def uneven(self, base: Sizing) -> Sizing:
        """Odd lengths, which no stride divides."""
        odd = {group: (base.lengths[group] | 1) + 2 * (1 + index) for index, group in enumerate(self._others)}
        return replace(base, lengths={**base.lengths, **odd})

    def edges(self, base: Sizing) -> Iterator[Sizing]:
        """All lengths 1, and then 1 and 0 for the caches, the batch and each other group in turn."""
        yield replace(base, lengths=dict.fromkeys(base.lengths, 1))
        caches = [self._group[axis] for axis in self._caches()]
        groups = list(dict.fromkeys([*caches, *self._others]))[:_MOST_EMPTIED]
        for length in (1, 0):
            yield replace(base, lengths={**base.lengths, **dict.fromkeys(caches, length)})
            yield self.with_batch(base, length)
            for group in groups:
                yield replace(base, lengths={**base.lengths, group: length})

    def _grouped(self) -> dict[Axis, Axis]:
        """Axes go together if they share a name, if the graph matches them, or if they are caches of one form."""
        first_with: dict[object, Axis] = {}
        group = {axis: first_with.setdefault(label, axis) if label else axis for axis, label in self._labels.items()}
        pairs = [(axis, constraints.input_axis(length)) for axis, length in self._constraints.equations]
        for axis in self._constraints.caches:
            form = tuple(dim for dim in self._declared.get(axis.tensor, []) if isinstance(dim, int))
            pairs.append((axis, first_with.setdefault((axis.position, form), axis)))
        for axis, other in pairs:
            if axis in group and other in group and group[axis] != group[other]:
                kept, merged = sorted((group[axis], group[other]))
                group = {member: kept if its == merged else its for member, its in group.items()}
        return group

    def _is_batch(self, axis: Axis) -> bool:
        rank = len(self._declared[axis.tensor])
        is_state = axis.position == 1 and rank == 3 and "state" in axis.tensor.lower()
        label = self._labels[axis].lower()
        return "batch" in label or (is_state and not label) or (axis.position == 0 and rank > 1)

    def _caches(self) -> dict[Axis, Dim | None]:
        named = (axis for axis, label in self._labels.items() if "past" in label.lower() and "+" not in label)
        found = {axis: added for axis, added in self._constraints.caches.items() if axis in self._labels}
        return {**dict.fromkeys(named), **found}

    def _relations(self) -> list[dict[Axis, Dim]]:
        """What the graph shows, then guesses at a mask that spans a cache, then nothing."""
        shown: dict[Axis, Dim] = {}
        for axis, length in self._constraints.equations:
            if axis in self._labels and isinstance(length, int):
                shown.update((member, length) for member, group in self._group.items() if group == self._group[axis])
            elif axis in self._labels and self._follows_from_others(axis, length):
                shown.setdefault(axis, length)
        totals = list(itertools.islice(self._totals(), _MOST_SUMS))
        guessed = [{**shown, **total} for total in totals]
        solves_a_mask = any(not isinstance(shown.get(mask, 0), int) for total in totals for mask in total)
        ordered = [shown, *guessed] if solves_a_mask else [*guessed, shown]
        return [*ordered, {}] if shown else ordered

    def _follows_from_others(self, axis: Axis, length: Dim) -> bool:
        is_alone = constraints.input_axis(length) is not None
        return (
            not is_alone and not symbolic.depends_on_data(length) and symbolic.substitute(length, {axis: 0}) == length
        )

    def _totals(self) -> Iterator[dict[Axis, Dim]]:
        """A mask is often sliced or gathered from, which hides that it is as long as cache and sequence together."""
        caches = self._caches()
        cached = {self._group[axis]: axis for axis in caches}
        masks = [
            axis
            for axis, label in self._labels.items()
            if axis.position == len(self._declared[axis.tensor]) - 1
            and axis not in caches
            and ("mask" in axis.tensor.lower() or "+" in label or "total" in label.lower())
        ]
        for mask, cache in itertools.product(masks, cached.values()):
            steps: list[Dim] = [
                symbolic.input_dim(*group) for group in self._others if group not in cached and group != mask
            ]
            added = caches[cache]
            for step in [*steps, 1] if added is None or symbolic.depends_on_data(added) else [added]:
                yield {mask: symbolic.input_dim(*cache) + step}


def _declared(value: ir.Value) -> list[int | str]:
    """A dynamic axis is its name, or '' if it has none."""
    if value.shape is None:
        raise UndrawableError(f"input '{value.name}' has no shape")
    return list(map(_length_or_name, value.shape))


def _length_or_name(dim: int | ir.SymbolicDim) -> int | str:
    if isinstance(dim, int):
        return dim if dim >= 0 else ""
    return "" if dim.value is None else dim.value
