"""What a run of Reshapes and Transposes does as a whole, and the shortest way to do it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxfit.graph import dims as symbolic
from onnxfit.graph.dims import Dim, Dims
from onnxfit.layout import axes
from onnxfit.ops import permutations
from onnxfit.ops.permutations import Perm, permuted

# A factor of the element count. Keys sort in the order that the factors had in the first tensor.
_Factor: TypeAlias = tuple[tuple[int, ...], Dim]


@dataclass(frozen=True)
class Shuffle:
    """Reshape to `view`, transpose by `perm`, reshape to whatever is wanted."""

    view: Dims
    perm: Perm

    @property
    def result(self) -> Dims:
        return permuted(self.view, self.perm)


def combine(start: Dims, steps: Sequence[tuple[Dims, Perm]]) -> Shuffle | None:
    """The lowest-rank shuffle that equals these transposes, each of a tensor reshaped to the given dims."""
    factors: list[_Factor] = [((0,), symbolic.product(start))]
    for view, perm in steps:
        if 0 in view or (by_axis := _regrouped(_merged(factors), view)) is None:
            return None
        factors = [factor for axis in perm for factor in by_axis[axis]]
    factors = _merged(factors)
    keys = sorted(key for key, _ in factors)
    return Shuffle(tuple(dict(factors)[key] for key in keys), tuple(keys.index(key) for key, _ in factors))


def _merged(factors: list[_Factor]) -> list[_Factor]:
    """Joins the factors that were neighbours at the start and still are."""
    rank = {key: position for position, key in enumerate(sorted(key for key, _ in factors))}
    result: list[_Factor] = []
    for index, (key, size) in enumerate(factors):
        if index and rank[key] == rank[factors[index - 1][0]] + 1:
            result[-1] = result[-1][0], result[-1][1] * size
        else:
            result.append((key, size))
    return result


def _regrouped(factors: list[_Factor], view: Dims) -> list[list[_Factor]] | None:
    pending = factors[::-1]
    by_axis: list[list[_Factor]] = []
    for length in view:
        by_axis.append([])
        while length != 1:
            if not pending:
                return None
            key, size = pending.pop()
            if (rest := symbolic.quotient(length, size)) is not None:
                by_axis[-1].append((key, size))
                length = rest
            elif (rest := symbolic.quotient(size, length)) is not None:
                by_axis[-1].append(((*key, 0), length))
                pending.append(((*key, 1), rest))
                length = 1
            else:
                return None
    return by_axis if all(size == 1 for _, size in pending) else None


def spellings(shuffle: Shuffle, start: Dims, end: Dims) -> Iterator[Shuffle]:
    """The same shuffle on other views, including those that save the first or the last Reshape."""
    yield shuffle
    if (perm := axes.through_reshape(shuffle.view, start, shuffle.perm)) is not None:
        yield Shuffle(start, perm)
        moving, units = (a for a in perm if start[a] != 1), (a for a in perm if start[a] == 1)
        if len(start) == len(end) and [start[a] for a in perm if start[a] != 1] == [d for d in end if d != 1]:
            yield Shuffle(start, tuple(next(units if dim == 1 else moving) for dim in end))
    if (back := axes.through_reshape(shuffle.result, end, permutations.inverse(shuffle.perm))) is not None:
        yield Shuffle(permuted(end, back), permutations.inverse(back))
