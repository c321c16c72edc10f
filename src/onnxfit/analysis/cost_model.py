"""What a runtime's memory and time cost. A target's profile names the model that holds for it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.analysis import liveness, times
from onnxfit.analysis.blocked import Machine
from onnxfit.graph import nodes, values


@dataclass(frozen=True)
class FormCosts:
    """What it costs to give an op another op as its form, as a share of one Transpose of its tensor."""

    # A norm and two layers together stay under 2, so that they give way to the pair of Transposes around them.
    # The six layers of a transformer block stay over 1, so that they do not give way to a single one.
    layer: float = 0.25
    layer_norm: float = 0.75
    batch_norm: float = 0.5
    resize: float = 1.0


@dataclass(frozen=True)
class BandedRun:
    """What the memory of a run depends on, once it has Loops over bands."""

    live_peak: int
    # The most that is alive of the tensors that are written outside the Loops.
    outer_peak: int
    # What the outputs that are joined from bands take. Neither peak counts them.
    returned: int
    body_weights: int
    is_enclosed: bool


class CostModel(liveness.Buffers):
    """On paper: nodes run in the file's order, and every tensor has a buffer of its own size while it is needed."""

    forms = FormCosts()
    # The share of a split's copies and extra nodes that is really paid. An accelerator compiles most of them away.
    split_overhead = 0.05
    # Whether a model takes less memory inside a Loop of one step, and with its shapes hidden.
    gains_from_enclosure = False
    # Whether `run_bytes` can be checked by running the model here.
    is_measurable = False
    # The machines that the runtime may find, if it runs convolutions in a blocked layout.
    blocked_machines: tuple[Machine, ...] = ()

    def counts(self, graph: ir.Graph, on_host: Collection[ir.Node]) -> dict[str, int]:
        """What a run's time depends on beside its work, for a report. `on_host` has the nodes that are refused."""
        return {}

    def slow_kernel_time(self, node: ir.Node) -> float:
        """What the node takes beside its multiply-adds and its bytes."""
        return times.picks(node) if nodes.op(node) == "Gather" else 0

    def stays_outside(self, weight: ir.Value) -> bool:
        """Whether a Loop's body runs as fast on this weight of an outer graph as on a copy of its own."""
        return False

    def copied_bytes(self, read: Iterable[ir.Value]) -> int:
        """Of the weights that a new body owns, if it reads these tensors."""
        return sum(values.nominal_bytes(v) for v in set(read) if values.is_constant(v) and not self.stays_outside(v))

    def run_bytes(self, graph: ir.Graph) -> int:
        """The memory that a budget is about."""
        return liveness.liveness(graph, self).peak

    def enclosed_bytes(self, graph: ir.Graph) -> int:
        """The same, if the graph were put inside a Loop of one step as it is."""
        return self.run_bytes(graph)

    def banded_bytes(self, bands: BandedRun) -> int:
        """The same, for a plan that is not written yet."""
        return bands.live_peak + bands.returned
