"""Says what keeps a plan's memory from being lower."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph import nodes, values
from onnxfit.qdq.units import Unit
from onnxfit.quantities import format_bytes
from onnxfit.splitting.planner import PeakSite, Plan


@dataclass(frozen=True)
class Bottleneck:
    """The largest whole tensor at the peak, and why it is whole. Only text, since the plan's nodes may be undone.

    If a rewrite made the tensor, it is not `is_own`, and `tensor` is the next one of the user's that depends on it.
    """

    tensor: str
    size: int
    reason: str
    is_output: bool
    is_own: bool

    def __str__(self) -> str:
        which = "the tensor" if self.is_own else "a tensor on the way to"
        return f"{which} '{self.tensor}' ({format_bytes(self.size)}), which {self.reason}"


def of(plan: Plan, origins: Mapping[ir.Node, str], known_tensors: Container[str]) -> Bottleneck | None:
    """`origins` names the user's node for each that was written in its place."""
    peak_site = plan.peak_site
    if peak_site is None:
        return None
    planner = peak_site.planner
    if peak_site.choice is None:
        whole = planner.run.alive_at(peak_site.position)
    else:
        whole = [*planner.held_across(peak_site.position), *peak_site.choice.region.outputs]
    if not whole:
        return None
    tensor = max(whole, key=values.nominal_bytes)
    own = next((value for value in nodes.downstream([tensor]) if value.name in known_tensors), tensor)
    reason = _reason(peak_site, tensor, origins)
    return Bottleneck(values.name(own), values.nominal_bytes(tensor), reason, tensor.is_graph_output(), own is tensor)


def _reason(peak_site: PeakSite, tensor: ir.Value, origins: Mapping[ir.Node, str]) -> str:
    def name(unit: Unit) -> str:
        return origins.get(unit.node) or nodes.named(unit.node)

    planner = peak_site.planner
    if tensor.is_graph_output():
        return "is an output, and is held twice while its bands are joined"
    row_map = planner.row_map
    writer = row_map.graph.writer[tensor]
    for unit, verb in (*((reader, "reads") for reader in row_map.readers(tensor)), (writer, "writes")):
        layer = row_map.layers.get(unit)
        if layer is None or (verb == "reads" and tensor not in layer.cut.values()):
            return f"{name(unit)} {verb} whole"
    first, last = planner.run.spans.get(tensor, (peak_site.position, peak_site.position))
    barrier = planner.next_fixed(first)
    if barrier is not None and planner.order.index(barrier) <= last:
        return f"has to wait for {name(barrier)}"
    return f"is held from {name(writer)} on, since a region that hid it would add too much work"
