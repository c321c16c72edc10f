"""Runs an optimizer on just the nodes that a target asks it for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes
from onnxfit.rewrite.optimizer import Context, Declined, Exactness, Optimizer, Selection, Stage
from onnxfit.targets import partitioning
from onnxfit.targets.target import PassRequest, Target


@dataclass(frozen=True)
class Scoped(Optimizer):
    """The inner optimizer's selection, intersected with the target's filter and with the nodes on the device."""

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
        request = self.request
        partitions = partitioning.place(graph, self.target).partitions if request.partitions_only else []
        on_device = {node for part in partitions for node in part.nodes}
        for decision in self.inner.select(graph, context):
            if isinstance(decision, Declined):
                if request.filter.passes(decision.node):
                    yield decision
            elif not decision.nodes or not request.filter.passes(decision.nodes[0]):
                continue
            elif not request.partitions_only or _is_on_device(decision.nodes[0], on_device):
                yield decision


def _is_on_device(node: ir.Node, on_device: set[ir.Node]) -> bool:
    """A refused node on constants belongs with its readers, since the rewrite is what lets it join them."""
    if node in on_device or not all(value.is_initializer() for value in nodes.present(node)):
        return node in on_device
    return any(reader in on_device for value in node.outputs for reader in value.consumers())
