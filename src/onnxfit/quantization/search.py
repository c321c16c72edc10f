"""Chooses a form for each group of layers: the fastest choice whose errors together stay within a bound.

The errors of groups are taken to be independent, so their squares add up.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from onnxfit.graph.tensors import Array

# For each group, how far up its ladder of forms it is. Its last rung is float.
Rungs: TypeAlias = tuple[int, ...]

_LEAST_TIME = 1e-6


@dataclass(frozen=True)
class Knapsack:
    """`squares[group]` has a row for each rung, with the squared error of each part of the outputs."""

    squares: Sequence[Array]
    time: Callable[[Rungs], float]

    def error(self, rungs: Rungs) -> float:
        return float(np.sqrt(self._total(rungs).max()))

    def solve(self, bound: float, highest: Rungs) -> Rungs:
        """Small groups can climb to the top where one large group should have taken a step, so that is tried too."""
        free = self._climbed(bound, highest)
        lower = self._climbed(bound, tuple(max(top - 1, 0) for top in highest))
        starts = [free] if lower == free or self.error(lower) > bound else [free, lower]
        return min((self._refined(start, highest, bound) for start in starts), key=self.time)

    def _climbed(self, bound: float, highest: Rungs) -> Rungs:
        """Gives up speed where that removes the most error."""
        rungs = (0,) * len(self.squares)
        while self.error(rungs) > bound and rungs != highest:
            safer = (other for other in self._moves(rungs, highest) if other > rungs)
            rungs = max(safer, key=functools.partial(self._worth, rungs, bound=bound))
        return rungs

    def _refined(self, rungs: Rungs, highest: Rungs, bound: float) -> Rungs:
        """Takes back the speed that there is room for."""
        while (better := self._improved(rungs, highest, max(bound, self.error(rungs)))) is not None:
            rungs = better
        return rungs

    def _total(self, rungs: Rungs) -> Array:
        return np.asarray(sum(squares[rung] for squares, rung in zip(self.squares, rungs)))

    def _moves(self, rungs: Rungs, highest: Rungs) -> Iterator[Rungs]:
        for group, top in enumerate(highest):
            yield from ((*rungs[:group], rung, *rungs[group + 1 :]) for rung in range(top + 1) if rung != rungs[group])

    def _worth(self, old: Rungs, new: Rungs, bound: float) -> float:
        before, after = (np.maximum(self._total(rungs), bound**2).sum() for rungs in (old, new))
        return float(before - after) / max(self.time(new) - self.time(old), _LEAST_TIME)

    def _improved(self, rungs: Rungs, highest: Rungs, bound: float) -> Rungs | None:
        """A faster choice that differs in one group, or in two."""
        now = self.time(rungs)
        singles = list(self._moves(rungs, highest))
        pairs = (
            tuple(b if a == old else a for old, a, b in zip(rungs, first, second))
            for first, second in itertools.combinations(singles, 2)
            if self.time(first) + self.time(second) < 2 * now
        )
        for options in (singles, pairs):
            best = min((option for option in options if self.error(option) <= bound), key=self.time, default=rungs)
            if self.time(best) < now - _LEAST_TIME:
                return best
        return None
