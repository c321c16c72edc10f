"""How axes come through a Reshape. Everything that follows an axis across one asks here."""

from __future__ import annotations

from typing import NamedTuple

from onnxfit.graph import dims as symbolic
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops.permutations import Perm


class Group(NamedTuple):
    """Neighbouring axes before the Reshape, and the axes after it that hold the same elements."""

    sources: range
    targets: range


class Factor(NamedTuple):
    """A part of the element count that lies within one axis on each side."""

    length: Dim
    source: int
    target: int


def groups(before: Dims, after: Dims) -> list[Group]:
    """The smallest groups that can be proven, in order. An axis of length 1 may be a group with nothing opposite."""
    if 0 in before or 0 in after:
        return [Group(range(len(before)), range(len(after)))]
    front = _leading_groups(before, after)
    source_start = front[-1].sources.stop if front else 0
    target_start = front[-1].targets.stop if front else 0
    back = [
        Group(_mirrored(group.sources, len(before)), _mirrored(group.targets, len(after)))
        for group in reversed(_leading_groups(before[source_start:][::-1], after[target_start:][::-1]))
    ]
    middle = Group(
        range(source_start, back[0].sources.start if back else len(before)),
        range(target_start, back[0].targets.start if back else len(after)),
    )
    return [*front, *([middle] if middle.sources or middle.targets else []), *back]


def _mirrored(axes: range, rank: int) -> range:
    return range(rank - axes.stop, rank - axes.start)


def _leading_groups(before: Dims, after: Dims) -> list[Group]:
    found: list[Group] = []
    source = 0
    target = 0
    while (group := _group_from(before, after, source, target)) is not None:
        found.append(group)
        source = group.sources.stop
        target = group.targets.stop
    return found


def _group_from(before: Dims, after: Dims, source: int, target: int) -> Group | None:
    source_is_unit = before[source : source + 1] == (1,)
    target_is_unit = after[target : target + 1] == (1,)
    if source_is_unit or target_is_unit:
        return Group(range(source, source + source_is_unit), range(target, target + target_is_unit))
    if source == len(before) or target == len(after):
        return None
    sources = range(source, source + 1)
    targets = range(target, target + 1)
    left = before[source]
    right = after[target]
    while left != right:
        if _is_smaller(left, right) and sources.stop < len(before):
            left *= before[sources.stop]
            sources = range(source, sources.stop + 1)
        elif targets.stop < len(after):
            right *= after[targets.stop]
            targets = range(target, targets.stop + 1)
        else:
            return None
    return Group(sources, targets)


def _is_smaller(a: Dim, b: Dim) -> bool:
    return a < b if isinstance(a, int) and isinstance(b, int) else symbolic.quotient(b, a) is not None


def kept_axes(before: Dims, after: Dims) -> dict[int, int]:
    """Where each axis goes that is neither merged nor split."""
    return {
        group.sources[0]: group.targets[0]
        for group in groups(before, after)
        if len(group.sources) == len(group.targets) == 1
    }


def factors(before: Dims, after: Dims) -> list[Factor] | None:
    """The coarsest shape that both are merges of, without lengths of 1. [6, 4] and [4, 6] have none."""
    if 0 in before or 0 in after:
        return None
    found = []
    for group in groups(before, after):
        sources = {axis: before[axis] for axis in group.sources if before[axis] != 1}
        targets = {axis: after[axis] for axis in group.targets if after[axis] != 1}
        while sources and targets:
            source = min(sources)
            target = min(targets)
            length = sources[source] if _is_smaller(sources[source], targets[target]) else targets[target]
            for side, axis in ((sources, source), (targets, target)):
                if (rest := symbolic.quotient(side.pop(axis), length)) is None:
                    return None
                if rest != 1:
                    side[axis] = rest
            found.append(Factor(length, source, target))
        if sources or targets:
            return None
    return found


def carried_permutation(before: Dims, after: Dims, perm: Perm) -> Perm | None:
    """q such that reshaping and then transposing by q is transposing by `perm` and then reshaping.

    There is one if the axes that the Reshape merges stay neighbours, in their order.
    """
    if 0 in before or 0 in after or not before:
        return None
    order = [axis for axis in perm if before[axis] != 1]
    position: dict[int, int] = {}
    latest = -1  # an added axis of length 1 stays behind the axis that it follows
    for group in groups(before, after):
        moving = [axis for axis in group.sources if before[axis] != 1]
        if moving and order[order.index(moving[0]) :][: len(moving)] != moving:
            return None
        if group.sources and group.targets:
            latest = perm.index(group.sources[0])
        position.update(dict.fromkeys(group.targets, latest))
    return tuple(sorted(position, key=position.__getitem__))
