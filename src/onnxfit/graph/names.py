"""Names for new values and nodes."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir


class Names:
    """Hands out names that no value or node of the model has, or has had."""

    def __init__(self, graphs: Iterable[ir.Graph]) -> None:
        self._taken: set[str | None] = set()
        self._counts: dict[str, int] = {}
        for graph in graphs:
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.add(node.name)
                self._taken.update(value.name for value in node.outputs)

    def fresh(self, stem: str) -> str:
        count = self._counts.get(stem, 0)
        while (name := f"{stem}_{count}") in self._taken:
            count += 1
        self._counts[stem] = count + 1
        self._taken.add(name)
        return name
