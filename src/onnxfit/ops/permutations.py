"""Permutations as Transpose spells them: axis i of the result is axis perm[i] of the input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.graph.dims import Dims

Perm: TypeAlias = tuple[int, ...]
_T = TypeVar("_T")


def perm_of(transpose: ir.Node) -> Perm | None:
    if (perm := nodes.attribute(transpose, "perm")) is not None:
        return tuple(perm) if sorted(perm) == list(range(len(perm))) else None
    rank = values.rank(nodes.operand(transpose, 0))
    return None if rank is None else tuple(reversed(range(rank)))


def permuted(items: Sequence[_T], perm: Perm) -> tuple[_T, ...]:
    """Also composes: transposing by `a` and then by `b` is transposing by `permuted(a, b)`."""
    return tuple([items[axis] for axis in perm])


def inverse(perm: Perm) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def is_identity(perm: Sequence[int]) -> bool:
    return all(axis == position for position, axis in enumerate(perm))


def moves_data(perm: Perm, dims: Dims | None) -> bool:
    """False if only axes of length 1 move, which is a Reshape in effect."""
    order = [axis for axis in perm if dims is None or dims[axis] != 1]
    return order != sorted(order)


def to_channels_last(rank: int) -> Perm:
    return (0, *range(2, rank), 1)


def to_channels_first(rank: int) -> Perm:
    return (0, rank - 1, *range(1, rank - 1))


def without(perm: Perm, dropped: Sequence[int]) -> Perm:
    """The permutation that is left when these input axes are removed."""
    kept = [axis for axis in perm if axis not in dropped]
    return tuple(map(sorted(kept).index, kept))


def with_axes(perm: Perm, added: Sequence[int]) -> Perm:
    """The permutation of a tensor with more axes, which keep their places."""
    others = [axis for axis in range(len(perm) + len(added)) if axis not in added]
    result = [others[axis] for axis in perm]
    for axis in sorted(added):
        result.insert(axis, axis)
    return tuple(result)
