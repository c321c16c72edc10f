"""What an axis is made of, so that one that merged a height and a width can be taken apart again at a new size."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from onnxfit.graph import dims as symbolic
from onnxfit.graph.dims import Axis, Dim, Dims


class Part(NamedTuple):
    """A factor of an axis, at the old size and at the new. `origin` is the input axis that it comes from."""

    old: Dim
    new: Dim
    origin: Axis | None = None

    @property
    def is_fixed(self) -> bool:
        return self.origin is None and self.old == self.new


Parts: TypeAlias = tuple[Part, ...]


def old_length(parts: Iterable[Part]) -> Dim:
    return symbolic.product(part.old for part in parts)


def new_length(parts: Iterable[Part]) -> Dim:
    return symbolic.product(part.new for part in parts)


def origin_of(parts: Parts) -> Axis | None:
    return parts[0].origin if len(parts) == 1 else None


class Precedents:
    """What became of the lengths so far. A constant that equals one of them is taken to have stood for it."""

    def __init__(self) -> None:
        self._new: defaultdict[Dim, set[Part]] = defaultdict(set)
        self._merged: dict[tuple[Dim, Dim], Parts] = {}

    def add(self, parts: Parts) -> None:
        whole = Part(old_length(parts), new_length(parts), origin_of(parts))
        if not all(part.is_fixed for part in parts):
            self._new[whole.old].add(whole)
        if len(parts) > 1 and whole.old != whole.new:
            self._merged[whole.old, whole.new] = parts

    def new_length(self, old: Dim, origin: Axis | None) -> Dim | None:
        """None if there is no precedent, or more than one."""
        found = {part.new for part in self._new[old] if part.origin == origin}
        return found.pop() if len(found) == 1 else None

    def old_lengths(self) -> set[int]:
        """The fixed lengths that have changed."""
        return {old for old, found in self._new.items() if isinstance(old, int) and any(p.new != old for p in found)}

    def parts(self, whole: Part) -> Parts:
        """For an axis that lost track of them, as the tokens do when a class token comes and goes."""
        return self._merged.get((whole.old, whole.new), (whole,)) if whole.origin is None else (whole,)


class IndivisibleError(Exception):
    """Says why the elements cannot be dealt to the new axes."""


@dataclass
class Dealt:
    """`guesses` says what had to be assumed."""

    axes: list[Parts] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)


def through_reshape(before: Sequence[Parts], old_after: Dims, free_axis: int | None) -> Dealt:
    """Deals the parts to the axes after a Reshape. `free_axis` is the one that its target leaves open."""
    pending = deque(_joined(part for parts in before for part in parts))
    dealt = Dealt()
    for axis, length in enumerate(old_after):
        taken: list[Part] = []
        missing = length
        if length == 1 and axis and pending and pending[0].old == 1:
            taken.append(pending.popleft())
        while missing != 1:
            if not pending:
                raise IndivisibleError("has lengths that cannot be told apart")
            part = pending.popleft()
            if symbolic.quotient(missing, part.old) is None:
                part, rest = _split(part, missing, dealt, keeps_count=free_axis == axis + 1)
                pending.appendleft(rest)
            taken.append(part)
            missing = missing // part.old
        dealt.axes.append(tuple(taken))
    if dealt.axes:
        dealt.axes[-1] += tuple(pending)
    if any(part.old == 1 != part.new for parts in before for part in parts):
        dealt.guesses.append("keeps the order of an axis that had length 1")
    return dealt


def _joined(parts: Iterable[Part]) -> list[Part]:
    """Neighbours that do not depend on the size are one part, which can be split in any way."""
    result: list[Part] = []
    for part in parts:
        if part.is_fixed and result and result[-1].is_fixed:
            length = result.pop().old * part.old
            result.append(Part(length, length))
        elif not part.is_fixed or part.old != 1:
            result.append(part)
    return result


def _split(part: Part, count: Dim, dealt: Dealt, *, keeps_count: bool) -> tuple[Part, Part]:
    """Into `count` blocks. At the new size there are more or fewer blocks, unless the count is to be kept."""
    if (block := symbolic.quotient(part.old, count)) is None:
        raise IndivisibleError(f"mixes a length of {part.old} with others")
    kept = count if keeps_count else block
    scaled = part.new // kept  # a dynamic length has to be a multiple, as in a model that was exported so
    if isinstance(part.new, int) and scaled * kept != part.new:
        raise IndivisibleError(f"needs a multiple of {kept} where it now gets {part.new}")
    if keeps_count:
        return Part(count, count), Part(block, scaled, part.origin)
    if part.old != part.new:
        dealt.guesses.append(f"cuts its input into blocks of {block}")
    return Part(count, scaled, part.origin), Part(block, block)
