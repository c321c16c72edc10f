"""Exact minimum cut, on Python integers so that no weight can overflow."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

SOURCE = 0
SINK = 1


class MinimumCut(NamedTuple):
    cost: int
    on_sink_side: list[bool]  # by vertex


class Network:
    """Chooses a side for each vertex, SOURCE's or SINK's, at the least total cost."""

    def __init__(self) -> None:
        self._arcs: list[list[int]] = [[], []]
        self._head: list[int] = []
        self._capacity: list[int | None] = []

    def vertex(self) -> int:
        self._arcs.append([])
        return len(self._arcs) - 1

    def edge(self, tail: int, head: int, capacity: int | None) -> None:
        """Costs `capacity` if `tail` ends on the source's side and `head` does not. None is infinite."""
        if tail == head or capacity == 0:
            return
        self._arcs[tail].append(len(self._head))
        self._arcs[head].append(len(self._head) + 1)
        self._head += (head, tail)
        self._capacity += (capacity, 0)

    def together(self, members: Iterable[int], cost: int | None) -> None:
        """Costs `cost`, once, unless all the members end on one side."""
        distinct = list(dict.fromkeys(members))
        if len(distinct) == 2:
            self.edge(distinct[0], distinct[1], cost)
            self.edge(distinct[1], distinct[0], cost)
        elif len(distinct) > 2:
            entry = self.vertex()
            leave = self.vertex()
            self.edge(entry, leave, cost)
            for member in distinct:
                self.edge(member, entry, None)
                self.edge(leave, member, None)

    def cut(self) -> MinimumCut:
        """Of the cuts with the least cost, the one with the smallest sink side, which is unique.

        FIFO push-relabel with global relabelling; the preflow alone settles the cut.
        """
        arcs = self._arcs
        head = self._head
        count = len(self._arcs)
        infinite = 1 + sum(capacity for capacity in self._capacity if capacity)
        residual = [infinite if capacity is None else capacity for capacity in self._capacity]
        excess = [0] * count
        for arc in arcs[SOURCE]:
            excess[head[arc]] += residual[arc]
            residual[arc ^ 1] += residual[arc]
            residual[arc] = 0
        height = self._distances_to_sink(residual)
        active = deque(vertex for vertex in range(SINK + 1, count) if excess[vertex])
        relabels = 0
        while active:
            vertex = active.popleft()
            while excess[vertex] and height[vertex] < count:
                lowest = count
                for arc in arcs[vertex]:
                    if not residual[arc]:
                        continue
                    other = head[arc]
                    if height[other] >= height[vertex]:
                        lowest = min(lowest, height[other])
                        continue
                    if not excess[other] and other > SINK:
                        active.append(other)
                    amount = min(excess[vertex], residual[arc])
                    residual[arc] -= amount
                    residual[arc ^ 1] += amount
                    excess[other] += amount
                    excess[vertex] -= amount
                    if not excess[vertex]:
                        break
                else:
                    height[vertex] = lowest + 1
                    relabels += 1
            if relabels > count // 2:
                height = self._distances_to_sink(residual)
                relabels = 0
        return MinimumCut(excess[SINK], [distance < count for distance in self._distances_to_sink(residual)])

    def _distances_to_sink(self, residual: list[int]) -> list[int]:
        unreached = len(self._arcs)
        distance = [unreached] * unreached
        distance[SINK] = 0
        reached = [SINK]
        for vertex in reached:
            for arc in self._arcs[vertex]:
                other = self._head[arc]
                if residual[arc ^ 1] and distance[other] == unreached and other != SOURCE:
                    distance[other] = distance[vertex] + 1
                    reached.append(other)
        return distance
