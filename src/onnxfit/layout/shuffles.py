"""What a run of Reshapes and Transposes does as a whole, and the shortest way to do it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxfit.graph import dims as symbolic
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops import permutations, reshapes
from onnxfit.ops.permutations import Perm, permuted


class _Piece(NamedTuple):
    """A factor of the element count. Keys sort in the order that the pieces had in the first tensor."""

    key: tuple[int, ...]
    length: Dim


@dataclass(frozen=True)
class Shuffle:
    """Reshape to `view`, transpose by `perm`, reshape to whatever is wanted."""

    view: Dims
    perm: Perm

    @property
    def result(self) -> Dims:
        return permuted(self.view, self.perm)


def combine(start: Dims, steps: Sequence[Shuffle]) -> Shuffle | None:
    """The lowest-rank shuffle that equals these, one after the other."""
    pieces = [_Piece((0,), symbolic.product(start))]
    for step in steps:
        if (by_axis := _regrouped(_merged(pieces), step.view)) is None:
            return None
        pieces = [piece for axis in step.perm for piece in by_axis[axis]]
    pieces = _merged(pieces)
    at_start = sorted(pieces, key=lambda piece: piece.key)
    return Shuffle(tuple(piece.length for piece in at_start), tuple(map(at_start.index, pieces)))


def _merged(pieces: list[_Piece]) -> list[_Piece]:
    """Joins the pieces that were neighbours at the start and still are."""
    rank = {key: position for position, key in enumerate(sorted(piece.key for piece in pieces))}
    result: list[_Piece] = []
    for index, piece in enumerate(pieces):
        if index and rank[piece.key] == rank[pieces[index - 1].key] + 1:
            result[-1] = _Piece(result[-1].key, result[-1].length * piece.length)
        else:
            result.append(piece)
    return result


def _regrouped(pieces: list[_Piece], view: Dims) -> list[list[_Piece]] | None:
    """The pieces that make up each axis of the view, cut where an axis ends."""
    if (factors := reshapes.factors(tuple(piece.length for piece in pieces), view)) is None:
        return None
    by_axis: list[list[_Piece]] = [[] for _ in view]
    for position, factor in enumerate(factors):
        by_axis[factor.target].append(_Piece((*pieces[factor.source].key, position), factor.length))
    return by_axis


def spellings(shuffle: Shuffle, start: Dims, end: Dims) -> Iterator[Shuffle]:
    """The same shuffle on other views, including those that save the first or the last Reshape."""
    yield shuffle
    if (perm := reshapes.carried_permutation(shuffle.view, start, shuffle.perm)) is not None:
        yield Shuffle(start, perm)
        moving = (a for a in perm if start[a] != 1)
        units = (a for a in perm if start[a] == 1)
        if len(start) == len(end) and [start[a] for a in perm if start[a] != 1] == [d for d in end if d != 1]:
            yield Shuffle(start, tuple(next(units if dim == 1 else moving) for dim in end))
    if (back := reshapes.carried_permutation(shuffle.result, end, permutations.inverse(shuffle.perm))) is not None:
        yield Shuffle(permuted(end, back), permutations.inverse(back))
