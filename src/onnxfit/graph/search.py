"""Breadth-first search, over values, nodes or anything else that has neighbours."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item", bound=Hashable)


def reachable(start: Iterable[_Item], neighbours: Callable[[_Item], Iterable[_Item]]) -> Iterator[_Item]:
    """These items and all that can be reached from them, each once, the nearest first."""
    reached = list(dict.fromkeys(start))
    seen = set(reached)
    for item in reached:
        yield item
        for other in neighbours(item):
            if other not in seen:
                seen.add(other)
                reached.append(other)
