"""Runs an optimizer on just the nodes that a target asks it for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.rewrite.editor import Editor
from onnxfit.rewrite.optimizer import Context, Declined, Exactness, Optimizer, Selection, Stage
from onnxfit.targets import partitioning
from onnxfit.targets.partitioning import Part
from onnxfit.targets.target import PassRequest, Target


@dataclass(frozen=True)
class Scoped(Optimizer):
    """The inner optimizer's selection, intersected with the target's filter and with each partition."""

    inner: Optimizer
    request: PassRequest
    target: Target

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    @property
    def exactness(self) -> Exactness:  # type: ignore[override]
        return self.inner.exactness

    @property
    def stage(self) -> Stage:  # type: ignore[override]
        return self.inner.stage

    def repairs(self, node: ir.Node, context: Context) -> bool:
        """A refused node is in no partition."""
        in_scope = not self.request.partitions_only and self.request.filter.passes(node)
        return in_scope and self.inner.repairs(node, context)

    def select(self, graph: ir.Graph, context: Context) -> Iterator[Selection | Declined]:
        partitions = partitioning.place(graph, self.target).partitions if self.request.partitions_only else None
        return self.select_within(graph, context, partitions)

    def select_within(
        self, graph: ir.Graph, context: Context, partitions: list[Part] | None
    ) -> Iterator[Selection | Declined]:
        """None is the whole graph. Once the selections are applied, the partitions are up to date."""
        parts = [] if partitions is None else partitions
        home = {node: part for part in parts for node in part.nodes}
        for decision in self.inner.select(graph, context):
            if isinstance(decision, Declined):
                if self.request.filter.passes(decision.node):
                    yield decision
            elif not decision.nodes or not self.request.filter.passes(decision.nodes[0]):
                continue
            elif partitions is None:
                yield decision
            elif (part := _partition_of(decision.nodes[0], home)) is not None:
                yield Selection(decision.nodes, partial(_apply, decision, part))
        for part in parts:
            part.update()


def _partition_of(node: ir.Node, home: dict[ir.Node, Part]) -> Part | None:
    """A refused node on constants belongs with its readers, since the rewrite is what lets it join them."""
    if node in home or not all(value.is_initializer() for value in nodes.present(node)):
        return home.get(node)
    return next((home[reader] for value in node.outputs for reader in value.consumers() if reader in home), None)


def _apply(selection: Selection, part: Part, editor: Editor) -> None:
    selection.apply(editor)
    part.nodes.update(dict.fromkeys(editor.added))
