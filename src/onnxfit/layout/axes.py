"""How a permutation carries across ops that add, drop, merge or split axes."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfit.ops.permutations import Perm


def with_axes(perm: Perm, added: Sequence[int]) -> Perm:
    """The permutation of a tensor with more axes, which keep their places."""
    others = [axis for axis in range(len(perm) + len(added)) if axis not in added]
    result = [others[axis] for axis in perm]
    for axis in sorted(added):
        result.insert(axis, axis)
    return tuple(result)
