"""How a permutation carries across ops that add, drop, merge or split axes."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfit.graph import dims as symbolic
from onnxfit.graph.dims import Dim, Dims
from onnxfit.ops.permutations import Perm


def with_axes(perm: Perm, added: Sequence[int]) -> Perm:
    """The permutation of a tensor with more axes, which keep their places."""
    others = [axis for axis in range(len(perm) + len(added)) if axis not in added]
    result = [others[axis] for axis in perm]
    for axis in sorted(added):
        result.insert(axis, axis)
    return tuple(result)


def through_reshape(before: Dims, after: Dims, perm: Perm) -> Perm | None:
    """q such that reshaping and then transposing by q is transposing by `perm` and then reshaping.

    There is one if the axes that the reshape merges stay neighbours, in their order.
    """
    if (groups := _aligned_groups(before, after)) is None:
        return None
    order = [axis for axis in perm if before[axis] != 1]
    for sources, _ in groups:
        moving = [axis for axis in sources if before[axis] != 1]
        if moving and order[order.index(moving[0]) :][: len(moving)] != moving:
            return None
    groups.sort(key=lambda group: perm.index(group[0][0]) if group[0] else -1)
    return tuple(axis for _, targets in groups for axis in targets)


def _aligned_groups(before: Dims, after: Dims) -> list[tuple[list[int], list[int]]] | None:
    """The shortest runs of axes, on each side, that hold the same elements."""
    if 0 in before or 0 in after:
        return None
    groups: list[tuple[list[int], list[int]]] = []
    i = j = 0
    while i < len(before) and j < len(after):
        if before[i] == 1 and after[j] != 1:
            i += 1
            continue
        if after[j] == 1 and before[i] != 1 and j == 0:
            groups.append(([], [j]))
            j += 1
            continue
        sources, targets = [i], [j]
        left: Dim = before[i]
        right: Dim = after[j]
        i, j = i + 1, j + 1
        while left != right:
            if _is_smaller(left, right) and i < len(before):
                left *= before[i]
                sources.append(i)
                i += 1
            elif j < len(after):
                right *= after[j]
                targets.append(j)
                j += 1
            else:
                return None
        groups.append((sources, targets))
    if any(dim != 1 for dim in (*before[i:], *after[j:])) or not groups:
        return None
    groups[-1][1].extend(range(j, len(after)))
    return groups


def _is_smaller(a: Dim, b: Dim) -> bool:
    return a < b if isinstance(a, int) and isinstance(b, int) else symbolic.quotient(b, a) is not None
